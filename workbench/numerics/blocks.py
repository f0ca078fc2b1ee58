"""Walks a tensor in blocks that fit the processor's cache, so that nothing needs a full-size float64 copy of it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

# So many elements are 1 MiB in float64, which is about one core's L2 cache.
BLOCK = 1 << 17
# A GPU spends less time on a block of this size than it takes to read a figure back from it ten times.
_BLOCK_ON_A_GPU = 1 << 24
# A tensor of more elements, such as a long prompt's logits, is neither saved whole nor cached.
HUGE = 1 << 24

Block = tuple[slice, ...]


def block_size(device: torch.device) -> int:
    return BLOCK * torch.get_num_threads() if device.type == "cpu" else _BLOCK_ON_A_GPU


def blocks_of(tensor: torch.Tensor) -> Iterator[Block]:
    return blocks(tensor.shape, block_size(tensor.device))


def blocks(shape: Sequence[int], size: int = BLOCK) -> Iterator[Block]:
    """Indices that cover the shape in order. Each has a slice for every dimension, so a block keeps the rank."""
    if math.prod(shape) <= size:
        yield (slice(None),) * len(shape)
        return
    cut = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) <= size)
    step = size // math.prod(shape[cut + 1 :])
    whole = (slice(None),) * (len(shape) - cut - 1)
    for *outer, start in itertools.product(*map(range, shape[:cut]), range(0, shape[cut], step)):
        yield (*(slice(index, index + 1) for index in outer), slice(start, start + step), *whole)
