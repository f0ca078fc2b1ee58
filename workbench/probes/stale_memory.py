"""Does the output depend on what free memory held before the run?"""

from __future__ import annotations

import dataclasses
import math
import platform
from collections.abc import Iterator
from typing import Any

from workbench.backends.protocol import Watchable
from workbench.execution.target import CallResult
from workbench.numerics.layout import digest
from workbench.probes.fault import Fault, judge
from workbench.probes.tools.question import Question, table
from workbench.results.records import Finding, Record

QUESTION = Question("stale-memory", "Is a buffer read before it is written?")
# An irregular order, so that a fault which comes and goes with time or the count of calls cannot pass for this one.
_POISONED = (True, False, False, True, False, True, True, True, False, False)
# glibc fills new memory with this byte's complement: 0xFEFEFEFE is -1.7e38 as a float.
_MALLOC_FILL = {True: "1", False: "255"}


def stale_memory(fault: Fault) -> Iterator[Record]:
    prepared, stage = fault.prepared, fault.stage
    on_device = fault.target.can(Watchable) and fault.target.backend.eager_device != "cpu"
    if not on_device and platform.libc_ver()[0] != "glibc":
        yield QUESTION.answer(prepared, stage, "not tested", "Poisoning a native engine's memory needs glibc.")
        return
    if fault.status == "hang":
        yield QUESTION.answer(prepared, stage, "not tested", "A hang gives no output to compare.")
        return
    poison = "NaN" if on_device else "-1.7e38"
    rows: list[dict[str, Any]] = []
    for done, poisoned in enumerate(_POISONED):
        prepared.progress("poisoning free memory", done, len(_POISONED))
        rows.append(
            {"fill": poison if poisoned else "zeros", **_describe(fault, _run(_filled(fault, on_device, poisoned)))}
        )
        # Most faults have nothing to do with memory, and give the same bits whatever it holds.
        if done == 3 and fault.rate == 1 and len({row["hash"] for row in rows}) == 1:
            break
    yield table(prepared, stage, "memory", rows)

    bad, good = ([row for row in rows if (row["fill"] == poison) == wanted] for wanted in (True, False))
    follows = any(
        len({row[key] for row in bad}) == len({row[key] for row in good}) == 1 and bad[0][key] != good[0][key]
        for key in ("status", "hash")
    )
    if follows and all(row["status"] != "ok" for row in bad):
        state = "right" if good[0]["status"] == "ok" else "different"
        summary = (
            f"The output follows what free memory held: {bad[0]['status']} in all {len(bad)} runs after a fill of "
            f"{poison}, and {state} in all {len(good)} after zeros."
        )
        brought_out = _filled(fault, on_device, True)
        fault.poison, fault.through = brought_out.poison, brought_out.through
        fault.status, fault.rate, fault.passes = bad[0]["status"], 1.0, 1
        yield QUESTION.answer(prepared, stage, "confirmed", summary)
        yield Finding("stale-memory", prepared.label, stage, summary)
    elif len({row["hash"] for row in rows}) > 1 and any(row["status"] != "ok" for row in rows):
        yield QUESTION.answer(prepared, stage, "undecided", "The output came and went without following the fill.")
    elif fault.status != "ok" and all(row["status"] == "ok" for row in rows):
        yield QUESTION.answer(
            prepared, stage, "undecided", f"The fault did not show in {len(rows)} runs on poisoned memory."
        )
    elif on_device or fault.target.facts["device"].startswith("CPU"):
        evidence = (
            f"The output did not follow the fill in {len(rows)} runs, with {poison} and with zeros in free memory."
        )
        yield QUESTION.answer(prepared, stage, "ruled out", evidence)
    else:
        evidence = "Poisoning host memory changed nothing, but this engine gives no access to the device's own."
        yield QUESTION.answer(prepared, stage, "undecided", evidence)


def _filled(fault: Fault, on_device: bool, poisoned: bool) -> Fault:
    if on_device:
        return dataclasses.replace(fault, poison=math.nan if poisoned else 0.0)
    return dataclasses.replace(fault, through=fault.target.with_late_env({"MALLOC_PERTURB_": _MALLOC_FILL[poisoned]}))


def _run(fault: Fault) -> CallResult:
    (outcome,) = fault.attempts(fault.plainly(), tries=1)
    if fault.through:
        fault.through.close()
    return outcome


def _describe(fault: Fault, outcome: CallResult) -> dict[str, Any]:
    floors = fault.subject.floors
    bar = max((floor.far for floor in floors or ()), default=fault.bar) if fault.status == "ok" else fault.bar
    status, ratio = judge(outcome, floors, bar)
    return {"status": status or "ok", "floor_ratio": ratio, "hash": "".join(digest(t)[:8] for t in outcome.outputs[:4])}
