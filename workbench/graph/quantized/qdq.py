"""Where a graph rounds its activations to integers, and which calls an engine runs as one integer kernel.

A statically quantized layer is written as dequantize, operator, perhaps a ReLU, and quantize. An engine matches those
as one pattern, so a tap between them would make it run a float kernel instead. Engines also differ in how they take
and give integer tensors, but all take floats that are quantized at once.

So a traced graph gets a *reading* after each such quantize: a dequantize, whose float result stands for the layer's
output, and a quantize that gives the same integers back. A cut at a reading leaves whole patterns on both sides.
Where nothing is cut or read, `without_detours` takes the pair out again before an engine sees it.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from workbench.graph import ops
from workbench.graph.ir import Graph, Node, Ref, named_arguments, replace, resolve_op

Lookup = Callable[[str], torch.Tensor]

# An integer kernel applies these by narrowing the range of its output.
_CLAMPS = ("relu", "relu6", "hardtanh", "clamp")
# Engines hold the factor between two grids in 15 bits or so, and look functions up in tables. Only grids of more than
# 8 bits are fine enough to show that, so on those the spacing counts as this share of the range.
_FINEST_SPACING = 2**-12
_GRID_ARGUMENTS = ("scale", "scales", "zero_point", "zero_points", "axis", "block_size", "quant_min", "quant_max")


@dataclass(frozen=True, eq=False)
class IntegerGrid:
    """The values that a quantized tensor can hold. Each field broadcasts to the tensor."""

    low: torch.Tensor
    high: torch.Tensor
    spacing: torch.Tensor

    @classmethod
    def of(cls, dequantize: Node, graph: Graph, value: Lookup) -> IntegerGrid:
        """It asks the operator itself, since each kind lays out its scales in another way."""
        codes = graph.layouts[dequantize.inputs[0]]
        given = named_arguments(dequantize)
        shape = () if "per_tensor" in dequantize.site.op else codes.shape
        limits = torch.iinfo(codes.dtype)
        ends = replace([given.get("quant_min"), given.get("quant_max")], Ref, lambda ref: int(value(ref.name)))
        least = limits.min if ends[0] is None else ends[0]
        most = limits.max if ends[1] is None else ends[1]

        def at(code: int) -> torch.Tensor:
            filled = torch.full(shape, code, dtype=codes.dtype)
            args, kwargs = dequantize.bind(lambda name: filled if name == dequantize.inputs[0] else _plain(value(name)))
            return resolve_op(dequantize.site.op)(*args, **kwargs).double()

        low, high = at(least), at(most)
        return cls(low, high, (high - low) / (most - least))

    @property
    def usable_spacing(self) -> torch.Tensor:
        """The spacing to which an engine's output can be held."""
        return torch.maximum(self.spacing, (self.high - self.low) * _FINEST_SPACING)

    @property
    def levels(self) -> int:
        return round(((self.high - self.low) / self.spacing).nan_to_num(0.0).max().item()) + 1

    def clamp(self, values: torch.Tensor) -> torch.Tensor:
        return values.clamp(self.low.to(values.dtype), self.high.to(values.dtype))


def quantizes(node: Node) -> bool:
    return ops.is_quantization(node.site) and node.site.short_op.startswith("quantize")


def dequantizes(node: Node) -> bool:
    return ops.is_quantization(node.site) and node.site.short_op.startswith("dequantize")


def is_added(node: Node) -> bool:
    """It is one of a reading's two calls, which the model does not make. Their sites count down from -1."""
    return node.site.occurrence < 0


def is_reading(node: Node) -> bool:
    return is_added(node) and dequantizes(node)


def has_readings(graph: Graph) -> bool:
    """Whether the graph rounds activations to a grid that was fixed beforehand."""
    return any(map(is_reading, graph.nodes))


def users_of(graph: Graph) -> Mapping[str, list[Node]]:
    users = defaultdict(list)
    for node in graph.nodes:
        for name in node.inputs:
            users[name].append(node)
    return users


def same_grid(one: Node, other: Node, graph: Graph) -> bool:
    """Whether two calls that quantize or dequantize have the same scales, zero points and limits."""

    def agree(first: object, second: object) -> bool:
        if isinstance(first, Ref) and isinstance(second, Ref) and {first.name, second.name} <= graph.constants.keys():
            return torch.equal(graph.constants[first.name], graph.constants[second.name])
        return first == second

    ours, theirs = named_arguments(one), named_arguments(other)
    return all(agree(ours.get(name), theirs.get(name)) for name in _GRID_ARGUMENTS)


def with_readings(graph: Graph) -> Graph:
    """The same computation, with a reading after each activation that is rounded to a fixed grid."""
    if not any(map(quantizes, graph.nodes)):
        return graph
    users = users_of(graph)
    varying = graph.varying()
    layouts = dict(graph.layouts)
    nodes: list[Node] = []
    for node in graph.nodes:
        codes = node.outputs[0]
        readers = users[node.outputs[0]]
        is_static = quantizes(node) and codes in varying and varying.isdisjoint(node.inputs[1:]) and readers
        if not is_static or not all(_undoes(reader, node, graph) for reader in readers):
            nodes.append(node)
            continue
        made = f"{codes}_made"
        read = f"{codes}_read"
        number = -1 - len(nodes)
        layouts |= {made: layouts[codes], read: layouts[readers[0].outputs[0]]}
        nodes += [
            dataclasses.replace(node, outputs=(made,)),
            _added(readers[0], made, read, number),
            _added(node, read, codes, number),
        ]
    return dataclasses.replace(graph, nodes=tuple(nodes), layouts=layouts)


def without_detours(graph: Graph) -> Graph:
    """As the model wrote it, but for readings that are outputs, and the quantize after one that is an input."""
    source = {node.outputs[0]: node.inputs[0] for node in graph.nodes if is_reading(node)}
    direct = {n.outputs[0]: source[n.inputs[0]] for n in graph.nodes if is_added(n) and n.inputs[0] in source}
    direct = {codes: made for codes, made in direct.items() if codes not in graph.outputs}
    if not direct:
        return graph
    kept = [_rewired(node, direct) for node in graph.nodes if node.outputs[0] not in direct]
    needed = {*graph.outputs, *(name for node in kept for name in node.inputs)}
    return dataclasses.replace(graph, nodes=tuple(n for n in kept if not is_reading(n) or n.outputs[0] in needed))


def kernels(graph: Graph) -> dict[Node, list[Node]]:
    """For each reading, the calls that an engine fuses to give it, by the operator that the kernel is named for.

    Each list starts with that operator and ends with the reading. A quantize of a float result is a kernel by itself.
    """
    if not has_readings(graph):
        return {}
    made_by = {name: node for node in graph.nodes for name in node.outputs}
    users = users_of(graph)
    dequantized: set[str] = set()
    for node in graph.nodes:
        if dequantizes(node) or (node.is_view and node.inputs[0] in dequantized):
            dequantized.update(node.outputs)

    def private_source(node: Node) -> Node | None:
        """What computes its first input, if that is for this node alone."""
        name = node.inputs[0]
        source = made_by.get(name) if len(users[name]) == 1 and name not in graph.outputs else None
        return source if source and len(source.outputs) == 1 and not ops.is_quantization(source.site) else None

    found = {}
    for reading in filter(is_reading, graph.nodes):
        if (quantize := made_by.get(reading.inputs[0])) is None:
            continue
        before = list(filter(None, [private_source(quantize)]))
        if before and before[0].site.short_op.rstrip("_") in _CLAMPS and (operator := private_source(before[0])):
            before.insert(0, operator)
        chain = [*before, quantize, reading] if before and dequantized & {*before[0].inputs} else [quantize, reading]
        found[chain[0]] = chain
    return found


def main_node(graph: Graph) -> Node:
    """The operator that a small graph is about: its last, or the one that its last kernel is named for."""
    last = graph.nodes[-1]
    fused = kernels(graph) if is_reading(last) else {}
    return next((first for first, chain in fused.items() if chain[-1] is last), last)


def _undoes(reader: Node, quantize: Node, graph: Graph) -> bool:
    """Whether it dequantizes to floats from which quantizing again would give the very same integers."""
    to_float32 = graph.layouts[reader.outputs[0]].dtype == torch.float32
    takes_them = dequantizes(reader) and reader.inputs[0] == quantize.outputs[0]
    return takes_them and to_float32 and same_grid(reader, quantize, graph)


def _added(like: Node, given: str, result: str, number: int) -> Node:
    site = dataclasses.replace(like.site, occurrence=number)
    return Node(site, (Ref(given), *like.args[1:]), like.kwargs, (result,), like.source)


def _rewired(node: Node, names: Mapping[str, str]) -> Node:
    if names.keys().isdisjoint(node.inputs):
        return node
    args, kwargs = replace((node.args, dict(node.kwargs)), Ref, lambda ref: Ref(names.get(ref.name, ref.name)))
    return dataclasses.replace(node, args=args, kwargs=kwargs)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor  # torchao refuses float64
