"""Finds the gaps between a tensor's scales, so that a mask of -1e9 does not set the scale of the scores beside it."""

from __future__ import annotations

import itertools
import math

import torch

from workbench.numerics.blocks import blocks_of

# A float64 has 11 bits of exponent above 52 of mantissa. Zero has the lowest exponent, and NaN the highest.
_MANTISSA_BITS = 52
_EXPONENTS = 2048
_EXPONENT_OF_ONE = 1023
# Values that are spread smoothly around zero leave a gap of g octaves above their n smallest with a chance of 2^(-g·n).
# A gap counts when it has at least this many octaves, and that chance is under 2^-18.
_LEAST_OCTAVES, _LEAST_SURPRISE = 4, 18
# Zeros have no scale of their own, unless everything else is at least this large, as in a mask of 0 and -10,000.
_FAR_FROM_ZERO = 2.0**12
_MEDIAN_SAMPLE = 1 << 14  # elements


def count_by_octave(values: torch.Tensor) -> torch.Tensor:
    """How many of these float64 values have each binary exponent."""
    exponents = (values.contiguous().view(torch.int64) >> _MANTISSA_BITS).bitwise_and_(_EXPONENTS - 1)
    return torch.bincount(exponents.flatten(), minlength=_EXPONENTS).cpu()


def gaps(counts: torch.Tensor) -> list[float]:
    """For each gap in `count_by_octave`, a size that all the values under the gap stay below. The highest is first."""
    occupied = (counts[1:-1].nonzero().flatten() + 1).tolist()
    found, values_below = [], 0
    if occupied and counts[0] and _size(occupied[0]) >= _FAR_FROM_ZERO:
        found.append(1.0)
    for lower, upper in itertools.pairwise(occupied):
        values_below += int(counts[lower])
        empty = upper - lower - 1
        if empty >= _LEAST_OCTAVES and empty * values_below >= _LEAST_SURPRISE:
            found.append(_size(lower + 1))
    return found[::-1]


def ordinary_size(tensor: torch.Tensor) -> float:
    """The median size of the values of a real tensor's lowest scale."""
    if not tensor.numel():
        return 0.0
    counts = torch.stack([count_by_octave(tensor[block].double()) for block in blocks_of(tensor)]).sum(0)
    values = tensor.flatten()
    if found := gaps(counts):
        values = values[values.abs() < found[-1]]
    # An odd step does not keep to one column of a tensor whose width is a power of two.
    sample = values[:: len(values) // _MEDIAN_SAMPLE | 1].double()
    return sample.abs().nan_to_num_(0.0, 0.0, 0.0).median().item()


def _size(exponent: int) -> float:
    return math.ldexp(1.0, exponent - _EXPONENT_OF_ONE)
