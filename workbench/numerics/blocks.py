"""Walks a tensor in blocks that fit the processor's cache, so that nothing needs a full-size float64 copy of it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

# So many elements are 1 MiB in float64, which is about one core's L2 cache.
BLOCK = 1 << 17

Block = tuple[slice, ...]


def blocks(shape: Sequence[int]) -> Iterator[Block]:
    """Indices that cover the shape in order. Each has a slice for every dimension, so a block keeps the rank."""
    if math.prod(shape) <= BLOCK:
        yield (slice(None),) * len(shape)
        return
    cut = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) <= BLOCK)
    step, whole = BLOCK // math.prod(shape[cut + 1 :]), (slice(None),) * (len(shape) - cut - 1)
    for *outer, start in itertools.product(*map(range, shape[:cut]), range(0, shape[cut], step)):
        yield (*(slice(index, index + 1) for index in outer), slice(start, start + step), *whole)
