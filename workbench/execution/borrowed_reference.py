"""A reference borrowed from another backend, for a model too costly for the CPU or one that exists only as a .pte."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

import torch

from workbench.execution.call import StageCall
from workbench.execution.reference import PackedModel, for_another_python, rounded_reference
from workbench.execution.target import Job, Session, Target
from workbench.graph.ir import Graph, Tensors
from workbench.numerics.floor import Floor
from workbench.numerics.formats import is_inexact, is_narrow, parse_dtype, roundoff
from workbench.numerics.layout import as_real, restride
from workbench.numerics.metrics import rms
from workbench.results.errors import UnavailableError

# Whole models on sound engines end up about this many roundings from the exact result.
_USUAL_ERROR = {True: 4.0, False: 40.0}  # by whether the dtype is narrower than fp32


def borrowed_calls(
    packed: PackedModel, reference: Target, narrow: torch.dtype | None, script: object
) -> list[StageCall]:
    """The reference gets the weights and inputs as the backend does, widened again so that it adds little error."""
    wide = reference.spec.get("dtype") or ("float32" if packed.casts else None)
    calls = []
    with reference.session() as session:
        for sample in range(len(packed.samples)):
            inputs = packed.inputs(sample)
            for stage in packed.stages:
                job = packed.job(stage, sample, inputs)
                trace = functools.cache(functools.partial(_trace, packed, stage, sample, inputs))
                call = StageCall(stage, sample, job, trace=trace, on_cpu=job.model)
                lender = dataclasses.replace(call)
                if reference.spec.get("python"):
                    for_another_python([lender], packed, reference, script)
                theirs = lender.job if "graph" in lender.job.model else _widened(lender.job, wide)
                dtypes = [narrow, *map(parse_dtype, packed.casts), *(t.dtype for t in inputs)]
                call.floors, outputs = estimate_floors(
                    session, theirs, max(filter(None, dtypes), key=roundoff, default=None)
                )
                calls.append(call)
                kinds = [
                    parse_dtype(packed.casts[0]) if packed.casts and t.is_floating_point() else t.dtype for t in outputs
                ]
                inputs = tuple(map(rounded_reference, call.floors, kinds))
    return calls


def estimate_floors(session: Session, job: Job, least_precise: torch.dtype | None) -> tuple[tuple[Floor, ...], Tensors]:
    """The usual error of the dtype, or what moving the inputs by an ulp does to the output, whichever is more."""

    def run(inputs: Tensors) -> Tensors:
        outcome = session.run(job, inputs)
        if outcome.failure:
            raise UnavailableError(f"The reference {session.target.spec.name} failed: {outcome.detail}.")
        return outcome.outputs

    outputs = run(job.inputs)
    trials = [run(tuple(_shaken(job.inputs, least_precise, seed))) for seed in range(3)]
    floors = []
    for index, output in enumerate(outputs):
        if not is_inexact(output.dtype):
            floors.append(Floor.from_trials(output, (trial[index] for trial in trials), output.dtype))
            continue
        dtype = max(output.dtype, least_precise or output.dtype, key=roundoff)
        floor = Floor.from_trials(as_real(output).double(), (trial[index] for trial in trials), dtype)
        size = floor.expected.abs().nan_to_num(0.0, 0.0, 0.0)
        usual = (size + rms(size)) * (_USUAL_ERROR[is_narrow(dtype)] * roundoff(dtype) / 2)
        worst = max(floor.worst, 3 * usual.max().item()) if usual.numel() else 0.0
        floors.append(Floor(floor.expected, torch.maximum(floor.spread, usual), worst, dtype))
    return tuple(floors), outputs


def _shaken(inputs: Tensors, dtype: torch.dtype | None, seed: int) -> Iterator[torch.Tensor]:
    random = torch.Generator().manual_seed(0x5EED_0000 + seed)
    for tensor in inputs:
        if not tensor.is_floating_point() or (tensor == tensor.round()).all():
            yield tensor
            continue
        ulp = 2 * max(roundoff(tensor.dtype), roundoff(dtype or tensor.dtype))
        noise = torch.rand(tensor.shape, generator=random, dtype=torch.float64) * 2 - 1
        yield restride((tensor.double() * (1 + ulp * noise)).to(tensor.dtype), tensor.stride())


def _widened(job: Job, dtype: str | None) -> Job:
    if dtype is None:
        return job
    inputs = tuple(tensor.to(parse_dtype(dtype)) if tensor.is_floating_point() else tensor for tensor in job.inputs)
    model = {**job.model, "casts": [*job.model["casts"], dtype]}
    return dataclasses.replace(job, key=f"{job.key}-{dtype}", model=model, inputs=inputs)


def _trace(packed: PackedModel, stage: str, sample: int, inputs: Tensors) -> Graph:
    with packed.on_cpu() as worker:
        return packed.graph(packed.trace(worker, stage, sample, inputs)["graph"])
