"""Runs probes on one stage's fault, and carries what each learns to the next."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from workbench.execution.clock import OutOfTime
from workbench.execution.plan.run_plan import NEEDS_THE_MODEL
from workbench.execution.reference.sources import Parts
from workbench.investigation.file_probes import for_what_runs
from workbench.investigation.journal import Journal
from workbench.investigation.ruling import rule_on_a_probe
from workbench.judging.conditions import shows_reliably
from workbench.judging.verdict.findings import with_relatives
from workbench.probes.base.experiment import FaultGone, confirm_it_shows
from workbench.probes.base.fault import Diagnosis, Fault, MendedFile, Pending, Probe, ProbeResults, Question
from workbench.probes.registry import PROBES
from workbench.results.errors import UnavailableError
from workbench.results.investigation import OUT_OF_TIME, select
from workbench.results.records import FAILED, Culprit, Finding, Hypothesis, Mend, Table

R = TypeVar("R")
# Probes are written for the model's own operators. These fit one to a call that has other parts.
_FITTED_TO: dict[Parts, Callable[[Probe, Fault], Probe]] = {
    Parts.FILE: for_what_runs,
    Parts.MODULES: lambda probe, _: probe.for_modules(),
}


class FollowUp:
    def __init__(self, fault: Fault, record: Journal, hand_over: Callable[[MendedFile, Fault], Mend]) -> None:
        self.fault, self.record, self._hand_over = fault, record, hand_over
        self.done: set[str] = set()
        self._pending: list[tuple[Probe, Pending]] = []

    def probes_to_run(self, allowed: Sequence[str] | None, *, is_faulty: bool = True) -> list[str]:
        """The probes to run: those that are `allowed`, or else those that run by themselves on such a fault."""
        probes = [self._probe(name) for name in PROBES if allowed is None or name in allowed]
        useful = {probe.name: probe for probe in probes if is_faulty or not probe.needs_fault}
        if allowed is not None:
            return list(useful)
        names = [name for name, probe in useful.items() if probe.is_automatic(self.fault)]
        if not self.fault.plan.executes or not shows_reliably(self.fault.conditions):
            return names
        # A fault that shows every time can be located with no help from its history or from poisoned memory.
        replay = self.fault.replay
        if replay.steps_before or not replay.earlier:
            names.sort(key=lambda name: name not in ("export", "locate"))
        if replay.steps_before:  # Each poisoned run goes through all of them, which could take the whole budget.
            names.sort(key=lambda name: name == "stale-memory")
        return names

    def run(self, name: str, deadline: float, *, later: bool = False, **options: object) -> None:
        """Run a probe, and first those that it builds on.

        `later` is for a probe that is asked for after the investigation, by when the backend may have been mended.
        """
        probe, fault = self._probe(name), self.fault
        question = Question(name, f"Did the fault still show when {name} was last asked for?")
        try:
            with fault.plan.clock.until(deadline):
                self._run(probe, later, options)
                self._resume(wait=later)
        except FaultGone as error:
            self.record(fault.answer(question, "not tested", f"{error} What was saved before still stands."))
        else:
            if any(hypothesis.question == question.text for hypothesis in self._saved(Hypothesis)):
                self.record(fault.answer(question, "confirmed", "It shows again."))

    def finish(self, deadline: float) -> None:
        """Waits for what probes have left running in the background."""
        with self.fault.plan.clock.until(deadline):
            self._resume(wait=True)

    def _probe(self, name: str) -> Probe:
        kinds = [finding.kind for finding in self._saved(Finding) if not finding.note]
        return PROBES[name].instead(self.fault, kinds) or PROBES[name]

    def _run(self, probe: Probe, later: bool, options: dict[str, object]) -> None:
        if fit := _FITTED_TO.get(self.fault.replay.parts):
            probe = fit(probe, self.fault)
        if why := self._cannot_run(probe):
            self.record(self.fault.answer(probe.question, "not tested", why))
            return
        with self._answering(probe):
            only_reads = not (probe.needs_engine or probe.needs_graph)
            if later and self.fault.plan.executes and self.fault.shows_in_output and not only_reads:
                confirm_it_shows(self.fault.replay)
            for earlier in probe.after:
                if earlier not in self.done:
                    self._run(PROBES[earlier], False, {})
            # Even with no time left, `locate` can name the suspects that the verdict found.
            if probe.needs_engine and probe.name != "locate":
                self.fault.plan.clock.check()
            self._take(probe, probe.run(self.fault, **options))
            self.done.add(probe.name)

    def _resume(self, *, wait: bool) -> None:
        """In the order in which they began, so that the first culprit gets repro.py."""
        while self._pending and (wait or self._pending[0][1].work.done()):
            probe, pending = self._pending.pop(0)
            with self._answering(probe):
                self._take(probe, pending.results)

    def _take(self, probe: Probe, results: ProbeResults) -> None:
        for result in results:
            if isinstance(result, Pending):
                self._pending.append((probe, result))
                continue
            if isinstance(result, MendedFile):
                result = self._hand_over(result, self.fault)
            if isinstance(result, Table) and result.name == "pins":
                result = self._after_earlier_pins(result)
            self.fault = self.fault.after(result)
            if isinstance(result, Finding):
                result = dataclasses.replace(result, culprits=self._culprits(), sample=self._first_sample())
                rule_on_a_probe(result, self.fault, self.record)
            elif not isinstance(result, Diagnosis):
                self.record(result)
            elif result.culprits:
                self._name_culprits()

    def _after_earlier_pins(self, table: Table) -> Table:
        """A table replaces the one of its name, but each pin that the user has tried stays worth knowing."""
        again = {(row["pinned"], row["to"]) for row in table.rows}
        earlier = [row for saved in self._saved(Table) if saved.name == table.name for row in saved.rows]
        kept = [row for row in earlier if (row.get("pinned"), row.get("to")) not in again]
        return dataclasses.replace(table, rows=(*kept, *table.rows))

    @contextmanager
    def _answering(self, probe: Probe) -> Iterator[None]:
        """If the probe cannot go on, its question is answered with the reason."""
        try:
            yield
        except (OutOfTime, UnavailableError) as error:
            if not self._is_answered(probe.question):  # An answer is not replaced by the news that time ran out.
                why = str(error) or f"{OUT_OF_TIME} Go on with wb.probe(investigation, {probe.name!r})."
                self.record(self.fault.answer(probe.question, "not tested", why))
            if isinstance(error, UnavailableError):  # Trying again would meet the same obstacle.
                self.done.add(probe.name)

    def _cannot_run(self, probe: Probe) -> str:
        replay = self.fault.replay
        if probe.needs_engine and not replay.plan.executes:
            return "A recording cannot be run again."
        if (probe.needs_graph and replay.call.trace is None) or (replay.call.floors is None and not replay.dies):
            return NEEDS_THE_MODEL
        return ""

    def _name_culprits(self) -> None:
        """Every finding of the stage gets them, since its kinds are faces of one fault."""
        culprits = self.fault.diagnosis.culprits
        findings = [finding for finding in self._saved(Finding) if not finding.note and finding.kind != "overflow"]
        if not findings:  # A probe of a stage that looked healthy has found them.
            summary = f"{culprits[0].op} is wrong given its inputs, though the model's output stays within rounding."
            findings = [Finding("wrong", *self.fault.place, summary, sample=self._first_sample())]
        for finding in findings:
            if finding.culprits != culprits:
                finding = with_relatives(finding, self.fault.diagnosis.suspects)
                rule_on_a_probe(dataclasses.replace(finding, culprits=culprits), self.fault, self.record)

    def _first_sample(self) -> int:
        failed = (run.sample for run in self.fault.runs if run.status in FAILED)
        return min(failed, default=self.fault.conditions.sample)

    def _culprits(self) -> tuple[Culprit, ...]:
        """Those found now, or else those that were saved before."""
        saved = (finding.culprits for finding in self._saved(Finding) if finding.culprits)
        return self.fault.diagnosis.culprits or next(saved, ())

    def _is_answered(self, question: Question) -> bool:
        return any(each.question == question.text and each.answer != "not tested" for each in self._saved(Hypothesis))

    def _saved(self, kind: type[R]) -> list[R]:
        backend, stage = self.fault.place
        return select(self.record.investigation, kind, backend=backend, stage=stage)
