"""Gets an operator's cases through an engine in few builds. Only a build that fails is taken apart."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from workbench.results.scan import CaseVerdict
from workbench.scans.batches import BatchFailure, BatchRunner, CaseRun
from workbench.scans.cases.fitness import ReferencedCase
from workbench.scans.placement import FOLDED
from workbench.scans.screening import Suspicion

Batch = Sequence[ReferencedCase]

# The first batch has one case of each form, within these bounds. An exporter's time grows with each case.
_FEWEST_FIRST, _MOST_FIRST = 6, 24
_LARGEST_BATCH = 64
_MOST_ELEMENTS = 1 << 24  # in one batch
# So many ordinary cases must fail alone before an operator counts as not taken, and so many before a trait does.
_FAILURES_FOR_AN_OPERATOR, _FAILURES_FOR_A_TRAIT = 3, 2
# Telling which of many cases an exporter refuses can take two builds for each, so an operator gets only so many.
_SPARE_BUILDS, _CASES_FOR_A_FURTHER_BUILD = 24, 10
_MOST_CRASHES, _MOST_HANGS = 6, 1  # of lone cases, each of which costs a process or a whole timeout
_REFUSALS_REMEMBERED = 64
_LIKE_OTHERS = "Cases like it did not run on the engine."
_TOO_MANY_BUILDS = "Too many builds had failed, or did not tell which cases fell back."


@dataclass(frozen=True)
class Outcome:
    verdict: CaseVerdict
    reason: str = ""


class _Waiting(NamedTuple):
    cases: Batch
    is_spoiled: bool = False  # A build of them has failed, or has not told which fell back.


class Search:
    """`screen` looks at the outputs of cases that ran on the engine, and returns the suspicions."""

    def __init__(
        self, runner: BatchRunner, screen: Callable[[Sequence[tuple[ReferencedCase, CaseRun]]], list[Suspicion]]
    ) -> None:
        self.runner, self.screen = runner, screen
        self.outcomes: dict[ReferencedCase, Outcome] = {}
        self.suspicions: list[Suspicion] = []
        self.builds = 0
        self._waiting: list[_Waiting] = []
        self._refused: list[ReferencedCase] = []  # Each fell back, or failed in a build of its own.
        self._kinds: Counter[str] = Counter()  # of the lone failures
        self._deaths: list[BatchFailure] = []  # of calls in which no case was known to fall back
        self._died_alone = False
        self._accepted: set[str] = set()  # the traits of the cases that have run on the engine

    def run(self, cases: Sequence[ReferencedCase]) -> None:
        most_builds = _SPARE_BUILDS + len(cases) // _CASES_FOR_A_FURTHER_BUILD
        ordinary = [case for case in cases if not case.is_degenerate] or cases
        forms = len({case.form for case in ordinary})
        first = _of_many_forms(ordinary)[: min(max(forms, _FEWEST_FIRST), _MOST_FIRST)]
        self._try(first)
        if self._may_take_more(first, most_builds):
            self._waiting += map(_Waiting, _batches([case for case in cases if case not in first]))
            self._work_off(most_builds)
        for case in cases:
            self.outcomes.setdefault(case, Outcome("not tried", _LIKE_OTHERS))
        self._discount_folded(cases)
        self._note_unexplained_death(cases)
        if self._kinds:
            self.runner.check_still_works()

    def _discount_folded(self, cases: Sequence[ReferencedCase]) -> None:
        """A pool over single elements may be the only one that an engine takes, as a reshape. That clears no pool."""
        ran = [case for case in cases if self.outcomes[case].verdict == "healthy"]
        if all(case.may_be_folded for case in ran) and not all(case.may_be_folded for case in cases):
            self.outcomes.update(dict.fromkeys(ran, Outcome("unsupported", FOLDED.elsewhere)))

    def _note_unexplained_death(self, cases: Sequence[ReferencedCase]) -> None:
        """It may come and go, or need several cases together. Either way the operator is not cleared."""
        healthy = [case for case in cases if self.outcomes[case].verdict == "healthy"]
        if self._deaths and healthy and not self._died_alone:
            kind, reason = self._deaths[0].kind, self._deaths[0].reason
            doubt = f"It is right alone, but a build of several cases failed as none of them does ({kind}: {reason})."
            self.outcomes[healthy[0]] = Outcome("inconclusive", doubt)

    def _may_take_more(self, first: Batch, most_builds: int) -> bool:
        """After the first build. Most engines take few of PyTorch's operators, and the rest must cost little."""
        for case in [case for case in first if case not in self.outcomes][:_FAILURES_FOR_AN_OPERATOR]:
            if not self._accepted:
                self._try([case])
        if not (self._accepted or self.suspicions) and self._kinds.total() < _FAILURES_FOR_AN_OPERATOR:
            self._work_off(most_builds)
        return bool(self._accepted or self.suspicions)

    def _work_off(self, most_builds: int) -> None:
        """The largest batch comes first, so that a few stubborn cases cannot use up the builds of the many."""
        while self._waiting:
            self._waiting.sort(key=lambda waiting: len(waiting.cases))
            cases, is_spoiled = self._waiting.pop()
            batch = [case for case in cases if case not in self.outcomes]
            if is_spoiled:
                batch = list(filter(self._has_a_chance, batch))
            is_spent = self.builds >= most_builds and not self.runner.is_eager
            if is_spent or self._kinds["crash"] >= _MOST_CRASHES or self._kinds["hang"] > _MOST_HANGS:
                self.outcomes.update(dict.fromkeys(batch, Outcome("not tried", _TOO_MANY_BUILDS)))
            elif is_spoiled and len(batch) > 1:
                self._take_apart(batch)
            elif batch:
                self._try(batch)

    def _take_apart(self, batch: Batch) -> None:
        """Traits that have never run are the likeliest to spoil a build. Testing each once settles many cases."""
        groups = defaultdict(list)
        for case in batch:
            groups[case.traits - self._accepted].append(case)
        new = min(groups, key=lambda traits: (len(traits), -len(groups[traits])))
        if len(groups) == 1 and not new:
            self._waiting += map(_Waiting, _halves(batch))
            return
        part = groups[new] if len(groups) > 1 else batch[:1]
        self._waiting.append(_Waiting([case for case in batch if case not in part], is_spoiled=True))
        self._try(part)

    def _has_a_chance(self, case: ReferencedCase) -> bool:
        """It has none if it shares all that was new in some cases that were refused."""
        blamed = (refused.traits - self._accepted for refused in self._refused[-_REFUSALS_REMEMBERED:])
        return sum(bool(traits) and traits <= case.traits for traits in blamed) < _FAILURES_FOR_A_TRAIT

    def _try(self, batch: Batch) -> None:
        self.builds += 1
        result = self.runner.run(batch)
        if isinstance(result, BatchFailure):
            self._note_failure(batch, result)
            return
        ran = []
        for case, run in zip(batch, result, strict=True):
            if run.placement and run.placement.elsewhere:
                self.outcomes[case] = Outcome("unsupported", run.placement.elsewhere)
                self._refused.append(case)
            elif run.placement:
                ran.append((case, run))
                self._accepted |= case.traits
                self.outcomes[case] = Outcome("healthy")
        self._suspect(self.screen(ran))
        untold = [case for case in batch if case not in self.outcomes]
        self._waiting.append(_Waiting(untold, is_spoiled=len(untold) == len(batch)))

    def _note_failure(self, batch: Batch, failure: BatchFailure) -> None:
        for case, placement in zip(batch, failure.placements, strict=False):
            if placement and placement.elsewhere:
                self.outcomes[case] = Outcome("unsupported", placement.elsewhere)
        left = [case for case in batch if case not in self.outcomes]
        if failure.kind not in ("unsupported", "slow"):
            self._died_alone |= len(batch) == 1
            if len(left) == len(batch):
                self._deaths.append(failure)
        if len(left) < len(batch):
            self._waiting.append(_Waiting(left))
        elif len(batch) > 1 and failure.kind == "hang" and self.runner.is_eager:
            self._waiting += [_Waiting([case]) for case in batch]  # Halves would wait for one case again and again.
        elif len(batch) > 1:
            self._waiting.append(_Waiting(batch, is_spoiled=True))
        else:
            self._note_lone_failure(batch[0], failure)

    def _note_lone_failure(self, case: ReferencedCase, failure: BatchFailure) -> None:
        self._refused.append(case)
        self._kinds["hang" if failure.kind == "slow" else failure.kind] += 1
        if failure.kind == "unsupported":
            self.outcomes[case] = Outcome("unsupported", failure.reason)
        elif failure.kind == "slow":
            self.outcomes[case] = Outcome("inconclusive", failure.reason)
        else:
            self._suspect([Suspicion(case, failure.kind)])

    def _suspect(self, suspicions: Sequence[Suspicion]) -> None:
        self.suspicions += suspicions
        self.outcomes.update({each.case: Outcome("suspect") for each in suspicions})


def _of_many_forms(cases: Batch) -> list[ReferencedCase]:
    """One of each form, then a second of each, and so on."""
    by_form = defaultdict(list)
    for case in cases:
        by_form[case.form].append(case)
    return [case for turn in itertools.zip_longest(*by_form.values()) for case in turn if case]


def _batches(cases: Batch) -> list[Batch]:
    """Degenerate cases get builds of their own, since they are the likeliest to spoil one."""
    batches: list[list[ReferencedCase]] = []
    for case in sorted(cases, key=lambda case: case.form):
        last = batches[-1] if batches else []
        is_full = len(last) == _LARGEST_BATCH or sum(each.size for each in (*last, case)) > _MOST_ELEMENTS
        if not last or is_full or last[0].is_degenerate != case.is_degenerate:
            batches.append([])
        batches[-1].append(case)
    return list(batches)


def _halves(batch: Batch) -> list[Batch]:
    """Cut between two forms if there are several."""
    cases = sorted(batch, key=lambda case: case.form)
    borders = [place for place in range(1, len(cases)) if cases[place - 1].form != cases[place].form]
    middle = min(borders, key=lambda place: abs(2 * place - len(cases)), default=len(cases) // 2)
    return [cases[:middle], cases[middle:]]
