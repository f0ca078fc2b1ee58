"""The runner's input and output files: a tensor's raw memory, in the dim order that was exported."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch

Layout = tuple[Sequence[int], torch.dtype, Sequence[int]]  # shape, dtype and dim order


def to_bytes(x: torch.Tensor, order: Sequence[int]) -> bytes:
    x = x.permute(tuple(order)).resolve_conj().resolve_neg().contiguous()
    return ctypes.string_at(x.data_ptr(), x.nbytes)


def from_bytes(data: bytes, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int]) -> torch.Tensor:
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.reshape([shape[dim] for dim in order]).permute([order.index(dim) for dim in range(len(order))])
