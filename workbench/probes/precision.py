"""How many bits survive, which format that matches, and whether the model can work in half precision at all."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterator
from typing import cast

import torch

from workbench.execution.plan.call import StageCall
from workbench.graph import cut
from workbench.graph.arithmetic.reference import measure_floors, working_dtype
from workbench.judging.operators.narrower_format import magnitudes
from workbench.judging.replay import Replay, switches
from workbench.judging.screen import failing_outputs
from workbench.judging.taps.operators import Suspect
from workbench.numerics.assessment import assess
from workbench.numerics.floor import NEAR
from workbench.numerics.formats import dtype_name, is_narrow, precision_name, surviving_bits
from workbench.probes.base.experiment import FaultGone, experiment
from workbench.probes.base.fault import Fault, Probe, ProbeResults, Question
from workbench.probes.base.settings import as_workaround, try_switch
from workbench.results.errors import UnavailableError
from workbench.results.records import Finding, Record
from workbench.results.words import count, magnitude

NARROWER = Question("precision", "Does fp32 silently become fp16, or another narrower format?")
_FORCING = Question("precision", "Does forcing fp32 help?")
_RANGE = Question("precision", "Do the model's own activations overflow or underflow fp16?")
_HALF = torch.finfo(torch.float16)
_NAMES = {"TF32": "TF32 (or fp16 on the way in)"}
_BEYOND_HALF_PRECISION = 13  # bits of mantissa: fp16's 10, and 3 more that averaging over an output can gain
_AS_GOOD_AS_FP32 = 2**-16  # relative error; sound fp32 engines stay under it on real models
_MOST_NAMED = 40  # suspects whose operators are listed


def precision(fault: Fault) -> ProbeResults:
    yield from _narrower(fault)
    yield from _forcing(fault)
    yield from half_range(fault)


def _narrower(fault: Fault) -> ProbeResults:
    declared = working_dtype(fault.replay.call.graph, fault.plan.narrow)
    bits = [run.bits for run in fault.runs if not math.isnan(run.bits)]
    suspects = list(fault.diagnosis.taps.suspects.values()) if fault.diagnosis.taps else []
    rounded = [suspect for suspect in suspects if suspect.judgement.behaves_like]
    if fault.plan.narrow and fault.plan.narrowed_by:
        yield fault.answer(NARROWER, "not tested", _as_documented(fault))
    elif is_narrow(declared):
        evidence = f"It computes in {dtype_name(declared)} because it was asked to, so that rounding is allowed for."
        yield fault.answer(NARROWER, "not tested", evidence)
    elif like := (_commonest_format(rounded) if len(rounded) * 2 > len(suspects) else _whole_model_format(fault)):
        ops = ", ".join(dict.fromkeys(suspect.site.short_op for suspect in rounded[:_MOST_NAMED])) or "the model"
        kept = f": {min(bits):.0f} bits of mantissa survive in the output, of 23" if bits else ""
        summary = f"Declared fp32, but {ops} behave{'' if ',' in ops else 's'} like {_NAMES.get(like, like)}{kept}."
        yield fault.answer(NARROWER, "confirmed", summary)
        yield Finding("lower-precision", *fault.place, summary)
    elif good := [run.bits for run in fault.runs if run.status == "ok" and run.bits > _BEYOND_HALF_PRECISION]:
        evidence = f"{min(good):.0f} bits of mantissa survive in the outputs that are right; fp16 and TF32 keep 10."
        yield fault.answer(NARROWER, "ruled out", evidence)
    elif sized := next(filter(None, (suspect.judgement.as_large_as for suspect in suspects)), ""):
        evidence = f"The error is as large as {sized}'s, but no experiment showed that the engine works in that format."
        yield fault.answer(NARROWER, "undecided", evidence)
    elif suspects:
        evidence = "The wrong operators' errors match the rounding of no narrower format, and the rest keep fp32's."
        yield fault.answer(NARROWER, "ruled out", evidence)
    elif fault.diagnosis.taps and fault.diagnosis.taps.layers:
        yield fault.answer(
            NARROWER, "undecided", "No run is right, but each operator keeps fp32's bits when it is read."
        )
    else:
        yield fault.answer(NARROWER, "undecided", "No run is right, and no operator could be measured.")


def documented_precision_note(fault: Fault, *, thorough: bool) -> Iterator[Record]:
    """The note for a sound engine that keeps fewer bits than fp32, as it documents. Any switch for that is run."""
    plan, call = fault.plan, fault.replay.call
    error = max((run.error for run in fault.runs if not math.isnan(run.error)), default=0.0)
    graph = plan.reference.graph_of(call)
    if not (plan.narrow and plan.narrowed_by) or (graph and is_narrow(working_dtype(graph))):
        return
    if call.trace is None and any(file.computes_in for file in plan.files):  # The file never declared fp32.
        return
    overflowed = any(run.nan_count or run.inf_count for run in fault.runs)
    if error < _AS_GOOD_AS_FP32 and not overflowed:
        return
    bits = 0 if overflowed else round(surviving_bits(error, torch.float32))
    loss = f"only {bits} of its 23 bits survive" if bits else "its output is lost"
    text = f"Declared fp32, but {loss}. {_as_documented(fault)}"
    answer = None
    switch = next(iter(switches(plan.target, "precision")), None)
    if switch and graph and thorough:
        change = switch.title[0].upper() + switch.title[1:]
        try:
            trial = try_switch(_held_to_fp32(fault), switch)
        except FaultGone:  # By fp32's own floor, nothing was lost.
            return
        except UnavailableError as refusal:
            text += f" {change} could not be tried: {refusal}"
        else:
            text += f" {change} restores fp32." if trial.healed else f" But {switch.title} does not restore fp32."
            answer = trial.answer
            if trial.healed:
                yield as_workaround(fault, switch)
    yield Finding("lower-precision", *fault.place, text, note=True)
    if answer:
        yield fault.answer(NARROWER, "confirmed" if answer == "confirmed" else "undecided", text)


def _as_documented(fault: Fault) -> str:
    plan = fault.plan
    return f"It computes in {precision_name(plan.narrow)} because of {plan.narrowed_by}, and is judged as such."


def _held_to_fp32(fault: Fault) -> Fault:
    """The loss of precision as a fault of its own, which a switch can be shown to heal."""
    check = fault.plan.clock.control.check
    replay = fault.replay.with_each_call(
        lambda call: dataclasses.replace(call, floors=measure_floors(call.graph, call.job.inputs, check=check)[0])
    )
    far = max(floor.far for floor in replay.call.floors or ())
    return dataclasses.replace(fault, replay=replay.under(dataclasses.replace(replay.conditions, threshold=far)))


def _commonest_format(suspects: list[Suspect]) -> str:
    return Counter(suspect.judgement.behaves_like for suspect in suspects).most_common(1)[0][0]


def _whole_model_format(fault: Fault) -> str:
    """For an engine that cannot be tapped: is the output a narrower float, and as good as one computed in it?"""
    call = fault.replay.call
    outputs = failing_outputs(fault.plan, fault.runs, call.sample)
    if not outputs or not all(tensor.dtype == torch.float32 and tensor.any() for tensor in outputs):
        return ""
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(tensor.to(dtype).float(), tensor) for tensor in outputs):
            floors, _ = measure_floors(call.graph, call.job.inputs, dtype, check=fault.plan.clock.check)
            if all(assess(tensor, floor).ratio <= 2 * NEAR for tensor, floor in zip(outputs, floors, strict=True)):
                return dtype_name(dtype)
    return ""


def _forcing(fault: Fault) -> ProbeResults:
    replay = fault.replay
    if not fault.plan.executes:
        yield fault.answer(_FORCING, "not tested", "A recording cannot be run again. Record an fp32 build too.")
        return
    if not fault.shows_in_output:
        yield fault.answer(_FORCING, "not tested", "The output shows no fault, so there is nothing to fix.")
        return
    try:
        if switch := next(iter(switches(replay.target, "precision")), None):
            trial = try_switch(fault, switch)
            change = f"After {switch.title}"
            if trial.healed:
                yield as_workaround(fault, switch)
        elif is_narrow(working_dtype(replay.call.graph)):
            fault.plan.progress("running the same weights in fp32")
            # It is our graph of the model that is widened, so the control is that graph as it stands.
            wide, as_it_stands = (
                replay.on_our_graph().with_each_call(functools.partial(_traced, replay, w)) for w in (True, False)
            )
            trial = experiment(replay, wide, [as_it_stands])
            change = "With the same weights and inputs in fp32"
        else:
            evidence = "The model is fp32 already, and the engine has no setting that would make it stricter."
            yield fault.answer(_FORCING, "ruled out", evidence)
            return
    except UnavailableError as error:
        yield fault.answer(_FORCING, "not tested", str(error))
        return
    yield fault.answer(_FORCING, trial.answer, f"{change}, the output is {trial}.")


def _traced(replay: Replay, widen: bool, call: StageCall) -> StageCall:
    graph = cut.in_float32(call.graph) if widen else call.graph
    inputs = tuple(tensor.float() if widen and is_narrow(tensor.dtype) else tensor for tensor in call.job.inputs)
    return dataclasses.replace(call, job=replay.job_for(graph, inputs), trace=lambda: graph)


def half_range(fault: Fault) -> Iterator[Record]:
    call = fault.replay.call
    if call.trace is None:  # A file with no model has had its range checked for the verdict.
        return
    fault.plan.progress("checking the range of each activation")
    sizes = list(magnitudes(call.graph, call.job.inputs, fault.plan.clock.check))
    largest = max((each.absmax for each in sizes), default=0.0)
    rows = [
        {"op": site.op, "module": site.module, "absmax": absmax, "problem": problem}
        for site, absmax, problem in sizes
        if problem
    ]
    if not rows:
        yield fault.answer(_RANGE, "ruled out", f"The largest is {largest:.3g}; fp16 reaches {_HALF.max:,.0f}.")
        return
    if other := _format_with_more_range(fault):
        evidence = f"Not in this run, which computes in {other}. In fp16, {count(len(rows), 'layer')} would."
        yield fault.answer(_RANGE, "ruled out", evidence)
        return
    first = rows[0]
    evidence = (
        f"{count(len(rows), 'layer')} of the model cannot be held in fp16, on any backend. The first is "
        f"{first['op']} in {first['module'] or 'the model'}, which {first['problem']} "
        f"(its largest value is {magnitude(cast(float, first['absmax']))})."
    )
    yield fault.table("fp16-range", rows)
    yield fault.answer(_RANGE, "confirmed", evidence)


def _format_with_more_range(fault: Fault) -> str:
    """What the engine computes in, where there is a fault to explain and nothing suggests that fp16 has a part."""
    plan = fault.plan
    dtype = working_dtype(fault.replay.call.graph, plan.narrow)
    judgements = [suspect.judgement for suspect in fault.diagnosis.suspects]
    looks_narrower = any(each.behaves_like or each.as_large_as for each in judgements)
    # An engine that silently works in fp16 gives itself away by infinities or zeros.
    gives_out = any(each.status in ("non-finite", "all-zero") for each in judgements)
    if not fault.diagnosis.culprits or dtype == torch.float16 or looks_narrower or (gives_out and not plan.narrow):
        return ""
    return precision_name(plan.narrow) if plan.narrow else dtype_name(dtype)


PROBE = Probe(
    precision,
    NARROWER,
    "Check the precision",
    "Asks whether the engine computes in a narrower format than it claims.",
    needs_engine=False,
    is_automatic=lambda fault: True,
)
