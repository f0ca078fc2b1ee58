"""Carries out an investigation, backend by backend, as a stream of events that can be stopped at any point."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from datetime import datetime, timezone
from threading import Thread
from typing import Any

from workbench import __version__
from workbench.backends.spec import Spec, labels
from workbench.cases.case import Case, Prebuilt, samples_of, stages_of
from workbench.cases.load import SLOW_IMPORTS
from workbench.cases.stand_in import RANDOM, StandIn
from workbench.environment.collect import collect
from workbench.environment.redact import redact
from workbench.execution.clock import Clock
from workbench.execution.engine_notes import EngineNotes
from workbench.execution.meter import RunMeter
from workbench.execution.preparation import Preparer, quantization_loss
from workbench.execution.prepared import PreparedCase
from workbench.execution.recorded import judge_recording
from workbench.execution.repeat import repeat
from workbench.graph.flat import named_tensors
from workbench.investigation.follow_up import plan, run_probe
from workbench.investigation.journal import Journal
from workbench.investigation.request import Request, new_folder
from workbench.investigation.ruling import Judge, StageVerdict
from workbench.numerics.chance import rate_ruled_out
from workbench.numerics.layout import Layout, digest
from workbench.probes.fault import Fault
from workbench.probes.tools.question import Question
from workbench.results.control import Control
from workbench.results.errors import Cancelled, InputError, UnavailableError, WorkbenchError
from workbench.results.investigation import Investigation, ruled_runs, select, store_of
from workbench.results.records import Closed, Conclusion, Environment, Finding, Opened, Record, Run
from workbench.results.store import Store, check_unused
from workbench.results.words import count
from workbench.worker.process import warm_up_launcher

_QUANTIZATION = Question("precision", "Does quantization itself, on any backend, change the output?")


def conduct(request: Request, control: Control) -> Investigation:
    investigator = Investigator(request, control)
    investigator.begin()
    investigator.carry_out()
    return investigator.investigation


class Investigator:
    """An investigation that can still run things. `begin` makes `investigation`, which then fills as work goes on."""

    investigation: Investigation

    def __init__(self, request: Request, control: Control) -> None:
        self.request, self.clock = request, Clock(control)
        self.specs = dict(zip(map(redact, labels(request.specs)), request.specs, strict=True))
        self._setups: dict[str, PreparedCase] = {}
        self._faults: dict[tuple[str, str], Fault] = {}

    def begin(self) -> None:
        """Raises, and leaves no folder, if the case or a backend is not to be had."""
        request = self.request
        if request.out is not None:
            check_unused(request.out)
        self._environment: Future[Environment] = Future()
        engines = [spec.info for spec in request.specs]
        Thread(target=lambda: self._environment.set_result(collect(engines)), daemon=True).start()
        self._load()
        opened = self._opened()
        self.attach(Investigation(Store.create(request.out if request.out is not None else new_folder(opened.name))))
        if opened.input_image:
            store_of(self.investigation).put(opened.input_image, self._first_inputs()[0])
        self.record(opened)
        self.clock.control.emit(self.investigation)  # so that a listener can show it while it fills

    def resume(self, investigation: Investigation) -> None:
        """For more probes on a saved investigation."""
        self._load()
        if isinstance(self.case, StandIn):
            raise UnavailableError(
                "The checkpoint that this was investigated with cannot be downloaded now, and random weights would be "
                "another model. Try again with a connection to the Hugging Face Hub."
            )
        self.attach(investigation)

    def attach(self, investigation: Investigation) -> None:
        self.investigation, self.record = investigation, Journal(investigation, self.clock.control)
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
                        with self.preparer.target(spec):
                            self._one_backend(label)
                    except (UnavailableError, InputError) as error:
                        errors.append(error)
                        self.record(Conclusion(label, "inconclusive", str(error)))
                    self._note_environment()
                stopped = False
        finally:
            if self._environment.done():
                self._note_environment()
            self.record(Closed(time.monotonic() - began, stopped))
        if len(errors) == len(self.specs) and not select(self.investigation, Run):
            raise errors[0]

    def probe(self, label: str, stage: str, name: str, budget: float, **options: Any) -> None:
        with self.preparer.target(self.specs[label]):
            self._follow_up(self._fault(label, stage), name, time.monotonic() + budget, **options)

    def _load(self) -> None:
        self.clock.control.progress("loading the case")
        libraries = SLOW_IMPORTS.get(self.request.source or "", ())
        warm_up_launcher((), libraries)
        for spec in self.request.specs:
            family = tuple(getattr(spec.backend()[0], "build_imports", ()))
            warm_up_launcher(family, libraries, **spec.info.no_telemetry)
        self.case = self.request.case()
        if isinstance(self.case, StandIn) and self.request.source:
            # Whatever runs this again must get the same weights, even if the checkpoint can be had by then.
            self.request = dataclasses.replace(self.request, settings={**self.request.settings, "checkpoint": RANDOM})
        self.preparer = Preparer(self.case, self.clock, self.request.reference, self.request.script)
        for spec in filter(None, (*self.request.specs, self.request.reference)):
            self.clock.control.progress(f"starting {spec.name}")
            self.preparer.check(spec)

    def _one_backend(self, label: str) -> None:
        prepared = self._setup(label)
        notes, meter = EngineNotes(prepared), RunMeter(prepared)
        self._record_all([notes.record(), *meter.expectations()])
        if prepared.executes:
            for subject in prepared.calls if hasattr(prepared.target.backend, "build") else ():
                prepared.progress(f"exporting {subject.stage}")
                prepared.target.built(subject.job)
        problem = ""
        try:
            recording = prepared.recording
            self._record_all(
                judge_recording(prepared, meter, recording)
                if recording
                else repeat(prepared, meter, self.request.runs, notes.inspect)
            )
        except UnavailableError as error:  # a cable was pulled, say: what did run is still judged
            if not select(self.investigation, Run, backend=label):
                raise
            problem = f"The runs ended early: {error}"
        self.record(notes.record())

        deadline, verdicts = time.monotonic() + self.request.budget, {}
        for stage in dict.fromkeys(run.stage for run in select(self.investigation, Run, backend=label)):
            judge = Judge(self._fault(label, stage), meter, deadline, thorough=self.request.probes != ())
            self._record_all(judge.rule())
            verdicts[stage] = judge.result
        self.record(self._conclusion(meter, verdicts, problem or notes.ran_elsewhere()))
        for stage, result in verdicts.items():
            fault = self._fault(label, stage)
            for name in plan(fault, self.request.probes) if result.verdict == "faulty" else ():
                self._follow_up(fault, name, deadline)
        if self.request.probes != ():
            for stage, loss in quantization_loss(prepared):
                evidence = (
                    f"By {loss.error:.2%} of its RMS (SQNR {loss.sqnr:.1f} dB). The backend is not judged on that."
                )
                self.record(_QUANTIZATION.answer(prepared, stage, "confirmed" if loss.error else "ruled out", evidence))

    def _setup(self, label: str) -> PreparedCase:
        if label not in self._setups:
            self._setups[label] = self.preparer.prepare(self.specs[label], label, store_of(self.investigation))
        return self._setups[label]

    def _fault(self, label: str, stage: str) -> Fault:
        if (label, stage) not in self._faults:
            runs = [run for run in ruled_runs(self.investigation) if run.backend == label]
            self._faults[label, stage] = Fault.observed(self._setup(label), stage, runs)
        return self._faults[label, stage]

    def _follow_up(self, fault: Fault, name: str, deadline: float, **options: Any) -> None:
        found = select(self.investigation, Finding, backend=fault.prepared.label, stage=fault.stage)
        try:
            with self.clock.until(deadline):
                self._record_all(run_probe(fault, name, {finding.kind: finding for finding in found}, **options))
        finally:
            if fault.through:
                fault.through.close()

    def _record_all(self, records: Iterable[Record]) -> None:
        for record in records:
            self.record(record)

    def _note_environment(self) -> None:
        if not select(self.investigation, Environment):
            while not wait([self._environment], timeout=0.1).done:
                self.clock.control.check()
            self.record(self._environment.result())

    def _conclusion(self, meter: RunMeter, verdicts: dict[str, StageVerdict], doubt: str) -> Conclusion:
        prepared = meter.prepared

        def reasons(verdict: str) -> Iterator[str]:
            for stage, result in verdicts.items():
                if result.verdict == verdict and result.reason:
                    yield f"In {stage}: {result.reason}" if len(prepared.stages) > 1 else result.reason

        for verdict in ("faulty", "inconclusive"):
            if found := list(reasons(verdict)):
                return Conclusion(prepared.label, verdict, " ".join([*found, *filter(None, [doubt])]))
        if doubt:
            return Conclusion(prepared.label, "inconclusive", doubt)
        runs = select(self.investigation, Run, backend=prepared.label)
        total, processes = len({run.run for run in runs}), len({run.process for run in runs})
        what = "" if len(verdicts) == len(prepared.stages) else f" of {' and '.join(verdicts)}"
        spread = f", over {count(processes, 'fresh process')}," if prepared.executes else ""
        power = f"That rules out, at 95% confidence, a fault that shows in {rate_ruled_out(total):.0%} of runs or more."
        text = (
            f"All {total:,} runs{what}{spread} are right to within rounding."
            if total > 1
            else f"The one run{what} is right to within rounding."
        )
        return Conclusion(
            prepared.label, "healthy", " ".join([text, *reasons("healthy"), *sorted(meter.retyped), power])
        )

    def _first_inputs(self) -> list[Any]:
        if isinstance(self.case, Case):
            return [tensor.detach().cpu() for _, tensor in named_tensors(samples_of(self.case.inputs)[0])]
        return list(self.case.inputs[0]) if self.case else []

    def _opened(self) -> Opened:
        request, case, inputs = self.request, self.case, self._first_inputs()
        details: dict[str, Any] = {"name": "recording", "stages": ("model",), "reference": ""}
        if isinstance(case, Prebuilt):
            details.update(name=case.path.name, samples=len(case.inputs), notes=tuple(case.notes))
        elif case:
            details.update(
                name=case.name or "model", stages=tuple(stages_of(case.model)), samples=len(samples_of(case.inputs)),
                notes=tuple(case.notes), reference="float64 on the CPU",
                image_range=case.image_range and tuple(map(float, case.image_range)),
                input_image=digest(inputs[0]) if case.image_range and inputs else None,
                random_weights=case.warning if isinstance(case, StandIn) else "",
            )  # fmt: skip
        else:
            readers = (self.preparer.target(spec).backend for spec in request.specs)
            details["stages"] = tuple(dict.fromkeys(stage for reader in readers for stage in reader.read(None).stages))
        if request.reference and case:
            details["reference"] = f"{_short(request.reference)}, with an estimated noise floor"
        return Opened(
            created=datetime.now(timezone.utc).isoformat(timespec="seconds"), version=__version__,
            backends=tuple(self.specs),
            specs=tuple(map(str, request.specs)), source=request.source, settings=dict(request.settings),
            input_paths=request.input_paths, inputs=tuple(str(Layout.of(tensor)) for tensor in inputs),
            command=request.command(), reference_spec=str(request.reference or ""), **details,
        )  # fmt: skip


def _short(spec: Spec) -> str:
    return labels([spec])[0]
