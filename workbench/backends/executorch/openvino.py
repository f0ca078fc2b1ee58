"""ExecuTorch's delegate for Intel's OpenVINO."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from torch.export import ExportedProgram
from torch.fx.passes.operator_support import OperatorSupportBase

from workbench.backends.executorch.vendor import VendorDelegate
from workbench.backends.openvino.runtime import HINT, NO_TELEMETRY, PROJECT, OpenVino
from workbench.backends.protocol import EngineInfo, LoweringPhase, Switch
from workbench.backends.pytorch.exported import installed_version

if TYPE_CHECKING:
    from executorch.exir import EdgeProgramManager
    from executorch.exir.backend.partitioner import Partitioner

_PARTITIONER = "executorch.backends.openvino.partitioner"
_NO_TELEMETRY = {**NO_TELEMETRY, "NNCF_CI": "1"}  # The delegate imports NNCF, which has telemetry of its own.


@dataclass(frozen=True)
class ExecuTorchOpenVino(VendorDelegate):
    device: str = "CPU"
    precision: str | None = None  # By default the delegate asks a CPU for f32, and lets other devices choose.

    name: ClassVar = "executorch-openvino"
    kernels: ClassVar = "OpenVINO"
    delegate: ClassVar = "OpenvinoBackend"
    quantizers: ClassVar = OpenVino.quantizers
    build_imports: ClassVar = (*VendorDelegate.build_imports, _PARTITIONER)

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self._alone  # which checks the options that the two share

    @property
    def engine_info(self) -> EngineInfo:
        info = super().engine_info
        return dataclasses.replace(
            info,
            packages=(*info.packages, "openvino", "nncf"),
            variables=(*info.variables, *self._alone.engine_info.variables),
            device=info.device if self.via else self._alone.engine_info.device,
            no_telemetry=_NO_TELEMETRY,
            safe_options=("device", "precision", "blocklist"),
        )

    def describe(self) -> Mapping[str, str]:
        for package in self.engine_info.packages:
            installed_version(package, self.name, self.name)
        own = super().describe()
        if self.via:
            # This machine's OpenVINO knows nothing of the other's. A GPU and an NPU document f16 as their default.
            plugin = {"device": own["device"], HINT: self._alone.precision or "f16"}
        else:
            plugin = dict(self._alone.describe())
        if self.runner:
            plugin["engine"] = f"the runner's own OpenVINO, {self._device} plugin"
        engine = own["engine"].replace(self.kernels, plugin["engine"], 1)
        return {**plugin, **own, "engine": engine, "device": plugin["device"]}

    def narrows_to(self, facts: Mapping[str, str]) -> tuple[str | None, str]:
        name, setting = self._alone.narrows_to(facts)
        return name, f"inference_precision={self.precision} in its compile specs" if self.precision else setting

    def to_edge(self, program: ExportedProgram, *, verify: bool) -> EdgeProgramManager:
        from executorch.backends.openvino.partitioner import OpenvinoPartitioner
        from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
        from executorch.exir.backend.backend_details import CompileSpec

        specs = [CompileSpec(key, value) for key, value in self._specs]
        config = None if verify else EdgeCompileConfig(_check_ir_validity=False)
        return to_edge_transform_and_lower(program, partitioner=[OpenvinoPartitioner(specs)], compile_config=config)

    def partitioner_classes(self) -> tuple[type[Partitioner], type[OperatorSupportBase]]:
        from executorch.backends.openvino.partitioner import OpenvinoOperatorsSupport, OpenvinoPartitioner

        return OpenvinoPartitioner, OpenvinoOperatorsSupport

    def phases(self) -> Sequence[LoweringPhase]:
        """A fault that OpenVINO has by itself is not the delegate's."""
        *earlier, last = super().phases()
        options = {**vars(self._alone), "static": True}  # The delegate tells the converter the sizes.
        return [*earlier, LoweringPhase("OpenVINO by itself", PROJECT, OpenVino, options), last]

    def switches(self, facts: Mapping[str, str]) -> Sequence[Switch]:
        code = 'specs.append(CompileSpec("inference_precision", b"f32"))'
        strict = Switch("precision", "setting inference_precision to f32", {"precision": "f32"}, code=code)
        return [strict] if self.narrows_to(facts)[0] else []

    @property
    def _device(self) -> str:
        return str(self.device).upper()

    @property
    def _specs(self) -> list[tuple[str, bytes]]:
        given = {"device": self._device, "inference_precision": self.precision}
        return [(key, value.encode()) for key, value in given.items() if value]

    @property
    def _alone(self) -> OpenVino:
        """The same device and precision, with no ExecuTorch."""
        return OpenVino(self.device, self.precision or ("f32" if self._device.startswith("CPU") else None))
