"""The figures of one output, alone and against a reference. Each is summed in float64, in one pass over its blocks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from workbench.numerics import gpu
from workbench.numerics.blocks import block_size, blocks
from workbench.numerics.layout import as_real


@dataclass(frozen=True)
class Statistics:
    """Of the finite values. `std` divides by n, as NumPy does."""

    min: float
    max: float
    mean: float
    std: float
    absmax: float
    zero_share: float
    nan_count: int
    inf_count: int


@dataclass(frozen=True)
class Difference:
    """Over the positions where both tensors are finite."""

    psnr: float  # 20·log10(range ÷ RMS error)
    sqnr: float  # 20·log10(RMS of the reference ÷ RMS error)
    cosine: float
    worst_error: float
    error: float  # RMS error ÷ RMS of the reference


def statistics(tensor: torch.Tensor) -> Statistics:
    count = zeros = nans = infs = 0
    mean = squares = 0.0
    low, high = math.inf, -math.inf
    for chunk in _chunks(tensor, _device_for(tensor)):
        total = chunk.sum().item()
        if not math.isfinite(total):
            nans += int(chunk.isnan().sum())
            infs += int(chunk.isinf().sum())
            chunk = chunk[chunk.isfinite()]
            total = chunk.sum().item()
        size = len(chunk)
        if size == 0:
            continue
        least, most = torch.aminmax(chunk)
        low, high = min(low, least.item()), max(high, most.item())
        zeros += size - int(torch.count_nonzero(chunk))
        # Chan's update, since a sum of plain squares cancels when the mean is large.
        shift = total / size - mean
        chunk -= total / size
        squares += torch.dot(chunk, chunk).item() + shift * shift * count * size / (count + size)
        count += size
        mean += shift * size / count
    if count == 0:
        return Statistics(math.nan, math.nan, math.nan, math.nan, math.nan, 0.0, nans, infs)
    std = math.sqrt(squares / count)
    return Statistics(low, high, mean, std, max(abs(low), abs(high)), zeros / (count + nans + infs), nans, infs)


def difference(output: torch.Tensor, reference: torch.Tensor, data_range: float | None = None) -> Difference:
    """`data_range` is PSNR's peak; by default the reference's maximum less its minimum."""
    count = 0
    ours = theirs = cross = errors = worst = 0.0
    low, high = math.inf, -math.inf
    device = _device_for(output)
    for got, want in zip(_chunks(output, device), _chunks(reference, device), strict=True):
        product = torch.dot(got, want).item()
        if not math.isfinite(product):
            both = got.isfinite() & want.isfinite()
            got, want = got[both], want[both]
            product = torch.dot(got, want).item()
        if len(got) == 0:
            continue
        count += len(got)
        cross += product
        ours += torch.dot(got, got).item()
        theirs += torch.dot(want, want).item()
        least, most = torch.aminmax(want)
        low, high = min(low, least.item()), max(high, most.item())
        got -= want
        errors += torch.dot(got, got).item()
        least, most = torch.aminmax(got)
        worst = max(worst, -least.item(), most.item())
    if count == 0:
        return Difference(*[math.nan] * 5)
    peak = data_range or (high - low) or abs(high)
    norms = math.sqrt(ours) * math.sqrt(theirs)
    return Difference(
        psnr=decibels(peak, math.sqrt(errors / count)),
        sqnr=decibels(math.sqrt(theirs), math.sqrt(errors)),
        cosine=cross / norms if norms else math.nan,
        worst_error=worst,
        error=math.sqrt(ratio_of(errors, theirs)),
    )


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    return 20 * math.log10(signal / noise) if signal / noise > 0 else -math.inf


def ratio_of(size: float, other: float, *, both_zero: float = 0.0) -> float:
    """Anything but zero is infinitely larger than zero."""
    if other:
        return size / other
    return math.inf if size else both_zero


def rms(tensor: torch.Tensor) -> float:
    return torch.linalg.vector_norm(tensor.double()).item() / math.sqrt(max(1, tensor.numel()))


def _device_for(tensor: torch.Tensor) -> torch.device:
    return tensor.device if tensor.is_cuda else gpu.device_for(tensor.numel()) or tensor.device


def _chunks(tensor: torch.Tensor, device: torch.device) -> Iterator[torch.Tensor]:
    """float64 copies in one reused buffer, which the caller may overwrite."""
    tensor = as_real(gpu.nearest_copy(tensor))
    size = block_size(device)
    buffer = torch.empty(min(size, tensor.numel()), dtype=torch.float64, device=device)
    for block in blocks(tensor.shape, size):
        piece = tensor[block].to(device)
        yield buffer[: piece.numel()].view(piece.shape).copy_(piece).view(-1)
