"""The plan for each kind of thing that can be judged: a model, a file with no model, and a recording."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from workbench.cases.case import Prebuilt
from workbench.execution.packing.model import PackedModel
from workbench.execution.plan.call import StageCall, are_steps, by_stage
from workbench.execution.plan.forms import for_another_python
from workbench.execution.plan.order import OneSequence
from workbench.execution.plan.run_plan import RunPlan
from workbench.execution.plan.setup import Setup
from workbench.execution.plan.unquantized import quantized_stages
from workbench.execution.planning import precision
from workbench.execution.planning.exports import OurExport
from workbench.execution.planning.form_notes import note_forms
from workbench.execution.planning.sequence import sequence_of, with_steps_named
from workbench.execution.reference.sources import ReferenceSource
from workbench.execution.sessions.job import Job
from workbench.execution.user_files.calls import declared_outputs, lone_calls, lone_file
from workbench.readers.recordings.read import Recording
from workbench.worker.protocol.forms import FileForm

_Outputs = dict[str, list[tuple[Sequence[int], torch.dtype]]]  # the shape and dtype of each, by stage


def plan_of_a_model(
    packed: PackedModel, setup: Setup, reference: ReferenceSource, export: OurExport, *, one_size: bool
) -> RunPlan:
    """`one_size` is as `Planner` takes it."""
    target = setup.target
    calls, gpu = _referenced_calls(packed, setup, reference)
    calls, order = sequence_of(calls, packed, setup, export, reference, one_size=one_size)
    if target.spec.get("python"):
        calls, setup.notes.facts["model in that environment"] = for_another_python(calls, packed, target)
    calls, files = export.fitted(calls)
    reference.check_calls(calls, target.spec)
    doubt = note_forms(calls, packed, setup)
    if are_steps(calls):
        order = OneSequence()
    plan = _with_its_model(calls, packed, setup, reference, target.facts)
    return dataclasses.replace(plan, order=order, files=files, doubt=doubt, gpu=gpu)


def plan_of_a_file(case: Prebuilt, setup: Setup, reference: ReferenceSource) -> RunPlan:
    file = lone_file(case, setup)
    setup = precision.as_files_declare(setup, [file])
    calls = tuple(reference.file_calls(lone_calls(file.path, case), setup))
    return RunPlan(**vars(setup), calls=calls, reference=reference, engine_facts=setup.target.facts, files=[file])


def plan_of_a_recording(case: PackedModel | Prebuilt | None, setup: Setup, reference: ReferenceSource) -> RunPlan:
    """Its calls are never made. They hold what the recorded ones should have given, if a case tells that."""
    if isinstance(case, PackedModel):
        return _recording_of_a_model(case, setup, reference)
    if case:
        return _recording_of_a_file(case, setup, reference)
    recording = _read({}, setup)
    calls = tuple(StageCall(stage, 0, Job("", FileForm(""), ())) for stage in recording.stages)
    facts = _engine_of(recording)
    return RunPlan(**vars(setup), calls=calls, reference=reference, engine_facts=facts, recording=recording)


def _recording_of_a_file(case: Prebuilt, setup: Setup, reference: ReferenceSource) -> RunPlan:
    setup = precision.as_files_declare(setup, [case.file])
    calls = reference.file_calls(lone_calls(case.path, case), setup)
    recording = _read(_outputs_of(calls) or declared_outputs(case), setup)
    if setup.narrow is None and (narrow := precision.recorded_in(recording)):
        setup = dataclasses.replace(setup, narrow=narrow)
        calls = reference.file_calls(calls, setup)
    return RunPlan(
        **vars(setup),
        calls=tuple(calls),
        reference=reference,
        engine_facts=_engine_of(recording),
        recording=recording,
        files=[case.file],
    )


def _recording_of_a_model(packed: PackedModel, setup: Setup, reference: ReferenceSource) -> RunPlan:
    calls, gpu = _referenced_calls(packed, setup, reference)
    expected = _outputs_of(calls)
    recording = _read(expected, setup)
    narrow = precision.recorded_in(recording)
    gives_float32 = any(dtype == torch.float32 for outputs in expected.values() for _, dtype in outputs)
    if narrow and gives_float32 and setup.narrow is None:
        setup = dataclasses.replace(setup, narrow=narrow)
        calls, gpu = _referenced_calls(packed, setup, reference)
    plan = _with_its_model(calls, packed, setup, reference, _engine_of(recording))
    return dataclasses.replace(plan, recording=recording, gpu=gpu)


def _referenced_calls(
    packed: PackedModel, setup: Setup, reference: ReferenceSource
) -> tuple[list[StageCall], str | None]:
    calls, gpu = reference.model_calls(packed, setup)
    setup.target.operators = packed.operators  # Tracing has shown all that the model needs.
    if packed.casts_attributes:
        setup.notes.facts["cast"] = "with the tensors in its plain attributes, without which it does not run"
    return calls, gpu


def _with_its_model(
    calls: Sequence[StageCall], packed: PackedModel, setup: Setup, reference: ReferenceSource, facts: dict[str, str]
) -> RunPlan:
    """The plan of these final calls, with all that follows from them and from the model."""
    is_traced = reference.graph_of(calls[0]) is not None
    for call in calls:
        place = f"In {call.stage}: " if len(packed.stages) > 1 and is_traced else ""
        setup.notes.not_checked += [place + sentence for sentence in call.not_checked]
    calls = with_steps_named(calls)
    # That range speaks of the first stage's input and the last one's output, and a file may be only one stage.
    runs_every_stage = len(by_stage(calls)) == len(packed.stages)
    return RunPlan(
        **vars(setup),
        calls=tuple(calls),
        reference=reference,
        engine_facts=facts,
        feed=packed.case.feed,
        image_range=packed.case.image_range if runs_every_stage else None,
        packed=packed,
        quantized=quantized_stages(packed, calls, setup) if is_traced else {},
    )


def _outputs_of(calls: Sequence[StageCall]) -> _Outputs:
    return {
        call.stage: [(floor.expected.shape, call.output_dtype(index)) for index, floor in enumerate(call.floors)]
        for call in calls
        if call.floors and not call.sample
    }


def _read(expected: _Outputs, setup: Setup) -> Recording:
    recording: Recording = setup.target.backend.read(expected or None)
    for number, note in enumerate(recording.notes, start=1):
        setup.notes.facts[f"reading {number}"] = note
    return recording


def _engine_of(recording: Recording) -> dict[str, str]:
    facts = {"engine": "a recording", "device": "an unnamed device", **recording.facts}
    if "engine" in recording.facts:
        facts["engine"] += " (recorded)"
    return facts
