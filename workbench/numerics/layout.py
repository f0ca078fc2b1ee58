"""A tensor's shape, strides and bytes. Strides travel with values, because some faults depend on them."""

from __future__ import annotations

import ctypes
import hashlib
import math
import mmap
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from workbench.numerics.blocks import HUGE
from workbench.numerics.formats import dtype_name, parse_dtype

# 128 bits of a hash make a collision unthinkable, and keep file names short.
_DIGEST_CHARACTERS = 32
_CHANNELS_LAST = (0, 2, 3, 1)
_HASHED_TOGETHER = 1 << 21  # bytes
_WORTH_HUGE_PAGES = 1 << 23  # bytes


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    dtype: torch.dtype
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        return cls(tuple(tensor.shape), tensor.dtype, tuple(tensor.stride()))

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> Layout:
        """With no gaps. `order` lists the dimensions from outermost to innermost."""
        stride, step = [0] * len(shape), 1
        for dim in reversed(range(len(shape)) if order is None else order):
            stride[dim] = step
            step *= max(1, shape[dim])
        return cls(tuple(shape), dtype, tuple(stride))

    @classmethod
    def from_json(cls, data: Sequence[Any]) -> Layout:
        return cls(tuple(data[0]), parse_dtype(data[1]), tuple(data[2]))

    def to_json(self) -> list[Any]:
        return [list(self.shape), dtype_name(self.dtype), list(self.stride)]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> tuple[int, ...]:
        """Dimensions from outermost to innermost. Those of size 1, and broadcast ones, keep their place."""
        if self._is_channels_last:
            return _CHANNELS_LAST
        real = [dim for dim, size in enumerate(self.shape) if size > 1 and self.stride[dim] > 0]
        ranked = iter(sorted(real, key=lambda dim: -self.stride[dim]))
        return tuple(next(ranked) if dim in real else dim for dim in range(len(self.shape)))

    @property
    def packed(self) -> Layout:
        """The same order of dimensions, without gaps or broadcasting."""
        return self if self.is_dense else Layout.dense(self.shape, self.dtype, self.order)

    @property
    def is_dense(self) -> bool:
        if self._strides_like(Layout.dense(self.shape, self.dtype)):  # This is the usual case, and quick to tell.
            return True
        return self._strides_like(Layout.dense(self.shape, self.dtype, self.order))

    @property
    def is_contiguous(self) -> bool:
        return self._strides_like(Layout.dense(self.shape, self.dtype)) and not self._is_channels_last

    @property
    def _is_channels_last(self) -> bool:
        """An image with one channel has the same bytes both ways, but engines choose their kernels by its strides."""
        if len(self.shape) != len(_CHANNELS_LAST) or not self.numel:
            return False
        return self == Layout.dense(self.shape, self.dtype, _CHANNELS_LAST) != Layout.dense(self.shape, self.dtype)

    def _strides_like(self, other: Layout) -> bool:
        steps = zip(self.shape, self.stride, other.stride, strict=True)
        return self.numel == 0 or all(size == 1 or ours == theirs for size, ours, theirs in steps)

    def empty(self) -> torch.Tensor:
        tensor = torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="cpu")
        _ask_for_huge_pages(tensor.untyped_storage())
        return tensor

    def __str__(self) -> str:
        text = f"{dtype_name(self.dtype)}{list(self.shape)}"
        return text if self.is_contiguous else f"{text} strides {self.stride}"


def _ask_for_huge_pages(memory: torch.UntypedStorage) -> None:
    """With small pages, touching a large tensor's memory for the first time costs more than filling it."""
    if sys.platform == "linux" and memory.nbytes() >= _WORTH_HUGE_PAGES:
        skipped = -memory.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(memory.data_ptr() + skipped), ctypes.c_size_t(memory.nbytes() - skipped)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)


def restride(tensor: torch.Tensor, stride: Sequence[int]) -> torch.Tensor:
    """The same values with these strides."""
    if tuple(tensor.stride()) == tuple(stride):
        return tensor
    result = torch.empty_strided(tensor.shape, stride, dtype=tensor.dtype, device=tensor.device)
    once = tuple(slice(0, 1) if step == 0 else slice(None) for step in stride)
    result[once].copy_(tensor[once])
    return result


def packed(tensor: torch.Tensor) -> torch.Tensor:
    return restride(tensor.detach().resolve_conj().resolve_neg(), Layout.of(tensor).packed.stride)


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """A dense CPU tensor's own memory, valid while the tensor lives. NumPy is not there in every worker."""
    if tensor.numel() == 0:
        return memoryview(bytearray())
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def digest(tensor: torch.Tensor) -> str:
    """Names a CPU tensor by its dtype, shape and values, whatever its strides. Saved folders hold these names."""
    values = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return _digest(values, f"{values.dtype}{tuple(values.shape)}", on_every_core=values.numel() > HUGE)


def quick_digest(tensor: torch.Tensor) -> str:
    """For names that are never saved. It also depends on the order of the dimensions in memory, which spares a copy."""
    values = packed(tensor)
    return _digest(values, f"{values.dtype}{tuple(values.shape)}{Layout.of(values).order}", on_every_core=True)


class Digests:
    """Gives each tensor's `quick_digest`, and remembers it. The tensors must not change."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()

    def __call__(self, tensor: torch.Tensor) -> str:
        if tensor not in self._known:
            self._known[tensor] = quick_digest(tensor)
        return self._known[tensor]


def _digest(dense: torch.Tensor, heading: str, *, on_every_core: bool) -> str:
    hasher = hashlib.sha256(heading.encode())
    data = raw_bytes(dense)
    if on_every_core and len(data) > _HASHED_TOGETHER:
        parts = [data[start : start + _HASHED_TOGETHER] for start in range(0, len(data), _HASHED_TOGETHER)]
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            hasher.update(b"".join(threads.map(lambda part: hashlib.sha256(part).digest(), parts)))
    else:
        hasher.update(data)
    return hasher.hexdigest()[:_DIGEST_CHARACTERS]


def have_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Unlike torch.equal, this takes a NaN to equal itself."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    first, second = (as_real(tensor.detach().resolve_neg()) for tensor in (first, second))
    whole = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[first.element_size()]
    return torch.equal(first.view(whole), second.view(whole))


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
