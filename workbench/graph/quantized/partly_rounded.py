"""Runs a quantized graph in fp32 with only some of its roundings, or with others in their place."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from workbench.graph import cut, ops
from workbench.graph.ir import Graph, Node, Ref, Site, Tensors, leaves, resolve_op
from workbench.graph.quantized import qdq
from workbench.graph.quantized.qdq import IntegerGrid
from workbench.graph.quantized.roundings import Rounding, roundings_of
from workbench.numerics.formats import is_narrow


@dataclasses.dataclass(frozen=True, eq=False)
class Unrounded:
    """A tensor at the place where the model rounds it."""

    rounding: Rounding
    exact: torch.Tensor
    rounded: Callable[[], torch.Tensor]
    grid: Callable[[], IntegerGrid]


Change = Callable[[Unrounded], torch.Tensor]  # gives the tensor that the graph goes on with


class PartlyRounded:
    """One call of a quantized model. `weights` are the float sources of its stored weights; the others stay rounded."""

    def __init__(self, traced: Graph, inputs: Tensors, weights: Mapping[Site, torch.Tensor]) -> None:
        self.inputs, self.weights = inputs, weights
        self.roundings = [each for each in roundings_of(traced) if each.quantize or each.site in weights]
        self.graph = qdq.without_detours(traced)
        self._wide = cut.in_float32(self.graph)
        self._at = {each.site: each for each in self.roundings}
        self._repeats = {node.site for each in self.roundings for node in each.repeats}

    def run(self, changes: Mapping[Site, Change]) -> Tensors:
        """Every rounding that has no change is left out. Gradients flow to whatever the changes bring in."""
        graph = self._wide
        written = self._wide.written()
        dropped = self._wide.last_uses()
        values = {**graph.constants, **dict(zip(graph.inputs, map(_widened, self.inputs), strict=True))}
        values |= {name: values[name].clone() for name in written & values.keys()}
        readers = qdq.users_of(graph)
        passed: set[str] = set()  # the names of integer tensors that floats stand in for
        for node in graph.nodes:
            if node.site in self._at or node.site in self._repeats:
                exact = self.weights[node.site] if node.site in self.weights else values[node.inputs[0]]
                if node.site in changes:
                    reader = readers[node.outputs[0]][0] if qdq.quantizes(node) else node
                    exact = changes[node.site](self._unrounded(node, reader, exact, dict(values)))
                passed.update(node.outputs if qdq.quantizes(node) else ())
                results = [exact]
            elif qdq.dequantizes(node) and node.inputs[0] in passed:
                results = [values[node.inputs[0]].clone()]
            else:
                results = list(_call(node, values))
            values.update(zip(node.outputs, results, strict=False))
            for name in dropped[node]:
                values.pop(name, None)
        return tuple(values[name] for name in graph.outputs)

    def without(self, sites: Collection[Site]) -> Graph:
        """The model's graph with these roundings taken out, for an engine to run."""
        graph = self.graph
        gone = [each for each in self.roundings if each.site in sites]
        floats = {n.outputs[0]: n.inputs[0] for each in gone for n in (each.quantize, *each.repeats) if n}
        constants = dict(graph.constants)
        layouts = dict(graph.layouts)
        nodes = []
        for node in graph.nodes:
            if node.site in sites and node.site in self.weights:
                layout = layouts[node.outputs[0]]
                constants[node.outputs[0]] = self.weights[node.site].to(layout.dtype).contiguous()
            elif qdq.dequantizes(node) and node.inputs[0] in floats:
                copy = dataclasses.replace(node.site, op="aten.clone.default")
                nodes.append(Node(copy, (Ref(floats[node.inputs[0]]),), {}, node.outputs))
            else:
                nodes.append(node)
        return cut.up_to(dataclasses.replace(graph, nodes=tuple(nodes), constants=constants), graph.outputs)

    def _unrounded(self, node: Node, reader: Node, exact: torch.Tensor, values: dict[str, torch.Tensor]) -> Unrounded:
        @torch.no_grad()
        def rounded() -> torch.Tensor:
            codes = {node.outputs[0]: _call(node, values)[0]} if reader is not node else {}
            return _call(reader, values | codes)[0]

        return Unrounded(
            self._at[node.site], exact, rounded, lambda: IntegerGrid.of(reader, self._wide, values.__getitem__)
        )


def as_the_model_does(tensor: Unrounded) -> torch.Tensor:
    return tensor.rounded()


def run_in_float32(graph: Graph, inputs: Tensors) -> Tensors:
    """For a graph that rounds nothing. It is some eight times as quick as float64."""
    with torch.no_grad():
        return PartlyRounded(graph, inputs, {}).run({})


def _call(node: Node, values: Mapping[str, torch.Tensor]) -> Sequence[torch.Tensor]:
    # Scales and zero points that are worked out from an activation have no gradient.
    detached = ops.is_quantization(node.site)
    args, kwargs = node.bind(lambda name: values[name].detach() if detached else values[name])
    op = "aten.reshape.default" if node.site.op in ("aten.view.default", "aten._unsafe_view.default") else node.site.op
    return list(leaves(resolve_op(op)(*args, **kwargs), torch.Tensor)) or [values[name] for name in node.writes]


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if is_narrow(tensor.dtype) else tensor
