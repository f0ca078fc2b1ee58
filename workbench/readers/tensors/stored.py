"""A tensor in a file whose header has been checked, and the limits on what is read."""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from workbench.readers.checks import first_line
from workbench.results.errors import InputError

MAX_BYTES = 2 * 2**30  # of one file, and of the tensors in it once unpacked
MAX_TEXT_BYTES = 64 * 2**20
MAX_TENSORS = 10_000  # in one file
MAX_DIMENSIONS = 16
_DIGITS_SAMPLE = 2000  # This many evenly spaced numbers are enough to tell how a file was printed.

DTYPES = (
    *(torch.float32, torch.float16, torch.bfloat16, torch.float64),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool),
)


@dataclass(frozen=True)
class Digits:
    """How many digits were printed. Trailing zeros are often dropped, so the longest number in a file decides."""

    significant: int
    decimals: int

    @classmethod
    def of(cls, words: Sequence[str]) -> Digits:
        found = []
        for word in words[:: len(words) // _DIGITS_SAMPLE + 1]:
            if match := re.match(r"[-+−]?([0-9]*)[.,]?([0-9]*)(?:[eE]([-+]?[0-9]{1,3}))?", word.replace("−", "-")):
                significant = len((match[1] + match[2]).lstrip("0"))
                found.append(cls(significant, len(match[2]) - (int(match[3] or 0) if significant else 0)))
        return cls.finest(found)

    @classmethod
    def finest(cls, several: Iterable[Digits]) -> Digits:
        every = [cls(0, 0), *several]
        return cls(max(one.significant for one in every), max(one.decimals for one in every))

    def rounding(self, largest: float) -> float:
        """Half a unit in the last place of a number this large."""
        # Nobody prints floats with no decimals, so a file of "0.0" or "1" alone is exact: a dead or stuck output.
        if (self.decimals == 0 and self.significant <= 3) or (self.significant == 0 and self.decimals == 1):
            return 0.0
        by_size = math.floor(math.log10(largest)) + 1 - self.significant if largest else -self.decimals
        return 0.5 * 10.0 ** min(max(by_size, -self.decimals), 308)


@dataclass(frozen=True)
class StoredTensor:
    """What a file's header says of one tensor. `read` gets its values."""

    name: str  # empty in a file that can hold only one
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None for text, which is read as float64
    read: Callable[[], torch.Tensor] = field(repr=False)
    flat: bool = False  # the format need not keep every dimension, and says nothing of the layout
    ordered: bool = True  # its place in the file is the one that the writer gave it
    digits: Digits | None = None  # of text
    other_readings: tuple[StoredTensor, ...] = ()  # of a table whose first row or column may only number the rest

    def read_as(self, shape: Sequence[int]) -> StoredTensor:
        """The reading that has as many values as this shape, if there is one."""
        readings = (self, *self.other_readings)
        return next((one for one in readings if math.prod(one.shape) == math.prod(shape)), self)

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether it is this shape, but for flattening or dimensions of size 1. A transpose does not fit."""
        if math.prod(self.shape) != math.prod(shape):
            return False
        own = [size for size in self.shape if size != 1]
        wanted = [size for size in shape if size != 1]
        if self.flat:  # Neighbouring dimensions may be joined, in the file or in the shape.
            own_ends, wanted_ends = (set(itertools.accumulate(sizes, operator.mul)) for sizes in (own, wanted))
            return own_ends <= wanted_ends or wanted_ends <= own_ends
        return len(own) <= 1 or own == wanted


def checked_size(path: Path, limit: int = MAX_BYTES, advice: str = "Save one run a file, or a smaller one") -> int:
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Check the path.")
    size = path.stat().st_size
    if size > limit:
        raise InputError(f"{path.name} holds {size:,} bytes, over the limit of {limit:,}. {advice}.")
    return size


def check_contents(path: Path, stored: Sequence[StoredTensor]) -> None:
    if not stored:
        raise InputError(f"{path.name} holds no tensors. Save it again.")
    for item in stored:
        if item.dtype not in DTYPES:
            raise InputError(f"{path.name} holds a tensor of {item.dtype}. Save it as floats, integers or booleans.")
        if len(item.shape) > MAX_DIMENSIONS or not all(0 <= size <= MAX_BYTES for size in item.shape):
            raise InputError(f"{path.name} declares the impossible shape {item.shape[:20]}. Save it again.")
    check_unpacked(path, len(stored), sum(math.prod(i.shape) * i.dtype.itemsize for i in stored if i.dtype))


def check_unpacked(path: Path, count: int, size: int) -> None:
    if count > MAX_TENSORS or size > MAX_BYTES:
        raise InputError(
            f"{path.name} unpacks to {size:,} bytes in {count:,} parts; the limits are {MAX_BYTES:,} and "
            f"{MAX_TENSORS:,}. Save one run a file."
        )


@contextmanager
def reading(path: Path, form: str) -> Iterator[None]:
    """Turn whatever a library raises for a damaged file into one InputError that names the file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot read {path.name} as {form}: {first_line(error).rstrip('.')}. Check that it was copied whole."
        ) from error
