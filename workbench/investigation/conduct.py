"""Carries out an investigation, backend by backend, as a stream of events that can be stopped at any point."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait
from threading import Thread

from workbench.backends.spec import labels
from workbench.cases.case import Prebuilt
from workbench.cases.catalogue.stand_in import RANDOM, StandIn
from workbench.cases.load import SLOW_IMPORTS
from workbench.environment.host import require_posix
from workbench.environment.redact import redact
from workbench.execution.clock import Clock
from workbench.execution.machine import describe_machine
from workbench.execution.plan.run_plan import RunPlan
from workbench.execution.planning.planner import Planner
from workbench.execution.reference import hidden_state
from workbench.execution.reference.torch_defaults import own_arithmetic
from workbench.execution.runs.engine_notes import EngineNotes
from workbench.execution.runs.meter import RunMeter
from workbench.execution.runs.recorded import judge_recording
from workbench.execution.runs.repeat import repeat
from workbench.formats.registry import format_of
from workbench.investigation import changes
from workbench.investigation.by_step import by_step
from workbench.investigation.first_record import first_inputs, opening
from workbench.investigation.follow_up import FollowUp
from workbench.investigation.journal import Journal
from workbench.investigation.mended_file import hand_over
from workbench.investigation.obstacles import explain_obstacles
from workbench.investigation.replaying import plain_runs_cover, replayed_runs, saved_conditions
from workbench.investigation.request import Request, new_folder
from workbench.investigation.ruling import StageVerdict, conclude, nothing_ran, rule_on
from workbench.investigation.stopping import rule_on_finished_runs, with_proofs
from workbench.judging.conditions import conditions_of_runs, far_limit, first_to_fail
from workbench.judging.evidence import Evidence
from workbench.judging.fault_effect import fault_effect
from workbench.judging.free_measurements import free_measurements
from workbench.judging.quantization_loss import split_loss
from workbench.judging.replay import Replay
from workbench.judging.taps.early import start_tapped_builds
from workbench.numerics import gpu
from workbench.probes.base.fault import Fault
from workbench.probes.mending.measuring import built_size
from workbench.results.control import Control
from workbench.results.errors import Cancelled, InputError, UnavailableError, WorkbenchError
from workbench.results.investigation import Investigation, judged_runs, select, store_of
from workbench.results.records import FAILED, SUSPICIOUS, Built, Closed, Environment, Record, Run
from workbench.results.store import Store, check_unused
from workbench.worker.process import warm_up_launcher
from workbench.worker.protocol.forms import FileForm


def conduct(request: Request, control: Control) -> Investigation:
    investigator = Investigator(request, control)
    investigator.begin()
    investigator.carry_out()
    return investigator.investigation


class Investigator:
    """An investigation that can still run things. `begin` makes `investigation`, which then fills as work goes on."""

    investigation: Investigation

    def __init__(self, request: Request, control: Control) -> None:
        self.request = request
        self.clock = Clock(control)
        self.specs = dict(zip(map(redact, labels(request.specs)), request.specs, strict=True))
        self._plans: dict[str, RunPlan] = {}
        self._follow_ups: dict[tuple[str, str], FollowUp] = {}

    def begin(self) -> None:
        """Raises, and leaves no folder, if the case or a backend is not to be had."""
        request = self.request
        if request.out is not None:
            check_unused(request.out)
        self._load()
        self._environment: Future[Environment] = Future()
        engines = [spec.info for spec in request.specs]
        Thread(target=lambda: self._environment.set_result(describe_machine(engines)), daemon=True).start()
        opened = opening(self.request, self.planner, list(self.specs))
        self.attach(Investigation(Store.create(request.out if request.out is not None else new_folder(opened.name))))
        if opened.input_image:
            store_of(self.investigation).put(opened.input_image, first_inputs(self.case)[0])
        self.record(opened)
        self.clock.control.emit(self.investigation)  # so that a listener can show it while it fills

    def resume(self, investigation: Investigation, label: str) -> None:
        """For more probes on one backend of a saved investigation. Raises if its case or backend is another now."""
        (spec,) = self.request.specs
        changes.check_same_backend(investigation, label, spec)
        self.specs = {label: spec}
        self._load()
        if isinstance(self.case, StandIn):
            raise UnavailableError(
                "The checkpoint that this was investigated with cannot be downloaded now, and random weights would be "
                "another model. Try again with a connection to the Hugging Face Hub."
            )
        with self.planner.target(spec) as target:
            changes.check_same_files(investigation, label, target, self.case)
            plan = self._plans[label] = self.planner.plan(spec, label, store_of(investigation))
        changes.check_same_case(investigation, plan)
        self.attach(investigation)
        self.record.caveat = changes.other_engine(investigation, plan)

    def attach(self, investigation: Investigation) -> None:
        self.investigation = investigation
        self.record = Journal(investigation, self.clock.control)
        investigation._live = self

    def listen(self, control: Control) -> None:
        self.clock.control = self.record.control = control

    def carry_out(self) -> None:
        """A stop ends it quietly. It raises only if no backend could run at all."""
        began, stopped = time.monotonic(), True
        errors: list[WorkbenchError] = []
        try:
            with contextlib.suppress(Cancelled):
                for label, spec in self.specs.items():
                    try:
                        with self.planner.target(spec):
                            self._one_backend(label)
                    except (UnavailableError, InputError) as error:
                        errors.append(error)
                        self.record(nothing_ran(label, str(error)))
                    self._note_environment()
                stopped = False
        finally:
            if self._environment.done():
                self._note_environment()
            self.record(Closed(time.monotonic() - began, stopped))
        if len(errors) == len(self.specs) and not select(self.investigation, Run):
            raise errors[0]

    def probe(self, label: str, stage: str, name: str, budget: float, **options: object) -> None:
        with self.planner.target(self.specs[label]) as target:
            changes.check_same_files(self.investigation, label, target, self.case)
            if (label, stage) not in self._follow_ups:
                plan = self._plan(label)
                conditions = saved_conditions(self.investigation, label, stage, far_limit(plan.of_stage(stage)))
                if not conditions.fits(len(plan.of_stage(stage))):
                    raise InputError(
                        f"{self.investigation.folder} names a sample that its case lacks. Get a fresh copy."
                    )
                fault = Fault(Replay.of(plan, conditions), self._runs(label, stage))
                self._follow_ups[label, stage] = self._follow_up(fault)
            with gpu.helping(self._plan(label).gpu), own_arithmetic():
                self._follow_ups[label, stage].run(name, time.monotonic() + budget, later=True, **options)

    def _load(self) -> None:
        if any(spec.name != "recorded" for spec in self.request.specs):
            require_posix()  # before any download
        self.clock.control.progress("loading the case")
        libraries = SLOW_IMPORTS.get(self.request.source or "", ())
        is_a_file = format_of(self.request.source or "") is not None or isinstance(self.request.model, Prebuilt)
        if not is_a_file:
            warm_up_launcher((), ("torch._dynamo", *libraries))  # Tracing imports that.
        for spec in self.request.specs:
            family = () if is_a_file else spec.slow_imports
            if not spec.get("python"):  # Another environment has no use for a launcher of ours.
                warm_up_launcher(family, libraries, **spec.info.no_telemetry)
        self.case = self.request.case()
        if isinstance(self.case, StandIn) and self.request.source:
            # Whatever runs this again must get the same weights, even if the checkpoint can be had by then.
            self.request = dataclasses.replace(self.request, settings={**self.request.settings, "checkpoint": RANDOM})
        self.planner = Planner(
            self.case, self.clock, self.request.reference, self.request.script, self.request.one_size
        )
        if self.planner.libraries:  # The reference's workers import them while an engine starts.
            warm_up_launcher((), tuple(self.planner.libraries))
        self.planner.held_out = self.request.held_out(self.case)
        for spec in filter(None, (*self.request.specs, self.request.reference)):
            self.clock.control.progress(f"starting {spec.name}")
            self.planner.check(spec)
        self.planner.settle_inputs(self.request.specs)

    def _one_backend(self, label: str) -> None:
        """Run it, judge each stage, and follow up those that are faulty."""
        meter = RunMeter(self._plan(label))
        try:
            with gpu.helping(meter.plan.gpu), own_arithmetic():
                self._run_and_judge(meter)
        except (Cancelled, KeyboardInterrupt):
            rule_on_finished_runs(meter, self.record)
            raise

    def _run_and_judge(self, meter: RunMeter) -> None:
        plan, label = meter.plan, meter.plan.label
        notes = EngineNotes(plan)
        self._record_all([notes.record(), *changes.with_graph_hashes(meter.expectations(), plan)])
        try:
            problem = self._run(plan, meter, notes)
        except UnavailableError as error:
            if self.request.probes == ():
                raise
            obstacles = explain_obstacles(plan, error, time.monotonic() + self.request.budget)
            raise UnavailableError(f"{error} {obstacles}".strip()) from None
        self._record_all([*changes.with_graph_hashes(meter.save_parts(), plan), notes.record()])

        runs = select(self.investigation, Run, backend=label)
        if states := hidden_state.find_own_state(plan, runs):
            self._record_all(states)
            meter.disagreement.clear()  # The model's own state made them differ.
            problem = f"{hidden_state.explain(states)} {problem}".strip()
        stages = [stage for stage in dict.fromkeys(run.stage for run in runs) if self._runs(label, stage)]
        replays = [self._replay_of_failure(plan, meter, stage) for stage in stages]
        deadline = time.monotonic() + self.request.budget
        verdicts = {}
        for stage, replay in zip(stages, replays, strict=True):
            doubts = filter(None, (problem, notes.ran_elsewhere(stage), plan.doubt))
            verdicts[stage] = self._judge(replay, meter, deadline, list(doubts))
        self.record(notes.record())  # Judging adds to what was not checked.
        self.record(conclude(self.investigation, meter, verdicts) if verdicts else nothing_ran(label, problem))
        faulty = [stage for stage, ruled in verdicts.items() if ruled.needs_probes]
        runs = [run for stage in stages for run in self._runs(label, stage)]
        self._record_all(filter(None, (fault_effect(plan, stage, runs) for stage in faulty)))

        # The points of a sweep run no probes, and have no use for a loss that is the same on every backend.
        if self.request.probes != () or not self.request.one_size:
            for stage in verdicts:
                self._record_all(split_loss(plan, stage, self._runs(label, stage), is_faulty=stage in faulty))

        for stage, ruled in verdicts.items():
            self._record_all(by_step(plan, stage, self._runs(label, stage)))
            follow_up = self._follow_ups[label, stage] = self._follow_up(ruled.fault)
            for name in follow_up.probes_to_run(self.request.probes, is_faulty=ruled.needs_probes):
                follow_up.run(name, deadline)
            follow_up.finish(deadline)

    def _follow_up(self, fault: Fault) -> FollowUp:
        return FollowUp(fault, self.record, functools.partial(hand_over, conduct, self.request))

    def _plan(self, label: str) -> RunPlan:
        if label not in self._plans:
            self._plans[label] = self.planner.plan(self.specs[label], label, store_of(self.investigation))
        return self._plans[label]

    def _run(self, plan: RunPlan, meter: RunMeter, notes: EngineNotes) -> str:
        """Returns a sentence if the runs ended early, as when a cable is pulled. What did run is still judged."""
        if plan.recording:
            self._record_all(judge_recording(plan, meter, plan.recording))
            return ""
        if not self.request.one_size:  # A sweep has work for every core already.
            start_tapped_builds(plan, would_locate=self.request.probes != ())
        if hasattr(plan.target.backend, "build"):
            for call in plan.calls:
                is_ready = isinstance(call.job.model, FileForm)
                plan.progress("preparing the file" if is_ready else f"exporting {call.stage}")
                plan.target.built(call.job)
                if call.sample == 0:
                    self.record(Built(plan.label, call.stage, built_size(plan, call.job)))
        try:
            self._record_all(with_proofs(repeat(plan, meter, self.request.runs, notes.inspect), meter))
        except UnavailableError as error:
            if not select(self.investigation, Run, backend=plan.label):
                raise
            return f"The runs ended early: {error}"
        return ""

    def _replay_of_failure(self, plan: RunPlan, meter: RunMeter, stage: str) -> Replay:
        """Under the conditions in which the stage's runs failed. If none has, those of an earlier fault are tried."""
        label = plan.label
        calls = plan.of_stage(stage)
        runs = self._runs(label, stage)
        # Where the model keeps state, every step after a wrong one may be wrong through no fault of its own.
        conditions = conditions_of_runs(
            runs, len(calls), far_limit(calls), first_to_fail(runs) if calls[-1].step else None
        )
        earlier = next(
            (each for each in self.request.conditions if each.stage == stage and each.fits(len(calls))), None
        )
        if earlier and plan.executes and conditions.status not in FAILED and not plain_runs_cover(earlier):
            earlier = dataclasses.replace(earlier, backend=label, setting="")
            before = select(self.investigation, Run, backend=label)
            self._record_all(replayed_runs(Replay.of(plan, earlier), meter, before))
            if failed := [run for run in self._runs(label, stage)[len(runs) :] if run.status in SUSPICIOUS]:
                seen = conditions_of_runs(failed, len(calls), far_limit(calls))
                conditions = dataclasses.replace(earlier, status=seen.status, threshold=seen.threshold)
        return Replay.of(plan, conditions)

    def _judge(self, replay: Replay, meter: RunMeter, deadline: float, doubts: Sequence[str]) -> StageVerdict:
        # An earlier fault may have been one that only the operators showed.
        thorough = self.request.probes != () or any(each.status == "ok" for each in self.request.conditions)
        runs = self._runs(replay.conditions.backend, replay.conditions.stage)
        measured = dataclasses.replace(free_measurements(replay, runs, meter, thorough=thorough), doubts=tuple(doubts))
        evidence = Evidence(replay, runs, measured, deadline=deadline, show_layers=self.record)
        return rule_on(evidence, meter, self.record)

    def _runs(self, label: str, stage: str) -> list[Run]:
        return judged_runs(self.investigation, label, stage)

    def _record_all(self, records: Iterable[Record]) -> None:
        for record in records:
            self.record(record)

    def _note_environment(self) -> None:
        if not select(self.investigation, Environment):
            while not wait([self._environment], timeout=0.1).done:
                self.clock.control.check()
            self.record(self._environment.result())
