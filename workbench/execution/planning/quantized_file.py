"""The plan of a quantized file that is its own reference, and what is added to it to tell quantization's loss."""

from __future__ import annotations

import dataclasses

from workbench.cases.case import Prebuilt
from workbench.execution.packing.model import PackedModel
from workbench.execution.plan.call import are_steps
from workbench.execution.plan.run_plan import RunPlan
from workbench.execution.plan.setup import Setup
from workbench.execution.plan.unquantized import quantized_stages
from workbench.execution.planning.lone_file import plan_of_a_lone_file
from workbench.execution.reference.sources import Float64Reference
from workbench.formats.protocol import ModelFile
from workbench.results.errors import InputError, UnavailableError
from workbench.worker.protocol.forms import FileForm


def with_its_ideal_model(plan: RunPlan, ideal: PackedModel, setup: Setup) -> RunPlan:
    """`ideal` is the file read into torch. It has no say in the verdict, so the plan does without it if need be."""
    try:
        calls, _ = Float64Reference().model_calls(ideal, setup)
    except (InputError, UnavailableError):
        return plan
    return dataclasses.replace(plan, quantized=quantized_stages(ideal, calls, setup))


def as_its_own_reference(beside: RunPlan, file: ModelFile, setup: Setup, *, one_size: bool) -> RunPlan:
    """The file is judged as if it had no model, on the model's inputs. The model then only tells what it has lost.

    Args:
        beside: The plan that holds the file against the float model. It is kept if the file has no reference.
    """
    if are_steps(beside.calls) or file.random_operator:
        return beside
    samples, float_outputs = [], []
    for call in beside.calls:
        assert isinstance(call.job.model, FileForm) and call.floors
        wiring = call.job.model.wiring
        samples.append(wiring.to_file(call.job.inputs))
        positions = wiring.outputs or range(len(call.floors))
        floats = {at: floor.expected for at, floor in zip(positions, call.floors, strict=False)}
        float_outputs.append(floats | {at: floats[at].movedim(1, -1) for at in wiring.channels_last_outputs})
    plan = plan_of_a_lone_file(Prebuilt(file, samples), setup, one_size=one_size)
    if plan.reference.kind is None:
        return beside
    calls = tuple(dataclasses.replace(call, stage=beside.stages[0]) for call in plan.calls)
    return dataclasses.replace(plan, calls=calls, float_outputs=float_outputs)
