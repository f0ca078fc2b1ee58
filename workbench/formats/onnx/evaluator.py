"""ONNX's own reference evaluator, one node at a time."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from workbench.formats.arrays import count_elements, with_floats_as
from workbench.formats.graph import FileNode, NotComputable, Value
from workbench.formats.onnx.evaluator_gaps import known_gap
from workbench.formats.onnx.nodes import subgraphs_of
from workbench.formats.onnx.reading import parts_of, with_external_data

if TYPE_CHECKING:
    from onnx import ModelProto
    from onnx.reference import ReferenceEvaluator

_SCRIPT = """from onnx.reference import ReferenceEvaluator

def reference(inputs, constants):
    wide = {name: x.astype("float64") if x.dtype.kind == "f" else x for name, x in (inputs | constants).items()}
    return ReferenceEvaluator(make_file(wide, {})).run(None, wide)
"""
_SCRIPT_IN_OWN_DTYPES = """from onnx.reference import ReferenceEvaluator

def reference(inputs, constants):
    return ReferenceEvaluator(make_file(inputs, constants)).run(None, inputs)
"""
# Their floats decide a shape or a level, which a wider type can round the other way. Each has so many first inputs
# that are only data.
_ROUND_IN_OWN_DTYPE = {"Resize": 1, "Upsample": 1, "Range": 0, "QuantizeLinear": 0, "DynamicQuantizeLinear": 0}
# The evaluator lacks the earlier forms of these, or gets them wrong, though they mean what this opset's does.
_AS_IN_OPSET = {"BatchNormalization": 15, "DequantizeLinear": 19}
# The evaluator computes these with whole arrays. Most others loop over the elements in Python.
_VECTORIZED = re.compile(
    "Abs|Add|And|Arg(Max|Min)|Cast(Like)?|Ceil|Clip|Concat|Constant(OfShape)?|Cos|CumSum|Div|Dropout|Elu|Equal|Exp|"
    "Expand|Flatten|Floor|Greater(OrEqual)?|Identity|InstanceNormalization|LeakyRelu|Less(OrEqual)?|Log|(Log)?Softmax|"
    "Max|Mean|Min|Mod|Mul|Neg|Not|Or|PRelu|Pad|Pow|Range|Reduce.*|Relu|Reshape|Round|Selu|Sequence(?!Map).*|Shape|Sign|"
    "Sin|Size|Slice|Softplus|Softsign|Split(ToSequence)?|Sqrt|Squeeze|Sub|Sum|Tanh|Tile|Transpose|Trilu|Unsqueeze|Where"
)
_IN_PYTHON = 2000  # the cost of one element there


class OnnxEvaluator:
    title = "ONNX's reference evaluator"

    def __init__(self, path: Path, model: ModelProto, opset: int) -> None:
        self._path, self._model, self._opset = path, model, opset
        self._loaded: dict[FileNode, ReferenceEvaluator] = {}

    def compute(self, node: FileNode, given: Mapping[str, Value], *, wide: bool = True) -> list[Value]:
        inputs = {name: given[name] for name in node.inputs}
        with np.errstate(all="ignore"):  # An overflow or a NaN is a result here, and no cause for a warning.
            try:
                if gap := self._gap(node, given, self._opset_for(node)):
                    raise NotImplementedError(gap)
                if wide:
                    with contextlib.suppress(TypeError, RuntimeError):  # A subgraph's own constants stay narrow.
                        return self._run(node, _widened(node, inputs))
                return self._run(node, inputs)
            except Exception as error:  # The evaluator's errors share no narrower class.
                raise NotComputable(self.title, node, error) from None

    def cost(self, node: FileNode, given: Mapping[str, Value]) -> float:
        elements = sum(count_elements(given[name]) for name in node.inputs)
        if _VECTORIZED.fullmatch(node.op):
            return elements
        if any(getattr(part, "op_type", "") in ("Loop", "Scan") for part in parts_of(node.parsed)):
            return math.inf  # A loop can run for any time, and cannot be stopped here.
        return _IN_PYTHON * (elements + node.parsed.ByteSize())  # A subgraph holds weights of its own.

    def script(self, nodes: Sequence[FileNode], given: Mapping[str, Value]) -> str:
        """A script's evaluator gets the nodes as they stand, in the file's own opset."""
        if any(self._gap(node, given, self._opset) or self._opset_for(node) != self._opset for node in nodes):
            return ""
        if any(node.parsed.domain == "com.microsoft" for node in nodes):
            return ""
        return _SCRIPT_IN_OWN_DTYPES if any(node.op in _ROUND_IN_OWN_DTYPE for node in nodes) else _SCRIPT

    def _opset_for(self, node: FileNode) -> int:
        if node.parsed.domain or len(node.outputs) > 1:  # A batch norm with further outputs trains.
            return self._opset
        return max(self._opset, _AS_IN_OPSET.get(node.op, 0))

    def _gap(self, node: FileNode, given: Mapping[str, Value], opset: int) -> str:
        """In the node, its subgraphs, or the functions that it may call."""
        from onnx import NodeProto

        parts = [node.parsed]
        if _may_call_functions(node):
            parts = [part for each in (node.parsed, *self._model.functions) for part in parts_of(each)]
        ranks = {name: given[name].ndim for name in node.inputs if isinstance(given.get(name), np.ndarray)}
        return next(filter(None, (known_gap(part, opset, ranks) for part in parts if isinstance(part, NodeProto))), "")

    def _run(self, node: FileNode, inputs: Mapping[str, Value]) -> list[Value]:
        if node not in self._loaded:
            self._loaded[node] = self._load(node)
        results = self._loaded[node].run(None, inputs)
        return [result if isinstance(result, list) else np.asarray(result) for result in results]

    def _load(self, node: FileNode) -> ReferenceEvaluator:
        from onnx import ValueInfoProto, helper
        from onnx.reference import ReferenceEvaluator

        inputs = [ValueInfoProto(name=name) for name in node.inputs]
        outputs = [ValueInfoProto(name=name) for name in node.outputs]
        others = [each for each in self._model.opset_import if each.domain not in ("", "ai.onnx")]
        model = helper.make_model(
            helper.make_graph([node.parsed], "node", inputs, outputs),
            opset_imports=[helper.make_opsetid("", self._opset_for(node)), *others],
            functions=self._model.functions if _may_call_functions(node) else [],
        )
        # The evaluator would look for external data in the current folder.
        return ReferenceEvaluator(with_external_data(model, self._path))


def _may_call_functions(node: FileNode) -> bool:
    return bool(node.parsed.domain or list(subgraphs_of(node.parsed)))


def _widened(node: FileNode, inputs: Mapping[str, Value]) -> dict[str, Value]:
    data = node.inputs[: _ROUND_IN_OWN_DTYPE.get(node.op)]
    return {name: with_floats_as(x, "float64" if name in data else "float32") for name, x in inputs.items()}
