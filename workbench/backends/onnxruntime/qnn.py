"""ONNX Runtime's provider for Qualcomm's NPU, which `onnxruntime,provider=QNN` stands for. It comes as a plugin."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.backends.onnxruntime.precision import is_on_qualcomms_npu
from workbench.backends.onnxruntime.runtime import OnnxRuntime
from workbench.backends.protocol import EngineInfo, LoweringPhase
from workbench.backends.pytorch.exported import installed_version
from workbench.backends.qnn import DEFAULT_CHIP, WHEEL, emulator_facts, is_emulated, qnn_version
from workbench.backends.recipes.rewrites import rewrite_workarounds, split_workarounds
from workbench.results.errors import InputError, UnavailableError
from workbench.results.issue_forms import FORMS

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

PROVIDER = "QNNExecutionProvider"
_NAME = "onnxruntime,provider=QNN"
# QNN's numbers for chips that have fp16. The provider takes names too, but goes on with one that it does not know.
_SOC_MODELS = {
    "SM8450": 36, "SM8475": 42, "SM8550": 43, "SM8650": 57, "SM8750": 69, "SM8850": 87, "SC8380XP": 60, "SC8480XP": 88,
}  # fmt: skip


@dataclass(frozen=True)
class OnnxRuntimeQnn(OnnxRuntime):
    chip: str | None = None  # By default it is the one that is there, and on the emulator DEFAULT_CHIP.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chip is not None and str(self.chip).upper() not in _SOC_MODELS:
            raise InputError(
                f"chip={self.chip} is unknown. Use one of {', '.join(_SOC_MODELS)}, or give QNN's number for it: "
                "provider_options={'soc_model': 57}."
            )
        if self.chip and "soc_model" in (self.provider_options or {}):
            raise InputError("chip= sets the provider option soc_model. Give only one of the two.")

    @property
    def engine_info(self) -> EngineInfo:
        info = super().engine_info
        return dataclasses.replace(
            info,
            issue_form=FORMS["onnxruntime-qnn"],
            packages=(*info.packages, WHEEL),
            device="cpu" if self._is_emulated else info.device,
            dynamic_shapes=False,  # QNN leaves every node with an open size to the CPU.
        )

    def describe(self) -> Mapping[str, str]:
        if not find_spec("onnxruntime"):
            installed_version("onnxruntime", _NAME, "qnn")
        facts = {"engine": f"ONNX Runtime {self.version()}, {PROVIDER}", "device": f"the device of {PROVIDER}"}
        import onnxruntime

        if find_spec("onnxruntime_qnn") or PROVIDER not in onnxruntime.get_available_providers():
            facts["QNN"] = qnn_version(_NAME)
        if not self._is_emulated:
            return facts
        number = self._settings["soc_model"]
        chip = next((name for name, own in _SOC_MODELS.items() if str(own) == number), f"SoC {number}")
        return {**facts, **emulator_facts(chip)}

    def start(self, onnx_model: Path | bytes, options: SessionOptions) -> InferenceSession:
        import onnxruntime

        settings, providers = self._settings, None
        if find_spec("onnxruntime_qnn"):
            import onnxruntime_qnn

            if PROVIDER not in onnxruntime.get_available_providers():
                onnxruntime.register_execution_provider_library(PROVIDER, onnxruntime_qnn.get_library_path())
            devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER]
            options.add_provider_for_devices(devices[:1], settings)
        else:
            # Before version 2, the provider was part of Qualcomm's own build of ONNX Runtime.
            providers = [(PROVIDER, settings)]
        session = onnxruntime.InferenceSession(onnx_model, options, providers, enable_fallback=False)
        if PROVIDER not in session.get_providers():
            raise UnavailableError("ONNX Runtime could not start QNN, and took the CPU. Install onnxruntime-qnn.")
        return session

    def workarounds(self, ops: Sequence[str]) -> Sequence[tuple[str, str]]:
        """The provider has no option that leaves a node out, and it fails on ONNX Runtime's layer assignments."""
        found = dict([*super().workarounds(ops), *rewrite_workarounds(self, ops), *split_workarounds(self, ops)])
        return list(found.items())

    def phases(self) -> Sequence[LoweringPhase]:
        own = LoweringPhase("the QNN provider", "onnxruntime/onnxruntime-qnn", OnnxRuntimeQnn, vars(self))
        return [*OnnxRuntime().phases(), own]

    @property
    def _is_emulated(self) -> bool:
        return is_emulated() and is_on_qualcomms_npu(self.provider_options or {})

    @property
    def _settings(self) -> dict[str, str]:
        settings = {name: str(value) for name, value in (self.provider_options or {}).items()}
        if "backend_path" not in settings:
            settings.setdefault("backend_type", "htp")
        # With no chip the emulator takes reference kernels in fp32, which no NPU has.
        if self.chip or self._is_emulated:
            settings.setdefault("soc_model", str(_SOC_MODELS[(self.chip or DEFAULT_CHIP).upper()]))
        return settings
