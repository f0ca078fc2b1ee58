"""Searches in which every question costs a run or a build."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def minimal_subset(items: Sequence[T], enough: Callable[[list[T]], bool]) -> list[T]:
    """A subset, in order, that is still `enough` and from which nothing can be dropped. All of `items` must be enough.

    For k needed items among n it asks about 2k·log2(n) times.
    """

    def within(fixed: list[int], candidates: list[int]) -> list[int]:
        if len(candidates) <= 1:
            return candidates
        early = candidates[: len(candidates) // 2]
        late = candidates[len(candidates) // 2 :]
        for half in (late, early):
            if enough([items[index] for index in sorted(fixed + half)]):
                return within(fixed, half)
        early = within(fixed + late, early)
        return early + within(fixed + early, late)

    return [items[index] for index in within([], list(range(len(items))))]


def first_where(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The least number in (low, high] for which `holds`, given that it does at `high` and not at `low`."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
