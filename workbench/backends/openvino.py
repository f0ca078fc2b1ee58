"""Intel's OpenVINO, through its own converter for exported programs."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import nn

from workbench.backends.converted import ConvertedProgram, refuse_float64
from workbench.backends.protocol import (
    ONE_THREAD,
    WARM_UP,
    EngineInfo,
    LoweringPhase,
    Program,
    Switch,
    Tensors,
    check_switch,
)
from workbench.backends.pytorch.exported import export, export_phases, installed_version
from workbench.backends.quantizers import OpenVinoInt8
from workbench.backends.recipes.printer import print_recipe
from workbench.backends.recipes.rewrites import rewrite_workarounds, split_workarounds
from workbench.results.errors import InputError, UnavailableError
from workbench.results.issue_forms import FORMS

if TYPE_CHECKING:
    from openvino import CompiledModel, Model, Tensor

PROJECT = "openvinotoolkit/openvino"
NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1"}  # It reports each import, and ignores DO_NOT_TRACK.
_HINT = "INFERENCE_PRECISION_HINT"
_PRECISIONS = {"f32": None, "f16": "float16", "bf16": "bfloat16"}
_NOT_OPERATORS = ("Parameter", "Constant", "Result")


@dataclass(frozen=True)
class OpenVino:
    device: str = "CPU"
    precision: str | None = None  # By default the device chooses: bf16 on a recent Xeon, f16 on a GPU or an ARM CPU.
    static: bool = False  # The converter leaves sizes open unless it is told them.
    traced: bool = False  # Convert a TorchScript trace, which has other rules than an exported program.

    quantizers: ClassVar = {"int8": OpenVinoInt8()}
    build_imports: ClassVar = (
        "torch._dynamo",
        "openvino",
        "openvino.frontend.pytorch.fx_decoder",
        f"{WARM_UP}.decompositions",
    )

    def __post_init__(self) -> None:
        check_switch("static", self.static)
        check_switch("traced", self.traced)
        if self.precision not in (None, *_PRECISIONS):
            raise InputError(f"precision={self.precision} is unknown. Use one of: {', '.join(_PRECISIONS)}.")

    @property
    def engine_info(self) -> EngineInfo:
        return EngineInfo(
            FORMS["openvino"],
            packages=("openvino",),
            variables=("OV_*", "ONEDNN_*"),
            device="cpu" if self._device == "CPU" else None,
            dynamic_shapes=not (self.static or self.traced),
            no_telemetry=NO_TELEMETRY,
            safe_options=("device", "precision", "static", "traced"),
            built_against_torch=False,
        )

    @property
    def build_settings(self) -> Mapping[str, object]:
        return {"static": self.static, "traced": self.traced}

    def describe(self) -> Mapping[str, str]:
        version = installed_version("openvino", "openvino", extra="openvino")
        os.environ.update(NO_TELEMETRY)
        import openvino
        from openvino import opset13

        core = openvino.Core()
        # AUTO and HETERO are left out, since they move a model to the CPU without a word.
        if self._device != "CPU" and {self._device, f"{self._device}.0"}.isdisjoint(core.available_devices):
            raise UnavailableError(
                f"OpenVINO finds no device {self.device}; it has {', '.join(core.available_devices)}. "
                "Name one of those, or install the device's driver."
            )
        # The hint is only a wish, so a compiled model is asked what came of it.
        x = opset13.parameter([1], openvino.Type.f32)
        compiled = core.compile_model(openvino.Model([opset13.relu(x)], [x]), self._device, self._config)
        precision = compiled.get_property(_HINT).get_type_name()
        device = core.get_property(self._device, "FULL_DEVICE_NAME").strip()
        if self.precision not in (None, precision):
            raise UnavailableError(f"{device} cannot compute in {self.precision}, and would take {precision} instead.")
        return {"engine": f"OpenVINO {version}, {self._device} plugin", "device": device, _HINT: precision}

    def narrows_to(self, facts: Mapping[str, str]) -> tuple[str | None, str]:
        setting = f"{_HINT}={facts[_HINT]}"
        return _PRECISIONS.get(facts[_HINT]), setting if self.precision else f"its default {setting}"

    def load(self, model: nn.Module, inputs: Tensors) -> Program:
        """`build` and `open` in one, as a script does it."""
        import openvino

        converted = self._convert(model, inputs)
        compiled = openvino.compile_model(converted, self._device, self._config)
        return _caller(compiled)

    def build(self, model: nn.Module, inputs: Tensors, folder: Path) -> None:
        import openvino

        refuse_float64(inputs, "OpenVINO")
        openvino.save_model(self._convert(model, inputs), folder / "model.xml", compress_to_fp16=False)

    def _convert(self, model: nn.Module, inputs: Tensors) -> Model:
        import openvino

        if self.traced:
            converted = openvino.convert_model(model, example_input=inputs)
        else:
            program = export(model, inputs)
            converted = openvino.convert_model(program)
        if self.static:
            converted.reshape({index: list(x.shape) for index, x in enumerate(inputs)})
        return converted

    def open(self, folder: Path) -> Program:
        import openvino

        core = openvino.Core()
        model = core.read_model(folder / "model.xml")
        threads = {"INFERENCE_NUM_THREADS": torch.get_num_threads()} if self._device == "CPU" else {}
        compiled = core.compile_model(model, self._device, {**self._config, **threads})
        names = (node.get_type_name() for node in model.get_ordered_ops())
        return ConvertedProgram(_caller(compiled), (name for name in names if name not in _NOT_OPERATORS))

    def recipe(self) -> str:
        return print_recipe(self.load)

    def workarounds(self, ops: Sequence[str]) -> Sequence[tuple[str, str]]:
        others = {
            "Give the converted model fixed sizes": dataclasses.replace(self, static=True),
            "Convert a trace in place of an exported program": dataclasses.replace(self, traced=True),
        }
        settings = [(title, other.recipe()) for title, other in others.items() if other != self]
        return [*settings, *rewrite_workarounds(self, ops), *split_workarounds(self, ops)]

    def phases(self) -> Sequence[LoweringPhase]:
        form = self.build_settings
        phases = [
            *export_phases()[: not self.traced],
            LoweringPhase("OpenVINO's converter", PROJECT, OpenVinoEvaluator, form, "exporter"),
        ]
        if self._device != "CPU":
            phases.append(LoweringPhase("OpenVINO's CPU plugin", PROJECT, OpenVino, {**form, "precision": "f32"}))
        return [*phases, LoweringPhase(f"OpenVINO's {self._device} plugin", PROJECT, OpenVino, vars(self))]

    def switches(self, facts: Mapping[str, str]) -> Sequence[Switch]:
        found = []
        if self._device == "CPU":
            found.append(dataclasses.replace(ONE_THREAD, code='config["INFERENCE_NUM_THREADS"] = 1'))
        if facts[_HINT] != "f32":
            code = f'config["{_HINT}"] = "f32"  # for compile_model'
            found.append(Switch("precision", f"setting {_HINT} to f32", {"precision": "f32"}, code=code))
        return found

    @property
    def _device(self) -> str:
        return str(self.device).upper()

    @property
    def _config(self) -> dict[str, str]:
        return {_HINT: self.precision} if self.precision else {}


class OpenVinoEvaluator(OpenVino):
    """The converted graph on OpenVINO's reference kernels. It tells the converter's faults from a plugin's.

    The wheel has none for a few operators, convolutions and average pools among them, and then this cannot run.
    """

    def open(self, folder: Path) -> Program:
        import openvino

        model = openvino.Core().read_model(folder / "model.xml")

        def run(*inputs: torch.Tensor) -> Tensors:
            outputs = [openvino.Tensor(output.element_type, [0]) for output in model.outputs]
            try:
                model.evaluate(outputs, [_to_openvino(x) for x in inputs])
            except RuntimeError:
                raise UnavailableError("OpenVINO has no reference kernel for one of these operators.") from None
            return tuple(map(_to_torch, outputs))

        return run


def _caller(compiled: CompiledModel) -> Program:
    request = compiled.create_infer_request()

    def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
        request.infer([_to_openvino(x) for x in inputs])
        return [_to_torch(y) for y in request.output_tensors]

    return run


def _to_openvino(x: torch.Tensor) -> Tensor:
    import openvino

    if x.dtype != torch.bfloat16:
        return openvino.Tensor(x.numpy().copy())
    # NumPy has no bfloat16, so its bits travel as another type.
    return openvino.Tensor(x.view(torch.float16).numpy().copy(), list(x.shape), openvino.Type.bf16)


def _to_torch(y: Tensor) -> torch.Tensor:
    values = torch.from_numpy(y.data.copy())
    return values.view(torch.bfloat16) if y.element_type.get_type_name() == "bf16" else values
