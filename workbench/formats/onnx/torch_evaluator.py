"""The common ONNX operators on torch's kernels, which are quick, and owe nothing to ONNX's own evaluator."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from workbench.formats.arrays import count_elements, is_float, to_array, to_tensor, with_floats_as
from workbench.formats.graph import FileGraph, FileNode, NotComputable, Value
from workbench.formats.onnx.operators import FIRST_OPSET, OPERATORS

# These have a meaning that `operators` does not give them in float64, or gives them only from FIRST_OPSET on.
_LEFT_OUT = ("QuantizeLinear", "DequantizeLinear")
_CHANGED = ("Softmax",)
_CHOOSE_THEIR_DTYPE = ("Cast", "ConstantOfShape")
_PRODUCTS_AN_ELEMENT = 100  # that take as long as NumPy does for one element


class TorchEvaluator:
    title = "the same operator in torch"
    script = ""

    def __init__(self, graph: FileGraph, opset: int) -> None:
        self._graph = graph
        self._known = OPERATORS.keys() - _LEFT_OUT
        if opset < FIRST_OPSET:
            self._known -= set(_CHANGED)

    def compute(self, node: FileNode, given: Mapping[str, Value], *, wide: bool = True) -> list[Value]:
        try:
            if node.op not in self._known or node.parsed.domain:
                raise NotImplementedError(node.op)
            tensors = {name: _as_operand(node, given[name]) for name in node.inputs}
            with torch.no_grad():
                results = [to_array(result.contiguous()) for result in self._graph.as_torch(node)(tensors)]
            if len(results) != len(node.outputs):
                raise NotImplementedError(f"{node.op} with {len(node.outputs)} outputs")
        except Exception as error:  # Torch refuses a dtype or a form with errors of many classes.
            raise NotComputable(self.title, node, NotImplementedError(str(error))) from None
        floats = [given[name] for name in node.inputs if is_float(given[name])]
        if wide or not floats or node.op in _CHOOSE_THEIR_DTYPE:
            return results
        return with_floats_as(results, floats[0].dtype.name)

    def cost(self, node: FileNode, given: Mapping[str, Value]) -> float:
        sizes = [count_elements(given[name]) for name in node.inputs]
        if not node.is_product or len(sizes) < 2 or not all(sizes):
            return sum(sizes)
        first = given[node.inputs[0]]
        terms = first.shape[1] if node.op == "Conv" else first.shape[-1]
        products = sizes[0] // terms * sizes[1]
        if node.op == "MatMul" and given[node.inputs[1]].ndim > 2:  # Each matrix meets only one of the other's.
            products = sizes[0] * given[node.inputs[1]].shape[-1]
        return sum(sizes) + products / _PRODUCTS_AN_ELEMENT


def _as_operand(node: FileNode, value: Value) -> torch.Tensor:
    """Copying weights is most of the work, so a table of which few rows are read is not widened."""
    if not is_float(value) or value.dtype.name == "float64" or (node.op == "Gather" and value.dtype.kind == "f"):
        return to_tensor(value)
    return torch.from_numpy(value.astype("float64", order="C"))
