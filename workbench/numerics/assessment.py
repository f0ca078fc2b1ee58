"""Judges an output by its noise floor, in one pass over its blocks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from workbench.numerics import gpu
from workbench.numerics.blocks import Block, blocks_of
from workbench.numerics.floor import NEAR, Floor, signed_error
from workbench.numerics.formats import is_inexact, is_narrow
from workbench.numerics.layout import as_real
from workbench.numerics.metrics import Difference, difference
from workbench.results.records import Status

MASK = -1e8  # A value from here down is a mask, which is meant to saturate in a narrow format.
WITHOUT_LARGER_VALUES = "measured without some far larger values"

# The RMS of fewer elements than this is mostly chance.
_SMALLEST_SLICE = 16
# A few trials tell little about one element's own floor, so its error is divided by this wide margin.
_ELEMENT_MARGIN = 16
# A row or channel far smaller than the rest is judged at its own scale, with this margin over its own floor.
_SLICE_MARGIN = 64
# A row or element counts in full only once the whole output is this share of the way to the far limit.
_SUPPORTED = 0.5
# Until then it is held just under that limit.
_JUST_UNDER = 0.95
# An element is clearly wrong at this multiple of its floor: Gaussian noise gets there once in 16,000.
_CLEARLY = 4
# Zeros are the fault itself when they are nearly all of the wrong elements, or of a slice, and more than a stray few.
_NEARLY_ALL, _FEWEST_ZEROS = 0.9, 4
# Integers that are all zero are a dead output when more than this share of them should not be.
_DEAD_INTEGERS = 0.25


@dataclass(frozen=True)
class Assessment:
    status: Status
    ratio: float  # the highest of the RMS error, the worst element and the worst slice, each ÷ the floor's
    detail: str = ""
    overflowed: bool = False  # it is not finite where an ideal engine of its dtype is not either
    below: float = math.inf  # If it is off at one of its lower scales, the size that those elements stay under.


def assess(output: torch.Tensor, floor: Floor) -> Assessment:
    output = as_real(output)
    expected = floor.expected
    if output.shape != expected.shape:
        return Assessment("wrong", math.inf, f"its shape is {list(output.shape)}, not {list(expected.shape)}")
    if output.numel() == 0:
        return Assessment("ok", 0.0)
    output, floor = floor.beside(output)
    if not is_inexact(floor.dtype):
        return _assess_integers(output, floor)

    worst = _assess_one_scale(output, floor)
    for lower in floor.scales[1:]:
        found = _assess_one_scale(output, lower)
        if found.status != "ok" and found.ratio > worst.ratio:
            detail = found.detail or WITHOUT_LARGER_VALUES
            worst = dataclasses.replace(found, detail=detail, overflowed=worst.overflowed, below=lower.below)
    return worst


def _assess_one_scale(output: torch.Tensor, floor: Floor) -> Assessment:
    errors = _Errors(output, floor)
    if errors.spoiled:
        detail = f"{errors.spoiled:,} of {output.numel():,} values are NaN or infinite where the reference is finite"
        return Assessment("non-finite", math.inf, detail)
    if errors.lost:
        return Assessment("wrong", math.inf, f"{errors.lost:,} values differ where the reference is NaN or infinite")

    ratio = max(math.sqrt(errors.squares / max(1, floor.judged_count)) / floor.noise, errors.worst / floor.peak)
    # One row's floor rests on a few trials, and can be far too low. By itself it raises suspicion, and proves nothing.
    ceiling = math.inf if ratio >= _SUPPORTED * floor.far else _JUST_UNDER * floor.far
    ratio = max(ratio, min(max(errors.local_ratios()), ceiling))
    if ratio <= NEAR:
        return Assessment("ok", ratio, overflowed=errors.overflowed)
    if zeros := _dead_region(output, floor):
        return Assessment("all-zero", ratio, zeros)
    return Assessment("wrong" if ratio >= floor.far else "elevated", ratio, overflowed=errors.overflowed)


def difference_at_scale(output: torch.Tensor, floor: Floor, below: float, peak: float | None = None) -> Difference:
    """The figures of the elements under an assessment's `below`. `peak` is PSNR's."""
    if math.isinf(below):
        return difference(output, floor.expected, peak)
    chosen = floor.expected.abs() < below
    return difference(as_real(output)[chosen.to(output.device)], floor.expected[chosen], peak)


def disagreement(output: torch.Tensor, other: torch.Tensor) -> tuple[float, float]:
    """The RMS and the largest gap between two runs; infinite if they differ in shape, or in where they are finite."""
    output, other = as_real(output), as_real(other)
    if output.shape != other.shape:
        return math.inf, math.inf
    squares = worst = 0.0
    if device := gpu.device_for(output.numel()):
        output, other = output.to(device), other.to(device)
    for block in blocks_of(output):
        if not torch.equal(output[block].isfinite(), other[block].isfinite()):
            return math.inf, math.inf
        gap = signed_error(output[block], other[block]).nan_to_num_(0.0, 0.0, 0.0).abs_().flatten()
        squares += gap.dot(gap).item()
        worst = max(worst, gap.max().item())
    return math.sqrt(squares / output.numel()), worst


def clearly_wrong(output: torch.Tensor, floor: Floor, block: Block = ()) -> torch.Tensor:
    part = floor.part(block)
    wrong = ~(signed_error(output[block], floor.expected[block]).abs_() <= _CLEARLY * floor.allowance(part))
    return wrong if part.judged is None else wrong & part.judged


def bounding_box(mask: torch.Tensor) -> str:
    """The smallest box around the true elements, as an index: "[0, 32:64, :]"."""
    parts = []
    for dim, size in enumerate(mask.shape):
        hit = mask.movedim(dim, 0).reshape(size, -1).any(1).nonzero().flatten()
        first, end = int(hit[0]), int(hit[-1]) + 1
        if end - first == size:
            parts.append(":")
        elif end - first == 1:
            parts.append(str(first))
        else:
            parts.append(f"{first}:{end}")
    return f"[{', '.join(parts)}]"


class _Errors:
    """The sums that a verdict needs."""

    def __init__(self, output: torch.Tensor, floor: Floor) -> None:
        self.spoiled = self.lost = 0
        self.overflowed = False
        self.squares = self.worst = self._worst_against_its_own = 0.0
        # Half precision has each operator checked anyway, and its engines promise less for very small values.
        self._has_own_scales = not is_narrow(floor.dtype)
        # For each way to slice: the squared errors, the squared allowances, and the same at the slice's own scale.
        self._slices = {
            dims: output.new_zeros(3, *(1 if d in dims else n for d, n in enumerate(output.shape)), dtype=torch.float64)
            for dims in _slicings(output.shape)
        }
        for block in blocks_of(output):
            self._add(output[block], floor, block)

    def local_ratios(self) -> Iterator[float]:
        yield self._worst_against_its_own / _ELEMENT_MARGIN
        for squares, allowed, at_own_scale in self._slices.values():
            if self._has_own_scales:
                allowed = torch.minimum(allowed, at_own_scale)
            yield (squares / allowed).nan_to_num_(0.0).max().sqrt().item()

    def _add(self, output: torch.Tensor, floor: Floor, block: Block) -> None:
        part = floor.part(block)
        error = signed_error(output, part.expected).abs_()
        if part.judged is not None:
            self._count_unjudged(output.double(), floor.expected[block], floor.spread[block].isfinite())
            error.masked_fill_(~part.judged, 0.0)
        worst = error.max().item()
        if not math.isfinite(worst):
            self.spoiled += int((~error.isfinite()).sum())
        allowance = floor.allowance(part)
        self.worst = max(self.worst, worst)
        self._worst_against_its_own = max(self._worst_against_its_own, (error / allowance).max().item())
        self.squares += error.square_().sum().item()
        # An element that is exactly zero, or too small for its dtype, tells nothing of its slice's scale.
        own = floor.own_floor(part).mul_(_SLICE_MARGIN)
        own = torch.where(own > torch.finfo(floor.dtype).tiny, own, allowance).square_()
        allowance.square_()
        for dims, sums in self._slices.items():
            place = tuple(slice(None) if dim in dims else index for dim, index in enumerate(block))
            for total, squares in zip(sums, (error, allowance, own), strict=True):
                total[place].add_(squares.sum(dims, keepdim=True))

    def _count_unjudged(self, output: torch.Tensor, expected: torch.Tensor, certain: torch.Tensor) -> None:
        finite = output.isfinite()
        self.lost += int((certain & ~expected.isfinite() & (finite | (output.isinf() & (output == -expected)))).sum())
        self.overflowed |= bool((~certain & ~finite & expected.isfinite() & (expected > MASK)).any())


def _slicings(shape: torch.Size) -> set[tuple[int, ...]]:
    """The dimensions to sum over, for the error of each index of each axis, and of each row."""
    every = range(len(shape))
    choices = {tuple(d for d in every if d != keep) for keep in every} | {tuple(every[-1:])}
    return {dims for dims in choices if math.prod(shape[d] for d in dims) >= _SMALLEST_SLICE}


def _dead_region(output: torch.Tensor, floor: Floor) -> str:
    if torch.count_nonzero(output) == output.numel():
        return ""
    dead, wrong = output == 0, 0
    for block in blocks_of(output):
        mask = clearly_wrong(output, floor, block)
        wrong += int(mask.sum())
        dead[block] &= mask
    zeros = int(torch.count_nonzero(dead))
    if not zeros or not output.any():
        return "every value is zero" if zeros else ""
    # A wrong input to a ReLU scatters zeros too, but among other errors and never over a whole slice.
    only_zeros = zeros >= max(_FEWEST_ZEROS, _NEARLY_ALL * wrong)
    whole_slices = (~output.any(d) & (dead.float().mean(d) > _NEARLY_ALL) for d in _slicings(output.shape))
    if not (only_zeros or any(slices.any() for slices in whole_slices)):
        return ""
    return f"{zeros:,} of {output.numel():,} values are zero where the reference is not, within {bounding_box(dead)}"


def _assess_integers(output: torch.Tensor, floor: Floor) -> Assessment:
    differing, moved = 0, False
    for block in blocks_of(output):
        error = signed_error(output[block], floor.expected[block]).abs_()
        differing += int((~(error <= torch.where(floor.spread[block] > 0, floor.worst, 0.0))).sum())
        moved |= bool(error.any())
    if not differing:
        return Assessment("ok", float(moved))
    if output.numel() >= _SMALLEST_SLICE and not output.any() and differing > _DEAD_INTEGERS * output.numel():
        return Assessment("all-zero", math.inf, "every value is zero")
    return Assessment("wrong", math.inf, f"{differing:,} of {output.numel():,} values differ from the reference's")
