"""Finds lines to paste that heal the model, by running those very lines on it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from workbench.backends.protocol import Scripted
from workbench.backends.script import Script
from workbench.execution.call import StageCall
from workbench.execution.target import Target
from workbench.probes.fault import Fault
from workbench.probes.tools.question import Question
from workbench.results.errors import UnavailableError
from workbench.results.records import Record, Workaround

QUESTION = Question("workaround", "Is there a workaround?")
_USE = "\n\nrun = load(model, inputs)  # then run(*inputs)\n"


def workaround(fault: Fault) -> Iterator[Record]:
    prepared, stage, target = fault.prepared, fault.stage, fault.target
    if fault.status == "ok":
        yield QUESTION.answer(prepared, stage, "not tested", "There is no fault to heal.")
        return
    tried = []
    for title, code, changed, through in _candidates(fault):
        prepared.progress(f"trying a workaround: {title}")
        try:
            with through:
                showing = changed.shows(target=through)
        except UnavailableError:
            tried.append(f"{title} (the engine refuses that)")
            continue
        if not showing:
            yield QUESTION.answer(prepared, stage, "confirmed", f"{title}. With those lines the model was {showing}.")
            yield Workaround(prepared.label, stage, title, code)
            return
        tried.append(f"{title} ({showing})")
    if tried:
        yield QUESTION.answer(prepared, stage, "undecided", f"None of these healed it: {'; '.join(tried)}.")
    else:
        yield QUESTION.answer(prepared, stage, "not tested", f"{target.spec.name} offers no way to avoid an operator.")


def _candidates(fault: Fault) -> Iterator[tuple[str, str, Fault, Target]]:
    target = fault.target
    if not all(tensor.is_contiguous() for tensor in fault.subject.job.inputs):
        changed = dataclasses.replace(
            fault, subject=_contiguous(fault.subject), before=tuple(map(_contiguous, fault.before))
        )
        code = "inputs = tuple(x.contiguous() for x in inputs)  # before any export, and before every call"
        yield "Make the inputs contiguous", code, changed, target
    if not target.can(Scripted):
        return
    ops = list(dict.fromkeys(suspect.site.op for suspect in fault.suspects))
    device = getattr(target.backend, "eager_device", "cpu")
    for title, recipe in target.backend.workarounds(ops):
        options = {
            "source": recipe,
            "first_call_seconds": getattr(target.backend, "first_call_seconds", 0.0),
            "on": device,
        }
        yield title, recipe + _USE, fault, target.replaced(Script, options)


def _contiguous(subject: StageCall) -> StageCall:
    inputs = tuple(tensor.contiguous() for tensor in subject.job.inputs)
    return dataclasses.replace(
        subject, job=dataclasses.replace(subject.job, key=f"{subject.job.key}-contiguous", inputs=inputs)
    )
