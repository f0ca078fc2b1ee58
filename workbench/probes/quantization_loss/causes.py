"""Why one rounding costs the output so much. Each cause is tested by taking it away, and nothing else."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from workbench.graph.ir import named_arguments
from workbench.graph.quantized.partly_rounded import Change, Unrounded, as_the_model_does
from workbench.graph.quantized.roundings import Rounding
from workbench.probes.quantization_loss.layer_costs import CostMeter
from workbench.results.words import first_few, multiple, percent

# A cause is shown when the error without it is under this share.
_EXPLAINS = 0.5
# Outliers are at most one channel in so many, and reach this many times as far as any other.
_ONE_IN, _STANDS_OUT = 8, 3.0
_FINER = 16  # Four more bits.
_MOST_NAMED = 4  # channels
_BINS, _MOST_VALUES = 96, 1 << 18  # of the histogram, and of the values that it takes from each call


@dataclass(frozen=True)
class Cause:
    name: str  # "clipping", "an outlier channel" or "too few levels"; empty if no test showed one
    evidence: str
    histogram: dict[str, object]  # the values against the range, for a plot


def cause_of(rounding: Rounding, meter: CostMeter) -> Cause:
    """An outlier channel is tested first, since a quantizer turns it into clipping or into too few levels."""
    values = _Values()
    cost = meter.measure({rounding.site: values.note})

    def error_with(change: Change) -> float:
        return meter.measure({rounding.site: change})

    def shown(name: str, test: str, error: float) -> Cause:
        return Cause(
            name, f"{test}, the error from this falls from {percent(cost)} to {percent(error)}.", values.histogram()
        )

    if outliers := values.outliers():
        dim, channels, times = outliers
        # The control fits the range in the same way, with every channel in it.
        error, control = (error_with(_refitted(dim, some)) for some in (channels, []))
        if error < _EXPLAINS * min(cost, control):
            if len(channels) == 1:
                who = f"Channel {channels[0]} of dimension {dim} reaches"
            else:
                who = f"Channels {first_few(channels, _MOST_NAMED)} of dimension {dim} reach"
            test = f"{who} {multiple(times)} times as far as any other. With a range for the others alone"
            return shown("an outlier channel", test, error)
    unclipped, finer = error_with(_unclipped), error_with(_finer)
    if unclipped < _EXPLAINS * cost and unclipped <= finer:
        outside = f"{percent(values.outside / values.count)} of the values lie outside the range"
        return shown("clipping", f"{outside}. With the same step and no limits", unclipped)
    if finer < _EXPLAINS * cost:
        used = (
            f"Nine in ten of the values that are not zero share {values.levels_used()} of its {values.levels:,} levels"
        )
        return shown("too few levels", f"{used}. With {_FINER} times as many in the same range", finer)
    evidence = (
        f"No one cause explains its {percent(cost)}: without clipping it is {percent(unclipped)}, and with {_FINER} "
        f"times as many levels {percent(finer)}."
    )
    return Cause("", evidence, values.histogram())


class _Values:
    """What a rounding is given, over all the calls."""

    def __init__(self) -> None:
        self.count = self.outside = self.levels = 0
        self.places: list[torch.Tensor] = []  # where values lie in their range: 0 at its low end and 1 at its high end
        self.range: tuple[float, float] | None = None  # None where each channel, group or call has its own
        self.peaks: dict[int, torch.Tensor] = {}  # by dimension, the largest size of a value at each index
        self._ranges: set[tuple[float, ...]] = set()

    def note(self, tensor: Unrounded) -> torch.Tensor:
        exact = tensor.exact.nan_to_num(0.0, 0.0, 0.0)
        grid = tensor.grid()
        self.count += exact.numel()
        self.outside += int(((exact < grid.low - grid.spacing) | (exact > grid.high + grid.spacing)).sum())
        self.levels = grid.levels
        places = ((exact - grid.low) / (grid.high - grid.low))[exact != 0].nan_to_num(0.0, 0.0, 0.0)
        if len(places):  # The extremes are kept, since they are what the plot is for.
            self.places += [places[:: len(places) // _MOST_VALUES | 1], torch.stack(places.aminmax())]
        self._ranges.add(tuple(end.item() for ends in (grid.low, grid.high) for end in ends.aminmax()))
        lowest, low, high, highest = next(iter(self._ranges))
        self.range = (low, high) if len(self._ranges) == 1 and (lowest, highest) == (low, high) else None
        for dim in _channel_dims(tensor):
            peaks = exact.abs().movedim(dim, 0).flatten(1).amax(1)
            known = self.peaks.get(dim, peaks)
            self.peaks[dim] = torch.maximum(known, peaks) if known.shape == peaks.shape else peaks[:0]
        return as_the_model_does(tensor)

    def outliers(self) -> tuple[int, list[int], float] | None:
        """A dimension, its channels that stand out, and how many times as far as the rest they reach."""
        found = []
        for dim, peaks in self.peaks.items():
            sizes, order = peaks.sort(descending=True)
            sizes = sizes[: max(1, len(sizes) // _ONE_IN) + 1]
            if len(sizes) > 1 and sizes[-1] > 0:
                count = int((sizes[:-1] / sizes[1:]).argmax()) + 1
                found.append((dim, order[:count].tolist(), (sizes[0] / sizes[count]).item()))
        return max((each for each in found if each[2] >= _STANDS_OUT), key=lambda each: each[2], default=None)

    def levels_used(self) -> int:
        levels = (torch.cat(self.places).clamp(0, 1) * (self.levels - 1)).round().long()
        counts = levels.unique(return_counts=True)[1].sort(descending=True).values
        return int((counts.cumsum(0) < 0.9 * len(levels)).sum()) + 1

    def histogram(self) -> dict[str, object]:
        places = torch.cat([*self.places, torch.empty(0)]).double()
        low, high = self.range or (0.0, 1.0)
        first, last = torch.cat([places, torch.tensor([0.0, 1.0])]).aminmax()
        return {
            "counts": places.histc(_BINS, first.item(), last.item()).long().tolist(),
            "first": low + first.item() * (high - low),
            "last": low + last.item() * (high - low),
            "low": low,
            "high": high,
            "levels": self.levels,
            "one_range": self.range is not None,
        }


def _channel_dims(tensor: Unrounded) -> list[int]:
    """A weight's outputs and inputs. An activation's channels come second in a convolution, and otherwise last."""
    rank = tensor.exact.dim()
    if rank < 2:
        return []
    return [0, 1] if tensor.rounding.part == "weights" else sorted({1, rank - 1})


def _on_levels(exact: torch.Tensor, low: torch.Tensor, spacing: torch.Tensor) -> torch.Tensor:
    return (((exact - low) / spacing).round() * spacing + low).float().where(spacing > 0, exact)


def _unclipped(tensor: Unrounded) -> torch.Tensor:
    grid = tensor.grid()
    return _on_levels(tensor.exact, grid.low, grid.spacing)


def _finer(tensor: Unrounded) -> torch.Tensor:
    grid = tensor.grid()
    return _on_levels(grid.clamp(tensor.exact), grid.low, grid.spacing / _FINER)


def _refitted(dim: int, channels: Sequence[int]) -> Change:
    """Leaves these channels exact, and rounds the rest to as many levels as before, between their own extremes."""

    def change(tensor: Unrounded) -> torch.Tensor:
        exact = tensor.exact
        apart = torch.zeros(tensor.exact.shape, dtype=torch.bool)
        apart.index_fill_(dim, torch.tensor(channels, dtype=torch.long), True)
        rest = exact.masked_fill(apart | ~exact.isfinite(), 0.0)
        block = _block_of(tensor)
        low, high = (_by_block(rest, block, extreme) for extreme in (torch.amin, torch.amax))
        spacing = (high.clamp_min(0) - low.clamp_max(0)) / (tensor.grid().levels - 1)
        return exact.where(apart, _on_levels(exact, torch.zeros(()), spacing))

    return change


def _block_of(tensor: Unrounded) -> Sequence[int]:
    """The sizes of the part of the tensor that shares one scale."""
    reader = tensor.rounding.readers[0]
    shape = tensor.exact.shape
    given = named_arguments(reader)
    if "block_size" in given:
        return [size if whole % size == 0 else whole for size, whole in zip(given["block_size"], shape, strict=True)]
    if "axis" in given:
        return [1 if dim == given["axis"] % len(shape) else size for dim, size in enumerate(shape)]
    return shape if "per_tensor" in reader.site.op else [*[1] * (len(shape) - 1), given.get("group_size", shape[-1])]


def _by_block(tensor: torch.Tensor, block: Sequence[int], extreme: Callable[..., torch.Tensor]) -> torch.Tensor:
    """For each element, the extreme of its block."""
    split = tensor.reshape([n for whole, size in zip(tensor.shape, block, strict=True) for n in (whole // size, size)])
    return extreme(split, list(range(1, split.dim(), 2)), keepdim=True).expand(split.shape).reshape(tensor.shape)
