"""Shrinks a failing subgraph to seeded random values and the smallest sizes that keep the same kind of fault."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from workbench.backends.protocol import NeedsNoBuild
from workbench.execution.plan.call import StageCall
from workbench.execution.sessions.job import CallResult
from workbench.graph import resize
from workbench.graph.cut import side_by_side
from workbench.graph.ir import Graph, Tensors
from workbench.graph.programs.fills import LIKENESS, Fill, fill_like, make_tensors
from workbench.judging.replay import Replay, ReplayResult
from workbench.numerics.layout import Layout
from workbench.probes.locating.subgraph import FailingSubgraph, replay_of
from workbench.probes.scripts.channel_fills import ONE_CHANNEL, fills_like_the_worst_channel
from workbench.results.errors import InputError, UnavailableError

_CANNOT_RUN = (UnavailableError, InputError, RuntimeError, IndexError, ValueError)
_MOST_TRIALS, _MOST_BUILDS = 60, 10
_LEAST_SIZE = 2  # A dimension of 1 has no layout, and engines treat it apart.
# Every dimension is first cut to these at once: a tiny size, and one more than the usual vector widths and tiles.
_BOLD_SIZES = (4, 9, 33)
_CLEAR_RATIO = 8  # A fault that is fewer floors off than this makes a poor reproducer.
_GARBAGE_RATIO = 1e4  # In fp16, that is at least ten times the result itself.
_CLEAR_CONTRAST = 2.5  # The same for a subtle fault, in correct roundings. Rounding twice gives 1.4.
_FEWEST_TO_CLEAR = 512  # In fewer elements a subtle fault can go unseen, so a clean run says nothing of it.
_HIGHEST_FLOOR = 0.05  # as a share of the signal; above it, random values have made the subgraph ill-conditioned


@dataclass(frozen=True, eq=False)
class Synthetic:
    """A subgraph whose tensors are all drawn from one seed: the weights, then each call's inputs."""

    graph: Graph
    fills: Mapping[str, Fill]
    earlier: Sequence[Sequence[tuple[Fill, Layout]]] = ()  # the inputs of calls that come first
    likeness: str = LIKENESS[0]  # how closely the values follow the real ones

    @classmethod
    def like(cls, subgraph: FailingSubgraph, likeness: str) -> Synthetic:
        graph = subgraph.graph
        real = {**graph.constants, **dict(zip(graph.inputs, subgraph.inputs, strict=True))}
        earlier = [[(fill_like(t, likeness), Layout.of(t)) for t in call] for call in subgraph.earlier]
        return cls(graph, {name: fill_like(tensor, likeness) for name, tensor in real.items()}, earlier, likeness)

    def in_place_of(self, subgraph: FailingSubgraph) -> FailingSubgraph:
        graph = self.graph
        random = torch.Generator().manual_seed(0)
        constants = make_tensors({name: self.fills[name] for name in graph.constants}, graph.layouts, random)
        made: list[Tensors] = []
        for call in (*self.earlier, [(self.fills[name], graph.layouts[name]) for name in graph.inputs]):
            fills = {name: fill for name, (fill, _) in zip(graph.inputs, call, strict=True)}
            layouts = {name: layout for name, (_, layout) in zip(graph.inputs, call, strict=True)}
            made.append(tuple(make_tensors(fills, layouts, random).values()))
        graph = dataclasses.replace(graph, constants=constants)
        return dataclasses.replace(subgraph, graph=graph, inputs=made[-1], earlier=tuple(made[:-1]))


@dataclass(frozen=True, eq=False)
class Reduced:
    original: Synthetic  # at the model's own sizes
    dimensions: Sequence[resize.Dimension]  # of the original
    sizes: Mapping[str, int]
    smallest: Synthetic  # at those sizes

    def at(self, sizes: Mapping[str, int]) -> Synthetic | None:
        """None if the operators refuse these sizes."""
        old = self.original.graph
        graph = resize.resized(old, self.dimensions, {**self.sizes, **sizes})
        if graph is None:
            return None
        earlier = [
            [
                (fill, _resized_alike(layout, old.layouts[name], graph.layouts[name]))
                for name, (fill, layout) in zip(graph.inputs, call, strict=True)
            ]
            for call in self.original.earlier
        ]
        return dataclasses.replace(self.original, graph=graph, earlier=earlier)


def run_synthetic(replay: Replay, subgraph: FailingSubgraph, case: Synthetic) -> ReplayResult | None:
    """None when the case cannot be run or judged."""
    try:
        small = replay_of(case.in_place_of(subgraph), replay)
        if not _can_be_judged(small):
            return None
        result = small.run()
        graph = small.call.graph
        too_few = small.subtle and graph.layouts[graph.outputs[0]].numel < _FEWEST_TO_CLEAR
        return None if too_few and not result.failed else result
    except _CANNOT_RUN:
        return None


def all_fail_in_one_build(replay: Replay, subgraph: FailingSubgraph, cases: Sequence[Synthetic]) -> bool:
    """Spares a build for each case, where every one is expected to fail. False says nothing of any of them."""
    is_steady = replay.conditions.rate == 1 and not subgraph.earlier
    if not is_steady or replay.dies or subgraph.program or replay.target.can(NeedsNoBuild):
        return False
    try:
        parts = [case.in_place_of(subgraph) for case in cases]
        smalls = [replay_of(part, replay) for part in parts]
        if not all(map(_can_be_judged, smalls)):
            return False
        graph = side_by_side([part.graph for part in parts])
        job = replay.job_for(graph, tuple(tensor for part in parts for tensor in part.inputs))
        with replay.session() as session:
            result = replay.plain_call(session, StageCall(replay.conditions.stage, 0, job, trace=lambda: graph))
        if result.failure or len(result.outputs) != len(graph.outputs):
            return False
        outputs = iter(result.outputs)
        own = [CallResult(tuple(itertools.islice(outputs, len(part.graph.outputs)))) for part in parts]
        return all(small.judge(each)[0] for small, each in zip(smalls, own, strict=True))
    except _CANNOT_RUN:
        return False


def _can_be_judged(small: Replay) -> bool:
    return not any(floor.relative > _HIGHEST_FLOOR or not floor.judged_count for floor in small.call.floors or ())


def shrink(replay: Replay, subgraph: FailingSubgraph) -> Iterator[Reduced]:
    """Ever smaller cases that keep the fault. There is none if no random values bring it out."""
    trials = 0
    most = _MOST_TRIALS if replay.target.can(NeedsNoBuild) else _MOST_BUILDS

    def keeps_the_fault(case: Synthetic) -> bool:
        nonlocal trials
        trials += 1
        result = run_synthetic(replay, subgraph, case)
        clear = _CLEAR_CONTRAST if subgraph.subtle else _CLEAR_RATIO
        if result is None or not result.ratio > clear:
            return False
        return result.failure == subgraph.status or (result.failure == "non-finite" and may_overflow())

    @functools.cache
    def may_overflow() -> bool:
        """Results that are wrong by orders of magnitude leave fp16's range or stay in it by chance."""
        layouts = [subgraph.graph.layouts[name] for name in subgraph.graph.outputs]
        if subgraph.status != "wrong" or all(layout.dtype != torch.float16 for layout in layouts):
            return False
        return replay_of(subgraph, replay).run().ratio > _GARBAGE_RATIO

    for original in _ever_closer(replay, subgraph):
        replay.plan.progress(f"replacing the tensors with random ones ({original.likeness})")
        if keeps_the_fault(original):
            break
    else:
        return

    # Each step towards a smaller hang would cost a whole timeout, and a program's lines have their sizes written in.
    dimensions = [] if subgraph.status == "hang" or subgraph.program else resize.dimensions(original.graph)
    best = Reduced(original, dimensions, {dim.name: dim.size for dim in dimensions}, original)
    tried = [best.sizes]

    def cut(limits: Mapping[str, int]) -> bool:
        """Whether it still fails with these dimensions at most so large. If so, that is the new best."""
        nonlocal best
        sizes = dict(best.sizes)
        for dim in (dim for dim in dimensions if dim.name in limits):
            sizes[dim.name] = min(sizes[dim.name], math.ceil(max(limits[dim.name], _LEAST_SIZE) / dim.step) * dim.step)
        if sizes in tried or trials >= most:
            return False
        tried.append(sizes)
        replay.plan.progress(f"shrinking to {', '.join(f'{name}={size}' for name, size in sizes.items())}")
        if (case := best.at(sizes)) and keeps_the_fault(case):
            best = dataclasses.replace(best, sizes=sizes, smallest=case)
        return best.sizes is sizes

    # The boldest cuts come first: everything at once, and then one dimension at a time.
    yield best
    if not any(cut(dict.fromkeys(best.sizes, limit)) for limit in _BOLD_SIZES):
        while cut({name: size // 2 for name, size in best.sizes.items()}):
            yield best
    if cut(dict.fromkeys(best.sizes, _LEAST_SIZE)):  # Most faults need no size at all.
        yield best
    for _ in range(2):  # Shrinking one dimension can let another shrink further.
        for name in sorted(best.sizes, key=lambda name: -best.sizes[name]):
            if not cut({name: _LEAST_SIZE}):
                while cut({name: best.sizes[name] // 2}):
                    yield best
    yield best


def _ever_closer(replay: Replay, subgraph: FailingSubgraph) -> Iterator[Synthetic]:
    """Cases with random values, of which each follows the real ones more closely than the last."""
    tried: list[object] = []
    for likeness in LIKENESS:
        case = Synthetic.like(subgraph, likeness)
        if (case.fills, case.earlier) not in tried:
            tried.append((case.fills, case.earlier))
            yield case
    if fills := fills_like_the_worst_channel(replay, subgraph):
        case = Synthetic.like(subgraph, "same range")
        yield dataclasses.replace(case, fills={**case.fills, **fills}, likeness=ONE_CHANNEL)


def _resized_alike(layout: Layout, old: Layout, new: Layout) -> Layout:
    """An earlier input follows the failing one from `old` to `new`, but keeps the sizes in which it differed."""
    if layout.shape == old.shape or len(layout.shape) != len(old.shape):
        return new if layout.shape == old.shape else layout
    shape = [
        after if own == before else own for own, before, after in zip(layout.shape, old.shape, new.shape, strict=True)
    ]
    return Layout.dense(shape, layout.dtype, layout.order)
