"""An IR as its own nodes, which writes it again with some tapped, pinned or cut out."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from workbench.formats.arrays import is_float
from workbench.formats.graph import FileGraph, FileNode, Value
from workbench.formats.openvino.evaluator import IrEvaluator
from workbench.formats.openvino.reading import IrModel, dtype_named, is_quantized, numbers, settings_of
from workbench.formats.openvino.script import make_file_source
from workbench.formats.operations import OperatorKinds, lowest_bits, nodes_of, operations_of, save_beside

_KINDS = OperatorKinds(
    reads_only_shapes=("ShapeOf",),
    moves_values=("Convert", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Slice", "StridedSlice", "Broadcast"),
    jumps=(
        "Floor", "Ceiling", "Round", "Sign", "Mod", "FloorMod", "TopK", "NonZero", "FakeConvert",
        "Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual",
        "NonMaxSuppression", "MulticlassNms", "MatrixNms", "DetectionOutput", "Proposal",
    ),
    is_product=(
        "Convolution", "GroupConvolution", "ConvolutionBackpropData", "GroupConvolutionBackpropData", "MatMul",
    ),
    reads_settings=("Interpolate", "OneHot", "FakeQuantize"),
)  # fmt: skip
_ALIGNMENT = 16


class IrGraph(FileGraph):
    def __init__(self, path: Path, model: IrModel) -> None:
        self._model = model
        weights = {name: tuple(numbers(settings_of(layer)["shape"])) for name, layer in model.constants.items()}
        outputs = [name for name, _ in model.results]
        nodes = [self._completed(node) for node in nodes_of(model.operations, weights, outputs, _KINDS)]
        super().__init__(path, nodes, list(model.parameters), outputs, weights)
        self.evaluators = (IrEvaluator(model),)

    def weight(self, name: str) -> np.ndarray:
        """One of fewer than 8 bits comes as its bytes, and one in bfloat16 as fp32."""
        settings = settings_of(self._model.constants[name])
        data, dtype = self._bytes(settings), dtype_named(settings["element_type"])
        shape = self.weights[name]
        if dtype == "bfloat16":
            return (
                (np.frombuffer(data, np.uint16, int(np.prod(shape))).astype(np.uint32) << 16).view("f4").reshape(shape)
            )
        if is_packed(settings):
            return np.frombuffer(data, np.uint8)
        return np.frombuffer(data, dtype, int(np.prod(shape))).reshape(shape)

    def write(self, nodes: Sequence[FileNode], fed: Mapping[str, Value], outputs: Sequence[str]) -> Path:
        # The file's own inputs keep their open sizes, on which the plugin's choice of kernels depends.
        layers = {name: copy.deepcopy(self._model.parameters.get(name)) for name in fed}
        sources = {name: _source("Parameter", fed[name]) if own is None else own for name, own in layers.items()}
        content = ElementTree.tostring(self._net(nodes, sources, outputs))
        weights = self.path.with_suffix(".bin")
        return save_beside(self.path, content, weights if weights.exists() else None)

    def write_part(self, nodes: Sequence[FileNode], given: Mapping[str, Value], outputs: Sequence[str]) -> Path:
        sources, held = {}, {}
        for name, value in given.items():
            own = self._model.constants.get(name)
            if own is not None and is_packed(settings_of(own)):
                sources[name] = copy.deepcopy(own)
            else:
                # A reference hands a weight back in fp32, whatever the file stores.
                if own is not None and is_float(value) and settings_of(own)["element_type"] == "f16":
                    value = value.astype(np.float16) if self._is_widened_first(name, nodes) else value
                sources[name] = _source("Parameter" if name in self.varying else "Const", value)
            held[sources[name]] = value
        net, weights = self._net(nodes, sources, outputs), bytearray()
        for layer in net.iter("layer"):  # A loop's body has constants too.
            if layer.get("type") == "Const":
                settings = settings_of(layer)
                data = held[layer].tobytes() if layer in held else self._bytes(settings)
                settings.update(offset=str(len(weights)), size=str(len(data)))
                weights += data + bytes(-len(data) % _ALIGNMENT)
        return save_beside(self.path, ElementTree.tostring(net), bytes(weights))

    def script(self, nodes: Sequence[FileNode], names: Mapping[str, str]) -> str:
        packed = {
            name: settings_of(layer)
            for name, layer in self._model.constants.items()
            if name in names and is_packed(settings_of(layer))
        }
        return make_file_source(nodes, names, packed)

    def index_limits(self, node: FileNode) -> Mapping[str, int]:
        inputs = node.parsed[-1].inputs
        if node.op != "Gather" or len(inputs) != 3 or inputs[0] in self.varying or inputs[2] not in self.weights:
            return {}
        shape = [(dim.text or "").strip() for dim in self._model.ports[inputs[0]].iterfind("dim")]
        axis = next(iter(self.weight(inputs[2]).reshape(-1).tolist()), 0)
        if not isinstance(axis, int) or not -len(shape) <= axis < len(shape) or not shape[axis].isdecimal():
            return {}
        return {inputs[1]: int(shape[axis])}

    def quantized_weights(self) -> Mapping[str, int]:
        types = {name: settings_of(layer)["element_type"] for name, layer in self._model.constants.items()}
        masks = {}
        for node in self.nodes:
            if levels := [name for name in node.inputs if name in types and is_quantized(types[name])]:
                name = max(levels, key=lambda name: math.prod(self.weights[name]))  # The others are zero points.
                masks[name] = lowest_bits(types[name])
        return masks

    def _completed(self, node: FileNode) -> FileNode:
        # The converter of traces notes the torch operator in a layer's name.
        operator = node.name.partition("/aten::")[2].partition("/")[0]
        is_cast = node.op == "Convert" and "float" not in self._dtype(node.outputs[0])
        exported_from = f"aten.{operator}" if operator.isidentifier() else ""
        # A plugin quantizes the floats that meet a compressed weight, and rounds before or after a FakeQuantize.
        stored = (settings_of(self._model.constants[name]) for name in node.inputs if name in self._model.constants)
        is_compressed = node.op == "MatMul" and any(is_quantized(each["element_type"]) for each in stored)
        return dataclasses.replace(
            node,
            exported_from=exported_from,
            jumps=node.jumps or is_cast,
            may_quantize_operand=is_compressed or node.op == "FakeQuantize",
            has_fixed_range=node.op.startswith("Fake"),
        )

    def _dtype(self, name: str) -> str:
        return dtype_named(self._model.ports[name].get("precision", ""))

    def _is_widened_first(self, name: str, nodes: Sequence[FileNode]) -> bool:
        """Whether only operations that prepare a weight read it, so that it need not have the type of the inputs."""
        return all(name not in node.parsed[-1].inputs for node in nodes)

    def _bytes(self, constant: Mapping[str, str]) -> bytes:
        if not int(constant["size"]):
            return b""
        with self.path.with_suffix(".bin").open("rb") as stream:
            stream.seek(int(constant["offset"]))
            return stream.read(int(constant["size"]))

    def _net(self, nodes: Sequence[FileNode], sources: Mapping[str, Element], outputs: Sequence[str]) -> Element:
        """`sources` are layers that give these values in place of the file's own."""
        net = Element("net", name="part", version="11")
        layers, edges = SubElement(net, "layers"), SubElement(net, "edges")
        made: dict[str, tuple[str, str]] = {}  # the layer and the port

        def add(layer: Element, inputs: Sequence[str], results: Sequence[str]) -> None:
            for name in inputs:
                if name not in made:
                    add(copy.deepcopy(self._model.constants[name]), (), [name])
            number = str(len(layers))
            layer.attrib.update(id=number, name=f"layer{number}")
            layer.attrib.pop("output_names", None)
            layers.append(layer)
            for name, port in zip(inputs, layer.iterfind("input/port"), strict=True):
                ends = ("from-layer", "from-port", "to-layer", "to-port")
                SubElement(edges, "edge", dict(zip(ends, (*made[name], number, port.attrib["id"]), strict=True)))
            for name, port in zip(results, layer.iterfind("output/port"), strict=True):
                made[name] = number, port.attrib["id"]

        for name, layer in sources.items():
            add(layer, (), [name])
        for operation in operations_of(nodes):
            add(copy.deepcopy(operation.parsed), operation.inputs, operation.outputs)
        for name in outputs:
            result = Element("layer", type="Result", version="opset1")
            SubElement(SubElement(result, "input"), "port", id="0")
            add(result, [name], ())
        return net


def is_packed(constant: Mapping[str, str]) -> bool:
    """Whether NumPy has no type for it, as for 4 bits. bfloat16 is widened instead."""
    dtype = dtype_named(constant["element_type"])
    return dtype not in ("bool", "bfloat16") and not (dtype.endswith(("8", "16", "32", "64")) and hasattr(np, dtype))


def _source(kind: str, value: np.ndarray) -> Element:
    layer = Element("layer", type=kind, version="opset1")
    element_type = {"bool": "boolean", "bfloat16": "bf16"}.get(value.dtype.name)
    element_type = element_type or f"{value.dtype.kind}{8 * value.itemsize}"
    SubElement(layer, "data", element_type=element_type, shape=",".join(map(str, value.shape)))
    SubElement(SubElement(layer, "output"), "port", id="0", precision="UNSPECIFIED")
    return layer
