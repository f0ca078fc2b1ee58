"""Changes the sizes in a small graph. Which sizes must move together is found by trying, so any operator will do."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from workbench.graph import ops
from workbench.graph.arithmetic.evaluate import Arithmetic
from workbench.graph.ir import Graph, Node, Ref, resolve_op
from workbench.graph.quantized.qdq import main_node
from workbench.numerics.layout import Layout, restride

_SIZE_ARGUMENTS = ("size", "shape", "sizes", "output_size")
_MOST_SLOTS = 10  # searched together: the trials double with each

# A dimension of an input or weight, by its name; or an entry of a list of sizes, by node and argument.
Slot = tuple[str | tuple[int, int], int]


@dataclass(frozen=True)
class Dimension:
    name: str
    size: int
    slots: Mapping[Slot, int]  # their sizes now, which change in proportion

    @property
    def step(self) -> int:
        return self.size // math.gcd(*self.slots.values())


def dimensions(graph: Graph) -> list[Dimension]:
    slots = _slots(graph)
    by_size: dict[int, list[Slot]] = defaultdict(list)
    for slot, size in slots.items():
        by_size[size].append(slot)
    groups: list[Sequence[Slot]] = []
    for alike in by_size.values():
        groups += _independent(graph, slots, alike)
    groups += _independent(graph, slots, [slot for slot in slots if not any(slot in group for group in groups)])

    found: list[Dimension] = []
    for group in sorted(groups, key=lambda group: list(slots).index(group[0])):
        if any(isinstance(owner, str) for owner, _ in group):
            name = _name(graph, next(slot for slot in group if isinstance(slot[0], str)))
            taken = sum(other.name.rstrip("0123456789") == name for other in found)
            sizes = {slot: slots[slot] for slot in group}
            found.append(Dimension(f"{name}{taken + 1 if taken else ''}", max(sizes.values()), sizes))
    return found


def resized(graph: Graph, dims: Sequence[Dimension], sizes: Mapping[str, int]) -> Graph | None:
    """None if the operators refuse these sizes. The weights are left as zeros."""
    return _with(graph, {slot: old * sizes[dim.name] // dim.size for dim in dims for slot, old in dim.slots.items()})


def with_layouts(graph: Graph, layouts: Mapping[str, Layout]) -> Graph | None:
    """With these layouts for inputs and weights, and the rest worked out anew. The weights are left as zeros."""
    layouts = {**graph.layouts, **layouts}
    values = {name: _zeros(layouts[name]) for name in (*graph.inputs, *graph.constants)}
    constants = {name: values[name] for name in graph.constants}
    arithmetic, nodes = Arithmetic(graph), []
    try:
        for node in graph.nodes:
            node = _following_its_input(node, graph.layouts, layouts)
            if _has_more_key_heads(node, layouts):
                return None
            results = arithmetic.call(node, {name: values[name] for name in node.inputs}, torch.float32)
            for name, tensor in zip(node.outputs, results, strict=True):
                values[name] = tensor
                layouts[name] = Layout(tuple(tensor.shape), layouts[name].dtype, tensor.stride())
            nodes.append(node)
    except (RuntimeError, IndexError, ValueError, AssertionError, TypeError):
        return None
    if any(not layouts[name].numel and graph.layouts[name].numel for name in graph.outputs):
        return None
    return dataclasses.replace(graph, nodes=tuple(nodes), layouts=layouts, constants=constants)


def _has_more_key_heads(node: Node, layouts: Mapping[str, Layout]) -> bool:
    """Torch's flash attention for the CPU then divides by zero, which kills the process."""
    if "flash_attention" not in node.site.op:
        return False
    query, key = (layouts[name].shape for name in node.inputs[:2])
    return key[1] > query[1]


def _zeros(layout: Layout) -> torch.Tensor:
    return restride(torch.zeros(layout.shape, dtype=layout.dtype), layout.stride)


def _slots(graph: Graph) -> dict[Slot, int]:
    slots: dict[Slot, int] = {}
    for name in (*graph.inputs, *graph.constants):
        slots.update({(name, dim): size for dim, size in enumerate(graph.layouts[name].shape)})
    for position, node in enumerate(graph.nodes):
        for index, value in _lists(node, _SIZE_ARGUMENTS):
            slots.update({((position, index), dim): size for dim, size in enumerate(value)})
    return {slot: size for slot, size in slots.items() if size > 1}


def _lists(node: Node, names: Sequence[str]) -> Iterator[tuple[int, Sequence[int]]]:
    for index, (argument, value) in enumerate(zip(resolve_op(node.site.op)._schema.arguments, node.args, strict=False)):
        if argument.name in names and isinstance(value, list | tuple):
            yield index, value


def _independent(graph: Graph, sizes: Mapping[Slot, int], pool: Sequence[Slot]) -> list[Sequence[Slot]]:
    """The smallest sets of these slots that can be doubled on their own."""
    groups: list[Sequence[Slot]] = []
    counts = range(1, len(pool) + 1) if len(pool) <= _MOST_SLOTS else (1, 2, len(pool))
    for count in counts:
        for group in itertools.combinations(pool, count):
            is_free = not any(set(group) & set(other) for other in groups)
            if is_free and _with(graph, {slot: 2 * sizes[slot] for slot in group}):
                groups.append(group)
    return groups


def _with(graph: Graph, sizes: Mapping[Slot, int]) -> Graph | None:
    layouts = {}
    for name in (*graph.inputs, *graph.constants):
        old = graph.layouts[name]
        shape = tuple(sizes.get((name, dim), size) for dim, size in enumerate(old.shape))
        layouts[name] = old if shape == old.shape else _reshaped(old, shape)
    nodes = []
    for position, node in enumerate(graph.nodes):
        args = list(node.args)
        for index, value in _lists(node, _SIZE_ARGUMENTS):
            args[index] = [sizes.get(((position, index), dim), size) for dim, size in enumerate(value)]
        nodes.append(dataclasses.replace(node, args=tuple(args)))
    return with_layouts(dataclasses.replace(graph, nodes=tuple(nodes)), layouts)


def _reshaped(old: Layout, shape: tuple[int, ...]) -> Layout:
    if old.is_dense:
        return Layout.dense(shape, old.dtype, old.order)
    # Keep it a slice of something larger, since that may be what brings the fault out.
    padded = [size * 2 if dim == old.order[-1] else size for dim, size in enumerate(shape)]
    return Layout(shape, old.dtype, Layout.dense(padded, old.dtype, old.order).stride)


def _following_its_input(node: Node, old: Mapping[str, Layout], new: Mapping[str, Layout]) -> Node:
    """Arguments that spell out whole dimensions of the first input change with them."""
    args = list(node.args)
    if args and isinstance(args[0], Ref):
        before, after = old[args[0].name].shape, new[args[0].name].shape
        for index, value in _lists(node, ("block_size", "normalized_shape")):
            args[index] = [after[d] if size == before[d] > 1 else size for d, size in enumerate(value, -len(value))]
    return dataclasses.replace(node, args=tuple(args))


def _name(graph: Graph, slot: Slot) -> str:
    owner, dim = slot
    assert isinstance(owner, str)
    rank = len(graph.layouts[owner].shape)
    last = main_node(graph).site
    is_first = owner == (*graph.inputs, *graph.constants)[0]
    if ops.is_product(last) and "conv" not in last.op:
        return {1: "K", 2: "M"}.get(rank - dim, "batch") if is_first else "N"
    if "conv" in last.op and not is_first:
        return "C_out" if dim == 0 else "kernel"
    if rank == 4:
        return (("batch", "heads", "length", "head_size") if "attention" in last.op else ("batch", "C", "H", "W"))[dim]
    return {1: "columns" if rank > 1 else "length", 2: "rows"}.get(rank - dim, "batch")
