"""The conditions that a rule may use, each with its price in bits.

A price pays for naming the family, the axes and the constants, so that 2 ** -bits sums to about 1 over all
conditions. That is what lets `fit.evidence` tell a rule from a coincidence.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from workbench.rules.rule import Columns, Condition
from workbench.rules.space import Axis, Space

FEW_VALUES = 4  # a numeric axis this short is also a list of choices
MAX_GAPS = 256  # with more, as in a large filled grid, only those where the result changes are tried
# The prices are judgement: the tile and vector sizes that kernels use most cost the fewest bits.
_MODULUS_BITS = {2: 2.5, 4: 2.5, 8: 3, 16: 3.5, 32: 3.5, 3: 4, 64: 4.5, 128: 5, 256: 6, 5: 6, 6: 6, 7: 6.5, 12: 7}
_RATIO_BITS = {(1, 1): 2, (2, 1): 3, (4, 1): 4, (3, 1): 5, (8, 1): 5, (16, 1): 6, (32, 1): 7, (3, 2): 7}


class Vocabulary:
    def __init__(self, space: Space) -> None:
        self.axes = [axis for axis in space.axes if len(axis.values) > 1]
        self.sizes = [axis for axis in self.axes if axis.integer and axis.values[0] >= 0]
        self.axis_bits = math.log2(max(1, len(self.axes)))
        self.pair_bits = math.log2(max(1, math.comb(len(self.sizes), 2)))
        self.quantities: list[tuple[Axis, ...]] = [(axis,) for axis in self.axes if axis.ordered]
        self.quantities += itertools.combinations(self.sizes, 2)
        if len(self.sizes) > 2:
            self.quantities.append(tuple(self.sizes))
        self._fixed = [*self._choices(), *self._multiples(), *self._relations()]
        self._between: dict[tuple[tuple[Axis, ...], float, float], list[Condition]] = {}

    def conditions(self, columns: Columns, failed: np.ndarray) -> list[Condition]:
        """The conditions worth trying on these points. Between two neighbouring values, only the roundest bound is."""
        found = list(self._fixed)
        for axes in self.quantities:
            seen = Condition("product", axes, ">").measure(columns)
            marks = np.unique([*seen, *extent(axes)]).tolist()
            gaps = list(itertools.pairwise(marks))
            if len(gaps) > MAX_GAPS:
                failing = set(seen[failed].tolist())
                gaps = [(low, high) for low, high in gaps if (low in failing) != (high in failing)][:MAX_GAPS]
            for low, high in gaps:
                if (axes, low, high) not in self._between:
                    self._between[axes, low, high] = [self.bounds(axes, low, high, above)[0] for above in (True, False)]
                found += self._between[axes, low, high]
            if len(axes) == 1 and len(axes[0].values) > FEW_VALUES:
                bits = 6 + self.axis_bits + math.log2(len(axes[0].values))
                for value in np.unique(seen).tolist()[:MAX_GAPS]:
                    found += [Condition("product", axes, op, value, bits=bits) for op in ("==", "!=")]
            if len(axes) == 1 and axes[0].integer and axes[0].values[0] == 1:  # a size of 1 takes its own code path
                found += [Condition("product", axes, op, 1, bits=4.5 + self.axis_bits) for op in ("==", ">")]
        return found

    def bounds(self, axes: tuple[Axis, ...], low: float, high: float, above: bool, steps: int = 1) -> list[Condition]:
        """Bounds that separate `low` from `high`, cheapest first: the roundest, and the ends of `steps` equal steps."""
        if len(axes) == 1:
            numbers = axes[0].numbers
            first, last = numbers.searchsorted([low, high])
            spread = numbers[np.linspace(first, last, steps + 1).astype(int)].tolist()
            roundest = float(numbers[numbers.searchsorted(_roundest(low, high))]) if axes[0].integer else low
        else:
            spread = np.linspace(low, high, steps + 1).round().tolist()
            roundest = _roundest(low, high)
        at_low, at_high = (">", ">=") if above else ("<=", "<")
        found = [
            Condition("product", axes, op, constant, bits=self._bound_bits(axes, constant))
            for constant in dict.fromkeys([roundest, *spread])
            for op, allowed in ((at_low, constant < high), (at_high, constant > low))
            if allowed
        ]
        return sorted(found, key=lambda condition: (condition.bits, condition.op == at_high))

    def _bound_bits(self, axes: tuple[Axis, ...], constant: float) -> float:
        bits = any_value = math.log2(math.prod(len(axis.values) for axis in axes) - 1) + 0.5
        if axes[0].integer and constant >= 1:
            if math.log2(constant).is_integer():
                bits = min(any_value - 0.5, 1.5 + math.log2(math.log2(extent(axes)[1]) + 1))
            elif constant % 8 == 0 or constant % 10 == 0:
                bits = any_value - 0.5
        return bits + (3 + self.axis_bits if len(axes) == 1 else 4.5 + self.pair_bits)

    def _choices(self) -> Iterator[Condition]:
        for axis in self.axes:
            count = len(axis.values)
            if not axis.ordered or count <= FEW_VALUES:
                bits = 2 + self.axis_bits + math.log2(count)
                for number in axis.numbers.tolist():
                    yield Condition("product", (axis,), "==", number, bits=bits)
                    if count > 2:
                        yield Condition("product", (axis,), "!=", number, bits=bits + 1)

    def _multiples(self) -> Iterator[Condition]:
        for axis, (modulus, bits) in itertools.product(self.sizes, _MODULUS_BITS.items()):
            remainders = {0, 1, modulus - 1} if modulus > 2 else {0}
            if modulus == 4:
                remainders.add(2)
            for remainder in sorted(remainders):
                if 0 < np.count_nonzero(axis.numbers % modulus == remainder) < len(axis.values):
                    price = 3 + self.axis_bits + bits + (4 if remainder else 0)
                    for op in ("!=", "=="):
                        yield Condition("remainder", (axis,), op, remainder, (modulus,), price)

    def _relations(self) -> Iterator[Condition]:
        for pair in itertools.combinations(self.sizes, 2):
            for op in ("==", "!="):
                yield Condition("ratio", pair, op, 0, (1, 1), 6 + self.pair_bits)
        for pair in itertools.permutations(self.sizes, 2):
            for (larger, smaller), bits in _RATIO_BITS.items():
                for factors, op in itertools.product(sorted({(larger, smaller), (smaller, larger)}), (">", ">=")):
                    yield Condition("ratio", pair, op, 0, factors, 4.5 + self.pair_bits + bits)
            if pair[1].values[0] > 0:
                for op in ("!=", "=="):
                    yield Condition("remainder", pair, op, bits=7.5 + self.pair_bits)


def extent(axes: tuple[Axis, ...]) -> tuple[float, float]:
    """The least and the greatest product of these axes."""
    return math.prod(float(a.numbers[0]) for a in axes), math.prod(float(a.numbers[-1]) for a in axes)


def _roundest(low: float, high: float) -> float:
    """The integer from `low` to `high` with the most factors of two."""
    if low <= 0:
        return low if high <= 0 else float(1 << (int(high).bit_length() - 1))
    shift = max(0, ((int(low) - 1) ^ int(high)).bit_length() - 1)
    return float(int(high) >> shift << shift)
