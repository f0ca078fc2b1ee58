"""Seeded random tensors to stand in for a user's, written as Python so that what is tested is what is printed."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from workbench.numerics.layout import Layout
from workbench.numerics.metrics import statistics

LIKENESS = ("plain", "same spread", "same range", "zeros", "special values")

# Positive values whose mean is under so many standard deviations are drawn uniformly: a Gaussian would go negative.
_SAFELY_POSITIVE = 4
# A mean under this share of the standard deviation is left out, to keep the script short.
_NEGLIGIBLE_MEAN = 0.25
# Plain positive values above this bound are drawn from 0.5 to 1.5, which gives nothing of the real ones away.
_LARGEST_PLAIN = 2
# Integers up to this size are sizes and indices, and larger ones may be times or identifiers.
_LEAST_ROUNDED = 10**6
# Masks hold a dtype's largest number, which two digits would round to infinity.
_LARGEST = {torch.finfo(dtype).max for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}


@dataclass(frozen=True)
class Fill:
    """`{shape}` in the expression and `{name}` in the edits are filled in later."""

    expression: str
    edits: tuple[str, ...] = ()

    def lines(self, name: str, layout: Layout) -> list[str]:
        sizes = ", ".join(map(str, layout.shape))
        value = self.expression.format(shape=tuple(layout.shape), sizes=sizes or "()")
        if layout.dtype not in (torch.float32, torch.int64, torch.bool):
            value = (
                f"({value}).to({layout.dtype})"
                if value.count("(") > 1 or " * " in value or " + " in value
                else f"{value}.to({layout.dtype})"
            )
        if layout.is_contiguous or 0 in layout.stride:
            laid_out = []
        elif layout.is_dense and layout.order == (0, 2, 3, 1):
            laid_out = [f"{name} = {name}.to(memory_format=torch.channels_last)"]
        elif layout.is_dense and layout.order == (1, 0):
            laid_out = [f"{name} = {name}.t().contiguous().t()"]
        else:
            laid_out = [
                f"{name} = torch.empty_strided({name}.shape, {layout.stride}, dtype={name}.dtype).copy_({name})"
            ]
        return [f"{name} = {value}", *(edit.format(name=name) for edit in self.edits), *laid_out]


def fill_like(tensor: torch.Tensor, likeness: str) -> Fill:
    """Only a few statistics of `tensor`, to two digits, are given away."""
    if tensor.is_complex():
        return Fill("torch.randn({sizes}, dtype=torch.complex64)")
    if likeness == "zeros":
        has_zeros = tensor.dtype != torch.bool and bool((tensor == 0).any())
        return zeros_like(tensor) if has_zeros else fill_like(tensor, "same range")
    edits = _special_values(tensor) if likeness == "special values" else ()
    if tensor.dtype == torch.bool:
        share = _two_digits(tensor.float().mean().item()) if likeness in ("same spread", "same range") else 0.5
        return Fill(f"torch.rand({{sizes}}) < {share}", edits)
    if not tensor.is_floating_point():
        low, high = (int(tensor.min()), int(tensor.max())) if tensor.numel() else (0, 0)
        if tensor.dim() == 1 and low < high and (tensor.diff() == 1).all():
            return Fill(f"torch.arange({{sizes}}){_plus(low)}")  # Positions in a cache must not repeat.
        low, high = _rounded_inwards(low, high)
        return Fill(
            f"torch.randint({low}, {high + 1}, {{shape}})" if low < high else f"torch.full({{shape}}, {low})", edits
        )

    if holds_only_signs(tensor) and (tensor < 0).any():  # Sums of these are exact, which the fault may need to show.
        share = _two_digits((tensor != 0).float().mean().item())
        return Fill(f"torch.randn({{sizes}}).sign() * (torch.rand({{sizes}}) < {share})")

    ordinary = tensor[tensor.abs() < torch.finfo(tensor.dtype).max / 2]
    figures = statistics(ordinary)
    if not ordinary.numel() or (likeness == "plain" and figures.min <= 0):
        return Fill("torch.randn({sizes})", edits)
    if figures.min == figures.max:
        return Fill(f"torch.full({{shape}}, {_two_digits(figures.min)})", edits)
    if likeness in ("same range", "plain") or 0 < figures.min < figures.mean < _SAFELY_POSITIVE * figures.std:
        start = _two_digits(figures.min)
        span = _two_digits(figures.max - figures.min)
        if likeness == "plain" and figures.max > _LARGEST_PLAIN:  # a variance or a scale must stay positive
            start, span = 0.5, 1.0
        return Fill(f"torch.rand({{sizes}}){_times(span)}{_plus(start)}", edits)
    mean = _two_digits(figures.mean) if abs(figures.mean) > figures.std * _NEGLIGIBLE_MEAN else 0.0
    return Fill(f"torch.randn({{sizes}}){_times(_two_digits(figures.std))}{_plus(mean)}", edits)


def zeros_like(tensor: torch.Tensor) -> Fill:
    return Fill("torch.full({shape}, 0.0)" if tensor.is_floating_point() else "torch.full({shape}, 0)")


def holds_only_signs(tensor: torch.Tensor) -> bool:
    """Whether every element is -1, 0 or 1. The first row settles it for nearly any other tensor."""
    head = tensor[(0,) * (tensor.dim() - 1)] if tensor.numel() else tensor
    return torch.equal(head, head.sign()) and torch.equal(tensor, tensor.sign())


def make_tensors(
    fills: Mapping[str, Fill], layouts: Mapping[str, Layout], random: torch.Generator
) -> dict[str, torch.Tensor]:
    """Runs the very lines that a reproducer holds. They are our own text, with nothing of the user's but numbers."""
    made = {}
    for name, fill in fills.items():
        scope: dict[str, torch.Tensor] = {}
        exec("\n".join(fill.lines("value", layouts[name])), {"torch": _Seeded(random)}, scope)
        made[name] = scope["value"]
    return made


class _Seeded:
    """torch, drawing from a generator of its own, so that the user's global one is left alone."""

    def __init__(self, random: torch.Generator) -> None:
        self.random = random

    def __getattr__(self, name: str) -> object:
        value = getattr(torch, name)
        return functools.partial(value, generator=self.random) if name in ("rand", "randn", "randint") else value


def _special_values(tensor: torch.Tensor) -> tuple[str, ...]:
    if not tensor.numel():
        return ()
    edits = []
    if tensor.is_floating_point():
        numbers = tensor.nan_to_num(0.0, math.inf, -math.inf)
        values = [numbers.min().item(), numbers.max().item()]
        if tensor.isnan().any():
            values.append(math.nan)
        if (tensor == 0).any():
            values.append(0.0)
        edits += [f"{{name}}.view(-1)[{-1 - i} % {{name}}.numel()] = {_number(v)}" for i, v in enumerate(values)]
    elif tensor.dtype != torch.bool:
        ends = [end for end in (int(tensor.min()), int(tensor.max())) if abs(end) >= _LEAST_ROUNDED]
        edits += [f"{{name}}.view(-1)[{-1 - i} % {{name}}.numel()] = {end}" for i, end in enumerate(ends)]
    if tensor.dim() > 1 and tensor.shape[-1] > 1:
        rows = tensor.reshape(-1, tensor.shape[-1])
        even = rows[(rows == rows[:, :1]).all(1), 0]
        if 0 < len(even) < len(rows):
            edits.append(f"{{name}}[..., 0, :] = {_number(even.min().item())}")
    return tuple(edits)


def _rounded_inwards(low: int, high: int) -> tuple[int, int]:
    """A range of large integers, to two digits of its width. It never grows, since they may be indices."""
    if high - low < _LEAST_ROUNDED:
        return low, high
    unit = 10 ** (len(str(high - low)) - 2)
    return -(-low // unit) * unit, high // unit * unit


def _number(value: float) -> str:
    if not isinstance(value, float):
        return repr(value)
    if not math.isfinite(value):
        return f'float("{value}")'
    return repr(value if abs(value) in _LARGEST else _two_digits(value))


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def _times(factor: float) -> str:
    return "" if factor == 1 else f" * {factor}"


def _plus(value: float) -> str:
    if not value:
        return ""
    return f" + {value}" if value > 0 else f" - {abs(value)}"
