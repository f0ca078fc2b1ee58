"""A FlatBuffers reader that trusts nothing: every offset is checked, and all work is counted."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from mmap import mmap
from typing import Any, TypeVar

from workbench.formats.pte.audit.schema import Field, Schema

T = TypeVar("T")

MAX_TEXT = 1024

SCALARS = {
    "bool": "?",
    "byte": "b",
    "ubyte": "B",
    "short": "h",
    "ushort": "H",
    "int": "i",
    "uint": "I",
    "long": "q",
    "ulong": "Q",
    "uint8": "B",
    "int32": "i",
    "uint32": "I",
    "int64": "q",
    "uint64": "Q",
    "float": "f",
    "double": "d",
}


class MalformedError(Exception):
    """The bytes contradict their schema. The message is a clause that says how."""


class ReadingBudget:
    """Caps the work done for one file. Offsets may share a target, so a small file can describe a huge tree."""

    def __init__(self, items: int) -> None:
        self._limit = self._left = items

    def spend(self, items: int) -> None:
        self._left -= items
        if self._left < 0:
            raise MalformedError(f"it describes more than {self._limit:,} items, the limit for a file of its size")


@dataclass(frozen=True)
class Region:
    """A run of the file's bytes. Positions count from its start, and nothing outside it can be read."""

    data: mmap
    start: int
    size: int
    budget: ReadingBudget

    def part(self, offset: int, size: int) -> "Region":
        self._check(offset, size)
        return Region(self.data, self.start + offset, size, self.budget)

    def unpack(self, layout: str, offset: int) -> tuple[Any, ...]:
        self._check(offset, struct.calcsize(f"<{layout}"))
        return struct.unpack_from(f"<{layout}", self.data, self.start + offset)

    def head(self, size: int) -> bytes:
        return self.data[self.start : self.start + min(size, self.size)]

    def follow(self, offset: int) -> int:
        return offset + int(self.unpack("I", offset)[0])

    def root(self, schema: Schema, table: str) -> "FlatbufferTable":
        return FlatbufferTable(self, schema, table, self.follow(0))

    def _check(self, offset: int, size: int) -> None:
        if offset < 0 or offset + size > self.size:
            raise MalformedError(f"it refers to {size:,} bytes at offset {offset:,} of a {self.size:,}-byte section")


class FlatbufferTable:
    """One table, whose fields are decoded when asked for, so that weights are never touched.

    `table["field"]` gives a number, an enum's name, a string, a table, a list, or a `Region` for a byte vector.
    An absent table or an unknown union member is None.
    """

    def __init__(self, region: Region, schema: Schema, table: str, position: int, kind: str | None = None) -> None:
        self.kind = kind or table  # In a union, the member's name: several members may share one table.
        self.fields = schema.tables[table]
        self._region = region
        self._schema = schema
        self._position = position
        self._vtable = position - region.unpack("i", position)[0]
        (self._vtable_size,) = region.unpack("H", self._vtable)

    def __getitem__(self, name: str) -> Any:
        self._region.budget.spend(1)
        field = self.fields[name]
        at = self._locate(field.slot)
        if field.type in SCALARS:
            return self._region.unpack(SCALARS[field.type], at)[0] if at else int(field.default or 0)
        if field.type in self._schema.enums:
            return self._enum(field, at)
        if field.type.startswith("["):
            return self._vector(field.type[1:-1], at)
        if field.type == "string":
            return self._text(at)
        if not at:
            return None
        if field.type in self._schema.unions:
            return self._member(field, at)
        return FlatbufferTable(self._region, self._schema, field.type, self._region.follow(at))

    def _locate(self, slot: int) -> int:
        """Return where a field's value lies, or 0 when it is absent."""
        entry = 4 + 2 * slot
        offset = self._region.unpack("H", self._vtable + entry)[0] if entry < self._vtable_size else 0
        return self._position + offset if offset else 0

    def _enum(self, field: Field, at: int) -> str:
        enum = self._schema.enums[field.type]
        if not at and field.default:
            return field.default
        value = self._region.unpack(SCALARS[enum.scalar], at)[0] if at else 0
        return enum.names.get(value, f"unknown_{value}")

    def _member(self, field: Field, at: int) -> "FlatbufferTable | None":
        tag_at = self._locate(field.slot - 1)
        member = self._schema.unions[field.type].get(self._region.unpack("B", tag_at)[0] if tag_at else 0)
        return member and FlatbufferTable(
            self._region, self._schema, member[1], self._region.follow(at), kind=member[0]
        )

    def _elements(self, at: int, width: int) -> tuple[int, int]:
        if not at:
            return 0, 0
        start = self._region.follow(at)
        (count,) = self._region.unpack("I", start)
        self._region.part(start + 4, count * width)
        return start + 4, count

    def _text(self, at: int) -> str:
        raw = self._region.part(*self._elements(at, 1)).head(MAX_TEXT)
        self._region.budget.spend(len(raw) // 16)
        return _printable(raw)

    def _vector(self, element: str, at: int) -> Any:
        if element == "ubyte":
            return self._region.part(*self._elements(at, 1))
        code = SCALARS.get(element, "I")
        start, count = self._elements(at, struct.calcsize(f"<{code}"))
        self._region.budget.spend(count)
        if element in SCALARS:
            return list(self._region.unpack(f"{count}{code}", start))
        positions = (self._region.follow(start + 4 * i) for i in range(count))
        return [FlatbufferTable(self._region, self._schema, element, position) for position in positions]


def _printable(raw: bytes) -> str:
    """Decode a name from the file so that it cannot carry escape sequences to a terminal."""
    text = raw.decode(errors="replace")
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else "\ufffd" for c in text)


def pick(items: Sequence[T], index: int, what: str) -> T:
    """Index with a number that came from the file."""
    if not 0 <= index < len(items):
        raise MalformedError(f"it refers to {what} {index:,}, but holds {len(items):,}")
    return items[index]
