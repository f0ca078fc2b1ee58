"""The grid of parameter values. A point is a row that holds one index into each axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.results.errors import InputError

MAX_VALUES = 1 << 20
Row = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Axis:
    """One parameter and its values. It is ordered if they are all numbers that float64 holds exactly."""

    name: str
    values: tuple[Any, ...]  # ascending if ordered
    numbers: np.ndarray  # what conditions compute with: the values if ordered, else their positions
    ordered: bool
    integer: bool

    @classmethod
    def of(cls, name: str, given: Iterable[object]) -> Axis:
        values = list({repr(value): value for value in map(_builtin, given)}.values())
        ordered = all(type(value) in (int, float) and abs(value) < 2**53 for value in values)
        if ordered:
            values = sorted(set(values))
        numbers = np.array(values if ordered else range(len(values)), dtype=np.float64)
        return cls(name, tuple(values), numbers, ordered, ordered and all(type(value) is int for value in values))

    def index(self, value: Any) -> int:
        if self.ordered:
            return int(np.searchsorted(self.numbers, value))
        return [repr(known) for known in self.values].index(repr(_builtin(value)))

    @functools.cached_property
    def draw_weights(self) -> np.ndarray:
        """How likely each value is to be drawn. Kernels break at tile multiples, next to them, and at the ends."""
        count = len(self.values)
        groups = [np.ones(count)]
        if self.integer and count > 8:
            sizes = self.numbers.astype(np.int64)
            powers = (sizes > 0) & (sizes & (sizes - 1) == 0)
            groups += [0.5 * _shares(group) for group in (sizes % 8 == 0, sizes % 32 == 0, powers)]
            groups += [0.5 * _shares(np.isin(sizes % 16, (1, 15))), 0.5 * _shares(1 / np.arange(1, count + 1))]
            groups[0] = 1.5 * _shares(groups[0])
        return _shares(sum(groups, np.zeros(count)))


class Space:
    def __init__(self, values: Mapping[str, Sequence[object]], known: Sequence[Mapping[str, object]] = ()) -> None:
        """The values of `known` points join the axes."""
        if not values:
            raise InputError("A sweep needs at least one parameter, such as M=1..512.")
        for name, given in values.items():
            if not 0 < len(given) <= MAX_VALUES:
                raise InputError(f"{name} has {len(given):,} values, and a parameter takes 1 to {MAX_VALUES:,}.")
            if any(name not in point for point in known):
                raise InputError(f"A known point has no value for {name}.")
        self.axes = [Axis.of(name, [*given, *(point[name] for point in known)]) for name, given in values.items()]
        self.shape = tuple(len(axis.values) for axis in self.axes)
        self.size = math.prod(self.shape)

    def point(self, row: Row) -> dict[str, Any]:
        return {axis.name: axis.values[index] for axis, index in zip(self.axes, row, strict=True)}

    def row(self, point: Mapping[str, object]) -> Row:
        return tuple(axis.index(point[axis.name]) for axis in self.axes)

    def array(self, rows: Iterable[Row]) -> np.ndarray:
        return np.array(list(rows), dtype=np.int64).reshape(-1, len(self.axes))

    def columns(self, rows: np.ndarray) -> dict[Axis, np.ndarray]:
        return {axis: axis.numbers[rows[:, position]] for position, axis in enumerate(self.axes)}

    def grid(self) -> np.ndarray:
        return np.indices(self.shape).reshape(len(self.axes), -1).T

    def distances(self, rows: np.ndarray, other: np.ndarray) -> np.ndarray:
        """How far each row is from `other`. A different choice counts as 1, and so does a whole ordered axis."""
        steps = np.abs(rows - other) / [max(1, len(axis.values) - 1) if axis.ordered else 1 for axis in self.axes]
        return np.minimum(steps, 1).sum(axis=1)


def _builtin(value: object) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _shares(weights: np.ndarray) -> np.ndarray:
    return weights / (weights.sum() or 1)
