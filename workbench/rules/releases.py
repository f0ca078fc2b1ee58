"""Which releases to try for a fault, and what their verdicts show. Both are pure functions of the verdicts so far.

A release is "faulty" if the fault shows on it, "healthy" if it does not, and "inconclusive" if it could not be built or
run. The search assumes that a fault came once and went once, but each sentence claims only what was run.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from packaging.version import Version

from workbench.results.records import Verdict

Verdicts = Mapping[Version, Verdict]


@dataclass(frozen=True)
class ReleaseSearch:
    investigated: Version  # the fault is known to show on it
    published: Sequence[Version]  # oldest first; without `bisect`, the newest is enough
    bisect: bool = False

    @property
    def newest(self) -> Version:
        return self.published[-1]

    def next_release(self, verdicts: Verdicts) -> Version | None:
        """None when the search is over."""
        untried = [release for release in self.published if release not in verdicts and release != self.investigated]
        if self.newest in untried:
            return self.newest
        if not self.bisect:
            return None
        # If the newest could not run, the one before it is the next best.
        if untried and untried[-1] > self._newest_that_ran(verdicts):
            return untried[-1]
        older, newer = self._change(verdicts)
        between = [release for release in untried if (older is None or release > older) and release < newer]
        return between[len(between) // 2] if between else None

    def summary(self, verdicts: Verdicts) -> str:
        """The line for the verdict. It is also true of a search that was cut short."""
        older, newer = self._change(verdicts)
        latest = self._newest_that_ran(verdicts)
        between = [release for release in self.published if (older is None or release > older) and release < newer]
        unknown = _unknown(between, verdicts) if self.bisect else []
        if self.newest > latest or verdicts.get(self.newest) == "inconclusive":
            state = "could not run" if self.newest in verdicts else "was not tried"
            unknown = [*unknown, f"{self.newest}, the newest, {state}."]

        if self._is_fixed(verdicts):
            return " ".join([f"Fixed in {newer}: upgrade.", *unknown])
        if latest == self.newest:
            place = f"{latest}, the newest"
            wrong = f"Still wrong in {latest}, the newest"
        else:
            place = f"{latest}, which is not published yet" if latest > self.newest else str(latest)
            wrong = f"Wrong in {place}"
        if older is not None and not between and (self.bisect or older == self.newest):
            found = f"First wrong in {newer}. {wrong}." if newer != latest else f"First wrong in {place}."
        elif older is not None:
            found = f"{wrong}. It went wrong after {older}, and by {newer}."
        elif self.bisect and newer == self.published[0]:
            found = f"{wrong}. Already wrong in {newer}, the oldest that is supported."
        elif self.bisect and newer != latest:
            found = f"{wrong}. Already wrong in {newer}."
        else:
            found = f"{wrong}."
        return " ".join([found, *unknown])

    def _newest_that_ran(self, verdicts: Verdicts) -> Version:
        return max([self.investigated, *(release for release, its in verdicts.items() if its != "inconclusive")])

    def _is_fixed(self, verdicts: Verdicts) -> bool:
        return verdicts.get(self._newest_that_ran(verdicts)) == "healthy"

    def _change(self, verdicts: Verdicts) -> tuple[Version | None, Version]:
        """The nearest releases known on each side of the fix, or else of the fault's arrival."""
        wrong = [self.investigated, *(release for release, its in verdicts.items() if its == "faulty")]
        right = [release for release, its in verdicts.items() if its == "healthy"]
        if self._is_fixed(verdicts):
            return max(wrong), min(release for release in right if release > max(wrong))
        return max((release for release in right if release < min(wrong)), default=None), min(wrong)


def _unknown(releases: Sequence[Version], verdicts: Verdicts) -> list[str]:
    failed = [str(release) for release in releases if release in verdicts]
    untried = [str(release) for release in releases if release not in verdicts]
    parts = ((failed, "could not run"), (untried, "was not tried" if len(untried) == 1 else "were not tried"))
    return [f"{', '.join(names)} {what}." for names, what in parts if names]
