"""Rules over parameters: what they predict, and how they read in Python and in words."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from workbench.rules.space import Axis

Columns = Mapping[Axis, np.ndarray]
JOIN_BITS = 1.0  # to say "and" or "or"
_COMPARE = {
    ">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne,
}  # fmt: skip


@dataclass(frozen=True)
class Condition:
    """One comparison.

    product:   x * y * ... op constant, also of a single axis
    remainder: x % factors[0] op constant, or x % y op constant
    ratio:     factors[0] * x op factors[1] * y
    """

    form: Literal["product", "remainder", "ratio"]
    axes: tuple[Axis, ...]
    op: str
    constant: float = 0
    factors: tuple[int, ...] = ()
    bits: float = field(default=0, compare=False)  # -log2 of how likely it is before any point is seen

    @property
    def is_bound(self) -> bool:
        return self.form == "product" and self.op not in ("==", "!=")

    def measure(self, columns: Columns) -> np.ndarray:
        first, *others = (columns[axis] for axis in self.axes)
        if self.form == "ratio":
            return self.factors[0] * first - self.factors[1] * others[0]
        if self.form == "remainder":
            return first % (others[0] if others else self.factors[0])
        return math.prod(others, start=first)

    def holds(self, columns: Columns) -> np.ndarray:
        return _COMPARE[self.op](self.measure(columns), self.constant)

    def text(self, *, words: bool) -> str:
        names = [axis.name for axis in self.axes]
        if self.form == "ratio":
            return self._ratio_text(words)
        if self.form == "remainder":
            divisor = self.factors[0] if self.factors else names[1]
            if not words or self.constant:
                return f"{names[0]} % {divisor} {self.op} {int(self.constant)}"
            if divisor == 2:
                return f"{names[0]} is {'even' if self.op == '==' else 'odd'}"
            return f"{names[0]} {_is(self.op)} a multiple of {divisor}"
        value = self.axes[0].values[self.axes[0].numbers.searchsorted(self.constant)] if len(names) == 1 else None
        if len(names) > 1:
            value = int(self.constant)
        if words and not self.is_bound:
            return f"{names[0]} {_is(self.op)} {value}"
        return f"{_product(self.axes, words)} {self.op} {value!r}"

    def _ratio_text(self, words: bool) -> str:
        left, right = self.factors
        x, y = (axis.name for axis in self.axes)
        if not words:
            return f"{_times(left, '*', x)} {self.op} {_times(right, '*', y)}"
        if self.op in ("==", "!="):
            return f"{x} {'equals' if self.op == '==' else 'differs from'} {y}"
        text = f"{x} {self.op} {_times(right, '×', y)}"
        return f"{text}/{left}" if left > 1 else text


Term = tuple[Condition, ...]


@dataclass(frozen=True)
class Rule:
    """True where all the conditions of any one term hold."""

    terms: tuple[Term, ...]

    @property
    def conditions(self) -> list[Condition]:
        return [condition for term in self.terms for condition in term]

    @property
    def bits(self) -> float:
        """The length of its description. Simpler means fewer bits."""
        return sum(condition.bits + JOIN_BITS for condition in self.conditions)

    def holds(self, columns: Columns) -> np.ndarray:
        return np.any([np.all([condition.holds(columns) for condition in term], axis=0) for term in self.terms], axis=0)

    def with_term(self, position: int, term: Term) -> Rule:
        return Rule((*self.terms[:position], term, *self.terms[position + 1 :]))

    def text(self, *, words: bool = False) -> str:
        terms = sorted((_phrases(term, words) for term in self.terms), key=lambda phrases: (len(phrases), phrases))
        if words:
            return (", or when " if any(len(term) > 1 for term in terms) else " or ").join(map(" and ".join, terms))
        bracket = len(terms) > 1
        return " or ".join(f"({' and '.join(t)})" if bracket and len(t) > 1 else " and ".join(t) for t in terms)


def _phrases(term: Term, words: bool) -> list[str]:
    """One for each condition, choices first. Two bounds on one quantity make a range."""
    lower = {c.axes: c for c in term if c.is_bound and c.op[0] == ">"}
    upper = {c.axes: c for c in term if c.is_bound and c.op[0] == "<"}
    ranges = {axes: (lower[axes], upper[axes]) for axes in lower if axes in upper}
    phrases = [(True, _range_text(*pair, words)) for pair in ranges.values()]
    phrases += [(c.axes[0].ordered, c.text(words=words)) for c in term if c not in ranges.get(c.axes, ())]
    return [phrase for _, phrase in sorted(phrases)]


def _range_text(lower: Condition, upper: Condition, words: bool) -> str:
    name = _product(lower.axes, words)
    if len(lower.axes) > 1:
        return f"{int(lower.constant)} {lower.op.replace('>', '<')} {name} {upper.op} {int(upper.constant)}"
    axis = lower.axes[0]
    inside = np.flatnonzero(lower.holds({axis: axis.numbers}) & upper.holds({axis: axis.numbers}))
    if len(inside) == 1:
        return f"{name} {'is' if words else '=='} {axis.values[inside[0]]}"
    return f"{axis.values[inside[0]]} <= {name} <= {axis.values[inside[-1]]}"


def _times(factor: int, sign: str, name: str) -> str:
    return f"{factor} {sign} {name}" if factor > 1 else name


def _product(axes: tuple[Axis, ...], words: bool) -> str:
    return (" × " if words else " * ").join(axis.name for axis in axes)


def _is(op: str) -> str:
    return "is" if op == "==" else "is not"
