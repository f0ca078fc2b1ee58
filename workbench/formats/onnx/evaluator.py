"""ONNX's own reference evaluator, one node at a time."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from workbench.formats.arrays import count_elements, with_floats_as
from workbench.formats.graph import FileNode, NotComputable, Value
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
    script = _SCRIPT

    def __init__(self, path: Path, model: ModelProto) -> None:
        self._path, self._model = path, model
        self._loaded: dict[FileNode, ReferenceEvaluator] = {}

    def compute(self, node: FileNode, given: Mapping[str, Value], *, wide: bool = True) -> list[Value]:
        inputs = {name: given[name] for name in node.inputs}
        with np.errstate(all="ignore"):  # An overflow or a NaN is a result here, and no cause for a warning.
            try:
                if wide:
                    with contextlib.suppress(TypeError, RuntimeError):  # A subgraph's own constants stay narrow.
                        return self._run(node, {name: with_floats_as(x, "float64") for name, x in inputs.items()})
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
        may_call_functions = bool(node.parsed.domain or list(subgraphs_of(node.parsed)))
        model = helper.make_model(
            helper.make_graph([node.parsed], "node", inputs, outputs),
            opset_imports=self._model.opset_import,
            functions=self._model.functions if may_call_functions else [],
        )
        # The evaluator would look for external data in the current folder.
        return ReferenceEvaluator(with_external_data(model, self._path))
