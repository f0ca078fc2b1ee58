"""What is known of one stage's fault, and how to make it show again."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from workbench.backends.protocol import Watchable
from workbench.execution.call import StageCall
from workbench.execution.prepared import PreparedCase
from workbench.execution.target import CallResult, Job, Session, Target
from workbench.graph.ir import Graph, Site, Tensors
from workbench.graph.reference import Floors, measure_floors
from workbench.graph.tap import Observation
from workbench.judging.operator_check import LIMIT, Judgement
from workbench.numerics.assessment import assess
from workbench.numerics.chance import runs_needed
from workbench.numerics.floor import NEAR
from workbench.numerics.layout import Layout
from workbench.results.records import FAILED, Culprit, Run, Status
from workbench.worker.instruments import Instruments, Poison

if TYPE_CHECKING:
    from workbench.probes.taps import Reading
    from workbench.probes.tools.shrinking import Reduced

Attempt = Callable[[Session, StageCall, bool], CallResult]  # the flag is true for the call that is judged
SUSPICIOUS = (*FAILED, "elevated")
_MOST_TRIES = 200
_ATTEMPTS_FOR_JITTER, _MOST_ATTEMPTS_FOR_VARIATION = 4, 30


@dataclass(eq=False)
class Suspect:
    site: Site
    seen: Observation | None  # kept for the first few only
    judgement: Judgement
    how: str  # it came under suspicion


@dataclass(frozen=True, eq=False)
class Piece:
    """A few operators that fail away from the model."""

    graph: Graph
    inputs: Tensors
    status: Status
    before: tuple[Tensors, ...] = ()  # the inputs of calls that must come first
    repeats: int = 0  # the attempts that it took to show; 0 until it has


@dataclass(frozen=True)
class Showing:
    """Whether a fault came back, in a series that stops at the first failure."""

    tries: int
    failure: Status | None = None
    ratio: float = 0.0

    def __bool__(self) -> bool:
        return self.failure is not None

    def __str__(self) -> str:
        if self.failure:
            return f"still {self.failure}" if self.failure not in ("crash", "hang") else f"still a {self.failure}"
        return f"right in all {self.tries} runs" if self.tries > 1 else "right"


@dataclass(eq=False)
class Fault:
    prepared: PreparedCase
    subject: StageCall
    runs: Sequence[Run]  # of its stage
    status: Status = "ok"  # the way in which it fails most often; "ok" when probing a stage that looks healthy
    before: tuple[StageCall, ...] = ()  # calls to make first
    rate: float = 1.0  # at which an attempt fails
    passes: int = 1  # attempts to make in each process
    bar: float = NEAR  # the multiple of the floor above which an attempt has failed
    poison: float | None = None  # to leave in free memory first, once that is known to bring the fault out
    through: Target | None = None  # the backend with settings under which the fault stands out better
    reading: Reading | None = None
    suspects: list[Suspect] = field(default_factory=list)
    culprits: tuple[Culprit, ...] = ()
    piece: Piece | None = None
    healing: frozenset[Site] = frozenset()  # pinning these heals the model
    reduced: Reduced | None = None
    done: set[str] = field(default_factory=set)  # probes

    @classmethod
    def observed(cls, prepared: PreparedCase, stage: str, runs: Sequence[Run], sample: int | None = None) -> Fault:
        """Of the given sample, or else of the one that fails most often."""
        runs = [run for run in runs if run.stage == stage]
        subjects = prepared.of_stage(stage)
        own = [run for run in runs if sample in (None, run.sample)]
        bad = [run for run in own if run.status in FAILED] or [run for run in own if run.status == "elevated"]
        if not bad:
            return cls(prepared, subjects[0], runs)
        sample = Counter(run.sample for run in bad).most_common(1)[0][0]
        bad = [run for run in bad if run.sample == sample]
        fault = cls(prepared, subjects[sample], runs, Counter(run.status for run in bad).most_common(1)[0][0])
        if fault.subject.floors:
            mildest = min(math.inf if math.isnan(run.floor_ratio) else run.floor_ratio for run in bad)
            fault.bar = max(NEAR, min(math.sqrt(mildest), min(floor.far for floor in fault.subject.floors) / 3))
        fault._learn_rhythm(subjects, {(run.process, run.call) for run in bad})
        return fault

    def _learn_rhythm(self, subjects: Sequence[StageCall], failed: set[tuple[int, int]]) -> None:
        results: dict[int, dict[int, bool]] = defaultdict(dict)
        for run in self.runs:
            if run.sample == self.subject.sample:
                results[run.process][run.call] = (run.process, run.call) in failed
        every = [result for calls in results.values() for result in calls.values()]
        firsts = {min((call for call, bad in calls.items() if bad), default=None) for calls in results.values()}
        self.before = tuple(subjects[: self.subject.sample])
        if len(firsts) == 1:  # each process first failed at the same call
            self.before = tuple(subjects[call % len(subjects)] for call in range(firsts.pop() or 0))
            self.rate = 0.6 if not all(every) else 1.0 if len(every) >= 6 else 0.9
        elif all(len(set(calls.values())) == 1 for calls in results.values()):  # a process is good or bad throughout
            self.rate = sum(any(calls.values()) for calls in results.values()) / (len(results) + 2)
        else:
            self.rate = sum(every) / (len(every) + 4)  # on the low side, since the runs were few
            self.passes = max(map(len, results.values()))

    def aim_at_variation(self) -> int:
        """For runs that differ and yet all look right. Returns the attempts that should meet those that differ."""
        hashes: dict[tuple[int, str], list[str]] = defaultdict(list)
        for run in self.runs:
            hashes[run.sample, run.output].append(run.hash)
        (sample, _), seen = max(hashes.items(), key=lambda item: len(set(item[1])))
        subjects = self.prepared.of_stage(self.stage)
        self.subject, self.before = subjects[sample], tuple(subjects[:sample])
        # Calls that repeat bit for bit are judged once, so where most do, many attempts cost little.
        if Counter(seen).most_common(1)[0][1] > 1:
            self.passes = max(run.call for run in self.runs) // len(subjects) + 1
            return min(len(seen), _MOST_ATTEMPTS_FOR_VARIATION)
        self.passes = 2
        return _ATTEMPTS_FOR_JITTER

    @property
    def stage(self) -> str:
        return self.subject.stage

    @property
    def target(self) -> Target:
        return self.through or self.prepared.target

    @property
    def suspicious(self) -> list[Run]:
        return [run for run in self.runs if run.status in SUSPICIOUS]

    @property
    def tries(self) -> int:
        return min(_MOST_TRIES, runs_needed(self.rate))

    @property
    def dies(self) -> bool:
        return self.status in ("crash", "hang")

    def failing_outputs(self) -> Tensors:
        """Those of the first call that failed, if they were kept."""
        own = [run for run in self.runs if run.sample == self.subject.sample]
        number = next((run.run for run in own if run.status in SUSPICIOUS), None)
        tensors = [self.prepared.fetch(run.hash) for run in own if run.run == number]
        return () if any(tensor is None for tensor in tensors) else tuple(t for t in tensors if t is not None)

    def of_piece(self, piece: Piece, floors: Floors | None = None) -> Fault:
        """The same fault, sought in a few operators on their own."""

        def subject(inputs: Tensors, floors: Floors | None = None) -> StageCall:
            return StageCall(self.stage, 0, self.job_for(piece.graph, inputs), floors, trace=lambda: piece.graph)

        if floors is None and not self.dies:
            floors = measure_floors(
                piece.graph, piece.inputs, self.prepared.narrow, lenient=True, check=self.prepared.clock.check
            )[0]
        small = dataclasses.replace(
            self, subject=subject(piece.inputs, floors), before=tuple(map(subject, piece.before)), bar=LIMIT
        )
        # A model calls an operator many times, so alone it may fail far less often; but then it is also quick.
        if self.passes > 1:
            small.passes, small.rate = 50, self.rate / 4
        elif piece.repeats != 1 and self.rate > 0.5 and self.target.can(Watchable) and not piece.before:
            small.passes, small.rate = 33, 0.15
        return small

    def job_for(self, graph: Graph, inputs: Tensors) -> Job:
        return self.prepared.target.graph_job(graph, inputs, self.subject.job.cpu_seconds)

    def run(
        self, session: Session, job: Job, graph: Callable[[], Graph], inputs: Tensors | None = None, **more: Any
    ) -> CallResult:
        """One call, under the conditions that are known to bring the fault out."""
        if self.poison is not None and session.target.can(Watchable):
            more["poison"] = poison_for(graph(), self.poison)
        listener = more.pop("listener", None)
        return session.run(job, inputs, instruments=Instruments(**more) if more else None, listener=listener)

    def plainly(self, **instruments: Any) -> Attempt:
        return lambda session, subject, _: self.run(session, subject.job, lambda: subject.graph, **instruments)

    def attempts(
        self, attempt: Attempt, target: Target | None = None, tries: int | None = None
    ) -> Iterator[CallResult]:
        """The outcome of the failing call, again and again, each time after the calls that came before it."""
        left = tries or self.tries
        while left:
            with (target or self.target).session() as session:
                for _ in range(min(left, self.passes)):
                    for index, subject in enumerate((*self.before, self.subject)):
                        outcome = attempt(session, subject, index == len(self.before))
                        if outcome.failure:
                            break
                    left -= 1
                    yield outcome
                    if outcome.failure:
                        break

    def shows(
        self, attempt: Attempt | None = None, target: Target | None = None, floors: Floors | None = None
    ) -> Showing:
        tries = 0
        for tries, outcome in enumerate(self.attempts(attempt or self.plainly(), target), start=1):
            status, ratio = judge(outcome, self.subject.floors if floors is None else floors, self.bar)
            if status:
                return Showing(tries, status, ratio)
        return Showing(tries)


def judge(outcome: CallResult, floors: Floors | None, bar: float) -> tuple[Status | None, float]:
    """How the outcome failed, if it did, and its highest multiple of the floor."""
    if outcome.failure or not floors:
        return outcome.failure, math.inf if outcome.failure else 0.0
    if len(outcome.outputs) != len(floors):
        return "wrong", math.inf
    worst = max(map(assess, outcome.outputs, floors), key=lambda assessment: assessment.ratio)
    return None if worst.ratio <= bar else "wrong" if worst.status == "elevated" else worst.status, worst.ratio


def poison_for(graph: Graph, value: float) -> Poison:
    """The value, and for each operator the blocks that its calls allocate."""
    sizes: dict[str, dict[Layout, None]] = defaultdict(dict)
    for node in graph.nodes:
        layouts = [] if node.is_view else [graph.layouts[name].packed for name in node.outputs]
        sizes[node.site.op].update(dict.fromkeys(lay for lay in layouts if lay.dtype.is_floating_point and lay.numel))
    return Poison(value, {op: list(layouts) for op, layouts in sizes.items()})
