"""Prepares a case for each backend: its target, and its calls with whatever reference there is."""

from __future__ import annotations

import dataclasses
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import nn

from workbench.backends.protocol import Adapting, Compiler, Narrowing
from workbench.backends.recorded import Recorded
from workbench.backends.spec import Spec
from workbench.cases.case import Case, Prebuilt, stages_of
from workbench.cases.decoding import Decoding
from workbench.cases.dynamic import declared_sizes
from workbench.cases.huggingface.experts import with_batched_experts
from workbench.cases.torch_settings import TorchSettings
from workbench.execution.clock import Clock
from workbench.execution.packing.model import PackedModel, Script
from workbench.execution.packing.pickling import libraries_of
from workbench.execution.plan.call import StageCall
from workbench.execution.plan.gathered import KeptTensors, ReportNotes
from workbench.execution.plan.quantizing import quantized, quantizer_for
from workbench.execution.plan.run_plan import RunPlan
from workbench.execution.plan.sequence import sequence_of
from workbench.execution.plan.shared_program import note_forms
from workbench.execution.plan.twin import check_goes_with_a_twin, check_runs_the_model
from workbench.execution.reference.autocast import CastSurvey
from workbench.execution.reference.borrowed import borrowed_calls, estimate_floors
from workbench.execution.reference.measured import for_another_python, measured_calls
from workbench.execution.sessions.job import Job
from workbench.execution.sessions.releases import provide_release
from workbench.execution.sessions.target import Target
from workbench.execution.user_files.calls import check_files, declared_outputs, lone_calls, on_own_files
from workbench.execution.user_files.quantized import described_by
from workbench.formats.protocol import ModelFile
from workbench.graph.arithmetic.reference import ON_A_GPU
from workbench.numerics import gpu
from workbench.numerics.formats import (
    Narrow,
    dtype_like,
    is_narrow,
    parse_dtype,
    parse_narrow,
    precision_name,
    roundoff,
)
from workbench.results.errors import InputError
from workbench.results.records import REFERENCE
from workbench.results.store import Store
from workbench.worker.launch import scratch_root
from workbench.worker.protocol.blobs import Blobs
from workbench.worker.protocol.forms import FileForm


class Planner:
    """Sets one case up for each of an investigation's backends.

    Args:
        reference: The backend to judge against, in place of float64 on the CPU.
        script: The case's FILE.py:FUNC and its settings, if running those again would give the same case.
        one_size: The case is one of many that differ in size, as in a sweep. No further sizes are tried, and a dynamic
            export is made so that it serves them all.
    """

    def __init__(
        self,
        case: Case | Prebuilt | None,
        clock: Clock,
        reference: Spec | None,
        script: Script | None,
        one_size: bool = False,
    ) -> None:
        self.given, self.lone_file = case, None
        self.torch_settings = getattr(case, "torch_settings", None) or TorchSettings()
        if isinstance(case, Prebuilt) and not reference and isinstance(read := described_by(case.file, case), Case):
            self.lone_file, case = case.path, read
        if isinstance(case, Case):
            declared_sizes(case)  # This raises at once for a sample that is out of bounds.
        self.one_size = one_size
        self.case, self.clock, self.reference, self.script = case, clock, reference, script
        self.blobs = Blobs(Path(tempfile.mkdtemp(dir=scratch_root())))
        weakref.finalize(self, shutil.rmtree, self.blobs.folder, ignore_errors=True)
        self.libraries = libraries_of(stages_of(case.model)) if isinstance(case, Case) else []
        self._packed: dict[tuple[Case, str | None], PackedModel] = {}
        self._targets: dict[str, Target] = {}

    def target(self, spec: Spec) -> Target:
        if str(spec) not in self._targets:
            self._targets[str(spec)] = Target(spec, self.blobs, self.clock.check, self.libraries, self.torch_settings)
        return self._targets[str(spec)]

    def check(self, spec: Spec) -> None:
        """Raises at once, before any slow work, if the backend cannot run here."""
        target = self.target(spec)
        quantizer_for(spec, target.backend)
        if getattr(self.given, "against", None) is not None:
            check_goes_with_a_twin(spec, self.reference)
        if isinstance(target.backend, Recorded):
            if not os.path.exists(target.backend.path):
                target.backend.read(None)
        elif isinstance(self.given, Prebuilt) and (spec.get("dtype") or spec.get("quantize")):
            raise InputError(
                f"{self.given.path.name} is already exported, so dtype and quantize cannot change it. Leave them out."
            )
        elif isinstance(self.case, Decoding) and self.reference and not spec.info.runs_module:
            raise InputError(
                f"With decode, a reference can stand in only between eager or compiled torch devices, and {spec.name} "
                "is none. Leave out the reference, to judge against float64 on the CPU."
            )
        else:
            check_files(target, self.given, is_reference=spec is self.reference)
            self._keep_shipped_files()
            provide_release(target, self.clock.control)
            assert target.facts

    def _keep_shipped_files(self) -> None:
        """One backend's export may write, by any means, where another's file lies."""
        targets = self._targets.values()
        if export := next((target.user_export for target in targets if target.user_export), None):
            for file in filter(None, (target.spec.get("file") for target in targets)):
                export.kept.keep(file)

    def plan(self, spec: Spec, label: str, store: Store) -> RunPlan:
        target = self.target(spec)
        narrow, setting = _documented_precision(target)
        plan = RunPlan(
            label,
            target,
            (),
            self.clock,
            store,
            KeptTensors(store),
            ReportNotes(),
            measured_floor=self.reference is None,
        )
        plan.script = self.script
        _note_precision(plan, narrow, setting)
        plan.executes = not isinstance(target.backend, Recorded)
        if spec.release and not spec.release.is_installed:
            plan.notes.facts["environment"] = f"built for {spec.release}; collect_env describes that of the reference"
        if isinstance(self.case, Case):
            if spec.get("quantize"):
                plan.progress("quantizing the model")
            case, plan.quantizer = _as_the_backend_gets_it(self.case, target), quantizer_for(spec, target.backend)
            read = described_by(target.read(spec.get("file")), case) if spec.get("file") and not self.reference else ""
            case, plan.unread_quantization = (case, read) if isinstance(read, str) else (read, "")
            plan.file_is_the_model = case is read or self.lone_file is not None
            plan.notes.facts.update(
                {f"note {i + 1}": note for i, note in enumerate(case.notes[len(self.case.notes) :])}
            )
            plan.feed, plan.image_range = case.feed, case.image_range
            plan.progress("copying the model")
            key = (case, spec.get("dtype") if plan.executes else None)
            if key not in self._packed:
                self._packed[key] = PackedModel(case, self.blobs, self.clock, key[1])
            plan.packed = self._packed[key].for_one_backend(self.script)
            if spec.get("file"):
                _take_precision_of([target.read(spec.get("file"))], plan)
            self._add_calls(plan)
            if _take_precision_of(plan.files, plan):  # What the user's export gives is known only now.
                self._add_calls(plan)
        elif isinstance(self.case, Prebuilt):
            plan.calls = self._prebuilt_calls(self.case, plan)
        if not plan.executes:
            self._open_recording(plan)
        return plan

    def _add_calls(self, plan: RunPlan) -> None:
        packed, script = plan.packed, self.script
        assert packed is not None
        if self.reference:
            plan.progress(f"running the reference on {self.reference.name}")
            with self.target(self.reference) as reference, CastSurvey(packed, plan.target) as survey:
                reference.operators = packed.operators
                plan.gpu = reference.gpu if reference.gpu and torch.cuda.is_available() else None
                with gpu.helping(plan.gpu):
                    calls = borrowed_calls(packed, reference, plan.narrow, script, survey)
            if plan.gpu:
                plan.notes.facts["large operators are judged in"] = ON_A_GPU.format(device=plan.gpu)
        else:
            calls = measured_calls(packed, plan.target, plan.narrow, plan.progress, plan.executes)
            if ways := dict.fromkeys(floor.how for call in calls for floor in call.floors or () if floor.how):
                plan.notes.facts[REFERENCE] = "; ".join(ways)
            if packed.twin:
                plan.notes.facts[REFERENCE] = f"its plain twin, in {'; '.join(ways) or 'float64 on the CPU'}"
            on_a_gpu = ON_A_GPU.format(device=plan.target.gpu)
            plan.gpu = plan.target.gpu if any(way.startswith(on_a_gpu) for way in ways) else None
        plan.target.operators = packed.operators
        if packed.casts_attributes:
            plan.notes.facts["cast"] = "with the tensors in its plain attributes, without which it does not run"
        if plan.executes:
            calls = sequence_of(calls, plan, self.lone_file, one_size=self.one_size)
        if plan.target.spec.get("python"):
            plan.notes.facts["model in that environment"] = for_another_python(calls, packed, plan.target, script)
        plan.calls = calls = on_own_files(calls, plan, self.lone_file if plan.executes else None)
        if packed.twin:
            check_runs_the_model(calls, plan.target.spec)
        if plan.executes:
            note_forms(plan)
        for call in calls:
            place = f"In {call.stage}: " if len(packed.stages) > 1 and plan.measured_floor else ""
            plan.notes.not_checked += [place + sentence for sentence in call.not_checked]

    def _prebuilt_calls(self, case: Prebuilt, plan: RunPlan) -> list[StageCall]:
        calls = lone_calls(case, plan)
        _take_precision_of(plan.files, plan)
        if self.reference:
            with self.target(self.reference) as reference, reference.session() as session:
                for call in calls:
                    call.floors, _ = estimate_floors(session, call.job, dtype_like(plan.narrow))
        return calls

    def _open_recording(self, plan: RunPlan) -> None:
        expected: dict[str, list[tuple[Sequence[int], torch.dtype]]] = {
            call.stage: [(floor.expected.shape, call.output_dtype(i)) for i, floor in enumerate(call.floors)]
            for call in plan.calls
            if call.floors and not call.sample
        }
        if isinstance(self.case, Prebuilt) and not expected:
            expected = declared_outputs(self.case)
        recording = plan.recording = plan.target.backend.read(expected or None)
        plan.notes.facts.update({f"reading {i + 1}": note for i, note in enumerate(recording.notes)})

        # An app that saved half precision computed in it, and is held to that floor.
        saved = [t.dtype for t in next(iter(recording.runs)).outputs or () if is_narrow(t.dtype)]
        declared = [parse_dtype(name) for name in filter(None, [recording.facts.get("computes_in")])]
        if (
            (saved or declared)
            and plan.packed
            and plan.narrow is None
            and any(dtype == torch.float32 for side in expected.values() for _, dtype in side)
        ):
            plan.narrow = max(saved + declared, key=roundoff)
            self._add_calls(plan)
        if not plan.calls:
            plan.calls = [StageCall(stage, 0, Job("", FileForm(""), ())) for stage in recording.stages]


def _documented_precision(target: Target) -> tuple[Narrow | None, str]:
    """What the backend computes in behind fp32 tensors, if that is less, and the setting that causes it."""
    if target.can(Narrowing) and not target.spec.get("computes_in"):
        name, setting = target.backend.narrows_to(target.facts)
        return parse_narrow(name), setting
    return parse_narrow(target.spec.info.computes_in), target.spec.info.narrowed_by


def _note_precision(plan: RunPlan, narrow: Narrow | None, setting: str) -> None:
    plan.narrow, plan.narrowed_by = narrow, setting
    if narrow and setting:
        plan.notes.facts["computes in"] = f"{precision_name(narrow)}, by {setting}"


def _take_precision_of(files: Sequence[ModelFile], plan: RunPlan) -> bool:
    """A file says what it computes in. Returns whether that is less than the model and the SPEC have said."""
    declared = next((file.computes_in for file in files if file.computes_in), None)
    if declared is None or isinstance(plan.narrow, torch.dtype) or plan.target.spec.get("computes_in"):
        return False
    if plan.packed and _has_half_precision(plan.packed):
        return False
    _note_precision(plan, parse_narrow(declared), "the file's own tensors")
    return True


def _has_half_precision(packed: PackedModel) -> bool:
    weights = [weight for stage in packed.stages.values() for weight in stage.parameters()]
    dtypes = [*map(parse_dtype, packed.casts), *(tensor.dtype for tensor in (*weights, *packed.inputs(0)))]
    return any(map(is_narrow, dtypes))


def _as_the_backend_gets_it(case: Case, target: Target) -> Case:
    """The case quantized as the SPEC asks, and with its weights as the engine will store them."""
    if target.can(Compiler) and not (target.user_export or target.spec.get("file")):
        case = _adapted(case, with_batched_experts)
    with target.torch_settings.applied():  # The user's own quantizer runs the model in this process.
        case = quantized(case, target)
    return _adapted(case, target.backend.adapt) if target.can(Adapting) else case


def _adapted(case: Case, adapt: Callable[[nn.Module], tuple[nn.Module, str] | None]) -> Case:
    changed = {name: adapted for name, stage in stages_of(case.model).items() if (adapted := adapt(stage))}
    if not changed:
        return case
    stages = stages_of(case.model) | {name: stage for name, (stage, _) in changed.items()}
    notes = dict.fromkeys([*case.notes, *(note for _, note in changed.values())])
    return dataclasses.replace(case, model=stages, notes=tuple(notes))
