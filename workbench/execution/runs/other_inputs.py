"""Runs a plan's stage on inputs that have no reference and no floor, such as held-out ones."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Sequence

import torch

from workbench.backends.spec import parse_spec
from workbench.execution.cache import content_key
from workbench.execution.packing.model import PackedModel
from workbench.execution.plan.call import StageCall
from workbench.execution.plan.run_plan import RunPlan
from workbench.execution.sessions.job import CallResult, Job
from workbench.execution.sessions.session import Session
from workbench.execution.sessions.target import Target
from workbench.formats.arrays import to_array
from workbench.graph.ir import Tensors
from workbench.numerics.formats import is_narrow
from workbench.numerics.layout import Layout
from workbench.results.errors import UnavailableError
from workbench.worker.protocol.forms import FileForm, GraphForm

# The loss and the mend both need these.
_calls: weakref.WeakKeyDictionary[RunPlan, dict[str, list[StageCall]]] = weakref.WeakKeyDictionary()
_floats: weakref.WeakKeyDictionary[StageCall, Tensors] = weakref.WeakKeyDictionary()


def held_out_calls(plan: RunPlan, stage: str) -> list[StageCall]:
    """The stage on `evaluate_on`, numbered on from its own calls. A later one gets what the float stages give."""
    known = _calls.setdefault(plan, {})
    if stage in known:
        return known[stage]
    samples = list(plan.held_out)
    if plan.packed:
        stages = list(plan.packed.stages)
        for earlier in stages[: stages.index(stage)]:
            samples = on_the_cpu(plan, plan.model.in_float32(unquantized=True), earlier, list(map(widened, samples)))
    own = plan.of_stage(stage)
    known[stage] = [_call_on(inputs, own, len(own) + number) for number, inputs in enumerate(samples)]
    return known[stage]


def _call_on(inputs: Tensors, own: Sequence[StageCall], sample: int) -> StageCall:
    """It shares a build with one of the stage's own calls, if its shapes allow."""
    like = next((call for call in own if _shapes(call.job.inputs) == _shapes(inputs)), None)
    call = like or own[0]
    inputs = tuple(new.to(old.dtype) for new, old in zip(inputs, call.job.inputs, strict=True))
    job = dataclasses.replace(call.job, inputs=inputs)
    if like is None and isinstance(job.model, GraphForm):
        raise UnavailableError("This model runs as a frozen graph, so evaluate_on must have its samples' shapes.")
    if like is None and not isinstance(job.model, FileForm) and not job.example:
        job = dataclasses.replace(job, key=content_key(job.key, list(map(Layout.of, inputs))), lasting=False)
    return dataclasses.replace(call, sample=sample, job=job)


def _shapes(tensors: Tensors) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors]


def widened(tensors: Tensors) -> Tensors:
    return tuple(tensor.float() if is_narrow(tensor.dtype) else tensor for tensor in tensors)


def held_out_floats(plan: RunPlan, calls: Sequence[StageCall]) -> list[Tensors]:
    """What the model gives before any quantization, in fp32."""
    if not all(call in _floats for call in calls):
        model = plan.model.in_float32(unquantized=True)
        outputs = on_the_cpu(plan, model, calls[0].stage, [widened(call.job.inputs) for call in calls])
        _floats.update(zip(calls, outputs, strict=True))
    return [_floats[call] for call in calls]


def on_the_cpu(plan: RunPlan, model: PackedModel, stage: str, samples: Sequence[Tensors]) -> list[Tensors]:
    """What torch's own kernels return for each sample, in one process and in this order."""
    cpu = Target(parse_spec("cpu"), model.blobs, plan.clock, model.libraries, model.torch_settings)
    cpu.operators = plan.target.operators
    outputs = []
    with cpu, cpu.session() as session:
        for done, inputs in enumerate(samples):
            plan.progress("running the model on the CPU, to compare with", done, len(samples))
            job = model.job(stage, 0, inputs)
            assert not isinstance(job.model, FileForm | GraphForm)
            outputs.append(run_job(session, dataclasses.replace(job, model=model.for_the_reference(job.model))).outputs)
    return outputs


def on_the_plain_path(plan: RunPlan, samples: Sequence[Tensors]) -> list[Tensors]:
    """The same for a file that has no model, with its half precision in fp32."""
    file = plan.files[0]
    references = plan.node_references(file, patient=False) if file.graph else None
    if references is None or not references.paths:
        raise UnavailableError("No plain CPU path runs this file, so there is nothing to compare with.")
    wide, path = references.wide_graph, file.path
    if wide is not file.graph:
        samples = list(map(widened, samples))
        path = wide.write(wide.nodes, dict(zip(wide.inputs, map(to_array, samples[0]), strict=True)), wide.outputs)
    return [references.paths[0].runner.run(path, inputs) for inputs in samples]


def run_job(session: Session, job: Job) -> CallResult:
    """Raises UnavailableError if it gives no outputs."""
    result = session.run(job)
    if result.failure:
        raise UnavailableError(f"{session.target.spec.name} gave no output ({result.detail}).")
    return result
