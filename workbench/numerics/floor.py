"""Judges an output by its noise floor: how far the same computation moves on an engine whose only error is rounding."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from workbench.numerics.formats import is_inexact, is_narrow, roundoff
from workbench.numerics.layout import as_real
from workbench.numerics.metrics import rms
from workbench.results.records import Status

NEAR = 2.5  # up to this multiple of the floor, an output is healthy without further checks
_SMALLEST_SLICE = 16  # the RMS of fewer elements is mostly chance


@dataclass(frozen=True, eq=False)
class Floor:
    expected: torch.Tensor  # float64, or exact integers; a complex tensor has a last dimension of 2
    spread: torch.Tensor  # each element's RMS error over the trials; infinite where rounding decides if it is finite
    worst: float  # the largest error of any element in any trial
    dtype: torch.dtype  # what the engine claims to compute in

    @classmethod
    def from_trials(cls, expected: torch.Tensor, trials: Iterable[torch.Tensor], dtype: torch.dtype) -> Floor:
        expected = as_real(expected).contiguous()
        squares, worst, count = torch.zeros(expected.shape, dtype=torch.float64), 0.0, 0
        for trial in map(as_real, trials):
            if trial.shape != expected.shape or not trial.numel():
                continue
            error = _difference(trial, expected).abs_().nan_to_num_(0.0, 0.0, 0.0)
            worst = max(worst, error.max().item())
            squares += error.square_().masked_fill_(trial.double().isfinite() != expected.isfinite(), math.inf)
            count += 1
        return cls(expected, (squares / max(1, count)).sqrt(), worst, dtype)

    @property
    def far(self) -> float:
        """The multiple from which no accumulation of sound arithmetic explains an error.

        Sound fp32 engines differ widely in how they approximate functions. In half precision the storage's rounding
        swamps that, and every engine sits at the floor.
        """
        return 8.0 if is_narrow(self.dtype) else 100.0

    @cached_property
    def judged(self) -> torch.Tensor:
        """Where the value is finite whichever way the rounding falls."""
        return self.expected.isfinite() & self.spread.isfinite()

    @cached_property
    def signal(self) -> float:
        return rms(self.expected[self.judged])

    @cached_property
    def noise(self) -> float:
        """The floor's RMS, and at least the rounding of the output itself."""
        return max(rms(self.spread[self.judged]), roundoff(self.dtype) * self.signal / 2, self._smallest_step)

    @property
    def relative(self) -> float:
        return self.noise / self.signal if self.signal else 0.0

    @cached_property
    def typical(self) -> float:
        """The floor of an ordinary element, which a few ill-conditioned ones cannot raise."""
        live = self.judged & (self.expected != 0)
        if not live.any():
            return self.noise
        step = max(1, live.numel() >> 16) | 1
        spread, size = self.spread[live][::step], self.expected[live][::step].abs().double()
        return max(spread.median().item(), roundoff(self.dtype) * size.median().item(), self._smallest_step)

    @cached_property
    def allowance(self) -> torch.Tensor:
        """Each element's own floor."""
        own_rounding = self.expected.double().abs() * (roundoff(self.dtype) / 2)
        return torch.maximum(self.spread, own_rounding).masked_fill_(~self.judged, 0.0) + self.typical

    @property
    def _smallest_step(self) -> float:
        if not is_inexact(self.dtype):
            return 0.0
        info = torch.finfo(self.dtype)
        # Engines may flush subnormal numbers to zero, except fp16's, which are ordinary activations.
        return info.tiny * info.eps if self.dtype == torch.float16 else info.tiny


@dataclass(frozen=True)
class Assessment:
    status: Status
    ratio: float  # the highest of the RMS error, the worst element and the worst slice, each ÷ the floor's
    detail: str = ""
    overflowed: bool = False  # it is not finite where an ideal engine of its dtype is not either


def assess(output: torch.Tensor, floor: Floor) -> Assessment:
    output, expected = as_real(output), floor.expected
    if output.shape != expected.shape:
        return Assessment("wrong", math.inf, f"its shape is {list(output.shape)}, not {list(expected.shape)}")
    if output.numel() == 0:
        return Assessment("ok", 0.0)
    if not is_inexact(floor.dtype):
        return _assess_integers(output, floor)

    output = output.double()
    finite = output.isfinite()
    if spoiled := int((floor.judged & ~finite).sum()):
        detail = f"{spoiled:,} of {output.numel():,} values are NaN or infinite where the reference is finite"
        return Assessment("non-finite", math.inf, detail)
    certain = floor.spread.isfinite()
    if lost := int((certain & ~expected.isfinite() & (finite | (output.isinf() & (output == -expected)))).sum()):
        return Assessment("wrong", math.inf, f"{lost:,} values differ where the reference is NaN or infinite")

    error = error_of(output, floor)
    rms_ratio, worst_ratio, *local = _ratios(error.abs(), floor)
    ratio = max(rms_ratio, worst_ratio)
    # One row's floor rests on a few trials, and can be far too low. By itself it raises suspicion, and proves nothing.
    ratio = max(ratio, min(max(local), math.inf if ratio >= floor.far / 2 else 0.95 * floor.far))
    overflowed = bool((~certain & ~finite & expected.isfinite()).any())
    if ratio <= NEAR:
        return Assessment("ok", ratio, overflowed=overflowed)
    if zeros := _dead_region(output, error, floor):
        return Assessment("all-zero", ratio, zeros)
    return Assessment("wrong" if ratio >= floor.far else "elevated", ratio, overflowed=overflowed)


def error_of(output: torch.Tensor, floor: Floor) -> torch.Tensor:
    """The signed error, and 0 where there is nothing to judge."""
    return _difference(as_real(output), floor.expected).masked_fill_(~floor.judged, 0.0)


def clearly_wrong(error: torch.Tensor, floor: Floor) -> torch.Tensor:
    return ~(error.abs() <= 4 * floor.allowance)


def _difference(output: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    if expected.dtype == output.dtype == torch.int64:  # float64 cannot hold every int64
        return (output - expected).double()
    return output.double() - expected.double()


def _ratios(error: torch.Tensor, floor: Floor) -> Iterator[float]:
    yield rms(error[floor.judged]) / floor.noise
    largest = floor.expected.masked_fill(~floor.judged, 0).abs().max().item()
    yield error.max().item() / max(floor.worst, 2 * floor.noise, roundoff(floor.dtype) * largest)
    # A few trials tell little about one element's spread, hence the wide margin.
    yield (error / floor.allowance).max().item() / 16
    squares, allowed = error.square(), floor.allowance.square()
    for dims in _slicings(error.shape):
        yield (squares.sum(dims) / allowed.sum(dims)).nan_to_num(0.0).max().sqrt().item()


def _slicings(shape: torch.Size) -> set[tuple[int, ...]]:
    """The dimensions to sum over, for the error of each index of each axis, and of each row."""
    every = range(len(shape))
    choices = {tuple(d for d in every if d != keep) for keep in every} | {tuple(every[-1:])}
    return {dims for dims in choices if math.prod(shape[d] for d in dims) >= _SMALLEST_SLICE}


def _dead_region(output: torch.Tensor, error: torch.Tensor, floor: Floor) -> str:
    zero, wrong = output == 0, clearly_wrong(error, floor)
    dead = zero & wrong
    count = int(dead.sum())
    if count and zero.all():
        return "every value is zero"
    # A wrong input to a ReLU scatters zeros too, but among other errors and never over a whole slice.
    only_zeros = count >= max(4, 0.9 * int(wrong.sum()))
    whole_slice = any((zero.all(d) & (dead.float().mean(d) > 0.9)).any() for d in _slicings(output.shape))
    if not (only_zeros or whole_slice):
        return ""
    return f"{count:,} of {output.numel():,} values are zero where the reference is not, within {extent(dead)}"


def extent(mask: torch.Tensor) -> str:
    """The smallest box around the true elements, as an index: "[0, 32:64, :]"."""
    parts = []
    for dim, size in enumerate(mask.shape):
        hit = mask.movedim(dim, 0).reshape(size, -1).any(1).nonzero().flatten()
        first, end = int(hit[0]), int(hit[-1]) + 1
        parts.append(":" if end - first == size else str(first) if end - first == 1 else f"{first}:{end}")
    return f"[{', '.join(parts)}]"


def _assess_integers(output: torch.Tensor, floor: Floor) -> Assessment:
    error = _difference(output, floor.expected).abs()
    differing = int((~(error <= torch.where(floor.spread > 0, floor.worst, 0.0))).sum())
    if not differing:
        return Assessment("ok", float(error.any()))
    detail = f"{differing:,} of {output.numel():,} values differ from the reference's"
    if output.numel() >= _SMALLEST_SLICE and not output.any() and differing > output.numel() / 4:
        return Assessment("all-zero", math.inf, "every value is zero")
    return Assessment("wrong", math.inf, detail)
