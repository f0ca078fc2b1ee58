"""Taps for an engine that takes a whole graph: ask for every value as an output, then walk the graph with them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import torch

from workbench.graph import cut
from workbench.graph.arithmetic.evaluate import Arithmetic
from workbench.graph.ir import Graph, Tensors
from workbench.graph.tracing.tap import Observation
from workbench.numerics.layout import Layout, restride


def tapped(graph: Graph) -> Graph:
    """The graph with every observable value as an output, in order."""
    return cut.up_to(graph, [name for names in cut.readable_nodes(graph).values() for name in names])


def replay(graph: Graph, inputs: Tensors, taps: Iterator[torch.Tensor]) -> Iterator[Observation]:
    """`graph` is a tapped one and `taps` its outputs. Only the values that later nodes need are held."""
    written = graph.written()
    values = {name: t.clone() if name in written else t for name, t in zip(graph.inputs, inputs, strict=True)}
    units = cut.operator_graphs(graph)
    last_use = {name: node for node, unit in units.items() for name in (*unit.inputs, *unit.outputs)}
    for node, unit in units.items():
        outputs = tuple(as_traced(next(taps), graph.layouts[name]) for name in unit.outputs)
        yield Observation(unit, tuple(_copy(values[name], name in written) for name in unit.inputs), outputs)

        # A write through a view must reach the tensor behind it, as it did in the engine.
        kept = outputs
        if node.results_in_place and all(name in values for name in node.writes):
            kept = tuple(values[name].copy_(new) for name, new in zip(node.writes, outputs, strict=False))
        elif node.is_view and not written.isdisjoint(unit.outputs) and len(unit.nodes) == 1:
            views = Arithmetic(dataclasses.replace(unit, nodes=(node,)))
            kept = views.run(tuple(values[name] for name in unit.inputs))
        elif not written.isdisjoint(unit.outputs):
            strides = [graph.layouts[name].stride for name in unit.outputs]
            kept = tuple(restride(tensor.clone(), stride) for tensor, stride in zip(outputs, strides, strict=True))
        values.update(zip(unit.outputs, kept, strict=False))
        for name in (*unit.inputs, *unit.outputs):
            if last_use[name] is node:
                values.pop(name, None)


def as_traced(tap: torch.Tensor, layout: Layout) -> torch.Tensor:
    """An engine that has no complex numbers gives them as pairs."""
    if layout.dtype.is_complex and tap.is_floating_point() and tap.shape == (*layout.shape, 2):
        return torch.view_as_complex(tap.contiguous())
    return tap


def _copy(tensor: torch.Tensor, may_change: bool) -> torch.Tensor:
    return tensor.clone() if may_change else tensor
