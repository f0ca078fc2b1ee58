"""OpenVINO's plugins. A model goes through its own converter for exported programs."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import nn

from workbench.backends.converted import STATE_IS_RESET, ArrayProgram, ConvertedProgram, refuse_float64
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
from workbench.formats.onnx.format import ONNX
from workbench.formats.openvino.format import IR
from workbench.formats.registry import copy_file, file_in, format_of, read_file
from workbench.results.errors import InputError, UnavailableError
from workbench.results.issue_forms import FORMS

if TYPE_CHECKING:
    from openvino import CompiledModel, Model, Tensor

PROJECT = "openvinotoolkit/openvino"
NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1"}  # It reports each import, and ignores DO_NOT_TRACK.
HINT = "INFERENCE_PRECISION_HINT"
_PRECISIONS = {"f32": None, "f16": "float16", "bf16": "bfloat16"}
# By default a plugin may quantize the activations of a product whose weights are integers, and an attention's cache.
_QUANTIZING = ("DYNAMIC_QUANTIZATION_GROUP_SIZE", "KV_CACHE_PRECISION")
_IN_F32 = Switch(
    "precision", f"setting {HINT} to f32", {"precision": "f32"}, code=f'config["{HINT}"] = "f32"  # for compile_model'
)
_NOT_OPERATORS = ("Parameter", "Constant", "Result")


@dataclass(frozen=True)
class OpenVino:
    device: str = "CPU"
    precision: str | None = None  # By default the device chooses: bf16 on a recent Xeon, f16 on a GPU or an ARM CPU.
    static: bool = False  # The converter leaves sizes open unless it is told them.
    traced: bool = False  # Convert a TorchScript trace, which has other rules than an exported program.
    dynamic_quantization: bool = True
    kernels: str = "plugin"  # Those of "reference" have a class of their own.

    file_formats: ClassVar = (IR, ONNX)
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
        check_switch("dynamic_quantization", self.dynamic_quantization)
        if self.kernels != "plugin":
            raise InputError(f"kernels={self.kernels} is unknown. Use plugin or reference.")
        if self.precision not in (None, *_PRECISIONS):
            raise InputError(f"precision={self.precision} is unknown. Use one of: {', '.join(_PRECISIONS)}.")

    @property
    def engine_info(self) -> EngineInfo:
        return EngineInfo(
            FORMS["openvino"],
            packages=("openvino",),
            variables=("OV_*", "ONEDNN_*"),
            device="cpu" if self._device == "CPU" else None,
            dynamic_shapes=not (self._is_static or self.traced),
            dynamic_files=True,
            no_telemetry=NO_TELEMETRY,
            safe_options=("device", "precision", "static", "traced", "dynamic_quantization", "kernels"),
            built_against_torch=False,
        )

    @property
    def build_settings(self) -> Mapping[str, object]:
        return {"static": self._is_static, "traced": self.traced}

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
        precision = compiled.get_property(HINT).get_type_name()
        device = core.get_property(self._device, "FULL_DEVICE_NAME").strip()
        if self.precision not in (None, precision):
            raise UnavailableError(f"{device} cannot compute in {self.precision}, and would take {precision} instead.")
        facts = {"engine": f"OpenVINO {version}, {self._device} plugin", "device": device, HINT: precision}
        for name in set(_QUANTIZING) & set(compiled.get_property("SUPPORTED_PROPERTIES")):
            value = compiled.get_property(name)
            facts[name] = value.get_type_name() if isinstance(value, openvino.Type) else str(value)
        return dict(sorted(facts.items()))

    def options_in_force(self, facts: Mapping[str, str]) -> Mapping[str, object]:
        return {"device": self._device, "precision": facts[HINT]}

    def narrows_to(self, facts: Mapping[str, str]) -> tuple[str | None, str]:
        setting = f"{HINT}={facts[HINT]}"
        return _PRECISIONS.get(facts[HINT]), setting if self.precision else f"its default {setting}"

    def load(self, model: nn.Module, inputs: Tensors) -> Program:
        """`build` and `open` in one, as a script does it."""
        converted = self._convert(model, inputs)
        return self._start(converted)

    def load_file(self, file: Path | bytes) -> Program:
        import openvino

        converted = openvino.Core().read_model(file)
        return self._start(converted)

    def _start(self, converted: Model) -> Program:
        import openvino

        compiled = openvino.compile_model(converted, self._device, self._config)
        return _caller(compiled)

    def open_file(self, file: Path | bytes) -> ArrayProgram:
        import openvino

        compiled = openvino.compile_model(openvino.Core().read_model(file), self._device, self._config)
        return lambda *arrays: list(compiled(arrays).to_tuple())

    def adopt(self, path: Path, folder: Path) -> None:
        file = read_file(path, format_of(path) or IR)
        copy_file(file, file_in(folder, file.format), link=True)

    def build(self, model: nn.Module, inputs: Tensors, folder: Path) -> None:
        import openvino

        refuse_float64(inputs, "OpenVINO")
        converted = self._convert(model, inputs)
        if len(converted.inputs) < len(inputs):  # The converter takes an unused first input for `self`, and drops it.
            unused = openvino.opset13.parameter([-1] * inputs[0].dim(), _to_openvino(inputs[0]).element_type)
            converted = openvino.Model(converted.get_results(), [unused, *converted.get_parameters()])
        openvino.save_model(converted, file_in(folder, IR), compress_to_fp16=False)

    def _convert(self, model: nn.Module, inputs: Tensors) -> Model:
        import openvino

        if self.traced:
            converted = openvino.convert_model(model, example_input=inputs)
        else:
            program = export(model, inputs)
            converted = openvino.convert_model(program)
        if self._is_static:
            converted.reshape({index: list(x.shape) for index, x in enumerate(inputs)})
        return converted

    def open(self, folder: Path) -> Program:
        import openvino

        model = read_model(folder)
        threads = {"INFERENCE_NUM_THREADS": torch.get_num_threads()} if self._device == "CPU" else {}
        keeps_state = bool(model.get_sinks())

        @functools.cache
        def compiled_for(*shapes: torch.Size) -> Program:
            if shapes:
                model.reshape(dict(enumerate(map(list, shapes))))
            compiled = openvino.compile_model(model, self._device, {**self._config, **threads})
            return _caller(compiled, keeps_state=keeps_state)

        def run_with_fixed_sizes(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
            return compiled_for(*(x.shape for x in inputs))(*inputs)

        run = run_with_fixed_sizes if self._is_static and model.is_dynamic() else compiled_for()
        not_checked = [STATE_IS_RESET] if keeps_state else []
        return ConvertedProgram(run, lambda: (operators_of(model), Counter()), not_checked=not_checked)

    def recipe(self) -> str:
        return print_recipe(self.load)

    def workarounds(self, ops: Sequence[str]) -> Sequence[tuple[str, str]]:
        others = {
            "Give the converted model fixed sizes": dataclasses.replace(self, static=True),
            "Convert a trace in place of an exported program": dataclasses.replace(self, traced=True),
        }
        settings = [(title, other.recipe()) for title, other in others.items() if other != self]
        return [*settings, *rewrite_workarounds(self, ops), *split_workarounds(self, ops)]

    def node_switches(self, names: Sequence[str]) -> Sequence[Switch]:
        found = []
        if self.precision != "f32" and not self._device.startswith("NPU"):
            found.append(_IN_F32)
        if not self._is_static:
            code = "model.reshape([list(x.shape) for x in inputs])  # before compile_model"
            found.append(Switch("optimizer", "giving the model fixed sizes", {"static": True}, code=code))
        if self._device != "CPU":
            code = 'compiled = core.compile_model(model, "CPU")'
            found.append(Switch("optimizer", "taking the CPU plugin", {"device": "CPU", "precision": None}, code=code))
        return found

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
        if facts[HINT] != "f32":
            found.append(_IN_F32)
        return found

    @property
    def _device(self) -> str:
        return str(self.device).upper()

    @property
    def _is_static(self) -> bool:
        return self.static or self._device.startswith("NPU")  # That plugin takes no open sizes.

    @property
    def _config(self) -> dict[str, str]:
        config = {HINT: self.precision} if self.precision else {}
        if not self.dynamic_quantization and not self._device.startswith("NPU"):
            config |= dict(zip(_QUANTIZING, ("0", "f32" if self._device == "CPU" else "f16"), strict=True))
        return config


class OpenVinoEvaluator(OpenVino):
    """The converted graph on OpenVINO's reference kernels. It tells the converter's faults from a plugin's.

    The wheel has none for a few operators, convolutions and average pools among them, and then this cannot run.
    """

    def open(self, folder: Path) -> Program:
        import openvino

        model = read_model(folder)

        def run(*inputs: torch.Tensor) -> Tensors:
            outputs = [openvino.Tensor(output.element_type, [0]) for output in model.outputs]
            try:
                model.evaluate(outputs, [_to_openvino(x) for x in inputs])
            except RuntimeError:
                raise UnavailableError("OpenVINO has no reference kernel for one of these operators.") from None
            return tuple(map(_to_torch, outputs))

        return run


def read_model(folder: Path) -> Model:
    import openvino

    return openvino.Core().read_model(next(path for each in (IR, ONNX) if (path := file_in(folder, each)).exists()))


def operators_of(model: Model) -> Counter[str]:
    return Counter(name for node in model.get_ordered_ops() if (name := node.get_type_name()) not in _NOT_OPERATORS)


def _caller(compiled: CompiledModel, *, keeps_state: bool = False) -> Program:
    request = compiled.create_infer_request()

    def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
        if keeps_state:
            request.reset_state()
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
