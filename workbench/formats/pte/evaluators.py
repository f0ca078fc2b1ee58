"""A `.pte`'s operators are PyTorch's. These compute them in float64, and owe nothing to ExecuTorch's kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from workbench.formats.arrays import count_elements, to_array, to_tensor
from workbench.formats.graph import FileNode, NotComputable, Value
from workbench.formats.pte.audit.declared import TensorSpec
from workbench.formats.pte.steps import Argument, Step

# ExecuTorch's own operators for a cast or another layout
COPIES = ("dim_order_ops::_to_dim_order_copy.out", "dim_order_ops::_clone_dim_order.out")
_FLOAT_TYPES = (5, 6, 15)  # torch's numbers for float16, float32 and bfloat16
_PRODUCTS_AN_ELEMENT = 100  # that take as long as NumPy does for one element
_REFERENCE = """
def reference(inputs, constants):
    # PyTorch's own kernels, in float64
    tensors = {name: torch.from_numpy(x) for name, x in (inputs | constants).items()}
    outputs = compute(**{name: x.double() if x.is_floating_point() else x for name, x in tensors.items()})
    return [output.numpy() for output in outputs]
"""


def overload_of(step: Step) -> Any:
    name, _, overload = step.operator.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, name), overload)


def named_operands(step: Step) -> list[tuple[Any, Argument]]:
    """Each with its parameter in PyTorch's schema."""
    parameters = [each for each in overload_of(step)._schema.arguments if not each.is_out]
    return list(zip(parameters, step.operands, strict=True))


class TorchKernels:
    title = "the same operator in PyTorch"

    def __init__(self, specs: Mapping[str, TensorSpec]) -> None:
        self._specs = specs

    def compute(self, node: FileNode, given: Mapping[str, Value], *, wide: bool = True) -> list[Value]:
        step: Step = node.parsed
        dtypes = {name: getattr(torch, self._specs[name].dtype) for name in step.results}
        try:
            results = {name: torch.empty(self._specs[name].shape, dtype=_widened(dtypes[name])) for name in dtypes}
            tensors = {name: to_tensor(given[name]) for name in node.inputs}
            with torch.no_grad():
                self._fill(step, {name: x.to(_widened(x.dtype)) for name, x in tensors.items()} | results)
        except Exception as error:  # Torch refuses a dtype or a form with errors of many classes.
            raise NotComputable(self.title, node, NotImplementedError(str(error))) from None
        return [to_array(results[name] if wide else results[name].to(dtypes[name])) for name in node.outputs]

    def cost(self, node: FileNode, given: Mapping[str, Value]) -> float:
        step: Step = node.parsed
        made = sum(math.prod(self._specs[name].shape) for name in step.results)
        terms = 0
        if node.is_product and len(step.operands) > 1:
            is_convolution = "convolution" in node.op
            operand = step.operands[1 if is_convolution or "addmm" in node.op else 0]
            shape = self._specs[operand.names[0]].shape if operand.names else ()
            terms = math.prod(shape[1:] if is_convolution else shape[-1:])
        return sum(count_elements(given[name]) for name in node.inputs) + made * (1 + terms / _PRODUCTS_AN_ELEMENT)

    def script(self, nodes: Sequence[FileNode], given: Mapping[str, Value]) -> str:
        return _REFERENCE

    def _function(self, step: Step) -> Callable[..., object]:
        function: Callable[..., object] = overload_of(step)
        return function

    def _fill(self, step: Step, tensors: Mapping[str, torch.Tensor]) -> None:
        def value_of(argument: Argument) -> Any:
            if argument.kind == "Tensor":
                return tensors[argument.value]
            if argument.kind.endswith("TensorList"):
                return [tensors.get(name) for name in argument.value]
            return list(argument.value) if argument.kind.endswith("List") else argument.value

        if step.operator in COPIES:
            tensors[step.results[0]].copy_(value_of(step.operands[0]))
            return
        positional, keywords = [], {}
        for parameter, operand in named_operands(step):
            value = torch.float64 if parameter.name == "dtype" and operand.value in _FLOAT_TYPES else value_of(operand)
            if parameter.kwarg_only:
                keywords[parameter.name] = value
            else:
                positional.append(value)
        outs = [each.name for each in overload_of(step)._schema.arguments if each.is_out]
        filled = map(value_of, step.arguments[len(step.operands) :])
        self._function(step)(*positional, **keywords, **dict(zip(outs, filled, strict=False)))


class TorchDecompositions(TorchKernels):
    """PyTorch's definition of an operator by simpler ones, which uses none of that operator's own kernel."""

    title = "PyTorch's decomposition of the operator"

    def script(self, nodes: Sequence[FileNode], given: Mapping[str, Value]) -> str:
        return ""

    def _function(self, step: Step) -> Callable[..., object]:
        from torch._decomp import decomposition_table

        operator = overload_of(step)
        if hasattr(torch.ops.prims, operator.overloadpacket.__name__):  # Its decomposition is that very kernel.
            raise NotImplementedError(step.operator)
        if operator in decomposition_table:
            return decomposition_table[operator]
        returning = decomposition_table[operator.overloadpacket.default]
        outs = [each.name for each in operator._schema.arguments if each.is_out]

        def filling(*positional: object, **keywords: Any) -> None:
            tensors = tree_leaves([keywords.pop(name) for name in outs])
            for tensor, result in zip(tensors, tree_leaves(returning(*positional, **keywords)), strict=True):
                tensor.resize_(result.shape).copy_(result)

        return filling


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else dtype
