"""ONNX's operators on torch's kernels, which are quick, and owe nothing to ONNX's own evaluator or to an engine."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from workbench.formats.arrays import count_elements, is_float, to_array, to_tensor, with_floats_as
from workbench.formats.graph import FileNode, NotComputable, Value
from workbench.formats.onnx.operators.common import attributes_of
from workbench.formats.onnx.operators.table import operator_for
from workbench.formats.onnx.reading import with_external_data

_CHOOSE_THEIR_DTYPE = ("Cast", "ConstantOfShape")
_READ_FEW_ROWS = ("Gather", "GatherBlockQuantized", "EmbedLayerNormalization")
_TAKE_FOUR_BITS = ("DequantizeLinear", "GatherBlockQuantized")
_PRODUCTS_AN_ELEMENT = 100  # that take as long as NumPy does for one element


class TorchEvaluator:
    title = "the same operator in torch"

    def __init__(self, path: Path, opset: int) -> None:
        self._path, self._opset = path, opset
        self._attributes: dict[FileNode, dict[str, Any]] = {}

    def compute(self, node: FileNode, given: Mapping[str, Value], *, wide: bool = True) -> list[Value]:
        try:
            results = self._run(node, given)
        except Exception as error:  # Torch refuses a dtype or a form with errors of many classes.
            raise NotComputable(self.title, node, NotImplementedError(str(error))) from None
        floats = [given[name] for name in node.inputs if is_float(given[name])]
        if wide or not floats or node.op in _CHOOSE_THEIR_DTYPE:
            return results
        return with_floats_as(results, floats[0].dtype.name)

    def cost(self, node: FileNode, given: Mapping[str, Value]) -> float:
        sizes = [count_elements(given[name]) for name in node.inputs]
        if node.op in _READ_FEW_ROWS:
            return min(sizes)
        if len(sizes) < 2 or not all(sizes[:2]) or not ("Conv" in node.op or "MatMul" in node.op or node.is_product):
            return sum(sizes)
        first, second = (given[name] for name in node.inputs[:2])
        terms = first.shape[1] if "Conv" in node.op else first.shape[-1]
        products = sizes[0] // terms * sizes[1]
        if node.op == "MatMul" and second.ndim > 2:  # Each matrix meets only one of the other's.
            products = sizes[0] * second.shape[-1]
        if node.op == "Conv":
            products /= math.prod(self._attributes_of(node).get("strides", ()))
        return sum(sizes) + products / _PRODUCTS_AN_ELEMENT

    def script(self, nodes: Sequence[FileNode], given: Mapping[str, Value]) -> str:
        return ""

    def _run(self, node: FileNode, given: Mapping[str, Value]) -> list[Value]:
        proto = node.parsed
        if node.op == "Constant":
            return [to_array(self._attributes_of(node)["value"])]
        operator = operator_for(proto.domain, node.op, self._opset)
        if operator is None:
            raise NotImplementedError(node.op)
        tensors = {name: _as_operand(node, given[name]) for name in node.inputs}
        operands = [tensors.get(name) for name in proto.input]
        while operands and operands[-1] is None:
            operands.pop()
        with torch.no_grad():
            result: Any = operator(*operands, **self._attributes_of(node))
        results = result if isinstance(result, Sequence) else [result]
        return [to_array(results[index].contiguous()) for index, name in enumerate(proto.output) if name]

    def _attributes_of(self, node: FileNode) -> dict[str, Any]:
        if node not in self._attributes:
            self._attributes[node] = attributes_of(with_external_data(node.parsed, self._path))
        return self._attributes[node]


def _as_operand(node: FileNode, value: Value) -> torch.Tensor:
    """Copying weights is most of the work, so a table of which few rows are read is not widened."""
    if node.op in _TAKE_FOUR_BITS and value.dtype.name in ("int4", "uint4"):
        return torch.from_numpy(value.astype("int8"))
    if not is_float(value) or (node.op in _READ_FEW_ROWS and value.dtype.kind == "f" and value.ndim > 1):
        return to_tensor(value)
    is_usable = value.flags.writeable  # No operator here changes its operands, but torch warns of such an array.
    return torch.from_numpy(value.astype("float64", order="C", copy=not is_usable))
