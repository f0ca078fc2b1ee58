"""Finds lines to paste that heal the model, by running those very lines on it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from workbench.backends.protocol import Scripted
from workbench.backends.script import Script
from workbench.backends.target import Target
from workbench.probes.bench import Question, Subject
from workbench.probes.fault import Fault
from workbench.results.errors import UnavailableError
from workbench.results.records import Record, Workaround

QUESTION = Question("workaround", "Is there a workaround?")
_USE = "\n\nrun = load(model, inputs)  # then run(*inputs)\n"


def workaround(fault: Fault) -> Iterator[Record]:
    bench, stage, target = fault.bench, fault.stage, fault.target
    if fault.status == "ok":
        yield QUESTION.answer(bench, stage, "not tested", "There is no fault to heal.")
        return
    tried = []
    for title, code, changed, through in _candidates(fault):
        bench.progress(f"trying a workaround: {title}")
        try:
            with through:
                showing = changed.shows(target=through)
        except UnavailableError:
            tried.append(f"{title} (the engine refuses that)")
            continue
        if not showing:
            yield QUESTION.answer(bench, stage, "confirmed", f"{title}. With those lines the model was {showing}.")
            yield Workaround(bench.label, stage, title, code)
            return
        tried.append(f"{title} ({showing})")
    if tried:
        yield QUESTION.answer(bench, stage, "undecided", f"None of these healed it: {'; '.join(tried)}.")
    else:
        yield QUESTION.answer(bench, stage, "not tested", f"{target.spec.name} offers no way to avoid an operator.")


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


def _contiguous(subject: Subject) -> Subject:
    inputs = tuple(tensor.contiguous() for tensor in subject.job.inputs)
    return dataclasses.replace(
        subject, job=dataclasses.replace(subject.job, key=f"{subject.job.key}-contiguous", inputs=inputs)
    )
