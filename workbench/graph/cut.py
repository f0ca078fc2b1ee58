"""Parts of a graph, as graphs."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Sequence

import torch

from workbench.graph import ops
from workbench.graph.arithmetic.evaluate import Arithmetic
from workbench.graph.ir import Graph, Node, Ref, Site, Tensors, replace
from workbench.graph.quantized import qdq
from workbench.numerics.formats import is_narrow
from workbench.numerics.layout import restride


def producers(graph: Graph) -> dict[str, Node]:
    return {name: node for node in graph.nodes for name in node.outputs}


def needed_for(graph: Graph, values: Iterable[str], given: Collection[str] = ()) -> list[Node]:
    """The nodes that compute these values from the `given` ones, in the graph's order."""
    return Index(graph).needed_for(values, given)


class Index:
    """Answers questions about a small part of a graph without walking all of it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producer = producers(graph)
        self.position = {node: index for index, node in enumerate(graph.nodes)}

    def needed_for(self, values: Iterable[str], given: Collection[str] = ()) -> list[Node]:
        found: set[Node] = set()
        pending = list(values)
        while pending:
            node = self.producer.get(pending.pop())
            if node is not None and node not in found:
                found.add(node)
                pending += [name for name in (*node.inputs, *node.after) if name not in given]
        return sorted(found, key=self.position.__getitem__)


def subgraph_of(graph: Graph, nodes: Sequence[Node], outputs: Sequence[str]) -> Graph:
    """These nodes alone. What they take from the rest of the graph becomes an input."""
    made = {name for node in nodes for name in node.outputs}
    taken = [
        name for name in dict.fromkeys([*(n for node in nodes for n in node.inputs), *outputs]) if name not in made
    ]
    constants = {name: graph.constants[name] for name in taken if name in graph.constants}
    inputs = tuple(name for name in taken if name not in constants)
    return Graph(
        inputs, tuple(nodes), tuple(outputs), {name: graph.layouts[name] for name in (*taken, *made)}, constants
    )


def up_to(graph: Graph, outputs: Sequence[str]) -> Graph:
    """The graph with the same inputs and other outputs, less what those do not need."""
    return dataclasses.replace(
        subgraph_of(graph, needed_for(graph, outputs), outputs), inputs=graph.inputs, layouts=graph.layouts
    )


def split(graph: Graph, groups: Sequence[Sequence[Node]]) -> list[Graph]:
    """Groups of observable nodes as graphs, each giving what the others, or the whole, need of it."""
    index = Index(graph)
    read = readable_nodes(graph)
    seen = {name for names in read.values() for name in names}
    parts = []
    for group in groups:
        own = [name for node in group for name in read[node]]
        parts.append((own, index.needed_for(own, seen - set(own))))
    wanted = {name for own, nodes in parts for name in subgraph_of(graph, nodes, own).inputs} | set(graph.outputs)
    return [subgraph_of(graph, nodes, [name for name in own if name in wanted]) for own, nodes in parts]


def side_by_side(graphs: Sequence[Graph]) -> Graph:
    """Unrelated graphs as one, with their inputs and their outputs in order."""
    parts = [_renamed(graph, f"g{number}_") for number, graph in enumerate(graphs)]
    return Graph(
        tuple(name for part in parts for name in part.inputs),
        tuple(node for part in parts for node in part.nodes),
        tuple(name for part in parts for name in part.outputs),
        {name: layout for part in parts for name, layout in part.layouts.items()},
        {name: tensor for part in parts for name, tensor in part.constants.items()},
    )


def _renamed(graph: Graph, prefix: str) -> Graph:
    def each(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(prefix + name for name in names)

    nodes = []
    for node in graph.nodes:
        args, kwargs = node.bind(lambda name: Ref(prefix + name))
        names = {"outputs": each(node.outputs), "writes": each(node.writes), "after": each(node.after)}
        nodes.append(Node(node.site, args, kwargs, source=node.source, is_view=node.is_view, **names))
    layouts = {prefix + name: layout for name, layout in graph.layouts.items()}
    constants = {prefix + name: tensor for name, tensor in graph.constants.items()}
    return Graph(each(graph.inputs), tuple(nodes), each(graph.outputs), layouts, constants)


def in_float32(graph: Graph) -> Graph:
    """With every narrower float widened."""

    def wider(dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if is_narrow(dtype) else dtype

    return dataclasses.replace(
        graph,
        nodes=tuple(
            dataclasses.replace(
                n, args=replace(n.args, torch.dtype, wider), kwargs=replace(n.kwargs, torch.dtype, wider)
            )
            for n in graph.nodes
        ),
        layouts={name: dataclasses.replace(lay, dtype=wider(lay.dtype)) for name, lay in graph.layouts.items()},
        constants={name: tensor.to(wider(tensor.dtype)) for name, tensor in graph.constants.items()},
    )


def observable_nodes(graph: Graph) -> list[Node]:
    return list(readable_nodes(graph))


def readable_nodes(graph: Graph) -> dict[Node, tuple[str, ...]]:
    """The nodes whose results can be read without changing which kernel runs them, and the values to read.

    Engines match a quantize, dequantize and multiply as one pattern, and fold what depends on weights alone. An
    operator whose output is quantized is read after that.
    """
    varying = graph.varying()
    hidden: set[str] = set()
    found: dict[Node, tuple[str, ...]] = {}
    kernels = qdq.kernels(graph)
    fused = {node for chain in kernels.values() for node in chain}
    for node in graph.nodes:
        if node in fused:
            if node in kernels:
                found[node] = kernels[node][-1].outputs
            continue
        passes_on = node.is_view or node.site.short_op in ("to", "_to_copy", "reshape")
        inside = ops.is_quantization(node.site) or (passes_on and node.inputs[0] in hidden)
        is_output = not set(node.outputs).isdisjoint(graph.outputs)
        if inside and not is_output:
            hidden.update(node.outputs)
        elif node.outputs[0] in varying or is_output:
            found[node] = node.outputs
    return found


def operator_graphs(graph: Graph) -> dict[Node, Graph]:
    """Each observable node as a graph, together with the unobservable nodes that feed it."""
    read, index = readable_nodes(graph), Index(graph)
    seen = {name for names in read.values() for name in names}
    return {node: subgraph_of(graph, index.needed_for(names, seen), names) for node, names in read.items()}


def fed_instead(graph: Graph, sites: Collection[Site]) -> Graph:
    """The graph with the results of these operators as further inputs, in place of the calls that compute them."""
    kernels = qdq.kernels(graph)
    chains = [kernels.get(node, [node]) for node in graph.nodes if node.site in sites]
    gone = {node for chain in chains for node in chain}
    fed = [name for chain in chains for name in chain[-1].outputs]
    kept = tuple(node for node in graph.nodes if node not in gone)
    return dataclasses.replace(graph, inputs=(*graph.inputs, *fed), nodes=kept)


def with_exact_activations(graph: Graph) -> Graph | None:
    """Without the rounding of activations to integers, which an engine may skip. None if there is none."""
    made_by = producers(graph)
    varying = graph.varying()
    nodes = []
    for node in graph.nodes:
        source = made_by.get(node.inputs[0]) if node.site.short_op.startswith("dequantize") else None
        if source and source.site.short_op.startswith("quantize") and source.inputs[0] in varying:
            copy = dataclasses.replace(node.site, op="aten.clone.default")
            node = Node(copy, (Ref(source.inputs[0]),), {}, node.outputs)
        nodes.append(node)
    return None if tuple(nodes) == graph.nodes else dataclasses.replace(graph, nodes=tuple(nodes))


def values_at(graph: Graph, inputs: Tensors, names: Sequence[str]) -> Tensors:
    """What an exact engine would hold for these values, in their own dtypes and strides."""
    return run_exactly(up_to(graph, names), inputs)


def run_exactly(graph: Graph, inputs: Tensors) -> Tensors:
    exact = Arithmetic(graph).run(inputs)
    layouts = [graph.layouts[name] for name in graph.outputs]
    return tuple(restride(value.to(lay.dtype), lay.stride) for value, lay in zip(exact, layouts, strict=True))


def fold_bookkeeping(graph: Graph, weights: Collection[str]) -> Graph:
    """Work out beforehand what depends on neither the inputs nor the `weights`: positions, masks, sizes."""
    weights = {*weights, *(node.inputs[0] for node in graph.nodes if qdq.dequantizes(node))}
    live = dataclasses.replace(graph, inputs=(*graph.inputs, *weights, *graph.written())).varying()
    kept = [node for node in needed_for(graph, graph.outputs) if node.outputs[0] in live]
    rest = subgraph_of(graph, kept, graph.outputs)
    folded = [name for name in rest.inputs if name not in graph.inputs]
    values = values_at(dataclasses.replace(graph, inputs=()), (), folded)
    constants = {**rest.constants, **dict(zip(folded, values, strict=True))}
    return dataclasses.replace(rest, inputs=graph.inputs, layouts=graph.layouts, constants=constants)
