"""What does the error in the output look like?"""

from __future__ import annotations

from collections.abc import Iterator

from workbench.numerics.patterns import describe_error
from workbench.probes.fault import Fault
from workbench.probes.tools.question import Question
from workbench.results.records import FAILED, Record

QUESTION = Question("pattern", "Does the error have a telling pattern?")


def pattern(fault: Fault) -> Iterator[Record]:
    prepared, floors = fault.prepared, fault.subject.floors or ()
    found = [f"In {s.site}, {s.judgement.pattern}." for s in fault.suspects if s.judgement.pattern][:1]
    run = next((run for run in fault.runs if run.status in FAILED and run.sample == fault.subject.sample), None)
    outputs = fault.failing_outputs()
    if run is None or not outputs:
        yield QUESTION.answer(prepared, fault.stage, "not tested", "There is no wrong output to look at.")
        return
    previous = [r for r in fault.runs if r.process == run.process and r.call == run.call - 1]
    earlier = [tensor for r in previous if (tensor := prepared.fetch(r.hash)) is not None]
    for output, floor in zip(outputs, floors, strict=False):
        if text := describe_error(output, floor, earlier):
            found.insert(0, f"In the output of run {run.run}, {text}.")
            break
    if found:
        yield QUESTION.answer(prepared, fault.stage, "confirmed", " ".join(found))
    else:
        evidence = "It is no factor or offset, permutation, band, tile, stripe or copy of the call before."
        yield QUESTION.answer(prepared, fault.stage, "ruled out", evidence)
