"""The places where a quantized graph rounds a weight or an activation, and the layer that each is there for."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from workbench.graph import cut, ops
from workbench.graph.ir import Graph, Node, Ref, Site, named_arguments
from workbench.graph.quantized import qdq
from workbench.graph.quantized.qdq import IntegerGrid

# These move or pick values, so what is on a grid before them is still on it afterwards.
_KEEPS_GRID = re.compile(r"reshape|flatten|contiguous|clone|dropout|max_pool\dd|relu|permute|(un)?squeeze|slice|cat")
# A float weight is the source of a quantized one if this share of its values are within a level. Others may be clipped.
_MATCHING_SHARE = 0.9


@dataclass(frozen=True, eq=False)
class Rounding:
    part: Literal["weights", "input", "output"]  # of its layer
    layer: str
    quantize: Node | None  # None for a weight that is stored as integers
    readers: tuple[Node, ...]  # the calls that dequantize it
    holders: frozenset[str]  # the layers that must all be wider before a quantizer leaves it out
    repeats: tuple[Node, ...] = ()  # later calls that round the same values to the same grid

    @property
    def site(self) -> Site:
        """The same in the graph of each sample."""
        return (self.quantize or self.readers[0]).site


def roundings_of(graph: Graph) -> list[Rounding]:
    """In the order in which the graph makes them."""
    return list(_Finder(graph).found())


class _Finder:
    def __init__(self, traced: Graph) -> None:
        self.heads = {chain[-2].site: head for head, chain in qdq.kernels(traced).items() if len(chain) > 2}
        self.graph = graph = qdq.without_detours(traced)
        self.users = qdq.users_of(graph)
        self.made_by = cut.producers(graph)
        self.varying = graph.varying()
        self.in_kernels = {head.site for head in self.heads.values()}

    def found(self) -> Iterator[Rounding]:
        pairs = {node: tuple(self.users[node.outputs[0]]) for node in self.graph.nodes if self._is_undone(node)}
        firsts: dict[Node, Node] = {}
        for node in pairs:
            earlier = self._on_its_grid_since(node)
            firsts[node] = firsts.get(earlier, node) if earlier else node
        for node in self.graph.nodes:
            if qdq.dequantizes(node) and node.inputs[0] in self.graph.constants.keys() - self.varying:
                yield self._weight(None, (node,))
            elif node in pairs and node.inputs[0] not in self.varying:
                yield self._weight(node, pairs[node])
            elif firsts.get(node) is node:
                repeats = tuple(other for other in pairs if firsts[other] is node and other is not node)
                yield self._activation(node, pairs[node], repeats)

    def _is_undone(self, node: Node) -> bool:
        readers = self.users[node.outputs[0]]
        return qdq.quantizes(node) and bool(readers) and all(map(qdq.dequantizes, readers))

    def _on_its_grid_since(self, quantize: Node) -> Node | None:
        """An earlier quantize call that leaves this one nothing to round."""
        source = self.made_by.get(quantize.inputs[0])
        while source and len(source.inputs) == 1 and (source.is_view or _keeps_grid(source)):
            source = self.made_by.get(source.inputs[0])
        if source and qdq.dequantizes(source) and qdq.same_grid(source, quantize, self.graph):
            return self.made_by.get(source.inputs[0])
        return None

    def _consumers(self, node: Node) -> Iterator[Node]:
        """The operators that compute with its result."""
        for user in self.users[node.outputs[0]]:
            passes_on = user.is_view or qdq.dequantizes(user) or user.site.short_op in ("to", "reshape")
            yield from self._consumers(user) if passes_on else [user]

    def _weight(self, quantize: Node | None, readers: tuple[Node, ...]) -> Rounding:
        layer = next(self._consumers(readers[0]), readers[0]).site.module
        return Rounding("weights", layer, quantize, readers, frozenset([layer]))

    def _activation(self, quantize: Node, readers: tuple[Node, ...], repeats: tuple[Node, ...]) -> Rounding:
        head = self.heads.get(quantize.site)
        consumers = [user for each in (quantize, *repeats) for user in self._consumers(each)]
        consumers = [user for user in consumers if ops.is_product(user.site) or user.site in self.in_kernels]
        holders = frozenset(node.site.module for node in (*filter(None, [head]), *consumers))
        # An activation function between two quantized layers looks like a kernel, but the rounding is not for its sake.
        product = next((user for user in consumers if ops.is_product(user.site)), None)
        if head and (len(head.inputs) > 1 or not product):
            return Rounding("output", head.site.module, quantize, readers, holders, repeats)
        layer = (product or next(iter(consumers), quantize)).site.module
        return Rounding("input", layer, quantize, readers, holders or frozenset([layer]), repeats)


def _keeps_grid(node: Node) -> bool:
    return bool(_KEEPS_GRID.fullmatch(node.site.short_op.rstrip("_")))


def float_weight(rounding: Rounding, graph: Graph, unquantized: Graph) -> torch.Tensor | None:
    """What a stored weight was before it was rounded. It is found by its values, since quantizers rename weights."""
    (reader,) = rounding.readers
    if not set(reader.inputs) <= graph.constants.keys():
        return None
    (rounded,) = cut.run_exactly(cut.subgraph_of(graph, [reader], reader.outputs), ())
    spacing = IntegerGrid.of(reader, graph, graph.constants.__getitem__).spacing.float()
    candidates = [each for each in _weights(unquantized) if each[1].numel() == rounded.numel()]
    for _, weight in sorted(candidates, key=lambda each: each[0] != rounding.layer):
        orientations = (weight, weight.T) if weight.dim() == 2 else (weight,)  # ONNX's MatMul has it transposed.
        for turned in orientations:
            turned = turned.float().reshape(rounded.shape)
            if ((turned - rounded).abs() <= spacing).float().mean() >= _MATCHING_SHARE:
                return turned
    return None


@functools.lru_cache(maxsize=1)
def _weights(graph: Graph) -> list[tuple[str, torch.Tensor]]:
    """Each float weight with its layer. A quantizer first folds a batch norm into the layer before it."""
    found, made_by = [], cut.producers(graph)
    for node in graph.nodes:
        source = made_by.get(node.inputs[0]) if node.site.short_op == "batch_norm" else None
        if source and ops.is_product(source.site):
            found += [(source.site.module, tensor) for tensor in _folded(source, node, graph)]
    for node in graph.nodes:
        constants = (graph.constants[name] for name in node.inputs if name in graph.constants)
        found += [(node.site.module, tensor) for tensor in constants if tensor.is_floating_point()]
    return found


def _folded(layer: Node, norm: Node, graph: Graph) -> list[torch.Tensor]:
    def held(node: Node, argument: str, default: float) -> torch.Tensor:
        ref = named_arguments(node).get(argument)
        return graph.constants.get(ref.name if isinstance(ref, Ref) else "", torch.tensor(default)).float()

    factor = held(norm, "weight", 1.0) * (held(norm, "running_var", 1.0) + named_arguments(norm)["eps"]).rsqrt()
    bias = (held(layer, "bias", 0.0) - held(norm, "running_mean", 0.0)) * factor + held(norm, "bias", 0.0)
    weight = held(layer, "weight", 0.0)
    axis = int("transpose" in layer.site.op)
    if weight.dim() < 2 or weight.shape[axis] != factor.numel():
        return []
    return [(weight.movedim(axis, -1) * factor).movedim(-1, axis), bias]
