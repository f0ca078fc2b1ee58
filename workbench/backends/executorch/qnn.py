"""ExecuTorch's delegate for Qualcomm's NPU. Without a runner on a phone, it runs on Qualcomm's emulator."""

from __future__ import annotations

import ctypes
import dataclasses
import os
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar
from unittest import mock

from torch.export import ExportedProgram
from torch.fx.passes.operator_support import OperatorSupportBase

from workbench.backends.executorch.runtime import PROJECT
from workbench.backends.executorch.vendor import EVERYTHING, VendorDelegate
from workbench.backends.protocol import EngineInfo, LoweringPhase, Program, Quantizer, Switch
from workbench.backends.pytorch.exported import installed_version
from workbench.backends.qnn import DEFAULT_CHIP, WHEEL, emulator_facts, is_emulated, qnn_version
from workbench.backends.quantizers import QnnQuantized
from workbench.results.errors import InputError, UnavailableError

if TYPE_CHECKING:
    from executorch.exir import EdgeProgramManager
    from executorch.exir.backend.partitioner import Partitioner

_UTILS = "executorch.backends.qualcomm.utils.utils"
_NO_DOWNLOAD = {"QNN_SDK_ROOT": ""}  # While this is unset, ExecuTorch downloads Qualcomm's SDK.
_FIRST_WITH_FP16 = 69  # the NPU's version, which came with the Snapdragon 8 Gen 1


@dataclass(frozen=True)
class ExecuTorchQnn(VendorDelegate):
    chip: str = DEFAULT_CHIP

    name: ClassVar = "executorch-qnn"
    kernels: ClassVar = "QNN"
    delegate: ClassVar = "QnnBackend"
    build_imports: ClassVar = (*VendorDelegate.build_imports, _UTILS)

    @property
    def engine_info(self) -> EngineInfo:
        info = super().engine_info
        return dataclasses.replace(
            info,
            packages=(*info.packages, WHEEL),
            variables=(*info.variables, "QNN_*"),
            computes_in="float16",
            narrowed_by="use_fp16=True in its compiler spec, as the NPU has no fp32",
            no_telemetry=_NO_DOWNLOAD,
            safe_options=("chip", "blocklist"),
            dynamic_shapes=False,
        )

    @property
    def quantizers(self) -> Mapping[str, Quantizer]:
        schemes = {"int8": "8a8w", "8a8w": "8a8w", "16a8w": "16a8w"}
        return {name: QnnQuantized(scheme=scheme, chip=self._chip) for name, scheme in schemes.items()}

    def describe(self) -> Mapping[str, str]:
        if sys.platform != "linux" or not is_emulated():
            raise UnavailableError("ExecuTorch can build for QNN only on Linux on x86-64. Run the workbench there.")
        installed_version("executorch", self.name, "qnn")
        version = qnn_version(self.name)
        npu = self._npu_version()
        facts = {**super().describe(), "QNN": version, "chip": f"{self._chip}, with the NPU v{npu}"}
        if self.via and not re.search("x86|amd64", " ".join(facts.values()).lower()):
            return facts
        facts |= emulator_facts(self._chip)
        if npu < _FIRST_WITH_FP16:
            facts["device"] += ", with kernels for float models that the chip itself lacks"
        return facts

    def to_edge(self, program: ExportedProgram, *, verify: bool) -> EdgeProgramManager:
        """Qualcomm's lowering never verifies."""
        import onnxruntime_qnn
        from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
        from executorch.backends.qualcomm.utils.utils import (
            generate_htp_compiler_spec,
            generate_qnn_executorch_compiler_spec,
            to_edge_transform_and_lower_to_qnn,
        )

        self.load_libraries()
        is_quantized = any("quantize_per_tensor" in str(node.target) for node in program.graph.nodes)
        npu = generate_htp_compiler_spec(use_fp16=not is_quantized)
        specs = generate_qnn_executorch_compiler_spec(getattr(QcomChipset, self._chip), npu)
        # ExecuTorch reads QNN's version from an SDK, and with none it lowers as for the oldest. So the wheel's
        # libraries are laid out as one.
        with tempfile.TemporaryDirectory() as sdk, mock.patch.dict(os.environ, QNN_SDK_ROOT=sdk):
            os.mkdir(f"{sdk}/lib")
            os.symlink(onnxruntime_qnn.LIB_DIR_FULL_PATH, f"{sdk}/lib/x86_64-linux-clang")
            return to_edge_transform_and_lower_to_qnn(program, None, specs)

    def partitioner_classes(self) -> tuple[type[Partitioner], type[OperatorSupportBase]]:
        from executorch.backends.qualcomm.partition.qnn_partitioner import QnnOperatorSupport, QnnPartitioner

        return QnnPartitioner, QnnOperatorSupport

    def load_libraries(self) -> None:
        import onnxruntime_qnn

        # ExecuTorch asks for QNN's libraries by name, and so gets these copies from Qualcomm's wheel.
        for library in ("libQnnHtp.so", "libQnnSystem.so"):
            ctypes.CDLL(f"{onnxruntime_qnn.LIB_DIR_FULL_PATH}/{library}")

    _load_pte = VendorDelegate.load_file  # A recipe cannot hold a call of super().

    def load_file(self, file: Path | bytes) -> Program:
        self.load_libraries()
        return self._load_pte(file)

    def open(self, folder: Path) -> Program:
        self.load_libraries()
        return super().open(folder)

    def phases(self) -> Sequence[LoweringPhase]:
        *earlier, last = super().phases()
        options = {"chip": self.chip, "blocklist": EVERYTHING}
        return [*earlier, LoweringPhase("ExecuTorch's passes for QNN", PROJECT, ExecuTorchQnn, options), last]

    def switches(self, facts: Mapping[str, str]) -> Sequence[Switch]:
        """With use_fp16=False the NPU still computes a float model in fp16, and it has threads of its own."""
        return []

    @property
    def _chip(self) -> str:
        return str(self.chip).upper()

    def _npu_version(self) -> int:
        from executorch.backends.qualcomm.utils.utils import get_soc_to_htp_arch_map

        known = get_soc_to_htp_arch_map()
        if self._chip not in known:
            raise InputError(f"This ExecuTorch knows no chip={self.chip}. Use one of: {', '.join(sorted(known))}.")
        return int(known[self._chip])
