"""ncnn's files as their own nodes, which are written again with some tapped, pinned or cut out."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from workbench.formats.graph import FileGraph, FileNode, Value
from workbench.formats.ncnn.layers import Layer, stored_by
from workbench.formats.ncnn.reading import MAGIC, OLD_ARRAY, TAGS, NcnnModel, Span, bytes_of
from workbench.formats.operations import Operation, OperatorKinds, nodes_of, operations_of, save_beside
from workbench.formats.protocol import ModelFile

MOVES_VALUES = ("Reshape", "Flatten", "Crop", "ExpandDims", "Squeeze", "Permute", "Noop")
_KINDS = OperatorKinds(
    moves_values=MOVES_VALUES,
    jumps=("ArgMax", "Threshold", "Shrink", "Proposal", "DetectionOutput",
           "YoloDetectionOutput", "Yolov3DetectionOutput"),
    is_product=(
        "InnerProduct", "Gemm", "MatMul",
        *map("".join, itertools.product(("Convolution", "Deconvolution"), ("", "DepthWise"), ("", "1D", "3D"))),
    ),
)  # fmt: skip
ON_THE_CPU = 16  # as a layer's setting 31, which turns features off
_UNIT_SCALE = np.ones(1, np.float32).tobytes()
_SHAPE_HINTS = (30, OLD_ARRAY - 30)  # They hold for the file's own inputs only.
_MAKE_FILE = """import tempfile
from pathlib import Path

def make_file(inputs, constants):
    lines = [{lines},]
    weights = {start}
    for name, tag in {tags!r}:
        x = constants[name].tobytes()
        weights += bytes.fromhex(tag) + x + bytes(-len(x) % 4)
    path = Path(tempfile.mkdtemp(), "model.param")
    path.write_text("\\n".join(lines) + "\\n")
    path.with_suffix(".bin").write_bytes(weights)
    return path
"""


class NcnnGraph(FileGraph):
    """Every value has a batch in front. Split is no node: it only lets several layers read one blob."""

    def __init__(self, path: Path, model: NcnnModel) -> None:
        assert model.spans is not None
        self._spans: dict[str, Span] = {}
        self._codes: set[str] = set()  # the values that pass between layers in int8. ncnn returns them as floats.
        same: dict[str, str] = {}
        operations = []
        for number, (layer, spans) in enumerate(zip(model.layers, model.spans, strict=True)):
            inputs = [same.get(name, name) for name in layer.inputs]
            if layer.kind == "Split":
                same.update(dict.fromkeys(layer.outputs, inputs[0]))
            elif layer.kind != "Input":
                own = {f"weight {index} of layer {number}": span for index, span in enumerate(spans)}
                self._spans.update(own)
                if layer.gives_int8 or (not layer.is_quantized and not self._codes.isdisjoint(inputs)):
                    self._codes.update(layer.outputs)
                operations.append(Operation(layer.kind, layer.name, "", (*inputs, *own), layer.outputs, layer))
        outputs = [same.get(name, name) for name in model.outputs]
        weights = {name: (span.length,) for name, span in self._spans.items()}
        nodes = list(map(_with_its_roundings, nodes_of(operations, weights, outputs, _KINDS)))
        super().__init__(path, nodes, model.inputs, outputs, weights)

    def weight(self, name: str) -> np.ndarray:
        span = self._spans[name]
        with self.path.with_suffix(".bin").open("rb") as stream:
            stream.seek(span.offset)
            data = stream.read(bytes_of(span))
        if span.dtype != "table":
            return np.frombuffer(data, span.dtype)
        return np.frombuffer(data[: -span.length], np.float32)[np.frombuffer(data[-span.length :], np.uint8)]

    def write(self, nodes: Sequence[FileNode], fed: Mapping[str, Value], outputs: Sequence[str]) -> Path:
        return self._write(nodes, list(fed), {}, outputs)

    def write_part(self, nodes: Sequence[FileNode], given: Mapping[str, Value], outputs: Sequence[str]) -> Path:
        return self._write(nodes, [name for name in given if name in self.varying], given, outputs)

    def script(self, nodes: Sequence[FileNode], names: Mapping[str, str]) -> str:
        operations = operations_of(nodes)
        fed = [name for name in names if name in self.varying and not any(name in each.outputs for each in nodes)]
        tags = [(names[name], self._tag(name, is_tagged).hex()) for name, is_tagged in self._weights_of(operations)]
        lines = _param(operations, fed, nodes[-1].outputs, self._codes, keeps_hints=False)
        start = repr(self._scales_of(fed))
        return _MAKE_FILE.format(lines=", ".join(map(repr, lines)), tags=tags, start=start)

    def index_limits(self, node: FileNode) -> Mapping[str, int]:
        operation = node.parsed[-1]
        return {operation.inputs[0]: operation.parsed.get(1)} if node.op == "Embed" else {}

    def quantized_weights(self) -> Mapping[str, int]:
        return {name: 1 for name, span in self._spans.items() if span.dtype == "int8"}

    def _write(
        self, nodes: Sequence[FileNode], fed: Sequence[str], held: Mapping[str, Value], outputs: Sequence[str]
    ) -> Path:
        operations, weights = operations_of(nodes), bytearray(self._scales_of(fed))
        for name, is_tagged in self._weights_of(operations):
            # A reference hands a weight back in fp32, whatever the file stores.
            value = held[name] if name in held else self.weight(name)
            data = value.astype(self._dtype(name), copy=False).tobytes()
            weights += self._tag(name, is_tagged) + data + bytes(-len(data) % 4)
        lines = _param(operations, fed, outputs, self._codes, keeps_hints=not held)
        return save_beside(self.path, "\n".join([*lines, ""]).encode(), bytes(weights))

    def _weights_of(self, operations: Sequence[Operation]) -> list[tuple[str, bool]]:
        """In the order of the .bin, each with whether it has a tag."""
        return [
            (name, stored.is_tagged)
            for each in operations
            for name, stored in zip(each.inputs[len(each.parsed.inputs) :], stored_by(each.parsed), strict=True)
        ]

    def _scales_of(self, fed: Sequence[str]) -> bytes:
        """The weights of the layers that turn these inputs into int8 again."""
        return _UNIT_SCALE * len(self._codes.intersection(fed))

    def _dtype(self, name: str) -> str:
        return self._spans[name].dtype.replace("table", "float32")

    def _tag(self, name: str, is_tagged: bool) -> bytes:
        return TAGS[self._dtype(name)].to_bytes(4, "little") if is_tagged else b""


def _with_its_roundings(node: FileNode) -> FileNode:
    """An int8 layer quantizes its input, which fp16 may have rounded first."""
    quantizes = node.parsed[-1].parsed.is_quantized and node.op != "Embed"
    return dataclasses.replace(node, may_quantize_operand=quantizes, has_fixed_range=quantizes)


def with_layers_on_the_cpu(file: ModelFile, names: Sequence[str], folder: Path) -> Path:
    """A copy of the whole file, in this folder."""
    lines = [line for line in file.path.read_text(errors="replace").splitlines() if line.strip()]
    for index, layer in enumerate(file.parsed.layers, start=2):
        if layer.name in names:
            lines[index] += f" 31={layer.get(31) | ON_THE_CPU}"
    content = "\n".join([*lines, ""]).encode()
    return save_beside(folder / file.path.name, content, next(iter(file.data.values()), None))


def _param(
    operations: Sequence[Operation], fed: Sequence[str], outputs: Sequence[str], codes: set[str], *, keeps_hints: bool
) -> list[str]:
    """The lines of a .param, with none of the file's own names. Its outputs are named as pnnx names them."""
    uses = Counter([*outputs, *(name for each in operations for name in each.inputs)])
    layers: list[Layer] = []
    blobs = (f"v{number}" for number in itertools.count())
    copies: dict[str, list[str]] = {}

    def add(kind: str, reads: Sequence[str], gives: Sequence[str], settings: Mapping[int, str]) -> None:
        made = tuple(next(blobs) for _ in gives)
        layers.append(Layer(kind, f"layer{len(layers)}", tuple(copies[name].pop() for name in reads), made, settings))
        for name, blob in zip(gives, made, strict=True):
            copies[name] = [blob]
            if uses[name] > 1:  # A layer may overwrite its input, so each gets a blob of its own.
                copies[name] = [next(blobs) for _ in range(uses[name])]
                layers.append(Layer("Split", f"layer{len(layers)}", (blob,), tuple(copies[name])))

    for name in fed:
        if name in codes:
            add("Input", (), [f"floats of {name}"], {})
            add("Quantize", [f"floats of {name}"], [name], {0: "1"})
        else:
            add("Input", (), [name], {})
    for each in operations:
        settings = {n: value for n, value in each.parsed.settings.items() if keeps_hints or n not in _SHAPE_HINTS}
        add(each.op, each.inputs[: len(each.parsed.inputs)], each.outputs, settings)
    renamed = {copies[name].pop(): f"out{index}" for index, name in enumerate(outputs)}
    lines = [MAGIC, f"{len(layers)} {sum(len(layer.outputs) for layer in layers)}"]
    for layer in layers:
        words = [layer.kind, layer.name, len(layer.inputs), len(layer.outputs), *layer.inputs]
        words += [renamed.get(blob, blob) for blob in layer.outputs]
        words += [f"{number}={value}" for number, value in layer.settings.items()]
        lines.append(" ".join(map(str, words)))
    return lines
