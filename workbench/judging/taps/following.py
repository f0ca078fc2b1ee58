"""Tests an excuse for an output that is above the floor, though each operator is right given its inputs.

An engine may take the other side of a jump, pick another of several right answers, or sum in a narrow accumulator.
So the reference is computed again, and at those operators it takes the engine's result in place of its own. The excuse
holds only if the engine reached each of them with the reference's operands, and ends at the reference's output.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch

from workbench.execution.plan.call import StageCall
from workbench.execution.plan.run_plan import RunPlan
from workbench.graph import ops
from workbench.graph.arithmetic import cost
from workbench.graph.arithmetic.evaluate import Arithmetic, Values
from workbench.graph.arithmetic.ideal_engine import IdealEngine
from workbench.graph.arithmetic.reference import trials_for, working_dtype
from workbench.graph.ir import Graph, Node, Site, Tensors, replace
from workbench.graph.state import with_state_passed
from workbench.graph.tracing.tap import Observation
from workbench.judging.verdict.measurements import Following
from workbench.numerics.assessment import assess
from workbench.numerics.floor import NEAR, Floor
from workbench.numerics.formats import dtype_like, is_inexact, is_narrow
from workbench.numerics.jumps import has_jumped
from workbench.results.errors import UnavailableError

# Tracing and tapping see these differently, and a model may call them on one device only, without changing a value.
_BOOKKEEPING = ("to", "_to_copy", "contiguous", "clone", "alias", "detach", "lift_fresh", "requires_grad", "as_strided")


@dataclass(frozen=True, eq=False)
class TappedCall:
    """What is kept of one tapped call, for the reference to follow."""

    call: StageCall
    operators: Mapping[Site, Observation]  # those that may need following, without their weights
    outputs: Tensors
    signatures: Sequence[str] | None  # of every operator, where the engine ran the model's code and not our graph


def without_weights(seen: Observation) -> Observation:
    """The reference has its own, and a tap on a device brings a copy of each."""
    kept = {name: tensor for name, tensor in zip(seen.graph.inputs, seen.inputs, strict=True) if name[:2] != "w_"}
    return Observation(dataclasses.replace(seen.graph, inputs=tuple(kept)), tuple(kept.values()), seen.outputs)


def signature(node: Node, graph: Graph) -> str:
    """Equal on every device for the same call of the model's code. Empty for a call that changes no value."""
    name = node.site.short_op.rstrip("_")
    if name in _BOOKKEEPING or "empty" in name or node.site.occurrence < 0:
        return ""
    arguments = replace(node.bind(lambda operand: graph.layouts[operand].shape), torch.device, lambda _: None)
    return f"{node.site.op} {node.site.module} {arguments}"


def follow(plan: RunPlan, tapped: Sequence[TappedCall], excused: Collection[Site]) -> Following:
    """`tapped` is one call, or the steps of a model that keeps state. Jumps are followed, and so are the `excused`."""
    plan.progress("computing the reference again, with the engine's choices")
    follower = _Follower(plan)
    same_calls = True
    is_retraced = False
    try:
        for each in tapped:
            taken = {
                site: seen
                for site, seen in each.operators.items()
                if site in excused or ops.is_discontinuous(seen.graph)
            }
            graph = each.call.graph
            if not _has_the_same_calls(each, graph) and (retraced := _retraced(plan, each)):
                graph, is_retraced = retraced, True
            same_calls = same_calls and _has_the_same_calls(each, graph)
            follower.walk(each, graph, taken)
    except (RuntimeError, IndexError, ValueError):  # The engine's side of a jump gives other sizes than were traced.
        return Following(crossed=follower.crossed, ratio=follower.ratio, is_lost=True)
    # Past a crossed jump, a model's code may rightly take another path than the one that was traced.
    is_lost = bool(follower.crossed) and not same_calls and not is_retraced and follower.ratio > NEAR
    return Following(follower.crossed, follower.ratio, follower.is_far, same_calls, is_lost)


def _has_the_same_calls(tapped: TappedCall, graph: Graph) -> bool:
    if tapped.signatures is None:
        return True
    traced = (signature(node, graph) for node in graph.nodes)
    return Counter(filter(None, traced)) == Counter(filter(None, tapped.signatures))


def _retraced(plan: RunPlan, tapped: TappedCall) -> Graph | None:
    """The model's calls when each jump falls as it did on the engine, as when a router picks another expert."""
    sides = [(site, seen.outputs) for site, seen in tapped.operators.items() if ops.is_discontinuous(seen.graph)]
    if not sides or tapped.call.step:
        return None
    try:
        return plan.model.trace_with_results(tapped.call, sides)
    except UnavailableError:
        return None


class _Follower:
    """Walks the reference and the trials of its floor side by side."""

    def __init__(self, plan: RunPlan) -> None:
        self.plan = plan
        self._widen = plan.new_widener()
        self.ratio, self.is_far = 0.0, False  # of the engine's value that is furthest from the reference's
        self.crossed = ""  # names the first jump at which the engine took another side
        self._states: dict[int, dict[str, torch.Tensor]] = {}  # what each walk's earlier steps have left

    def walk(self, tapped: TappedCall, own: Graph, taken: Mapping[Site, Observation]) -> None:
        graph = self._widen(with_state_passed(own))
        narrow = self.plan.narrow
        operands, results = _by_traced_node(graph, taken)
        compared = [name for names in operands.values() for name in names]
        trials = (IdealEngine(graph, narrow, trial, also_judged=compared) for trial in range(trials_for(graph)))
        engines = [Arithmetic(graph), *trials]
        walks = [engine.start(self._inputs(tapped.call, own, number)) for number, engine in enumerate(engines)]
        running = [engine.walk(values) for engine, values in zip(engines, walks, strict=True)]
        claimed = engines[1].claimed
        written = graph.written()
        unset = _never_initialised(graph)
        # A wide tensor holds the rounding of the narrow ones that it was computed from.
        coarse = is_narrow(working_dtype(graph, dtype_like(narrow)))

        moved: dict[Observation, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for node in graph.nodes:
            self.plan.clock.check()
            for name, (value, seen) in operands.get(node, {}).items():
                if name not in unset:
                    self._compare(value, [values[name] for values in walks], claimed(name), coarse)
                    moved.setdefault(seen, []).append((value, walks[0][name]))
            for each in running:
                next(each)
            for name, (value, seen) in results.get(node, {}).items():
                is_jump = not self.crossed and ops.is_discontinuous(seen.graph)
                if is_jump and has_jumped((value, walks[0][name]), moved.get(seen, ()), claimed(name)):
                    self.crossed = str(seen.node.site)
                for values in walks:
                    _put(values, name, value, in_place=name in written)
            for _, seen in results.get(node, {}).values():
                moved.pop(seen, None)

        for name, output in zip(own.outputs, tapped.outputs, strict=False):
            self._compare(output, [values[name] for values in walks], claimed(name), coarse)
        for number, values in enumerate(walks):
            self._states[number].update({path: values[name] for path, name in own.state_after.items()})

    def _inputs(self, call: StageCall, graph: Graph, walk: int) -> Tensors:
        left = self._states.setdefault(walk, {})
        state = [
            left[path] if path in call.state.inherited and path in left else graph.constants[name]
            for name, path in graph.state_before.items()
        ]
        return tuple(tensor.to(cost.gpu_for(graph) or "cpu") for tensor in (*call.job.inputs, *state))

    def _compare(self, value: torch.Tensor, walked: Sequence[torch.Tensor], dtype: torch.dtype, coarse: bool) -> None:
        exact, *trials = walked
        if is_inexact(exact.dtype):
            exact = exact.to(torch.promote_types(exact.dtype, torch.float64))
        floor = dataclasses.replace(Floor.from_trials(exact, trials, dtype), quantized=coarse)
        found = assess(value, floor)
        self.ratio = max(self.ratio, found.ratio)
        self.is_far |= found.status not in ("ok", "elevated")


_EngineValues = dict[Node, dict[str, tuple[torch.Tensor, Observation]]]


def _by_traced_node(graph: Graph, taken: Mapping[Site, Observation]) -> tuple[_EngineValues, _EngineValues]:
    """The operands that the engine had and the results that it gave, under the traced graph's nodes and names."""
    by_site = {node.site: node for node in graph.nodes}
    operands: _EngineValues = {}
    results: _EngineValues = {}
    for seen in taken.values():
        given = dict(zip(seen.graph.inputs, seen.inputs, strict=True))
        gave = dict(zip(seen.graph.outputs, seen.outputs, strict=True))
        for ran in seen.graph.nodes:
            node = by_site.get(ran.site)
            if node is None or len(node.inputs) != len(ran.inputs) or len(node.outputs) != len(ran.outputs):
                continue
            for theirs, ours in zip(ran.inputs, node.inputs, strict=True):
                if theirs in given:
                    operands.setdefault(node, {})[ours] = given[theirs], seen
            for theirs, ours in zip(ran.outputs, node.outputs, strict=True):
                if theirs in gave:
                    results.setdefault(node, {})[ours] = gave[theirs], seen
    return operands, results


def _put(values: Values, name: str, value: torch.Tensor, *, in_place: bool) -> None:
    if in_place:  # Other views of its memory must see it too.
        values[name].copy_(value)
    else:
        values[name] = value.to(values[name].device)


def _never_initialised(graph: Graph) -> set[str]:
    """The values that may hold what `torch.empty` left there."""
    unset: set[str] = set()
    for node in graph.nodes:
        shared = node.inputs[:1] if node.is_view else node.results_in_place
        if "empty" in node.site.short_op or not unset.isdisjoint(shared):
            unset.update(node.outputs)
    return unset
