"""Tells from raw values whether their bytes are the wrong way round.

A tensor's values are of like size, so their high bytes are alike, while their low bytes are random or zero. Garbage
from a faulty engine is senseless either way round, and so is not taken for big-endian.
"""

from __future__ import annotations

import torch

SAMPLE_BYTES = 2**18
_USUAL_EXPONENT = 24  # Nearly all of a model's values lie between 2**-24 and 2**24. A fifth of random float32s do.
_FEWEST = 3  # Fewer distinct values than this make sense by chance too often.
# float16 has no senseless values, so there it is the spread of the exponents that tells, and that needs more of them.
# The middle half of random exponents spans 16, and that of normally distributed values 2.
_FEWEST_HALVES = 16
_NARROW = 4
_WIDE = 8


def looks_big_endian(data: bytes, dtype: torch.dtype) -> bool:
    if dtype.itemsize == 1 or not data:
        return False
    rows = torch.frombuffer(bytearray(data), dtype=torch.uint8).view(-1, dtype.itemsize)
    rows = rows[(rows != rows.flip(1)).any(dim=1)]  # Zeros read the same both ways.
    little, big = (order.flatten().view(dtype) for order in (rows, rows.flip(1)))
    if len(big.double().nan_to_num().unique()) < (_FEWEST_HALVES if dtype.itemsize == 2 else _FEWEST):
        return False
    if not dtype.is_floating_point:
        half = 2.0 ** (4 * dtype.itemsize)
        return dtype.itemsize > 2 and bool((big.double().abs() < half).all() and (little.double().abs() >= half).all())
    as_little, as_big = (values.double().abs().log2().nan_to_num(1e4, 1e4, -1e4) for values in (little, big))
    if dtype == torch.float16:
        is_normal = abs(as_big.median()) < 14  # Low bytes of zero would read as subnormal values, all alike.
        return bool(is_normal and _spread(as_big) <= _NARROW and _spread(as_little) >= _WIDE)
    most_of_big = as_big.abs().quantile(0.9, interpolation="higher")
    return bool(most_of_big <= _USUAL_EXPONENT < as_little.abs().quantile(0.5, interpolation="higher"))


def _spread(values: torch.Tensor) -> float:
    return float(values.quantile(0.75) - values.quantile(0.25))
