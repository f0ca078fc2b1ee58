"""Cuts a tensor of any dtype and shape down to a line, a plane or an image that can be drawn."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from matplotlib import colormaps

from workbench.plots.canvas import LARGEST
from workbench.results.errors import InputError

if TYPE_CHECKING:
    import torch

# Each map runs from dark to light, and shows NaN and infinities in a colour that it does not hold.
VALUE_COLOURS = colormaps["cividis"].with_extremes(bad="#ff2fd0")
ERROR_COLOURS = colormaps["inferno"].with_extremes(bad="#2fe6ff")
Index = tuple[int | slice, ...]


@dataclass(frozen=True)
class Pair:
    """An output and its reference as real numbers. Complex ones become their magnitudes."""

    output: np.ndarray
    reference: np.ndarray | None  # None without one of the same shape
    error: np.ndarray | None  # absolute; infinite where a NaN or infinity is on one side only

    @classmethod
    def of(cls, reference: torch.Tensor | None, output: torch.Tensor) -> Pair:
        got = _array(output)
        if reference is None or reference.shape != output.shape:
            return cls(_real(got), None, None)
        wanted = _array(reference)
        with np.errstate(all="ignore"):
            error = np.abs(got - wanted).clip(max=LARGEST)
        agree = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        error = np.where(agree, 0.0, np.where(np.isfinite(got) & np.isfinite(wanted), error, np.inf))
        return cls(_real(got), _real(wanted), error)

    def __getitem__(self, index: Index) -> Pair:
        if self.reference is None or self.error is None:
            return Pair(self.output[index], None, None)
        return Pair(self.output[index], self.reference[index], self.error[index])


def named_axes(shape: Sequence[int]) -> dict[str, int]:
    """Which axis is the channel and which the token, by torch's habits: NCHW, or tokens before channels."""
    if len(shape) >= 4:
        return {"channel": 1}
    return {"token": len(shape) - 2, "channel": len(shape) - 1} if len(shape) >= 2 else {}


def is_image(shape: Sequence[int], image_range: tuple[float, float] | None) -> bool:
    sound = image_range is not None and -LARGEST < image_range[0] < image_range[1] < LARGEST
    return sound and len(shape) == 4 and shape[1] == 3


def choose_slice(pair: Pair, *, image: bool = False, **chosen: int | None) -> Index:
    """An index that leaves at most two axes (three of an image): the chosen slice, through its worst element."""
    shape = pair.output.shape
    index: list[int | slice] = [slice(None)] * len(shape)
    for name, position in chosen.items():
        if position is None:
            continue
        axis = named_axes(shape).get(name)
        if axis is None:
            raise InputError(f"A tensor of shape {list(shape)} has no {name} axis. Leave {name} out.")
        if not 0 <= position < shape[axis]:
            raise InputError(f"{name}={position} is outside shape {list(shape)}. Pass 0 to {shape[axis] - 1}.")
        index[axis] = position
    free = [axis for axis, part in enumerate(index) if isinstance(part, slice)]
    part = pair[tuple(index)]
    interest = ~np.isfinite(part.output) if part.error is None else part.error
    peak = dict(zip(free, np.unravel_index(np.argmax(interest), np.shape(interest)), strict=True))
    visible = free[-3:] if image else ([axis for axis in free if shape[axis] > 1] or free)[-2:]
    return tuple(int(peak[axis]) if axis in free and axis not in visible else part for axis, part in enumerate(index))


def index_text(index: Index) -> str:
    return f"[{', '.join(':' if isinstance(part, slice) else str(part) for part in index)}]"


def shrink(plane: np.ndarray, rows: int, columns: int, *, peaks: bool = False) -> np.ndarray:
    """At most rows × columns of the last two axes. A block's NaN survives, and with `peaks` so does its largest."""
    for axis, limit in ((-2, rows), (-1, columns)):
        starts = np.arange(0, plane.shape[axis], -(-plane.shape[axis] // limit))
        with np.errstate(invalid="ignore"):
            largest = np.maximum.reduceat(plane, starts, axis=axis)
        plane = largest if peaks else np.where(np.isnan(largest), np.nan, plane.take(starts, axis=axis))
    return plane


def rgb(image: np.ndarray, image_range: tuple[float, float]) -> np.ndarray:
    """A CHW image as HWC bytes."""
    low, high = image_range
    pixels = np.moveaxis(np.nan_to_num(image).clip(low, high) - low, 0, -1) / (high - low)
    pixels[~np.isfinite(image).all(axis=0)] = VALUE_COLOURS.get_bad()[:3]
    return (pixels * 255).round().astype(np.uint8)


def finite_range(values: np.ndarray) -> tuple[float, float]:
    """The smallest and largest finite value, moved apart if they are too close to make a scale of."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if high - low > 1e-9 * max(abs(low), abs(high), 1e-200):
        return low, high
    room = abs(high) / 2 if abs(high) > 1e-200 else 1.0
    return low - room, high + room


def largest_finite(values: np.ndarray) -> float:
    return float(np.max(values, where=np.isfinite(values), initial=0.0))


def _array(tensor: torch.Tensor) -> np.ndarray:
    import torch

    # NumPy has no bfloat16, so the cast comes first.
    return np.atleast_1d(tensor.to(torch.complex128 if tensor.is_complex() else torch.float64).numpy(force=True))


def _real(values: np.ndarray) -> np.ndarray:
    values = np.abs(values) if np.iscomplexobj(values) else values
    return np.where(np.isfinite(values), values.clip(-LARGEST, LARGEST), np.nan)
