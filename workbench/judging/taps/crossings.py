"""Shows that a value has crossed a jump, such as a tie, a threshold or the next quantization level."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch

from workbench.graph import ops
from workbench.graph.arithmetic.evaluate import Arithmetic
from workbench.graph.arithmetic.ideal_engine import IdealEngine
from workbench.graph.ir import Graph, Site, Tensors
from workbench.numerics.formats import is_inexact, roundoff
from workbench.numerics.metrics import difference, statistics

# A result has jumped when it moves this many times as far as its operands did, and as a few roundings would.
_JUMP, _FEW_ROUNDINGS = 8, 4

Pair = tuple[torch.Tensor, torch.Tensor]  # a value, and the exact one


def has_jumped(result: Pair, operands: Iterable[Pair], dtype: torch.dtype) -> bool:
    """Whether the result of a discontinuous operator lies on another side of a jump than the exact one."""
    if not is_inexact(dtype):
        return _relative_gap(*result) > 0
    moved = max([_FEW_ROUNDINGS * roundoff(dtype), *(_relative_gap(*pair) for pair in operands)])
    return _relative_gap(*result) > _JUMP * moved


def first_crossing(
    graph: Graph, inputs: Tensors, trials: Sequence[IdealEngine], check: Callable[[], None]
) -> Site | None:
    """The first operator at which rounding takes one of these ideal engines to another side than the reference."""
    engines = [Arithmetic(graph), *trials]
    values = [engine.start(inputs) for engine in engines]
    exact, *rounded = values
    for node, *_ in zip(*(engine.walk(own) for engine, own in zip(engines, values, strict=True)), strict=True):
        check()
        if not ops.jumps(node, graph) and not ops.returns_index(node, graph):
            continue
        name = node.outputs[-1]
        for own in rounded:
            operands = [(own[operand], exact[operand]) for operand in node.inputs]
            if has_jumped((own[name], exact[name]), operands, trials[0].claimed(name)):
                return node.site
    return None


def _relative_gap(value: torch.Tensor, exact: torch.Tensor) -> float:
    """The largest difference, as a share of the largest exact value."""
    if value.shape != exact.shape:
        return 1.0
    gap = difference(value, exact).worst_error
    if not gap > 0:  # It is NaN for an empty tensor.
        return 0.0
    return gap / max(gap, statistics(exact).absmax)
