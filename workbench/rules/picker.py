"""Chooses the points to try next. It never chooses one twice."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping

import numpy as np

from workbench.rules.rule import Rule
from workbench.rules.space import Row, Space

WHOLE_GRID = 10_000  # Up to this size every point is a candidate. A larger space is sampled.
SAMPLE = 1500  # Random candidates that are drawn from such a space at a time.


class Picker:
    def __init__(self, space: Space, tried: Collection[Row], seed: int) -> None:
        self.space, self.tried = space, tried
        self.random = np.random.default_rng(seed)
        self.runnable: Rule | None = None  # where points can run at all, once that is known

    def spread(self, count: int) -> list[Row]:
        """Points far from all others, at sizes where kernels tend to break."""
        drawn = self._untried(self._draw(8 * count + 8))
        return self._far_apart(drawn if len(drawn) >= count else self._untried(self._pool()), count)

    def around(self, centres: list[Row], count: int) -> list[Row]:
        """Points that share about half of their values with one of the centres."""
        rows = self.space.array(centres)[self.random.integers(len(centres), size=8 * count + 8)]
        rows = np.where(self.random.random(rows.shape) < 0.5, rows, self._draw(len(rows)))
        return _rows(self._untried(rows)[:count])

    def deciding(self, odds: Mapping[Rule, float], count: int, doubt: float) -> list[Row]:
        """Points that best tell rival rules apart. There are none once the rivals' odds fall below `doubt`."""
        rules = list(odds)
        weights = np.array(list(odds.values()), dtype=np.float32)
        likely = sorted(rules, key=lambda rule: -odds[rule])[:16]
        pool = self._pool()
        if self.space.size > WHOLE_GRID:
            edges = [self._edge(rule, pool, 400 if rule is rules[0] else 40) for rule in likely]
            pool = np.concatenate([pool, *edges])
        pool = self._untried(pool)
        columns = self.space.columns(pool)
        holds = functools.cache(lambda condition: condition.holds(columns))
        votes = np.array([np.any([np.all(list(map(holds, t)), axis=0) for t in rule.terms], axis=0) for rule in rules])
        dissent = votes != votes[0]
        contested = weights @ dissent >= doubt
        pool = pool[contested]
        dissent = dissent[:, contested]

        # Rules that agree with the best one at the points chosen so far are the ones still to be told from it.
        chosen: list[int] = []
        weights = np.sqrt(weights) * dissent.any(axis=1)
        total = weights.sum() + 1
        while len(chosen) < count and (against := weights @ dissent).any():
            chosen.append(int(np.argmax(np.where(against > 0, against * (total - against) + 1e-9, 0))))
            total -= against[chosen[-1]]
            weights = weights * ~dissent[:, chosen[-1]]
        return _rows(pool[chosen])

    def testing(self, rule: Rule, each_side: int) -> list[Row]:
        """Points on both sides of a rule: half of them right at its boundary, and half anywhere."""
        pool = self._pool()
        edge = self._untried(self._edge(rule, pool, 200))
        anywhere = self._untried(np.concatenate([self._draw(200), pool]), shuffle=False)
        chosen: list[Row] = []
        for side in (True, False):
            close = self._far_apart(edge[rule.holds(self.space.columns(edge)) == side][:40], (each_side + 1) // 2)
            rest = _rows(anywhere[rule.holds(self.space.columns(anywhere)) == side][: 10 * each_side])
            chosen += close + self._far_apart(
                self.space.array(r for r in rest if r not in close), each_side - len(close)
            )
        return chosen

    def _draw(self, count: int) -> np.ndarray:
        return np.stack([self.random.choice(len(a.values), count, p=a.draw_weights) for a in self.space.axes], axis=1)

    def _pool(self) -> np.ndarray:
        if self.space.size <= WHOLE_GRID:
            return self.random.permutation(self.space.grid())
        # Some values are moved to an end of their axis or copied from tried points, which helps to find small regions.
        rows, tried = self._draw(SAMPLE), self.space.array(self.tried)
        ends = self.random.integers(2, size=rows.shape) * (np.array(self.space.shape) - 1)
        rows = np.where(self.random.random(rows.shape) < 0.1, ends, rows)
        if not len(tried):
            return rows
        kept = tried[self.random.integers(len(tried), size=SAMPLE)]
        return np.concatenate([rows, np.where(self.random.random(rows.shape) < 0.6, kept, self._draw(SAMPLE)), tried])

    def _edge(self, rule: Rule, pool: np.ndarray, count: int) -> np.ndarray:
        """Pairs of neighbours on either side of a rule's boundary, by bisection between points of the pool."""
        holds = rule.holds(self.space.columns(pool))
        if holds.all() or not holds.any():
            return pool[:0]
        inside, outside = (side[self.random.integers(len(side), size=count)] for side in (pool[holds], pool[~holds]))
        for _ in range(max(self.space.shape).bit_length() + 3):
            middle = (inside + outside + self.random.integers(2, size=inside.shape)) // 2
            within = rule.holds(self.space.columns(middle))[:, None]
            inside = np.where(within, middle, inside)
            outside = np.where(within, outside, middle)
        return np.concatenate([self._snap(inside, -1), self._snap(outside, 0)])

    def _snap(self, rows: np.ndarray, lean: int) -> np.ndarray:
        """Move each value that is known not to run to a nearby one that does."""
        if self.runnable is None or len(self.runnable.terms) > 1:
            return rows
        rows = rows.copy()
        for position, axis in enumerate(self.space.axes):
            own = tuple(condition for condition in self.runnable.conditions if condition.axes == (axis,))
            if own:
                allowed = np.flatnonzero(Rule((own,)).holds({axis: axis.numbers}))
                nearest = allowed.searchsorted(rows[:, position]) + lean
                moved = allowed[nearest.clip(0, len(allowed) - 1)]
                rows[:, position] = np.where(np.isin(rows[:, position], allowed), rows[:, position], moved)
        return rows

    def _untried(self, rows: np.ndarray, *, shuffle: bool = True) -> np.ndarray:
        if self.runnable is not None:
            rows = rows[self.runnable.holds(self.space.columns(rows))]
        fresh = self.space.array(row for row in dict.fromkeys(_rows(rows)) if row not in self.tried)
        return self.random.permutation(fresh) if shuffle else fresh

    def _far_apart(self, rows: np.ndarray, count: int) -> list[Row]:
        """Choose rows one by one, each as far as possible from all that were tried or chosen."""
        nearest = np.full(len(rows), np.inf)
        for row in self.space.array(self.tried)[-256:]:
            nearest = np.minimum(nearest, self.space.distances(rows, row))
        chosen: list[int] = []
        for _ in range(min(count, len(rows))):
            chosen.append(int(nearest.argmax()))
            nearest = np.minimum(nearest, self.space.distances(rows, rows[chosen[-1]]))
        return _rows(rows[chosen])


def _rows(array: np.ndarray) -> list[Row]:
    return list(map(tuple, array.tolist()))
