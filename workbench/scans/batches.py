"""Runs many cases side by side in one build, and hands each its own outputs."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from workbench.backends.dataflow import TellsDataflow
from workbench.backends.files import formats_of
from workbench.backends.protocol import Compiler, NeedsNoBuild
from workbench.execution.clock import Clock, OutOfTime
from workbench.execution.sessions.job import CallResult, Job, MayOnlyBeSlow
from workbench.execution.sessions.session import Session
from workbench.execution.sessions.target import Target
from workbench.formats.registry import file_in, read_file
from workbench.graph import cut, ops
from workbench.graph.ir import Tensors
from workbench.results.errors import InputError, UnavailableError, WorkbenchError
from workbench.scans import placement
from workbench.scans.cases.case import case_of_call
from workbench.scans.cases.fitness import ReferencedCase, with_reference
from workbench.scans.placement import Placement
from workbench.sweeps.locks import device_lock
from workbench.worker.aftermath import Aftermath

_CALLS = 2  # The second meets whatever the first has left behind.
_BUILD_SECONDS = 600.0  # for an exporter, and again for an engine that compiles as it loads
# A worker keeps every program that it has loaded, and an engine's may each hold threads and memory.
_PROGRAMS_A_SESSION, _EAGER_PROGRAMS_A_SESSION = 16, 512


@dataclass(frozen=True, eq=False)
class CaseRun:
    placement: Placement | None  # None if the build does not tell
    calls: tuple[Tensors, ...] = ()  # the outputs of each; none if it is known not to run on the engine
    defect: str = ""  # what is wrong whatever its values are, such as its dtype


@dataclass(frozen=True, eq=False)
class BatchFailure:
    """The build gave no outputs, through the fault of at least one of its cases."""

    kind: Literal["unsupported", "slow", "crash", "hang", "refused", "wrong"]
    reason: str
    placements: Sequence[Placement | None] = ()  # of its cases, as far as the build tells without a call


class BatchRunner:
    def __init__(self, target: Target, clock: Clock) -> None:
        self.target, self.clock = target, clock
        self.is_eager = target.can(NeedsNoBuild)
        self._session: Session | None = None
        self._programs = 0
        self._last_good: Job | None = None

    def run(self, cases: Sequence[ReferencedCase]) -> list[CaseRun] | BatchFailure:
        job = self._job(cases)
        placements: Sequence[Placement | None] = ()
        try:
            with self.clock.until(time.monotonic() + _BUILD_SECONDS):
                placements = self._placements_as_built(job, cases)
            if placements and all(each and each.elsewhere for each in placements):
                return [CaseRun(each) for each in placements]
            with turn_on_the_device(self.target):
                return self._run(job, cases, placements)
        except OutOfTime:
            self.target.close()
            return BatchFailure("slow", f"It was not built and loaded within {_BUILD_SECONDS:.0f} s.", placements)
        except MayOnlyBeSlow as error:
            return BatchFailure("slow", str(error), placements)
        except (UnavailableError, InputError) as error:
            problem, closed, _ = str(error).rpartition(").")  # The advice that follows is for a user's own model.
            return BatchFailure("unsupported", f"{problem})." if closed else str(error), placements)

    def check_still_works(self) -> None:
        """Raises if what ran before no longer does. A lost device would otherwise pass for unsupported operators."""
        if self._last_good is None:
            self._check_runs_anything()
            return
        try:
            with turn_on_the_device(self.target):
                problem = self._loaded(self._last_good).run(self._last_good).detail
        except UnavailableError as error:
            problem = str(error)
        if problem:
            self.close()
            raise UnavailableError(
                f"{self.target.spec.name} no longer runs what it ran a moment ago: {problem} Check the device, and "
                "make the same call again to resume."
            )

    def _check_runs_anything(self) -> None:
        reason = ""
        for function in (lambda x: x + x, lambda x: x * x, torch.relu):
            result = self.run([with_reference(case_of_call("a control", function, [torch.randn(2, 8)]), None)])
            if not isinstance(result, BatchFailure) or result.kind != "unsupported":
                return
            reason = result.reason
        raise UnavailableError(f"{self.target.spec.name} runs not even a sum, a product or a ReLU. {reason}")

    def close(self) -> None:
        """Ends the engine's process. The next run starts another."""
        if self._session:
            self._session.worker.close()
        self._session, self._programs = None, 0

    def _job(self, cases: Sequence[ReferencedCase]) -> Job:
        graph = cut.side_by_side([case.graph for case in cases])
        inputs = tuple(tensor for case in cases for tensor in case.inputs)
        statistics = {name for node in graph.nodes for name in ops.saved_statistics(node)}
        return dataclasses.replace(
            self.target.graph_job(graph, inputs),
            aftermath=Aftermath(kept_inputs=tuple(range(len(inputs))), on_device=self.target.spec.info.runs_module),
            dtypes=tuple(graph.layouts[name].dtype for name in graph.outputs),
            statistics=frozenset(place for place, name in enumerate(graph.outputs) if name in statistics),
        )

    def _placements_as_built(self, job: Job, cases: Sequence[ReferencedCase]) -> Sequence[Placement]:
        if not self.target.can(Compiler):
            return ()
        folder = self.target.built(job)
        flow = self.target.backend.dataflow(folder) if self.target.can(TellsDataflow) else None
        if flow is None or len(flow.outputs) != len(job.dtypes):
            return ()
        return placement.from_dataflow(flow, _output_places(cases))

    def _run(
        self, job: Job, cases: Sequence[ReferencedCase], placements: Sequence[Placement | None]
    ) -> list[CaseRun] | BatchFailure:
        session = self._loaded(job)
        results: list[CallResult] = []
        for _ in range(_CALLS):
            result = session.run(job)
            if result.failure:
                self.close()
                return BatchFailure(result.failure, result.detail, placements or self._placements_unrun(job, cases))
            if len(result.outputs) != len(job.dtypes):
                return BatchFailure("wrong", f"it gave {len(result.outputs)} of {len(job.dtypes)} outputs", placements)
            results.append(result)
        placements = placements or self._placements_as_loaded(session, job, cases)
        self._last_good = job

        runs = []
        input_places = _places(len(case.inputs) for case in cases)
        for own, inputs, outputs in zip(placements, input_places, _output_places(cases), strict=True):
            calls = tuple(tuple(result.outputs[place] for place in outputs) for result in results)
            defects = [result.defects[place] for result in results for place in outputs if place in result.defects]
            if any(f"input {place}" in result.overwritten for result in results for place in inputs):
                defects.append("it changed an input")
            runs.append(CaseRun(own, calls, defects[0] if defects else ""))
        return runs

    def _placements_as_loaded(
        self, session: Session, job: Job, cases: Sequence[ReferencedCase]
    ) -> Sequence[Placement | None]:
        counts = session.inspect(job).placement
        if counts is None:  # An engine that tells of no placement has nothing to fall back on.
            return [placement.ON_ENGINE] * len(cases)
        placements = placement.from_counts(counts, [case.may_be_folded for case in cases])
        if len(cases) == 1 or not counts[0] or not formats_of(self.target.backend):
            return placements
        with contextlib.suppress(WorkbenchError):  # Our reader may not know all that an exporter writes.
            file_format = formats_of(self.target.backend)[0]
            graph = read_file(file_in(self.target.built(job), file_format), file_format).graph
            if graph and len(graph.outputs) == len(job.dtypes):
                return placement.from_file(graph, counts, _output_places(cases))
        return placements

    def _placements_unrun(self, job: Job, cases: Sequence[ReferencedCase]) -> Sequence[Placement | None]:
        """For a lone case whose call fails, since that is no fault of the engine's if it fell back."""
        if len(cases) == 1 and self.target.can(Compiler):
            with contextlib.suppress(UnavailableError):
                if counts := self._loaded(job).inspect(job).placement:
                    return [placement.placement_of(*counts)] if any(counts) else ()
        return ()

    def _loaded(self, job: Job) -> Session:
        most = _EAGER_PROGRAMS_A_SESSION if self.is_eager else _PROGRAMS_A_SESSION
        # A program on another machine keeps its files and its process there until its worker ends.
        if self._session and (self._programs >= most or self._session.relaunchable or not self._session.worker.usable):
            self.close()
        if self._session is None:
            self._session = Session(self.target, self.target.start())
        self._programs += 1
        with self.clock.until(time.monotonic() + _BUILD_SECONDS):
            self._session.load(job)
        return self._session


def turn_on_the_device(target: Target) -> contextlib.AbstractContextManager[None]:
    """Lanes take turns on another machine, which may be a phone. Cases are small enough to share a local device."""
    return device_lock(target.spec, target.clock.check) if target.spec.get("via") else contextlib.nullcontext()


def _output_places(cases: Sequence[ReferencedCase]) -> list[range]:
    return _places(len(case.graph.outputs) for case in cases)


def _places(counts: Iterable[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(counts, initial=0))))
