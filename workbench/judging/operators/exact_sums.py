"""Sums and products of -1, 0 and 1. Every partial sum of those is exact, so no order or accumulator can change them."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from workbench.graph import ops
from workbench.graph.arithmetic.evaluate import Arithmetic
from workbench.graph.ir import Graph, Node, Ref, named_arguments
from workbench.graph.programs.fills import holds_only_signs
from workbench.graph.tracing.tap import Observation
from workbench.numerics.formats import roundoff
from workbench.numerics.metrics import rms
from workbench.numerics.rounding import ulp

# This is under the ulp of 1 in bfloat16, and far over what an fp32 transform (Winograd, FFT) leaves behind.
_AS_GOOD_AS_EXACT = 1 / 256
_MOST = 0.5
# A mean may divide each term before it adds them up. That costs a few roundings of the mean of the terms' sizes.
_ROUNDINGS_OF_A_MEAN = 4
# Errors that are whole numbers to within this RMS come from whole terms. Rounding would leave 0.29.
_NEARLY_WHOLE = 0.05


def is_plain_sum(graph: Graph) -> bool:
    """Whether the graph ends in an operator that only adds terms up, on operands that we are free to choose."""
    node = graph.nodes[-1]
    scaled = any(named_arguments(node).get(name, 1) != 1 for name in ("alpha", "beta"))
    quantized = any(ops.is_quantization(other.site) for other in graph.nodes)
    return ops.only_sums(node.site) and not scaled and not quantized and bool(factors(node, graph))


def factors(node: Node, graph: Graph) -> list[str]:
    """The float operands that make up the terms, which leaves out a bias or a tensor that is added to."""
    given = named_arguments(node)
    adds_to_self = "add" in node.site.short_op or node.site.short_op.startswith(("index_", "scatter_"))
    added = [given.get("bias"), given.get("self") if adds_to_self else None]
    return [name for name in node.inputs if graph.layouts[name].dtype.is_floating_point and Ref(name) not in added]


def on_sizes(graph: Graph, operands: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The operator on the operands' absolute values, which no partial sum can exceed."""
    sizes = {name: tensor.abs() if tensor.is_floating_point() else tensor for name, tensor in operands.items()}
    return Arithmetic(graph).call(graph.nodes[-1], sizes, torch.float64)[0]


def miscounted(seen: Observation, exact: torch.Tensor, dtype: torch.dtype) -> int | None:
    """How many elements are not exact, though they must be. None unless the operands are such that they must."""
    graph, node = seen.graph, seen.node
    if len(graph.nodes) > 1 or not is_plain_sum(graph):
        return None
    operands = {**graph.constants, **dict(zip(graph.inputs, seen.inputs, strict=True))}
    floats = [tensor for tensor in operands.values() if tensor.is_floating_point()]
    if not all(map(holds_only_signs, floats)) or not any((tensor < 0).any() for tensor in floats):
        return None
    sizes = on_sizes(graph, operands)
    error = seen.outputs[0].double() - exact
    if not sizes.numel() or sizes.max() > 1 / roundoff(dtype):  # That is the last of the consecutive whole numbers.
        return None
    if ops.takes_mean(node):
        return int((~(error.abs() <= _ROUNDINGS_OF_A_MEAN * roundoff(dtype) * sizes)).sum())
    inexact = ~(error.abs() <= _AS_GOOD_AS_EXACT)
    # A last bit that jitters in some sums is no lost term. One that is off in most of them is a wrong scale.
    is_systematic = inexact.sum() > _MOST * (exact != 0).sum()
    wrong = int((inexact if is_systematic else inexact & ~(error.abs() <= ulp(exact, dtype))).sum())
    if wrong and may_use_winograd(node, dtype) and rms(error - error.round()) > _NEARLY_WHOLE * min(1.0, rms(error)):
        return None
    return wrong


def may_use_winograd(node: Node, dtype: torch.dtype) -> bool:
    """That method multiplies by fractions such as 1/6, so it is not exact even on whole numbers."""
    return dtype == torch.float16 and "conv" in node.site.short_op
