"""Tells rounding to half precision from a small fault, by what rounding cannot do."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from workbench.numerics.floor import Floor, error_of
from workbench.numerics.metrics import ratio_of, rms

HALF = (torch.float16, torch.bfloat16)

# A share of 1% is steady in a sample of this size.
_SAMPLE = 1 << 18
# Rounding to nearest would give the value nearer to zero in all of these with a chance of 1 in 4 billion.
_FEWEST_FOR_DIRECTION = 32
# An fp32 sum that cancels is off by more than an ulp of its small result, so a few elements fit no way of rounding.
_NEARLY_ALL = 0.95
# The RMS of n errors strays by about 0.7/√n of itself, so this allows four standard deviations.
_CHANCE = 3.0
# Inputs from -4 to 4 fall into bands half a unit wide, which is narrow enough for a wrong formula to keep its sign.
_BANDS, _FEWEST_IN_A_BAND = 16, 8
# Where a function is nearly zero, it may still err by this share of the whole output's floor.
_LEAST_BAND_FLOOR = 0.1
# An error is divided by the element's size plus one of these shares of the RMS. The small ones bring out a flat tail.
_OFFSETS = (1.0, 1 / 32, 1 / 1024)


@dataclass(frozen=True)
class Contrast:
    """A measure that a script can take in one line: the RMS of error ÷ (|expected| + offset)."""

    offset: float
    observed: float
    sound: float  # that of a correctly rounded output

    @property
    def ratio(self) -> float:
        return ratio_of(self.observed, self.sound)


def contrast(output: torch.Tensor, sound: torch.Tensor, expected: torch.Tensor) -> Contrast:
    """The measure by which `output` stands out most from a `sound` one."""
    usable = expected.isfinite() & sound.isfinite()
    output, sound, expected = (tensor[usable].double() for tensor in (output, sound, expected))
    found = []
    for share in _OFFSETS:
        offset = float(f"{share * (rms(expected) or 1.0):.2g}")
        sizes = (rms((tensor - expected) / (expected.abs() + offset)) for tensor in (output, sound))
        found.append(Contrast(offset, *(size if math.isfinite(size) else 1.0 for size in sizes)))
    return max(found, key=lambda each: each.ratio)


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """Evenly spaced elements, in float64. An odd step does not keep to one column."""
    return tensor.flatten()[:: max(1, tensor.numel() // _SAMPLE) | 1].double()


def nearest(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return values.to(dtype).double()


def ulp(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The gap between the two numbers of `dtype` that each value lies between."""
    info = torch.finfo(dtype)
    return values.double().abs().clamp_min(info.tiny).log2().floor().exp2() * info.eps


def misrounded_share(output: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype) -> float:
    """The share of the elements that are not the nearest number to the exact one."""
    got, want = _finite_samples(output, exact, dtype)
    # Values that need no rounding, such as a ReLU's zeros, must not dilute the share.
    return int((got != nearest(want, dtype)).sum()) / max(1, int((want != 0).sum()))


def excess_over_one_rounding(output: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype) -> float:
    """The RMS error as a multiple of that of one correct rounding."""
    got, want = _finite_samples(output, exact, dtype)
    ours = rms(got - want)
    least = rms(nearest(want, dtype) - want)
    return ratio_of(ours, least, both_zero=1.0)


def rounds_towards_zero(output: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether it has the very bits of the exact result with its last digits cut off."""
    got, want = _finite_samples(output, exact, dtype)
    step = ulp(want, dtype)
    cut_off = (want / step).trunc() * step
    telling = cut_off != nearest(want, dtype)
    fits = got == cut_off
    if len(want[telling].unique()) < _FEWEST_FOR_DIRECTION:
        return False
    return min(fits[telling].double().mean().item(), fits.double().mean().item()) >= _NEARLY_ALL


def rms_ratio(output: torch.Tensor, floor: Floor) -> float:
    """The RMS error ÷ the floor's, less what chance can add. Over many elements it is far steadier than the worst."""
    weights = floor.part().spread.square()
    if not weights.any():
        return 0.0
    # A few large elements, or copies of one value, count as few.
    independent = min((weights.sum().square() / weights.square().sum()).item(), len(sample(floor.expected).unique()))
    return rms(error_of(output, floor)) / floor.noise / (1 + _CHANCE / math.sqrt(independent))


def drift_with_input(given: torch.Tensor, output: torch.Tensor, floor: Floor) -> tuple[float, float]:
    """For a function of one argument: its largest mean error over neighbouring inputs ÷ their floor, and that input.

    Rounding errs up and down from one input to the next. A wrong constant or formula errs the same way for all of them.
    """
    inputs = sample(given)
    error = sample(error_of(output, floor))
    spread = sample(floor.part().spread)
    # An engine may flush a subnormal result to zero.
    normal = sample(floor.expected).abs() >= torch.finfo(floor.dtype).tiny
    usable = inputs.isfinite() & sample(floor.judged).bool() & normal
    inputs = inputs[usable]
    error = error[usable]
    spread = spread[usable]
    if not len(inputs) or inputs.min() == inputs.max():
        return 0.0, 0.0
    bands = ((inputs - inputs.min()) / (inputs.max() - inputs.min()) * _BANDS).long().clamp_max(_BANDS - 1)
    least = _LEAST_BAND_FLOOR * floor.noise
    drifts = [
        (abs(error[inside].mean().item()) / max(rms(spread[inside]), least), inputs[inside].mean().item())
        for inside in (bands == band for band in range(_BANDS))
        if len(inputs[inside].unique()) >= _FEWEST_IN_A_BAND
    ]
    return max(drifts, default=(0.0, 0.0))


def _finite_samples(output: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    got = nearest(sample(output), dtype)
    want = sample(exact)
    finite = nearest(want, dtype).isfinite()
    return got[finite], want[finite]
