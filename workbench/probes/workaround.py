"""Finds lines to paste that heal the model, by running those very lines on it."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from workbench.backends.protocol import OwnDevice, Scripted
from workbench.backends.pytorch.exported import short_names
from workbench.backends.recipes.as_backend import STAYED, Script
from workbench.backends.recipes.keeping_off import KeepsOff
from workbench.execution.plan.call import StageCall
from workbench.execution.sessions.job import CallResult
from workbench.execution.sessions.session import Session
from workbench.graph import cut
from workbench.judging.replay import Replay
from workbench.numerics.layout import Layout
from workbench.probes.base.experiment import experiment
from workbench.probes.base.fault import Fault, Probe, ProbeResults, Question
from workbench.probes.base.settings import as_workaround, try_switch
from workbench.probes.locating.subgraph import replay_of
from workbench.results.errors import UnavailableError
from workbench.results.records import Record, Run, Workaround
from workbench.results.words import count

QUESTION = Question("workaround", "Is there a workaround?")
_TIMED_CALLS = 3
_CHECKED_ALONE = "It was checked on the failing operator alone, since the model's output hides the fault."
_USE = "\n\nrun = load(model, inputs)  # then run(*inputs)\n"
_BOTH_BRANCHES = """

def both_branches(pred, if_true, if_false, operands=()):
    return torch.utils._pytree.tree_map(lambda a, b: torch.where(pred, a, b), if_true(*operands), if_false(*operands))


torch.cond = both_branches  # before the model is exported or compiled
"""


class _Placement:
    """Looks, while a recipe runs, at whether the operators that it should keep off the engine did leave it."""

    def __init__(self, recipe: KeepsOff, replay: Replay) -> None:
        self.recipe, self.replay = recipe, replay
        self.stayed: list[str] | None = None  # None until the engine has told

    def make_call(self, session: Session, call: StageCall, is_last: bool) -> CallResult:
        if is_last and not self.recipe.after_call:  # The call may end the process.
            self._look(session, call)
        result = self.replay.plain_call(session, call)
        if is_last and not session.dead:
            self._look(session, call)
        return result

    def _look(self, session: Session, call: StageCall) -> None:
        session.load(call.job)
        if self.stayed is None:
            with contextlib.suppress(UnavailableError):
                self.stayed = short_names(session.inspect(call.job).facts[STAYED].split())


class _Stopwatch:
    """Times a few more calls after the one that is judged, since a first call is slow."""

    def __init__(self, replay: Replay) -> None:
        self.replay = replay
        self.seconds: list[float] = []

    def make_call(self, session: Session, call: StageCall, is_last: bool) -> CallResult:
        replay = self.replay
        result = replay.make_call(session, call, is_last) if replay.make_call else replay.plain_call(session, call)
        # More calls would change the history of a fault that has one.
        is_free = replay.conditions.rate == 1 and not replay.conditions.earlier and not call.step
        while is_last and is_free and not session.dead and not result.failure and len(self.seconds) < _TIMED_CALLS:
            self.seconds.append(session.run(call.job).seconds)
        return result

    def against(self, runs: Sequence[Run]) -> str:
        warm = [run.seconds for run in runs if run.call and run.sample == self.replay.conditions.sample]
        before, after = (min(filter(math.isfinite, each), default=None) for each in (warm, self.seconds))
        if before is None or after is None:
            return ""
        return f"The quickest call took {_duration(after)} with it, and {_duration(before)} without."


class _Candidate(NamedTuple):
    title: str
    code: str
    changed: Replay
    controls: list[Replay] | None = None
    placement: _Placement | None = None


def workaround(fault: Fault) -> ProbeResults:
    if not fault.shows_in_output and fault.diagnosis.subgraph is None:
        yield fault.answer(QUESTION, "not tested", "Neither the output nor an operator alone shows a fault to heal.")
        return
    if found := without_guilty_passes(fault):
        yield from found
        return
    if fault.diagnosis.blame and fault.diagnosis.blame.party == "model":
        yield fault.answer(QUESTION, "not tested", "It is the model's own code that needs mending.")
        return
    subject, fault = _where_it_shows(fault)
    tried, not_applied = [], []
    for title, code, changed, controls, placement in _candidates(fault):
        fault.plan.progress(f"trying a workaround: {title}")
        stopwatch = _Stopwatch(changed)
        try:
            trial = experiment(fault.replay, dataclasses.replace(changed, make_call=stopwatch.make_call), controls)
        except UnavailableError:
            not_applied.append(f"{title} (the engine refuses that)")
            continue
        stayed = ", ".join(placement.stayed or ()) if placement else ""
        if trial.healed:
            though = f", though the engine still computed {stayed}, wholly or in part" if stayed else ""
            yield fault.answer(QUESTION, "confirmed", f"{title}. With those lines {subject} was {trial}{though}.")
            moved = _moved(fault) if placement and placement.stayed == [] else ""
            cost = " ".join(filter(None, [moved, stopwatch.against(fault.runs)]))
            if not fault.shows_in_output:
                cost = _CHECKED_ALONE
            yield Workaround(*fault.place, title, code, change=_change(fault, code) if controls else "", cost=cost)
            return
        if stayed:
            not_applied.append(f"{title} (the engine still computed {stayed}, wholly or in part)")
        elif placement and placement.stayed is None:
            tried.append(f"{title} ({trial}, but it could not be seen whether the change took)")
        else:
            tried.append(f"{title} ({trial})")
    lists = {"None of these was shown to heal it": tried, "These could not be applied": not_applied}
    if evidence := " ".join(f"{opening}: {'; '.join(each)}." for opening, each in lists.items() if each):
        yield fault.answer(QUESTION, "undecided", evidence)
    else:
        yield fault.answer(
            QUESTION, "not tested", f"{fault.replay.target.spec.name} offers no way to avoid an operator."
        )


def without_guilty_passes(fault: Fault) -> list[Record]:
    """The answer and the workaround, if turning off the passes that `origin` found heals the whole model."""
    switch = fault.diagnosis.without_passes
    if switch is None:
        return []
    subject, fault = _where_it_shows(fault)
    if not (trial := try_switch(fault, switch)).healed:
        return []
    answer = fault.answer(QUESTION, "confirmed", f"After {switch.title}, {subject} is {trial}.")
    cost = "" if fault.shows_in_output else _CHECKED_ALONE
    return [answer, dataclasses.replace(as_workaround(fault, switch), cost=cost)]


def _where_it_shows(fault: Fault) -> tuple[str, Fault]:
    """A fault that hardly moves the model's output is healed, or not, at its operator."""
    subgraph = fault.diagnosis.subgraph
    if fault.shows_in_output or subgraph is None:
        return "the model", fault
    return "the failing operator", dataclasses.replace(fault, replay=replay_of(subgraph, fault.replay))


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9 else f"{1000 * seconds:.3g} ms"


def _moved(fault: Fault) -> str:
    ops = {suspect.site.op for suspect in fault.diagnosis.suspects}
    calls = sum(node.site.op in ops for node in cut.observable_nodes(fault.replay.call.graph))
    return f"That moves {count(calls, 'operator')} off the engine."


def _change(fault: Fault, code: str) -> str:
    """What the workaround's recipe does otherwise than the plain one, which is like the user's own export."""
    plain, changed = (
        [line.removeprefix("    ") for line in text.splitlines() if line]
        for text in (fault.replay.target.recipe() + _USE, code)
    )
    lines = list(difflib.unified_diff(plain, changed, n=0, lineterm=""))[2:]  # The first two name the files.
    return "\n".join(line for line in lines if not line.startswith("@@"))


def _candidates(fault: Fault) -> Iterator[_Candidate]:
    replay, target = fault.replay, fault.replay.target
    if not all(Layout.of(tensor).is_contiguous for tensor in replay.call.job.inputs):
        code = "# Before any export, and before every call:\n"
        code += "inputs = tuple(x.clone(memory_format=torch.contiguous_format) for x in inputs)"
        yield _Candidate("Make the inputs contiguous", code, replay.with_each_call(_contiguous))
    if replay.target.can(Scripted):
        ops = list(dict.fromkeys(suspect.site.op for suspect in fault.diagnosis.suspects))
        # A culprit that only the model's own program showed was never a suspect.
        ops = ops or [culprit.op for culprit in fault.diagnosis.culprits if culprit.op.startswith("aten.")]
        recipes = list(target.workarounds(ops))
        if any(culprit.op == "higher_order.cond" for culprit in fault.diagnosis.culprits):
            recipes.insert(0, ("Compute both branches, and choose with torch.where", target.recipe() + _BOTH_BRANCHES))
        if phase := fault.diagnosis.phase:
            recipes.sort(key=lambda recipe: recipe[0] != phase.turned_off_by)
        for title, recipe in recipes:
            changed = _through(recipe, replay)
            placement = _Placement(recipe, changed) if isinstance(recipe, KeepsOff) else None
            if placement:
                changed = dataclasses.replace(changed, make_call=placement.make_call)
            # The control is the same script without the workaround's lines.
            yield _Candidate(title, recipe + _USE, changed, [_through(target.recipe(), replay)], placement)


def _through(recipe: str, replay: Replay) -> Replay:
    backend = replay.target.backend
    options = {
        "source": str(recipe),
        "first_call_seconds": getattr(backend, "first_call_seconds", 0.0),
        "on": backend.own_device if replay.target.can(OwnDevice) else "cpu",
    }
    if isinstance(recipe, KeepsOff):
        options |= {"check": f"{recipe.check.__module__}:{recipe.check.__name__}", "ops": list(recipe.ops)}
    return dataclasses.replace(replay, change_backend=lambda target: target.replaced(Script, options))


def _contiguous(call: StageCall) -> StageCall:
    inputs = tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in call.job.inputs)
    return dataclasses.replace(call, job=dataclasses.replace(call.job, key=f"{call.job.key}-contiguous", inputs=inputs))


PROBE = Probe(
    workaround, QUESTION, "Find a workaround", "Tries changes, and keeps those that heal the model.", after=("locate",)
)
