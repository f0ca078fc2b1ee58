"""Shrinks a failing piece to seeded random values and the smallest sizes that keep the same kind of fault."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from workbench.backends.protocol import Watchable
from workbench.graph import resize
from workbench.graph.fills import LIKENESS, Fill, fill_like, make
from workbench.graph.ir import Graph, Tensors
from workbench.numerics.layout import Layout
from workbench.probes.fault import Fault, Piece, Showing
from workbench.results.errors import UnavailableError

_MOST_TRIALS = {True: 60, False: 10}  # by whether the engine is eager; elsewhere each costs a build
_LEAST_SIZE = 2  # a dimension of 1 has no layout, and engines treat it apart


@dataclass(frozen=True, eq=False)
class Synthetic:
    """A piece whose tensors are all drawn from one seed: the weights, then each call's inputs."""

    graph: Graph
    fills: Mapping[str, Fill]
    earlier: Sequence[Sequence[tuple[Fill, Layout]]] = ()  # the inputs of calls that come first
    likeness: str = LIKENESS[0]

    def piece(self, like: Piece) -> Piece:
        graph, random = self.graph, torch.Generator().manual_seed(0)
        constants = make({name: self.fills[name] for name in graph.constants}, graph.layouts, random)
        calls = [*self.earlier, [(self.fills[name], graph.layouts[name]) for name in graph.inputs]]
        made: list[Tensors] = []
        for call in calls:
            fills, layouts = (
                {name: pair[side] for name, pair in zip(graph.inputs, call, strict=True)} for side in (0, 1)
            )
            made.append(tuple(make(fills, layouts, random).values()))  # type: ignore[arg-type]
        return dataclasses.replace(
            like, graph=dataclasses.replace(graph, constants=constants), inputs=made[-1], before=tuple(made[:-1])
        )


@dataclass(frozen=True, eq=False)
class Reduced:
    original: Synthetic  # at the model's own sizes
    dimensions: Sequence[resize.Dimension]  # of the original
    sizes: Mapping[str, int]
    case: Synthetic


def shows_in(fault: Fault, case: Synthetic) -> Showing | None:
    """None when the case cannot be run or judged."""
    assert fault.piece is not None
    try:
        small = fault.of_piece(case.piece(fault.piece))
        floors = small.subject.floors or ()
        if any(floor.relative > 0.05 or not floor.judged_count for floor in floors):
            return None
        return small.shows()
    except (UnavailableError, RuntimeError, IndexError, ValueError):
        return None


def at_sizes(original: Synthetic, dimensions: Sequence[resize.Dimension], sizes: Mapping[str, int]) -> Synthetic | None:
    graph = resize.resized(original.graph, dimensions, sizes)
    if graph is None:
        return None
    # An earlier call keeps the sizes in which it differed.
    earlier = [
        [
            (fill, _alike(layout, original.graph.layouts[name], graph.layouts[name]))
            for name, (fill, layout) in zip(graph.inputs, call, strict=True)
        ]
        for call in original.earlier
    ]
    return dataclasses.replace(original, graph=graph, earlier=earlier)


def reduce_piece(fault: Fault) -> Reduced | None:
    """None if no random values bring the fault out."""
    piece = fault.piece
    assert piece is not None
    trials = 0

    def keeps_the_fault(case: Synthetic | None) -> bool:
        nonlocal trials
        trials += case is not None
        showing = case and shows_in(fault, case)
        # A fault that barely clears the bar makes a poor reproducer.
        return bool(showing and showing.failure == piece.status and showing.ratio > 8)

    original = None
    for likeness in LIKENESS:
        fault.prepared.progress(f"replacing the tensors with random ones ({likeness})")
        if keeps_the_fault(candidate := _synthetic(piece, likeness)):
            original = candidate
            break
    if original is None:
        return None

    # Each step towards a smaller hang would cost a whole timeout.
    dimensions = [] if piece.status == "hang" else resize.dimensions(original.graph)
    best = Reduced(original, dimensions, {dim.name: dim.size for dim in dimensions}, original)
    fault.reduced = best
    refused: list[Mapping[str, int]] = []

    def attempt(change: Mapping[str, int]) -> bool:
        nonlocal best
        sizes = {**best.sizes, **change}
        if sizes == best.sizes or sizes in refused or trials >= _MOST_TRIALS[fault.target.can(Watchable)]:
            return False
        fault.prepared.progress(f"shrinking to {', '.join(f'{name}={size}' for name, size in sizes.items())}")
        case = at_sizes(original, dimensions, sizes)
        if case and keeps_the_fault(case):
            best = fault.reduced = dataclasses.replace(best, sizes=sizes, case=case)
        else:
            refused.append(sizes)
        return best.sizes is sizes

    def capped(dim: resize.Dimension, limit: int) -> int:
        return min(best.sizes[dim.name], max(1, math.ceil(max(limit, _LEAST_SIZE) / dim.step)) * dim.step)

    # The boldest cuts first: everything at once, then one dimension at a time.
    if not any(attempt({dim.name: capped(dim, limit) for dim in dimensions}) for limit in (4, 9, 33)):
        while attempt({dim.name: capped(dim, best.sizes[dim.name] // 2) for dim in dimensions}):
            pass
    for _ in range(2):
        for dim in sorted(dimensions, key=lambda dim: -best.sizes[dim.name]):
            if not attempt({dim.name: capped(dim, _LEAST_SIZE)}):
                while attempt({dim.name: capped(dim, best.sizes[dim.name] // 2)}):
                    pass
    return best


def _synthetic(piece: Piece, likeness: str) -> Synthetic:
    graph = piece.graph
    real = {**graph.constants, **dict(zip(graph.inputs, piece.inputs, strict=True))}
    earlier = [[(fill_like(tensor, likeness), Layout.of(tensor)) for tensor in call] for call in piece.before]
    return Synthetic(graph, {name: fill_like(tensor, likeness) for name, tensor in real.items()}, earlier, likeness)


def _alike(layout: Layout, old: Layout, new: Layout) -> Layout:
    if layout.shape == old.shape or len(layout.shape) != len(old.shape):
        return new if layout.shape == old.shape else layout
    shape = [
        after if own == before else own for own, before, after in zip(layout.shape, old.shape, new.shape, strict=True)
    ]
    return Layout.dense(shape, layout.dtype, layout.order)
