"""Checks that the case and the backend on which a saved investigation is to go on are still its own."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Iterator

from workbench.backends.spec import Spec, is_in_label, labels
from workbench.cases.case import Prebuilt
from workbench.environment.redact import redact
from workbench.execution.plan.run_plan import RunPlan
from workbench.execution.runs.worst_part import part_of
from workbench.execution.sessions.target import Target
from workbench.execution.user_files.calls import DIGESTS, digests
from workbench.numerics.assessment import assess
from workbench.numerics.floor import NEAR
from workbench.results.errors import InputError
from workbench.results.investigation import Investigation, opened, select
from workbench.results.records import Engine, Expected

_ADVICE = "Nothing that was saved is replaced. To judge this one, use wb.rerun or wb.investigate."


def with_graph_hashes(expectations: Iterable[Expected], plan: RunPlan) -> Iterator[Expected]:
    """The reference's outputs, each with a hash of the operators that gave it."""
    operators = functools.cache(functools.partial(_operators, plan))  # A KV cache is dozens of outputs a call.
    for expected in expectations:
        yield dataclasses.replace(expected, operators=operators(expected.stage, expected.sample))


def check_same_backend(investigation: Investigation, label: str, spec: Spec) -> None:
    """Paths and variables may differ, since the investigation may have been carried to another machine."""
    start = opened(investigation)
    given = set(redact(labels([spec])[0]).split(","))
    saved = set(label.split(","))
    # A label is the whole SPEC where two backends differ only in such details.
    is_whole = label == start.specs[start.backends.index(label)]
    if given != saved and not (is_whole and given == set(filter(is_in_label, saved))):
        raise InputError(f"These findings are of {label}, and {labels([spec])[0]} is another backend. {_ADVICE}")


def check_same_files(investigation: Investigation, label: str, target: Target, case: object) -> None:
    """The user's exported file and export function, wherever they lie now."""
    is_lone = isinstance(case, Prebuilt)
    now = digests(target, case.path if isinstance(case, Prebuilt) else None)
    for saved in select(investigation, Engine, backend=label):
        for option, fact in DIGESTS.items():
            if saved.facts.get(fact) == now.get(fact) or (is_lone and fact not in saved.facts):  # as 0.1.0 saved it
                continue
            what = f"the {option} {saved.facts.get(option)}"
            if fact in saved.facts and fact in now:
                raise InputError(f"These findings are of {what}, which has changed since. {_ADVICE}")
            was = f"of {what}, and the SPEC has no" if fact in saved.facts else "of our own export, and the SPEC has"
            raise InputError(f"These findings are {was} {option}=. {_ADVICE}")


def check_same_case(investigation: Investigation, plan: RunPlan) -> None:
    if difference := _how_the_case_differs(investigation, plan):
        raise InputError(f"The case has changed since it was investigated: {difference}. {_ADVICE}")


def other_engine(investigation: Investigation, plan: RunPlan) -> str:
    """A sentence, if the backend now has another release or device than the one that the findings name."""
    if not (saved := select(investigation, Engine, backend=plan.label)):
        return ""
    was = {"engine": saved[0].engine, "device": saved[0].device}
    facts = {**plan.engine_facts, **plan.notes.facts}  # The notes add which of the user's files it runs.
    now = {key: redact(facts.get(key, text)) for key, text in was.items()}
    changes = [f"{now[key]} in place of {was[key]}" for key in was if now[key] != was[key]]
    if not changes:
        return ""
    return f"The backend has changed since the investigation: this ran on {', and on '.join(changes)}."


def _how_the_case_differs(investigation: Investigation, plan: RunPlan) -> str:
    saved = select(investigation, Expected, backend=plan.label)
    calls = {(call.stage, call.sample): call for call in plan.calls}
    if saved and calls.keys() != {(expected.stage, expected.sample) for expected in saved}:
        return "it has other stages or samples"
    for (stage, sample), call in calls.items():
        own = [expected for expected in saved if (expected.stage, expected.sample) == (stage, sample)]
        if len(own) > len(call.floors or ()):
            return "it has other outputs"
        if own and own[0].operators not in ("", _operators(plan, stage, sample)):
            return "it calls other operators, or with other arguments"
        # The last bits of a reference can differ between machines, so its hash would be too strict.
        for expected, floor in zip(own, call.floors or (), strict=False):
            if expected.part and len(expected.part) == floor.expected.dim():
                cut = {name: part_of(getattr(floor, name), expected.part) for name in ("expected", "spread")}
                floor = dataclasses.replace(floor, expected=cut["expected"], spread=cut["spread"])
            if (before := plan.kept.get(expected.tensor)) is not None and assess(before, floor).ratio > NEAR:
                return "it gives other outputs on the reference, so its code, weights or inputs differ"
    return ""


def _operators(plan: RunPlan, stage: str, sample: int) -> str:
    graph = plan.reference.graph_of(plan.of_stage(stage)[sample])
    if graph is None:
        return ""
    calls = [(node.site, node.args, node.kwargs) for node in graph.nodes]
    return hashlib.sha256(repr(calls).encode()).hexdigest()[:16]
