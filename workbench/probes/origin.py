"""Whose fault is it? Runs each step on the way to the engine, so that the report goes to the right project."""

from __future__ import annotations

from collections.abc import Iterator

from workbench.backends.protocol import Layered
from workbench.probes.fault import Fault
from workbench.probes.tools.question import Question, table
from workbench.results.errors import UnavailableError
from workbench.results.records import Origin, Record

QUESTION = Question("origin", "Can the fault be traced to one step on the way to the engine?")


def origin(fault: Fault) -> Iterator[Record]:
    prepared, stage = fault.prepared, fault.stage
    if fault.status == "ok" or not fault.target.can(Layered):
        reason = "There is no fault to trace." if fault.status == "ok" else "This backend names no steps."
        yield QUESTION.answer(prepared, stage, "not tested", reason)
        return
    *earlier, engine = fault.target.backend.steps()
    small = fault.of_piece(fault.piece) if fault.piece else fault
    results = []
    for done, step in enumerate(earlier):
        prepared.progress(f"running {step.label}", done, len(earlier))
        try:
            with fault.target.replaced(step.backend, step.options) as target:
                results.append((step, "wrong" if small.shows(target=target) else "right"))
        except UnavailableError:
            results.append((step, "could not run"))
    results.append((engine, "wrong"))
    yield table(prepared, stage, "steps", [{"step": step.label, "result": result} for step, result in results])

    # A wrong step before a right one is a fault of the stand-in that ran it, since the engine never meets that.
    last_right = max((index for index, (_, result) in enumerate(results) if result == "right"), default=-1)
    index = next(index for index in range(last_right + 1, len(results)) if results[index][1] == "wrong")
    step, skipped = results[index][0], [other.label for other, _ in results[last_right + 1 : index]]
    evidence = f"It is first wrong in {step.label}" + (
        f", and still right in {results[last_right][0].label}" if last_right >= 0 else ""
    )
    if skipped:
        yield QUESTION.answer(prepared, stage, "undecided", f"{evidence}; but {' and '.join(skipped)} could not run.")
    else:
        yield QUESTION.answer(prepared, stage, "confirmed", f"{evidence}.")
    yield Origin(prepared.label, stage, step.label, step.project)
