"""The noise floor: how far a computation moves on an engine whose only error is rounding."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch

from workbench.numerics import gpu
from workbench.numerics.blocks import HUGE, Block, blocks_of
from workbench.numerics.formats import is_inexact, is_narrow, roundoff
from workbench.numerics.layout import as_real
from workbench.numerics.scales import count_by_octave, gaps

# Up to this multiple of the floor, an output is near it. Sound engines measure 0.4 to 1.3 on real models.
NEAR = 2.5
# Sound fp32 kernels reach 20 times the floor (an LSTM on an H100), and real bugs began at 145. See `Floor.far`.
_FAR, _NARROW_FAR = 100.0, 8.0
# Even with few elements to go by, the worst one is allowed twice the RMS.
_LEAST_PEAK = 2
# Rounding to nearest errs by about half of the largest rounding, RMS.
_TYPICAL_ROUNDING = 0.5
_FLOAT16_TINY = torch.finfo(torch.float16).tiny
# Rounding in earlier operators can push a value of up to this many times the smallest normal number under it.
_NEARLY_SUBNORMAL = 2
# In fp16, phones compute functions such as softmax to an absolute accuracy, so values under this have no scale apart.
_LEAST_SCALE_IN_FLOAT16 = 1 / 64
# An element's worst error in up to eight trials is under this many times its RMS error.
_WORST_OF_TRIALS = 3
# The median of this many elements is steady to a fraction of a percent.
_MEDIAN_SAMPLE = 1 << 16


@dataclass(frozen=True)
class Part:
    """A block of a floor, with zeros where there is nothing to judge."""

    expected: torch.Tensor
    spread: torch.Tensor
    judged: torch.Tensor | None  # None when all of it is


@dataclass(frozen=True)
class _Sizes:
    count: int  # of judged elements
    signal: float
    spread: float
    largest: float
    largest_spread: float
    gaps: list[float]  # between the scales of the judged elements
    medians: tuple[float, float] | None  # of the spread and the size of elements that are not zero


@dataclass(frozen=True, eq=False)
class Floor:
    expected: torch.Tensor  # float64, or exact integers; a complex tensor has a last dimension of 2
    spread: torch.Tensor  # each element's RMS error over the trials; infinite where rounding decides if it is finite
    worst: float  # the largest error of any element in any trial
    dtype: torch.dtype  # what the engine claims to compute in
    quantized: bool = False  # The model rounds its activations to integers, which is what sets this floor.
    how: str = ""  # `expected` was computed, if not by plain float64 on the CPU
    below: float = math.inf  # Only elements that are smaller than this are judged. See `scales`.

    @classmethod
    def from_trials(cls, expected: torch.Tensor, trials: Iterable[torch.Tensor], dtype: torch.dtype) -> Floor:
        expected = as_real(expected).contiguous()
        squares = torch.zeros_like(expected, dtype=torch.float64)
        worst = 0.0
        count = 0
        for trial in map(as_real, trials):
            if trial.shape != expected.shape or not trial.numel():
                continue
            for block in blocks_of(expected):
                got = trial[block].to(expected.device)
                want = expected[block]
                error = signed_error(got, want).abs_().nan_to_num_(0.0, 0.0, 0.0)
                worst = max(worst, error.max().item())
                squares[block] += error.square_().masked_fill_(got.double().isfinite() != want.isfinite(), math.inf)
            count += 1
        return cls(expected, squares.div_(max(1, count)).sqrt_(), worst, dtype)

    def compact(self) -> Floor:
        """A huge floor in half the memory. Its expected values stay in float64 unless the engine's are far coarser."""
        if self.expected.numel() <= HUGE or not is_inexact(self.dtype) or self.dtype.itemsize > 4:
            return self
        expected = self.expected.float() if is_narrow(self.dtype) else self.expected
        return dataclasses.replace(self, expected=expected, spread=self.spread.float())

    def to(self, device: torch.device | str) -> Floor:
        if self.expected.device == torch.device(device):
            return self
        return dataclasses.replace(self, expected=self.expected.to(device), spread=self.spread.to(device))

    def beside(self, output: torch.Tensor) -> tuple[torch.Tensor, Floor]:
        """The output and this floor, both on the device that will compare them soonest."""
        device = output.device if output.is_cuda else gpu.device_for(output.numel()) or output.device
        return output.to(device), self.to(device)

    @property
    def far(self) -> float:
        """The multiple from which no accumulation of sound arithmetic explains an error.

        Sound fp32 engines differ widely in how they approximate functions. In half precision or in integers the
        storage's rounding swamps that, and every engine sits at the floor.
        """
        return _NARROW_FAR if is_narrow(self.dtype) or self.quantized else _FAR

    @property
    def judged(self) -> torch.Tensor:
        """Where the value is finite whichever way the rounding falls."""
        judged = self.expected.isfinite() & self.spread.isfinite()
        if math.isfinite(self.below):
            judged &= self.expected.abs() < self.below
        return judged

    @property
    def scales(self) -> tuple[Floor, ...]:
        """This floor, and then one for the elements under each gap in their sizes, such as the scores under a mask."""
        return (self, *self._lower_scales)

    @property
    def judged_count(self) -> int:
        return self._sizes.count

    @property
    def signal(self) -> float:
        return self._sizes.signal

    @property
    def noise(self) -> float:
        """The floor's RMS, and at least the rounding of the output itself."""
        return max(self._sizes.spread, roundoff(self.dtype) * self.signal * _TYPICAL_ROUNDING, self._smallest_spacing)

    @property
    def peak(self) -> float:
        """The floor of the worst element, and at least the rounding of the largest."""
        worst = self.worst
        if math.isfinite(self.below):  # The worst error of all may be that of a larger element.
            worst = min(worst, _WORST_OF_TRIALS * self._sizes.largest_spread)
        return max(worst, _LEAST_PEAK * self.noise, roundoff(self.dtype) * self._sizes.largest)

    @property
    def relative(self) -> float:
        return self.noise / self.signal if self.signal else 0.0

    @property
    def typical(self) -> float:
        """The floor of an ordinary element, which a few ill-conditioned ones cannot raise."""
        if self._sizes.medians is None:
            return self.noise
        spread, size = self._sizes.medians
        return max(spread, roundoff(self.dtype) * size, self._smallest_spacing)

    def part(self, block: Block = ()) -> Part:
        expected = self.expected[block].double()
        spread = self.spread[block].double()
        if math.isinf(self.below) and math.isfinite(expected.sum().item() + spread.sum().item()):
            return Part(expected, spread, None)
        judged = (expected.abs() < self.below) & spread.isfinite()
        return Part(expected.masked_fill(~judged, 0.0), spread.masked_fill(~judged, 0.0), judged)

    def allowance(self, part: Part | None = None) -> torch.Tensor:
        """Each element's own floor. That rests on few trials, so the typical floor of its scale is added."""
        part = part or self.part()
        allowed = self.own_floor(part)
        typical: torch.Tensor | float = self.typical
        for lower in self._lower_scales:
            typical = torch.where(part.expected.abs() < lower.below, allowed.new_tensor(lower.typical), typical)
        allowed += typical
        # XNNPACK's softmax, for one, flushes fp16's subnormal numbers. Beside large values that is less than rounding.
        if self.dtype == torch.float16 and self.peak >= _FLOAT16_TINY:
            allowed += (part.expected.abs() < _NEARLY_SUBNORMAL * _FLOAT16_TINY) * _FLOAT16_TINY
        return allowed

    def own_floor(self, part: Part) -> torch.Tensor:
        """Each element's error in the trials, and at least its own rounding."""
        own_rounding = part.expected.abs().mul_(roundoff(self.dtype) * _TYPICAL_ROUNDING)
        return torch.maximum(part.spread, own_rounding, out=own_rounding)

    @cached_property
    def _lower_scales(self) -> tuple[Floor, ...]:
        if not is_inexact(self.dtype) or math.isfinite(self.below):
            return ()
        least = _LEAST_SCALE_IN_FLOAT16 if self.dtype == torch.float16 else self._smallest_spacing
        return tuple(dataclasses.replace(self, below=gap) for gap in self._sizes.gaps if gap >= least)

    @cached_property
    def _sizes(self) -> _Sizes:
        if not self.expected.is_cuda and (device := gpu.device_for(self.expected.numel())):
            return self.to(device)._sizes
        count = 0
        signal = noise = largest = largest_spread = 0.0
        octaves = count_by_octave(torch.empty(0, dtype=torch.float64))
        # An odd step does not keep to one column of a tensor whose width is a power of two.
        step = max(1, self.expected.numel() // _MEDIAN_SAMPLE) | 1
        blocks = list(blocks_of(self.expected)) if self.expected.numel() else []
        # Small tensors kept from each block would lie between the freed blocks, and keep malloc from using those again.
        sample = self.spread.new_empty(2, self.expected.numel() // step + len(blocks), dtype=torch.float64)
        sampled = 0
        for part in map(self.part, blocks):
            size = part.expected.abs().flatten()
            spread = part.spread.flatten()
            count += len(size) if part.judged is None else int(part.judged.sum())
            signal += size.dot(size).item()
            noise += spread.dot(spread).item()
            largest = max(largest, size.max().item())
            largest_spread = max(largest_spread, spread.max().item())
            octaves += count_by_octave(size if part.judged is None else size[part.judged.flatten()])
            live = slice(None) if size.min() > 0 else size > 0
            taken = torch.stack([spread[live][::step], size[live][::step]])
            sample[:, sampled : sampled + taken.shape[1]] = taken
            sampled += taken.shape[1]
        medians = (sample[0, :sampled].median().item(), sample[1, :sampled].median().item()) if sampled else None
        signal, noise = (math.sqrt(squares / max(1, count)) for squares in (signal, noise))
        return _Sizes(count, signal, noise, largest, largest_spread, gaps(octaves), medians)

    @property
    def _smallest_spacing(self) -> float:
        if not is_inexact(self.dtype):
            return 0.0
        info = torch.finfo(self.dtype)
        # Engines may flush subnormal numbers to zero, except fp16's, which are ordinary activations.
        return info.tiny * info.eps if self.dtype == torch.float16 else info.tiny


def signed_error(output: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    if expected.dtype == output.dtype == torch.int64:  # float64 cannot hold every int64
        return (output - expected).double()
    return output.to(torch.float64, copy=True).sub_(expected.double())


def error_of(output: torch.Tensor, floor: Floor) -> torch.Tensor:
    """The signed error, and 0 where there is nothing to judge."""
    return signed_error(as_real(output), floor.expected).masked_fill_(~floor.judged, 0.0)
