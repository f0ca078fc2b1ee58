"""Builds the bench of each backend: its target, and the subjects with whatever reference there is."""

from __future__ import annotations

import dataclasses
import functools
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from workbench.audit import read_signature
from workbench.backends.cache import content_key
from workbench.backends.protocol import Narrowing
from workbench.backends.recorded import Recorded
from workbench.backends.recordings.read import Recording
from workbench.backends.shipping import libraries_of
from workbench.backends.spec import Spec
from workbench.backends.target import Job, Target
from workbench.cases.case import Case, Prebuilt, stages_of
from workbench.graph.evaluate import Arithmetic
from workbench.investigation.request import Request
from workbench.numerics.formats import is_narrow, parse_dtype, roundoff
from workbench.numerics.metrics import difference
from workbench.probes.bench import Bench, Clock, Question, Subject
from workbench.probes.borrowed import borrowed_subjects, estimate_floors
from workbench.probes.prepare import Shipment, as_the_backend_gets_it, for_another_python, measured_subjects
from workbench.results.errors import InputError
from workbench.results.records import Hypothesis
from workbench.results.store import Store
from workbench.worker.blobs import Blobs
from workbench.worker.launch import scratch_root

_QUANTIZATION = Question("precision", "Does quantization itself, on any backend, change the output?")


@dataclass(eq=False)
class Setup:
    bench: Bench
    shipment: Shipment | None = None
    recording: Recording | None = None
    facts: dict[str, str] = field(default_factory=dict)  # for the report, beyond the backend's own


class Benches:
    def __init__(self, request: Request, case: Case | Prebuilt | None, clock: Clock) -> None:
        self.request, self.case, self.clock = request, case, clock
        self.blobs = Blobs(Path(tempfile.mkdtemp(dir=scratch_root())))
        weakref.finalize(self, shutil.rmtree, self.blobs.folder, ignore_errors=True)
        self.libraries = libraries_of(stages_of(case.model)) if isinstance(case, Case) else []
        self._shipments: dict[tuple[Case, str | None], Shipment] = {}
        self.target = functools.cache(lambda text: Target(self._spec(text), self.blobs, clock.check, self.libraries))

    def _spec(self, text: str) -> Spec:
        return next(spec for spec in (*self.request.specs, self.request.reference) if spec and str(spec) == text)

    def check(self, spec: Spec) -> None:
        """Raises at once, before any slow work, if the backend cannot run here."""
        target = self.target(str(spec))
        if isinstance(target.backend, Recorded):
            if not os.path.exists(target.backend.path):
                target.backend.read(None)
        elif isinstance(self.case, Prebuilt) and (spec.get("dtype") or spec.get("quantize")):
            raise InputError("A .pte is already exported, so dtype and quantize cannot change it. Leave them out.")
        else:
            assert target.facts

    def setup(self, spec: Spec, label: str, store: Store) -> Setup:
        target = self.target(str(spec))
        narrow = (
            parse_dtype(target.backend.computes_in) if target.can(Narrowing) and target.backend.computes_in else None
        )
        bench = Bench(label, target, (), self.clock, store, narrow, measured_floor=self.request.reference is None)
        setup = Setup(bench)
        bench.executes = not isinstance(target.backend, Recorded)
        if isinstance(self.case, Case):
            case = as_the_backend_gets_it(self.case, target)
            setup.facts.update({f"note {i + 1}": note for i, note in enumerate(case.notes[len(self.case.notes) :])})
            bench.feed, bench.image_range = case.feed, case.image_range
            bench.progress("copying the model")
            key = (case, spec.get("dtype") if bench.executes else None)
            setup.shipment = self._shipments[key] = self._shipments.get(key) or Shipment(
                case, self.blobs, self.clock, key[1]
            )
            self._add_subjects(setup)
        elif isinstance(self.case, Prebuilt):
            bench.subjects = self._prebuilt_subjects(self.case, bench)
        if not bench.executes:
            self._open_recording(setup)
        return setup

    def _add_subjects(self, setup: Setup) -> None:
        bench, shipment, request = setup.bench, setup.shipment, self.request
        assert shipment is not None
        script = None
        if request.source and ".py:" in request.source and not request.input_paths:
            script = (os.path.abspath(os.path.expanduser(request.source)), dict(request.settings))
        if request.reference:
            bench.progress(f"running the reference on {request.reference.name}")
            with self.target(str(request.reference)) as reference:
                subjects = borrowed_subjects(shipment, reference, bench.narrow, script)
        else:
            subjects = measured_subjects(shipment, bench.target, bench.narrow, bench.progress)
        if bench.target.spec.get("python"):
            setup.facts["model in that environment"] = for_another_python(subjects, shipment, bench.target, script)
        bench.subjects = subjects

    def _prebuilt_subjects(self, case: Prebuilt, bench: Bench) -> list[Subject]:
        key = content_key(str(case.path.resolve()), case.path.stat().st_mtime_ns)
        jobs = [Job(key, {"file": str(case.path)}, inputs, cpu_seconds=2.0, lasting=False) for inputs in case.inputs]
        subjects = [Subject("model", sample, job) for sample, job in enumerate(jobs)]
        if self.request.reference:
            with self.target(str(self.request.reference)) as reference, reference.session() as session:
                for subject in subjects:
                    subject.floors, _ = estimate_floors(session, subject.job, bench.narrow)
        return subjects

    def _open_recording(self, setup: Setup) -> None:
        bench = setup.bench
        expected: dict[str, list[tuple[Any, torch.dtype]]] = {
            s.stage: [(f.expected.shape, s.output_dtype(i)) for i, f in enumerate(s.floors)]
            for s in bench.subjects
            if s.floors and not s.sample
        }
        if isinstance(self.case, Prebuilt) and not expected:
            outputs = read_signature(self.case.path).outputs
            expected = {"model": [(spec.shape, parse_dtype(spec.dtype)) for spec in outputs if spec.is_tensor]}
        recording = setup.recording = bench.target.backend.read(expected or None)
        setup.facts.update({f"reading {i + 1}": note for i, note in enumerate(recording.notes)})

        # An app that saved half precision computed in it, and is held to that floor.
        saved = [t.dtype for t in next(iter(recording.runs)).outputs or () if is_narrow(t.dtype)]
        declared = [parse_dtype(name) for name in filter(None, [recording.facts.get("computes_in")])]
        if (
            (saved or declared)
            and setup.shipment
            and bench.narrow is None
            and any(dtype == torch.float32 for side in expected.values() for _, dtype in side)
        ):
            bench.narrow = max(saved + declared, key=roundoff)
            self._add_subjects(setup)
        if not bench.subjects:
            bench.subjects = [Subject(stage, 0, Job("", {}, ())) for stage in recording.stages]


def quantization_loss(setup: Setup) -> Iterator[Hypothesis]:
    """Kept apart from the verdict, which is against the quantized model."""
    quantized, bench = setup.shipment, setup.bench
    if quantized is None or quantized.case.unquantized is None or not bench.measured_floor:
        return
    case = dataclasses.replace(quantized.case, model=quantized.case.unquantized, unquantized=None)
    plain = Shipment(case, quantized.blobs, bench.clock, next(iter(quantized.casts), None))
    with plain.on_cpu() as worker:
        for subject in bench.subjects[: len(bench.stages)]:
            graph = plain.graph(plain.trace(worker, subject.stage, 0, subject.job.inputs)["graph"])
            exact = Arithmetic(graph).run(subject.job.inputs, bench.clock.check)[0]
            assert subject.floors
            loss = difference(subject.floors[0].expected, exact)
            evidence = f"By {loss.error:.2%} of its RMS (SQNR {loss.sqnr:.1f} dB). The backend is not judged on that."
            yield _QUANTIZATION.answer(bench, subject.stage, "confirmed" if loss.error else "ruled out", evidence)
