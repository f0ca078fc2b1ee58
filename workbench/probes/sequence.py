"""Does a call depend on the calls before it, and does it leave alone what is not its own?"""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Iterator, Sequence
from typing import Any

from workbench.execution.call import StageCall
from workbench.graph.ir import Graph
from workbench.probes.fault import SUSPICIOUS, Fault, judge
from workbench.probes.tools.question import Question, table
from workbench.probes.tools.search import smallest
from workbench.results.records import Answer, Finding, Record
from workbench.results.words import count

LEAK = Question("sequence", "Does a call fail only after certain other calls?")
_FIRST_CALL = Question("sequence", "Is it only the first call of a process that differs?")
_OVERWRITES = Question("sequence", "Does the backend overwrite its inputs, its weights or an earlier output?")
_MOST_ALONE, _SHUFFLES, _CONFIRMATIONS = 16, 2, 4


def sequence(fault: Fault) -> Iterator[Record]:
    prepared, stage = fault.prepared, fault.stage
    yield _FIRST_CALL.answer(prepared, stage, *_first_call(fault))
    if len(prepared.of_stage(stage)) > 1:
        yield table(prepared, stage, "sequence", _other_orders(fault))
    yield from _leak(fault)
    if not fault.dies:
        yield from overwrites(fault)


def overwrites(fault: Fault) -> Iterator[Record]:
    prepared, subject = fault.prepared, fault.subject
    prepared.progress("checking that inputs and weights are left alone")
    if subject.trace and _changes_what_it_is_given(subject.graph):
        yield _OVERWRITES.answer(prepared, fault.stage, "not tested", "The model itself changes an input or a buffer.")
        return
    changed: list[str] = []
    with fault.target.session() as session:
        for call in (subject, *prepared.of_stage(fault.stage)[-1:], subject):
            changed += session.overwritten(call.job)
    if not changed:
        yield _OVERWRITES.answer(
            prepared, fault.stage, "ruled out", "What could be read back was unchanged after 3 calls."
        )
        return
    summary = (
        f"After a call, {', '.join(list(dict.fromkeys(changed))[:4])} no longer holds the values that it was given."
    )
    yield _OVERWRITES.answer(prepared, fault.stage, "confirmed", summary)
    yield Finding("state-leak", prepared.label, fault.stage, summary)


def _changes_what_it_is_given(graph: Graph) -> bool:
    return not graph.written().isdisjoint((*graph.inputs, *graph.constants))


def _first_call(fault: Fault) -> tuple[Answer, str]:
    runs = [run for run in fault.runs if run.sample == fault.subject.sample]
    first = min((run.call for run in runs), default=0)
    early, late = ([run for run in runs if (run.call == first) == wanted] for wanted in (True, False))
    if not late:
        return "not tested", "No process got to a second call."
    bad_early, bad_late = (len({run.run for run in part if run.status in SUSPICIOUS}) for part in (early, late))
    firsts, laters = len({run.run for run in early}), len({run.run for run in late})
    figures = f"{bad_early} of {count(firsts, 'first call')} and {bad_late} of {laters} later ones failed"
    if bad_early > 1 and not bad_late:
        return "confirmed", f"{figures}."
    if bad_early == 1 and not bad_late:
        return "undecided", f"{figures}, which could be chance."
    return "ruled out", f"{figures}{': any call may' if 0 < bad_late < laters and fault.passes > 1 else ''}."


def _other_orders(fault: Fault) -> list[dict[str, Any]]:
    """Each sample alone in a fresh process, and then all of them shuffled."""
    subjects = fault.prepared.of_stage(fault.stage)
    orders = [("alone", [subject]) for subject in subjects[:_MOST_ALONE]]
    orders += [(f"shuffle {n + 1}", random.Random(n).sample(subjects, len(subjects))) for n in range(_SHUFFLES)]
    orders.append(("reversed", subjects[::-1]))
    rows = []
    for done, (name, order) in enumerate(orders):
        fault.prepared.progress("running the samples alone and shuffled", done, len(orders))
        with fault.target.session() as session:
            for position, subject in enumerate(order):
                outcome = session.run(subject.job)
                far = max((floor.far for floor in subject.floors or ()), default=fault.bar)
                status, ratio = judge(outcome, subject.floors, far if fault.status == "ok" else fault.bar)
                rows.append(
                    {
                        "order": name,
                        "call": position,
                        "sample": subject.sample,
                        "status": status or "ok",
                        "floor_ratio": ratio,
                    }
                )
                if status and position and fault.status == "ok":
                    fault.subject, fault.before, fault.status, fault.bar = subject, tuple(order[:position]), status, far
                if outcome.failure:
                    break
    return rows


def _leak(fault: Fault) -> Iterator[Record]:
    prepared, stage, sample = fault.prepared, fault.stage, fault.subject.sample
    if not fault.before:
        if fault.status == "ok":
            yield LEAK.answer(prepared, stage, "ruled out", "No call failed, in any order that was tried.")
        elif fault.passes > 1:
            yield LEAK.answer(prepared, stage, "ruled out", "The failures fell on different calls in each process.")
        else:
            yield LEAK.answer(prepared, stage, "ruled out", "It fails as the first call of a fresh process.")
        return

    def after(calls: Sequence[StageCall], rate: float) -> Fault:
        return dataclasses.replace(fault, before=tuple(calls), rate=rate)

    prepared.progress(f"running sample {sample} alone")
    by_itself = after((), min(fault.rate, 0.6)).shows()
    if by_itself:
        fault.before = ()
        yield LEAK.answer(prepared, stage, "ruled out", f"Sample {sample} also fails with no other sample before it.")
        return
    rate = 1.0 if fault.passes == 1 and fault.rate > 0.5 else fault.rate
    if not all(after(fault.before, rate).shows() for _ in range(_CONFIRMATIONS if rate == 1 else 2)):
        yield LEAK.answer(
            prepared, stage, "undecided", "It is right alone, but the same calls do not always bring it back."
        )
        return
    prepared.progress("shortening the sequence")
    fault.before = tuple(smallest(fault.before, lambda calls: bool(after(calls, rate).shows())))
    fault.rate = rate
    if all(subject is fault.subject for subject in fault.before):
        summary = f"Call {len(fault.before) + 1} of a process fails, where the same input is right as its first call"
    else:
        earlier = ", then ".join(f"sample {subject.sample}" for subject in fault.before)
        summary = f"Sample {sample} fails only after {earlier}"
    summary += f" (alone it was {by_itself})."
    yield LEAK.answer(prepared, stage, "confirmed", summary)
    yield Finding("state-leak", prepared.label, stage, summary)
