"""Reads every operator's inputs and outputs in one run, and judges each operator as it arrives."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from workbench.backends.protocol import Watchable
from workbench.execution.clock import OutOfTime
from workbench.execution.plan.call import StageCall
from workbench.execution.reference.state import names_left, state_of
from workbench.execution.sessions.job import CallResult
from workbench.execution.sessions.session import Session
from workbench.graph import cut, ops
from workbench.graph import whole_graph_taps as whole_graph
from workbench.graph.arithmetic.evaluate import Arithmetic
from workbench.graph.ir import Graph, Site, Tensors
from workbench.graph.state import with_state_passed
from workbench.graph.tracing.tap import Observation
from workbench.judging.operators import experiments
from workbench.judging.operators.check import Judgement, judge_operator
from workbench.judging.operators.narrower_format import without_partial_sums
from workbench.judging.replay import Replay, judge_call
from workbench.judging.taps import following
from workbench.judging.taps.following import TappedCall
from workbench.judging.taps.layers import LayerRows, Row, with_edges
from workbench.judging.verdict.measurements import Following
from workbench.numerics.floor import NEAR
from workbench.numerics.layout import Digests
from workbench.numerics.metrics import statistics
from workbench.results.errors import UnavailableError
from workbench.results.words import beyond_rounding, off_by
from workbench.worker.instruments import Instruments

# A proof needs a suspect's tensors, and a model can have hundreds of suspects, so only the first are held.
_HELD_OF_EACH_OPERATOR, _HELD_IN_ALL = 6, 16
_GARBAGE = 1e15  # No sound activation is this large, and its square overflows fp32 soon after.


@dataclass(frozen=True, eq=False)
class Suspect:
    site: Site
    seen: Observation | None  # None unless its tensors were held
    judgement: Judgement
    why: str  # it came under suspicion


@dataclass(frozen=True)
class TapResult:
    runs: int = 0
    shown: bool = False  # The model's output was still wrong with the taps in place.
    ratio: float = 0.0  # of that output to the floor, in the last run
    suspects: Mapping[Site, Suspect] = field(default_factory=dict)
    layers: Sequence[Row] = ()  # of the last run
    sites: Sequence[Site] = ()  # of those layers
    excused: Mapping[Site, str] = field(default_factory=dict)  # above their floor in a way that an engine may be
    unjudged: Collection[str] = ()  # operators that have no reference
    unsure: Collection[Site] = ()  # as far off as a narrow accumulator would be, which no experiment could settle
    unconfirmed: Collection[Site] = ()  # suspects against which there is only one reference, and that not the model
    died_in: Site | None = None
    out_of_time: bool = False  # The time budget ended before the experiments did.
    # For testing an excuse, if the runs were above the floor: the last run, or each step of a model that keeps state.
    calls: Sequence[TappedCall] = ()
    following: Following | None = None  # the result of that test, where it was made while tapping


def read_taps(
    replay: Replay,
    *,
    deferred: bool = False,
    follow: bool = True,
    attempts: int | None = None,
    pinned: Collection[Site] = (),
    overflows: bool = False,
) -> TapResult:
    """Tap run after run, until one shows the fault. Raises UnavailableError if the engine cannot be tapped.

    Args:
        deferred: Keep the copies on the device until the run ends, so that no race is hidden by waiting for them.
        follow: Also measure the error that has built up at each layer.
        pinned: Operators to compute on the CPU, which uncovers a fault that their garbage was hiding.
        overflows: The model's own values do, so that an operator which gets NaN or infinity is not judged.
    """
    tapper = _OperatorTapper(replay, deferred, follow, pinned, overflows)
    runs = 0
    status = None
    ratio = 0.0
    died = False
    for result in dataclasses.replace(replay, make_call=tapper.make_call).attempts(attempts):
        if result.failure and not replay.dies:
            raise UnavailableError(f"a {result.failure} of its own: {result.detail}")
        runs, died = runs + 1, bool(result.failure)
        del tapper.calls[:-1]  # Only the last run is followed.
        status, ratio = judge_call(result, replay.call.floors, replay.conditions.threshold)
        if status or (tapper.suspects and replay.conditions.status == "ok"):
            break
    found = tapper.result(replay.call)
    died_in = tapper.started if died else None
    return dataclasses.replace(found, runs=runs, shown=status is not None, ratio=ratio, died_in=died_in)


def read_steps(replay: Replay, *, overflows: bool = False) -> tuple[TapResult, int]:
    """For a model that keeps state: tap every step up to the replay's, each on the state that the engine itself left.

    An operator may spoil the state many steps before an output shows it. Also returns the first step with a suspect.
    """
    tapper = _OperatorTapper(replay, False, False, (), overflows)
    ratio = 0.0
    first_seen: dict[Site, int] = {}
    with replay.session() as session:
        for call in (*replay.earlier, replay.call):
            if (result := tapper.make_call(session, call, True)).failure:
                raise UnavailableError(f"a {result.failure} of its own: {result.detail}")
            ratio = max(ratio, judge_call(result, call.floors, NEAR)[1])
            first_seen = dict.fromkeys(tapper.suspects, call.sample) | first_seen
            if tapper.suspects.keys() - tapper.open.keys():
                break
    found = dataclasses.replace(tapper.result(call), runs=1, shown=ratio > NEAR, ratio=ratio)
    return found, min((first_seen.get(site, call.sample) for site in found.suspects), default=call.sample)


def graph_to_tap(
    call: StageCall, graph: Graph, state: Mapping[str, torch.Tensor], pinned: Collection[Site] = ()
) -> tuple[Graph, Tensors]:
    """The graph with its state and its pinned operators' results as further inputs, and all of its inputs.

    `state` is what earlier calls left on the engine.
    """
    whole = with_state_passed(graph)
    given = (*call.job.inputs, *(state.get(name, start) for name, start in state_of(call.stage, graph).items()))
    unpinned = cut.fed_instead(whole, pinned)
    if fed := unpinned.inputs[len(whole.inputs) :]:
        given += cut.values_at(whole, given, fed)
    return unpinned, given


class ExperimentRunner:
    """An `experiments.Engine` on the replay's backend."""

    def __init__(self, replay: Replay) -> None:
        self.replay, self.out_of_time = replay, False

    def __call__(self, graph: Graph, feeds: Sequence[Tensors]) -> list[Tensors]:
        try:
            self.replay.plan.progress("running some operators on inputs that tell a fault from rounding")
            job = self.replay.job_for(graph, feeds[0])
            outputs = []
            with self.replay.session() as session:
                for inputs in feeds:
                    if (result := session.run(job, inputs)).failure:
                        raise UnavailableError(result.detail)
                    outputs.append(result.outputs)
        except OutOfTime:  # What the taps found by themselves still stands.
            self.out_of_time = True
            raise UnavailableError("the time budget ran out") from None
        return outputs


class _OperatorTapper:
    def __init__(self, replay: Replay, deferred: bool, follow: bool, pinned: Collection[Site], overflows: bool) -> None:
        self.overflows, self.out_of_time = overflows, False
        self.replay = replay
        self.plan = replay.plan
        self.follow = follow
        self.pinned = pinned
        self.instruments = Instruments(tap="deferred" if deferred else "now", pins=tuple(pinned))
        self.table = LayerRows(self.plan)
        self.widen = self.plan.new_widener()
        self.known_rows: dict[tuple[Site, tuple[str, ...]], Row] = {}  # Most calls repeat bit for bit.
        self.started: Site | None = None
        self.suspects: dict[Site, Suspect] = {}
        self.excused: dict[Site, str] = {}
        self.unjudged: set[str] = set()
        self.unsure: set[Site] = set()
        self.open: dict[Site, tuple[Hashable, Judgement]] = {}  # calls that an experiment can tell more of, by kind
        self.kinds: dict[Hashable, Observation] = {}  # one call of each of those kinds
        self.layers: list[Row] = []
        self.sites: list[Site] = []
        # For the reference to follow: what is kept of each call, and of the operators of the one that is running.
        self.keeps_calls = replay.conditions.status != "ok" and not replay.dies
        self.calls: list[TappedCall] = []
        self.known_calls: dict[tuple[Site, tuple[str, ...]], tuple[str, Observation | None]] = {}
        self.operators: dict[Site, Observation] = {}
        self.signatures: list[str] = []

    def make_call(self, session: Session, call: StageCall, is_last: bool) -> CallResult:
        watchable = session.target.can(Watchable)
        if not is_last and call.step and not watchable:  # The graph of a step holds the state that it starts from.
            return CallResult()
        # An earlier call can leave something behind only in the program that it ran on.
        if not is_last and (watchable or call.static_job or call.job.key != self.replay.call.job.key):
            return self.replay.plain_call(session, call)
        self.layers = []
        self.sites = []
        self.operators = {}
        self.signatures = []
        self.table.begin(call.graph)
        if self.follow and is_last:
            self.table.follow(call)
        if watchable:
            result = dataclasses.replace(self.replay, instruments=self.instruments).plain_call(session, call, self)
        else:
            result = self._with_every_value_as_an_output(session, call, is_last)
        if self.keeps_calls and is_last:
            signatures = self.signatures if watchable else None
            self.calls.append(TappedCall(call, self.operators, result.outputs, signatures))
        return result

    def result(self, last: StageCall) -> TapResult:
        self.settle()
        return TapResult(
            suspects=self.suspects,
            layers=with_edges(self.layers, self.sites, last.graph),
            sites=self.sites,
            excused=self.excused,
            unjudged=self.unjudged,
            unsure=self.unsure,
            out_of_time=self.out_of_time,
            calls=() if self.suspects else self.calls,
        )

    def starting(self, site: Site) -> None:
        self.started = site

    def observed(self, site: Site, contents: tuple[str, ...], seen: Observation | None) -> None:
        total = len(self.replay.call.graph.nodes)
        self.plan.progress("checking each operator", min(len(self.layers), total), total)
        if (site, contents) not in self.known_rows:
            assert seen is not None
            judgement = self._judge(seen)
            is_held = site in self.suspects and self.suspects[site].seen is seen
            self.known_rows[site, contents] = self.table.row(seen, judgement, always_save=is_held)
            if self.keeps_calls:
                kept = following.without_weights(seen) if self._may_be_followed(seen, judgement) else None
                self.known_calls[site, contents] = following.signature(seen.node, seen.graph), kept
        if self.keeps_calls:
            signature, kept = self.known_calls[site, contents]
            self.signatures.append(signature)
            if kept:
                self.operators[site] = kept
        self.sites.append(site)
        self.layers.append({"index": len(self.layers), **self.known_rows[site, contents]})

    def _may_be_followed(self, seen: Observation, judgement: Judgement) -> bool:
        if self.suspects.keys() - self.open.keys():  # One operator is wrong beyond doubt, so no excuse will be tested.
            return False
        may_be_excused = judgement.excuse or judgement.unsure or seen.node.site in self.open
        return bool(may_be_excused) or ops.is_discontinuous(seen.graph)

    def settle(self) -> None:
        """Experiment once on each kind of open call, and judge all the calls of that kind by it."""
        engine = ExperimentRunner(self.replay)
        outcomes = experiments.run_experiments(self.kinds, self.plan.narrow, engine)
        self.out_of_time = engine.out_of_time
        for site, (kind, before) in self.open.items():
            judgement = experiments.settle(before, outcomes[kind])
            failure = outcomes[kind].failure
            self._note(site, judgement)
            if judgement.status == "ok":
                self.suspects.pop(site, None)
            elif failure:
                seen, found = failure
                own = next((n for n in self.replay.call.graph.nodes if n.site == site), seen.node)
                node = dataclasses.replace(seen.node, site=site, source=own.source)
                seen = dataclasses.replace(seen.to("cpu"), graph=dataclasses.replace(seen.graph, nodes=(node,)))
                self.suspects[site] = Suspect(site, seen, judgement, _why_by_experiment(before, found))
            else:
                self.suspects[site] = dataclasses.replace(self.suspects[site], judgement=judgement)
        for site, row in zip(self.sites, self.layers, strict=True):
            if site in self.open:
                row["suspect"] = site in self.suspects
        order = {site: index for index, site in enumerate(self.sites)}
        self.suspects = dict(sorted(self.suspects.items(), key=lambda item: order.get(item[0], len(order))))

    def _with_every_value_as_an_output(self, session: Session, call: StageCall, is_last: bool) -> CallResult:
        own = call.graph if call.step else self.replay.call.graph
        graph, inputs = graph_to_tap(call, own, session.state, self.pinned)
        tapped = whole_graph.tapped(graph)
        self.plan.progress("building the model with each operator as an output")
        result = session.run(self.replay.job_for(tapped, inputs), keep=True)
        if result.failure or not is_last:
            return result
        finals = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
        digest = Digests()
        for seen in whole_graph.replay(tapped, inputs, session.kept_outputs(len(tapped.outputs))):
            self.observed(seen.node.site, tuple(map(digest, seen.inputs + seen.outputs)), seen)
            finals.update((n, t) for n, t in zip(seen.graph.outputs, seen.outputs, strict=True) if n in graph.outputs)
        session.state.update({name: finals[value] for name, value in names_left(call.stage, own).items()})
        return CallResult(tuple(finals[name] for name in own.outputs))

    def _judge(self, seen: Observation) -> Judgement:
        site = seen.node.site
        after_a_suspect = bool(self.suspects) and any(row["suspect"] for row in self.layers)
        if after_a_suspect and any(t.is_floating_point() and _is_garbage(t) for t in seen.inputs):
            return Judgement("inherited", math.nan)  # An engine owes nothing to inputs like these.
        if self.overflows and not all(tensor.isfinite().all() for tensor in seen.inputs):
            return Judgement("inherited", math.nan)
        if self.overflows and ops.is_product(site) and not seen.outputs[0].isfinite().all():
            seen = _without_partial_sums(seen)
        if seen.overwrote:
            judgement = Judgement("wrong")
            why = f"It changed {seen.overwrote}, which it has no right to write"
        else:
            try:
                judgement = judge_operator(seen, self.plan.narrow, self.widen)
            except (RuntimeError, IndexError, ValueError, UnavailableError):
                self.unjudged.add(site.op)
                return Judgement("unjudged", math.nan)
            why = _why_suspected(judgement)
        self._note(site, judgement)
        # A call may be judged in several runs. One in which it is wrong beyond doubt settles it.
        is_settled = site in self.suspects and site not in self.open
        if not is_settled and experiments.is_open(seen, judgement):
            if site not in self.suspects:
                self.kinds.setdefault(kind := experiments.signature(seen), seen)
                self.open[site] = kind, judgement
        elif judgement.status != "ok" and site in self.open:
            del self.open[site]
            self.suspects.pop(site, None)
        if judgement.status != "ok" and site not in self.suspects:
            held = Counter(suspect.site.op for suspect in self.suspects.values() if suspect.seen)
            hold = held[site.op] < _HELD_OF_EACH_OPERATOR and (held.total() < _HELD_IN_ALL or not held[site.op])
            self.suspects[site] = Suspect(site, seen if hold else None, judgement, why)
        return judgement

    def _note(self, site: Site, judgement: Judgement) -> None:
        if judgement.excuse:
            self.excused[site] = judgement.excuse
        if judgement.unsure and judgement.status == "ok":
            self.unsure.add(site)


def _why_by_experiment(real: Judgement, chosen: Judgement) -> str:
    return (
        f"Its output is off by {off_by(real.error)} on the inputs that it really got, and by {off_by(chosen.error)} "
        "on inputs chosen to tell a fault from rounding"
    )


def _is_garbage(tensor: torch.Tensor) -> bool:
    figures = statistics(tensor)
    # Masks hold -inf or the lowest number on purpose, so only the positive side counts.
    return bool(figures.nan_count or figures.max > _GARBAGE or (figures.inf_count and tensor.isposinf().any()))


def _why_suspected(judgement: Judgement) -> str:
    if judgement.status == "non-finite":
        return "Given the inputs that it really got, it gives NaN or infinity where the exact result is finite"
    if judgement.levels:
        return (
            f"Given the inputs that it really got, its output is off by up to {judgement.levels:.3g} quantization steps"
        )
    above_floor = NEAR < judgement.ratio < math.inf
    size = f", which is {beyond_rounding(judgement.ratio)}" if above_floor else ""
    amount = f"off by {off_by(judgement.error)}{size}" if math.isfinite(judgement.error) else "wrong"
    return f"Given the inputs that it really got, its output is {amount}"


def _without_partial_sums(seen: Observation) -> Observation:
    sizes = dataclasses.replace(seen.graph, constants={name: _size(t) for name, t in seen.graph.constants.items()})
    exact, bound = Arithmetic(seen.graph).run(seen.inputs)[0], Arithmetic(sizes).run(tuple(map(_size, seen.inputs)))[0]
    return dataclasses.replace(seen, outputs=(without_partial_sums(seen.outputs[0], exact, bound), *seen.outputs[1:]))


def _size(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.abs() if tensor.is_floating_point() else tensor
