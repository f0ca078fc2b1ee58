"""Tries candidates from the least change on, and offers the first that is good enough.

A fault must be cured: the failing call is right with the candidate, and its control still fails. A loss has no right
answer, so there the candidate must gain over its control on inputs that were held out, in the task's own figure too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from workbench.cases.held_out import FEWEST
from workbench.numerics.floor import NEAR
from workbench.probes.base.fault import Fault, MendedFile, ProbeResults, Question
from workbench.probes.mending.candidate import AS_IT_IS, Candidate
from workbench.probes.mending.measuring import Cure, Point, score, try_cure
from workbench.probes.mending.scoring import Scoring
from workbench.results.errors import InputError, UnavailableError
from workbench.results.records import Answer, Mend, Workaround
from workbench.results.words import duration, percent, size_in_bytes

# Other roundings fall differently once a layer is wider, which alone moves the error by some 10%.
_CLEAR_GAIN = 0.8
# A gain is enough once it halves the error, or comes this near to the best one's.
_ENOUGH, _NEAR_THE_BEST = 0.5, 1.25
# Other inputs are cured too if their error is within so many times that of the failing call, or of rounding.
_ALIKE = 5
_CHECKED_ALONE = "It was checked on the failing operator alone, since the model's output hides the fault."
_TOO_FEW = (
    f"No gain can be claimed, since that takes {FEWEST} inputs which calibration and the search have not seen. Pass "
    f"some as held-out inputs (--evaluate-on), or give the case {2 * FEWEST} or more."
)


@dataclass(frozen=True)
class Goal:
    """
    Attributes:
        cures: There is a failing call, and not only a loss.
        scoring: None for a cure that is measured on the failing call alone.
        control: What the candidates' figures are held against.
        against: Names what an error is measured from.
        refine: Gives one more to try, for a cure that is right but leaves more error than rounding does.
        widest: A last resort. It is measured in any case, as the far end of the trade.
        at_the_operator: The failing call is one operator, since the model's output hides the fault.
    """

    question: Question
    cures: bool
    scoring: Scoring | None = None
    control: Candidate = AS_IT_IS
    against: str = "the reference"
    refine: Callable[[Candidate], Candidate | None] | None = None
    widest: Candidate | None = None
    at_the_operator: bool = False


class Search:
    def __init__(self, fault: Fault, goal: Goal) -> None:
        self.fault, self.goal = fault, goal
        self.points: list[Point] = []  # the control first
        self.chosen: Point | None = None
        self._cure: Cure | None = None
        self._tried: list[str] = []
        self._not_applied: list[str] = []

    def run(self, candidates: Iterable[Candidate]) -> ProbeResults:
        """Gives nothing if there is no candidate."""
        fault, goal = self.fault, self.goal
        for candidate in candidates:
            self._try(candidate)
            if self.chosen:
                break
        if self.chosen and goal.refine and self._is_above_rounding():
            self._try_refined(goal.refine(self.chosen.candidate))
        if goal.widest:
            self._try(goal.widest)
        if not goal.cures:
            self.chosen = self._least_gain()
        if self.points:
            yield fault.table("mend", [_row(point, point is self.chosen) for point in self.points])
        if self.chosen:
            yield from self._offer(self.chosen)
        elif self.points or self._tried or self._not_applied:
            yield fault.answer(goal.question, *self._why_none())

    def _try(self, candidate: Candidate) -> None:
        replay, scoring = self.fault.replay, self.goal.scoring
        self.fault.plan.progress(f"trying a workaround: {candidate.title}")
        try:
            cure = try_cure(replay, candidate) if self.goal.cures and not self.chosen else None
            if cure and not cure.trial.healed:
                self._note_failure(candidate, cure)
                return
            if scoring:
                self.points = self.points or [self._score_control(scoring)]
                point = score(replay, candidate, scoring)
            elif cure:
                self.points, point = [self._control_of(cure)], cure.after
        except (InputError, UnavailableError) as error:
            why = "the engine refuses that" if candidate.change_backend else str(error).rstrip(". ")
            self._not_applied.append(f"{candidate.title} ({why})")
            return
        self.points.append(point)
        if cure and scoring and not point.error <= _ALIKE * self._usual_error(cure):
            self._tried.append(f"{candidate.title} (right, but {_share(point.error)} on other inputs)")
        elif cure:
            self.chosen, self._cure = point, cure

    def _is_above_rounding(self) -> bool:
        assert self._cure
        floors = self.fault.replay.call.floors or ()
        return self._cure.after.error > NEAR * max((floor.relative for floor in floors), default=math.inf)

    def _try_refined(self, candidate: Candidate | None) -> None:
        """It takes the chosen one's place if it is a cure too, and clearly better on the failing call."""
        chosen, cure = self.chosen, self._cure
        assert cure
        if candidate:
            self.chosen = None
            self._try(candidate)
        if not (self.chosen and self._cure and self._cure.after.error < _CLEAR_GAIN * cure.after.error):
            self.chosen, self._cure = chosen, cure

    def _score_control(self, scoring: Scoring) -> Point:
        try:
            return score(self.fault.replay, self.goal.control, scoring)
        except UnavailableError:
            if not self.fault.replay.dies:
                raise
            return Point(self.goal.control)

    def _control_of(self, cure: Cure) -> Point:
        warm = [run.seconds for run in self.fault.runs if run.call and run.sample == self.fault.conditions.sample]
        return Point(self.goal.control, cure.before.error, min(filter(math.isfinite, warm), default=math.nan))

    def _usual_error(self, cure: Cure) -> float:
        floors = self.fault.replay.call.floors or ()
        return max(filter(math.isfinite, [cure.after.error, *(floor.relative for floor in floors)]), default=math.inf)

    def _note_failure(self, candidate: Candidate, cure: Cure) -> None:
        if cure.stayed:
            stayed = ", ".join(cure.stayed)
            self._not_applied.append(f"{candidate.title} (the engine still computed {stayed}, wholly or in part)")
        elif candidate.keeps_off and cure.stayed is None:
            self._tried.append(f"{candidate.title} ({cure.trial}, but it could not be seen whether the change took)")
        else:
            self._tried.append(f"{candidate.title} ({cure.trial})")

    def _least_gain(self) -> Point | None:
        gains = [point for point in self.points[1:] if not self._objection(point)]
        if not gains:
            return None
        enough = max(_ENOUGH * self.points[0].error, _NEAR_THE_BEST * min(point.error for point in gains))
        return next(point for point in gains if point.error <= enough)

    def _objection(self, point: Point) -> str:
        """Why this is no gain over the control, if it is not."""
        scoring, control = self.goal.scoring, self.points[0]
        assert scoring and control.effect and point.effect
        if not scoring.can_claim_a_gain:
            return _TOO_FEW
        if not point.error < _CLEAR_GAIN * control.error:
            return "That is no clear gain, so it is not recommended."
        name, gain = scoring.task_gain(control.effect, point.effect) or ("", math.inf)
        if gain > 0:
            return ""
        before, after = ({**each.figures, **each.metric}.get(name, math.nan) for each in (control.effect, point.effect))
        return f"But the task's own figure, {name}, goes from {before:.4g} to {after:.4g}, so it is not recommended."

    def _why_none(self) -> tuple[Answer, str]:
        if self.goal.cures or not self.points[1:]:
            lists = {"None of these was shown to fix it": self._tried, "These could not be applied": self._not_applied}
            return "undecided", " ".join(f"{opening}: {'; '.join(each)}." for opening, each in lists.items() if each)
        best = min(self.points[1:], key=lambda point: point.error)
        objection = self._objection(best)
        evidence = f"Tried: {best.candidate.title}. {self._figures(best)} {self._cost(best)} {objection}"
        return "undecided" if objection == _TOO_FEW else "ruled out", evidence

    def _offer(self, chosen: Point) -> ProbeResults:
        fault, goal, cure, candidate = self.fault, self.goal, self._cure, chosen.candidate
        figures = self._figures(chosen)
        remark = candidate.remark if not (cure and candidate.keeps_off) or cure.stayed == [] else ""
        if candidate.share:
            remark = _sentences(f"That keeps {percent(candidate.share)} of the weights in fp32.", remark)
        cost = _CHECKED_ALONE if goal.at_the_operator else _sentences(remark, self._cost(chosen))
        evidence = _sentences(figures, cost)
        if cure:
            subject = "the failing operator" if goal.at_the_operator else "the model"
            though = ""
            if cure.stayed:
                though = f", though the engine still computed {', '.join(cure.stayed)}, wholly or in part"
            how = "those lines" if candidate.change_backend else "that change"
            evidence = f"With {how} {subject} was {cure.trial}{though}."
        yield fault.answer(goal.question, "confirmed", f"{candidate.title}. {evidence}")
        told = _sentences(figures, cost) if goal.scoring else cost
        yield Workaround(*fault.place, candidate.title, candidate.code, candidate.language, candidate.change, told)

        held_out = goal.scoring.held_out if goal.scoring else 0
        summary = f"{candidate.title}. {_sentences(figures, cost)}"
        mend = Mend(*fault.place, summary, candidate.keeps, self.points[0].error, chosen.error, held_out)
        yield mend
        if goal.at_the_operator:
            return
        if path := candidate.file(fault.replay.target, candidate.change_call(fault.replay.call).job):
            yield MendedFile(mend, path, candidate.beside() if candidate.beside else None, candidate.dtype)

    def _figures(self, point: Point) -> str:
        goal, cure = self.goal, self._cure
        error = f"the error against {goal.against}"
        if goal.scoring is None:
            return f"On the failing call, {error} goes {_change(self.points[0], point)}."
        sentences = [f"{goal.scoring.where}, {error} goes {_change(self.points[0], point)}."]
        if cure and goal.scoring.held_out:
            sentences.append(f"On the failing call it goes {_change(cure.before, cure.after)}.")
        elif cure:
            sentences.append("It was not tried on other inputs.")
        return " ".join(sentences)

    def _cost(self, point: Point) -> str:
        control, sentences = self.points[0], []
        if control.bytes and point.bytes:
            sentences.append(f"The size goes from {size_in_bytes(control.bytes)} to {size_in_bytes(point.bytes)}.")
        if math.isfinite(control.seconds + point.seconds):
            after, before = duration(point.seconds), duration(control.seconds)
            sentences.append(f"A call takes {after} with it, and {before} without.")
        return " ".join(sentences)


def _row(point: Point, is_chosen: bool) -> dict[str, object]:
    figures = {**point.effect.figures, **point.effect.metric} if point.effect else {}
    own = {"error": point.error, "bytes": point.bytes, "seconds": point.seconds}
    first = {"model": point.candidate.title, "recommended": is_chosen, "kept": len(point.candidate.keeps), **own}
    if point.candidate.share is not None:
        first["share_in_fp32"] = point.candidate.share
    return first | {name: value for name, value in figures.items() if name not in (*own, "non_finite_share")}


def _change(before: Point, after: Point) -> str:
    return f"from {_share(before.error)} to {_share(after.error)}"


def _share(error: float) -> str:
    if math.isnan(error):
        return "a failed call"
    return "NaN or infinity" if math.isinf(error) else percent(error)


def _sentences(*texts: str) -> str:
    return " ".join(filter(None, texts))
