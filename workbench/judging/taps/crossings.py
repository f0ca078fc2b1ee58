"""Shows that a value has crossed a jump, such as a tie, a threshold or the next quantization level."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from workbench.graph import ops
from workbench.graph.arithmetic.evaluate import Arithmetic
from workbench.graph.arithmetic.ideal_engine import IdealEngine
from workbench.graph.ir import Graph, Site, Tensors
from workbench.numerics.jumps import has_jumped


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
