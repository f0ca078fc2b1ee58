"""A model on OpenVINO's reference kernels, one operator after another and with no transformation.

The wheel has none for convolutions, and that for matrix products is slow, so NumPy computes those. The CPU plugin
computes any other that is missing, and the program says that it fell back.
"""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from workbench.backends.converted import ArrayProgram, ConvertedProgram, on_tensors
from workbench.backends.openvino.runtime import NO_TELEMETRY, OpenVino, operators_of, read_model
from workbench.backends.protocol import EngineInfo, LoweringPhase, Program, Switch
from workbench.backends.pytorch.eager import processor_name
from workbench.backends.pytorch.exported import installed_version
from workbench.formats.openvino.evaluator import ZERO_LEVEL
from workbench.results.errors import InputError

if TYPE_CHECKING:
    from openvino import Model, Node, Tensor


@dataclass(frozen=True)
class OpenVinoReference(OpenVino):
    kernels: str = "reference"

    def __post_init__(self) -> None:
        if self._device != "CPU" or self.precision or self.static:
            raise InputError("kernels=reference runs the model as it is, with no device. Leave out the other options.")

    @property
    def engine_info(self) -> EngineInfo:
        return dataclasses.replace(super().engine_info, refusals=None)

    def describe(self) -> Mapping[str, str]:
        version = installed_version("openvino", "openvino", extra="openvino")
        os.environ.update(NO_TELEMETRY)
        return {"engine": f"OpenVINO {version}, reference kernels", "device": processor_name()}

    def narrows_to(self, facts: Mapping[str, str]) -> tuple[str | None, str]:
        return None, ""

    def options_in_force(self, facts: Mapping[str, str]) -> Mapping[str, object]:
        return {}

    def _start(self, converted: Model) -> Program:
        return on_tensors(lambda *arrays: _evaluate(converted, arrays, []))

    def open_file(self, file: Path | bytes) -> ArrayProgram:
        import openvino

        model = openvino.Core().read_model(file)
        return lambda *arrays: _evaluate(model, arrays, [])

    def open(self, folder: Path) -> Program:
        model = read_model(folder)
        on_the_plugin: list[str] = []

        def placement() -> tuple[Counter[str], Counter[str]]:
            return operators_of(model) - Counter(on_the_plugin), Counter(on_the_plugin)

        return ConvertedProgram(on_tensors(lambda *arrays: _evaluate(model, arrays, on_the_plugin)), placement)

    def phases(self) -> Sequence[LoweringPhase]:
        *earlier, last = super().phases()
        return [*earlier, dataclasses.replace(last, label="OpenVINO's reference kernels", backend=OpenVinoReference)]

    def switches(self, facts: Mapping[str, str]) -> Sequence[Switch]:
        return []

    def node_switches(self, names: Sequence[str]) -> Sequence[Switch]:
        return []


def _evaluate(model: Model, arrays: Sequence[np.ndarray], on_the_plugin: list[str]) -> list[np.ndarray]:
    import openvino

    model = model.clone()
    model.reshape({index: list(x.shape) for index, x in enumerate(arrays)})
    _widen_weights(model)
    values = {port: openvino.Tensor(np.array(x, order="C")) for port, x in zip(model.inputs, arrays, strict=True)}
    on_the_plugin.clear()
    for node in model.get_ordered_ops():
        if node.output(0) not in values:
            results = _compute(node, [values[port] for port in node.input_values()], on_the_plugin)
            values.update(zip(node.outputs(), results, strict=True))
    return [values[port].data.copy() for port in model.outputs]


def _widen_weights(model: Model) -> None:
    """A file may dequantize its weights in fp16, and then compute in fp32. Plugins do both in fp32."""
    import openvino

    half = [node for node in model.get_ordered_ops() if node.get_output_element_type(0) == openvino.Type.f16]
    varying = set(model.inputs)
    for node in model.get_ordered_ops():
        if not varying.isdisjoint(node.input_values()):
            varying.update(node.outputs())
    if varying.isdisjoint(node.output(0) for node in half):
        for node in half:
            if node.get_type_name() in ("Constant", "Convert"):
                source = node.input_value(0) if node.get_input_size() else node.output(0)
                readers = node.output(0).get_target_inputs()
                wide = openvino.opset13.convert(source, openvino.Type.f32).output(0)
                for reader in readers:
                    reader.replace_source_output(wide)
        model.validate_nodes_and_infer_types()


def _compute(node: Node, given: list[Tensor], on_the_plugin: list[str]) -> list[Tensor]:
    import openvino

    kind, settings = node.get_type_name(), node.get_attributes()
    if kind in ("ReadValue", "Assign"):  # Every call starts from the initial state, which is zeros unless it is given.
        if given:
            return given[:1]
        return [openvino.Tensor(np.zeros(node.output(0).shape, node.output(0).element_type.to_dtype()))]
    if kind in ("MatMul", "Convolution", "GroupConvolution"):
        a, b = given[0].data, given[1].data
        if kind != "MatMul":
            return [openvino.Tensor(np.array(_convolve(a, b, settings), order="C"))]
        if a.ndim > 1 and settings["transpose_a"]:
            a = a.swapaxes(-1, -2)
        if b.ndim > 1 and settings["transpose_b"]:
            b = b.swapaxes(-1, -2)
        return [openvino.Tensor(np.array(a @ b, order="C"))]
    # Some kernels write into their outputs without sizing them.
    is_sized = all(port.partial_shape.is_static for port in node.outputs())
    if is_sized:
        results = openvino.TensorVector([openvino.Tensor(port.element_type, port.shape) for port in node.outputs()])
        if node.evaluate(results, openvino.TensorVector(given)):
            if kind == "FakeQuantize":  # Its bounds are rounded, which leaves the level that stands for 0 a little off.
                y = results[0].data
                y[np.abs(y) < ZERO_LEVEL * np.abs(given[4].data - given[3].data)] = 0
            return list(results)
    on_the_plugin.append(kind)
    node.set_arguments([openvino.op.Constant(tensor).output(0) for tensor in given])
    node.validate_and_infer_types()
    request = openvino.compile_model(openvino.Model(node.outputs(), []), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return [openvino.Tensor(y) for y in request([]).to_tuple()]


def _convolve(x: np.ndarray, weight: np.ndarray, settings: Mapping[str, list[int]]) -> np.ndarray:
    if weight.ndim == x.ndim:
        weight = weight[None]  # one group
    groups, filters, channels, *kernel = weight.shape
    x = np.pad(x, [(0, 0), (0, 0), *zip(settings["pads_begin"], settings["pads_end"], strict=True)])
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, settings["dilations"], strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, tuple(range(2, x.ndim)))
    steps = (1, 1, *settings["strides"], *settings["dilations"])
    windows = windows[tuple(slice(None, None, step) for step in steps)]
    sizes = windows.shape[2 : x.ndim]
    columns = np.moveaxis(windows, range(2, x.ndim), range(-len(sizes), 0))
    columns = columns.reshape(len(x), groups, channels * np.prod(kernel), -1)
    return (weight.reshape(groups, filters, -1) @ columns).reshape(len(x), groups * filters, *sizes)
