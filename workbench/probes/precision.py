"""How many bits survive, which format that matches, and whether the model can work in half precision at all."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator

import torch

from workbench.execution.call import StageCall
from workbench.graph import cut
from workbench.graph.evaluate import Arithmetic
from workbench.graph.ir import Tensors
from workbench.graph.reference import measure_floors, working_dtype
from workbench.numerics.assessment import assess
from workbench.numerics.floor import NEAR
from workbench.numerics.formats import dtype_name, is_narrow
from workbench.numerics.metrics import rms, statistics
from workbench.probes.fault import Fault, Suspect
from workbench.probes.races import as_workaround, switches, with_switch
from workbench.probes.tools.question import Question, table
from workbench.results.errors import UnavailableError
from workbench.results.records import Finding, Record
from workbench.results.words import count

NARROWER = Question("precision", "Does fp32 silently become fp16, or another narrower format?")
_FORCING = Question("precision", "Does forcing fp32 help?")
_RANGE = Question("precision", "Do the model's own activations overflow or underflow fp16?")
_HALF = torch.finfo(torch.float16)
_NAMES = {"TF32": "TF32 (or fp16 on the way in)"}


def precision(fault: Fault) -> Iterator[Record]:
    yield from narrower(fault)
    yield from _forcing(fault)
    yield from half_range(fault)


def narrower(fault: Fault) -> Iterator[Record]:
    prepared, stage = fault.prepared, fault.stage
    declared = working_dtype(fault.subject.graph, prepared.narrow)
    bits = [run.bits for run in fault.runs if not math.isnan(run.bits)]
    suspects = list(fault.reading.suspects.values()) if fault.reading else []
    rounded = [suspect for suspect in suspects if suspect.judgement.behaves_like]
    if is_narrow(declared):
        evidence = f"It computes in {dtype_name(declared)} because it was asked to, and is judged by that."
        yield NARROWER.answer(prepared, stage, "not tested", evidence)
    elif like := (_commonest_format(rounded) if len(rounded) * 2 > len(suspects) else _whole_model_format(fault)):
        ops = ", ".join(dict.fromkeys(suspect.site.short_op for suspect in rounded[:40])) if rounded else "the model"
        kept = f": {min(bits):.0f} bits of mantissa survive in the output, of 23" if bits else ""
        summary = f"Declared fp32, but {ops} behave{'' if ',' in ops else 's'} like {_NAMES.get(like, like)}{kept}."
        yield NARROWER.answer(prepared, stage, "confirmed", summary)
        yield Finding("lower-precision", prepared.label, stage, summary)
    elif good := [run.bits for run in fault.runs if run.status == "ok" and run.bits > 13]:
        evidence = f"{min(good):.0f} bits of mantissa survive in the runs that are right; fp16 and TF32 keep 10."
        yield NARROWER.answer(prepared, stage, "ruled out", evidence)
    elif suspects:
        evidence = "The wrong operators' errors match the rounding of no narrower format, and the rest keep fp32's."
        yield NARROWER.answer(prepared, stage, "ruled out", evidence)
    else:
        yield NARROWER.answer(prepared, stage, "undecided", "No run is right, and no operator could be measured.")


def _commonest_format(suspects: list[Suspect]) -> str:
    return Counter(suspect.judgement.behaves_like for suspect in suspects).most_common(1)[0][0]


def _whole_model_format(fault: Fault) -> str:
    """For an engine that cannot be tapped: is the output a narrower float, and as good as one computed in it?"""
    outputs, subject = fault.failing_outputs(), fault.subject
    if not outputs or not all(tensor.dtype == torch.float32 and tensor.any() for tensor in outputs):
        return ""
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(tensor.to(dtype).float(), tensor) for tensor in outputs):
            floors, _ = measure_floors(subject.graph, subject.job.inputs, dtype, check=fault.prepared.clock.check)
            if all(assess(tensor, floor).ratio <= 2 * NEAR for tensor, floor in zip(outputs, floors, strict=True)):
                return dtype_name(dtype)
    return ""


def _forcing(fault: Fault) -> Iterator[Record]:
    prepared, stage = fault.prepared, fault.stage
    if not prepared.executes:
        yield _FORCING.answer(
            prepared, stage, "not tested", "A recording cannot be run again. Record an fp32 build too."
        )
        return
    if fault.status == "ok":
        yield _FORCING.answer(prepared, stage, "not tested", "There is no fault to heal.")
        return
    try:
        if switch := next(iter(switches(fault, "precision")), None):
            showing, change = with_switch(fault, switch), f"After {switch.title}"
            if not showing:
                yield as_workaround(fault, switch)
        elif is_narrow(working_dtype(fault.subject.graph)):
            prepared.progress("running the same weights in fp32")
            wide = [_in_float32(fault, subject) for subject in (*fault.before, fault.subject)]
            showing = dataclasses.replace(fault, subject=wide[-1], before=tuple(wide[:-1])).shows()
            change = "With the same weights and inputs in fp32"
        else:
            evidence = "The model is fp32 already, and the engine has no setting that would make it stricter."
            yield _FORCING.answer(prepared, stage, "ruled out", evidence)
            return
    except UnavailableError as error:
        yield _FORCING.answer(prepared, stage, "not tested", str(error))
        return
    yield _FORCING.answer(
        prepared, stage, "ruled out" if showing else "confirmed", f"{change}, the output is {showing}."
    )


def _in_float32(fault: Fault, subject: StageCall) -> StageCall:
    graph = cut.in_float32(subject.graph)
    inputs: Tensors = tuple(tensor.float() if is_narrow(tensor.dtype) else tensor for tensor in subject.job.inputs)
    return dataclasses.replace(subject, job=fault.job_for(graph, inputs), trace=lambda: graph)


def half_range(fault: Fault) -> Iterator[Record]:
    prepared, graph = fault.prepared, fault.subject.graph
    prepared.progress("checking the range of each activation")
    arithmetic, varying = Arithmetic(graph), graph.varying()
    values = arithmetic.start(fault.subject.job.inputs)
    rows, largest = [], 0.0
    for node in arithmetic.steps(values):
        prepared.clock.check()
        value = values[node.outputs[0]]
        if node.is_view or node.outputs[0] not in varying or not value.is_floating_point() or not value.numel():
            continue
        value = value[value.abs() < 1e8]  # beyond that it is a mask, which is meant to saturate
        absmax = statistics(value).absmax if value.numel() else math.inf
        largest = max(largest, absmax)
        problem = "overflows" if absmax > _HALF.max else "underflows" if 0 < rms(value) < _HALF.tiny else ""
        if problem:
            rows.append({"op": node.site.op, "module": node.site.module, "absmax": absmax, "problem": problem})
    if not rows:
        yield _RANGE.answer(
            prepared, fault.stage, "ruled out", f"The largest is {largest:.3g}; fp16 reaches {_HALF.max:,.0f}."
        )
        return
    first = rows[0]
    evidence = (
        f"{count(len(rows), 'layer')} of the exact model cannot be held in fp16, on any backend. The first is "
        f"{first['op']} in {first['module'] or 'the model'}, which {first['problem']} (absmax {first['absmax']:.3g})."
    )
    yield table(prepared, fault.stage, "fp16-range", rows)
    yield _RANGE.answer(prepared, fault.stage, "confirmed", evidence)
