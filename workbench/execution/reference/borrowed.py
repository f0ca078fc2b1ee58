"""A reference borrowed from another backend, for a model too costly for the CPU or one that exists only as a .pte."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import torch

from workbench.cases.decoding import Decoding
from workbench.execution.packing.model import PackedModel
from workbench.execution.plan.call import StageCall
from workbench.execution.plan.forms import for_another_python
from workbench.execution.reference.autocast import CastSurvey
from workbench.execution.reference.estimated import floors_of_function
from workbench.execution.reference.measured import rounded_reference
from workbench.execution.sessions.job import Job
from workbench.execution.sessions.session import Session
from workbench.execution.sessions.target import Target
from workbench.graph.ir import Graph, Tensors
from workbench.graph.tracing.device_casts import dtypes_of
from workbench.numerics.floor import Floor
from workbench.numerics.formats import Narrow, dtype_like, parse_dtype, roundoff
from workbench.results.errors import UnavailableError
from workbench.worker.protocol.forms import StageForm
from workbench.worker.steps import Step

_RETURNED_ONLY = "Against another backend, only the values of the tensors that the model returns are compared."


def borrowed_calls(packed: PackedModel, lender: Target, narrow: Narrow | None, survey: CastSurvey) -> list[StageCall]:
    calls: list[StageCall] = []
    with lender.session() as session:
        for sample in range(len(packed.samples)):
            inputs = packed.sample_after(calls, sample)
            for stage in packed.stages:
                survey.ask(stage, sample, inputs)
                call = _untraced_call(packed, stage, sample, inputs, tuple(calls))
                job = _for_the_lender(call, packed, lender)
                floors, outputs = estimate_floors(session, job, _least_precise(call, packed, narrow))
                calls.append(dataclasses.replace(call, floors=floors))
                dtypes = [_as_the_backend_gives(output, packed) for output in outputs]
                inputs = tuple(map(rounded_reference, floors, dtypes))
    return calls


def _untraced_call(
    packed: PackedModel, stage: str, sample: int, inputs: Tensors, before: Sequence[StageCall]
) -> StageCall:
    """The model is traced only if its operators must be checked, since that is costly."""
    step: Step | None = None
    steps_before: Sequence[StageCall] = ()
    # A step of decoding writes only its own place in the cache, so the floor's trials can make it again.
    if isinstance(packed.case, Decoding):
        step = Step(inherited=())
        steps_before = before
    job = packed.job(stage, sample, inputs)
    trace = functools.cache(functools.partial(_trace, packed, stage, sample, inputs, steps_before))
    return StageCall(stage, sample, job, trace=trace, on_cpu=job, not_checked=[_RETURNED_ONLY], step=step)


def _for_the_lender(call: StageCall, packed: PackedModel, lender: Target) -> Job:
    """It gets the weights and inputs as the backend does, widened again so that it adds little error."""
    if lender.spec.get("python"):
        (call,), _ = for_another_python([call], packed, lender)
    job = call.job
    dtype = lender.spec.get("dtype")
    if packed.casts and not dtype:
        dtype = "float32"
    if dtype is None or not isinstance(job.model, StageForm):
        return job
    inputs = tuple(tensor.to(parse_dtype(dtype)) if tensor.is_floating_point() else tensor for tensor in job.inputs)
    widened = job.with_form(casts=(*job.model.casts, dtype))
    return dataclasses.replace(widened, key=f"{job.key}-{dtype}", inputs=inputs)


def _least_precise(call: StageCall, packed: PackedModel, narrow: Narrow | None) -> torch.dtype | None:
    dtypes = [dtype_like(narrow), *map(parse_dtype, packed.casts), *(tensor.dtype for tensor in call.job.inputs)]
    dtypes += dtypes_of(packed.device_casts.get((call.stage, call.sample), ()))
    return max(filter(None, dtypes), key=roundoff, default=None)


def _as_the_backend_gives(output: torch.Tensor, packed: PackedModel) -> torch.dtype:
    return parse_dtype(packed.casts[0]) if packed.casts and output.is_floating_point() else output.dtype


def estimate_floors(session: Session, job: Job, least_precise: torch.dtype | None) -> tuple[tuple[Floor, ...], Tensors]:
    def run(inputs: Tensors) -> Tensors:
        outcome = session.run(job, inputs)
        if outcome.failure:
            raise UnavailableError(f"The reference {session.target.spec.name} failed: {outcome.detail}.")
        return outcome.outputs

    return floors_of_function(run, job.inputs, least_precise)


def _trace(packed: PackedModel, stage: str, sample: int, inputs: Tensors, steps_before: Sequence[StageCall]) -> Graph:
    with packed.on_cpu() as worker:
        for call in steps_before:
            packed.trace(worker, stage, call.sample, call.job.inputs, in_order=True)
        return packed.returning_graph(worker, stage, sample, inputs, in_order=bool(steps_before))
