"""Tells a value that has crossed a jump from one that has only been rounded."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from workbench.numerics.formats import is_inexact, roundoff
from workbench.numerics.metrics import difference, statistics

# A result has jumped when it moves this many times as far as its operands did, and as a few roundings would.
_JUMP, _FEW_ROUNDINGS = 8, 4

Pair = tuple[torch.Tensor, torch.Tensor]  # a value, and the exact one


def has_jumped(result: Pair, operands: Iterable[Pair], dtype: torch.dtype) -> bool:
    """Whether the result of a discontinuous operator lies on another side of a jump than the exact one."""
    if not is_inexact(dtype):
        return _relative_gap(*result) > 0
    moved = max([_FEW_ROUNDINGS * roundoff(dtype), *(_relative_gap(*pair) for pair in operands)])
    return _relative_gap(*result) > _JUMP * moved


def _relative_gap(value: torch.Tensor, exact: torch.Tensor) -> float:
    """The largest difference, as a share of the largest exact value."""
    if value.shape != exact.shape:
        return 1.0
    gap = difference(value, exact).worst_error
    if not gap > 0:  # It is NaN for an empty tensor.
        return 0.0
    return gap / max(gap, statistics(exact).absmax)
