"""Writes a `.pte` or a `.ptd` from plain values. ExecuTorch's own writers come only with its exporter."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench.formats.pte.audit.container import PROGRAM_SCHEMA, WEIGHTS_SCHEMA
from workbench.formats.pte.audit.flatbuffer import SCALARS
from workbench.formats.pte.audit.schema import Schema, load_schema

# A table is a dict of its fields, an enum is its name, and a union is a pair of the member's name and its table.
Table = Mapping[str, Any]

ALIGNMENT = 128
_BUILDER_TYPES = {"?": "Bool", "B": "Uint8", "b": "Int8", "i": "Int32", "I": "Uint32", "q": "Int64", "Q": "Uint64"}
_BUILDER_TYPES["d"] = "Float64"


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def program_bytes(
    plan: Table, constants: Sequence[bytes], payloads: Sequence[bytes], named: Mapping[str, bytes]
) -> bytes:
    """A file of one method. It counts the constants from 1, and the segments of the delegates' payloads too."""
    segments = [b"".join(map(_padded, constants)), *payloads, *named.values()]
    offsets = _offsets(map(len, segments))
    program = {
        "execution_plan": [plan],
        "segments": [{"offset": offsets[index], "size": len(segment)} for index, segment in enumerate(segments)],
        "constant_segment": {"segment_index": 0, "offsets": [0, *_offsets(map(len, constants))[:-1]]},
        "named_data": [{"key": key, "segment_index": index} for index, key in enumerate(named, 1 + len(payloads))],
    }
    body = _flatbuffer(load_schema(*PROGRAM_SCHEMA), "Program", program, b"ET12")
    size = len(body) + 32
    header = struct.pack("<4sIQQQ", b"eh00", 32, size, aligned(size), offsets[-1])
    return b"".join(map(_padded, [_with_header(body, header), *segments]))


def write_weights(path: Path, entries: Sequence[tuple[Table, Path, int, int]]) -> None:
    """Each entry is a `NamedData` table, and the file, the offset and the size of its bytes."""
    offsets = _offsets(size for *_, size in entries)
    tables = {
        "segments": [{"offset": offsets[index], "size": size} for index, (*_, size) in enumerate(entries)],
        "named_data": [{**table, "segment_index": index} for index, (table, *_) in enumerate(entries)],
    }
    body = _flatbuffer(load_schema(*WEIGHTS_SCHEMA), "FlatTensor", tables, b"FT01")
    header = struct.pack("<4sIQQQQ8x", b"FH01", 40, 48, len(body), aligned(len(body) + 48), offsets[-1])
    with path.open("wb") as merged:
        merged.write(_padded(_with_header(body, header)))
        for _, source, offset, size in entries:
            with source.open("rb") as stream:
                stream.seek(offset)
                merged.write(_padded(stream.read(size)))


def _offsets(sizes: Iterable[int]) -> list[int]:
    """Where each part starts, and then where the last one ends."""
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + aligned(size))
    return offsets


def _padded(data: bytes) -> bytes:
    return data.ljust(aligned(len(data)), b"\0")


def _with_header(body: bytes, header: bytes) -> bytes:
    """The header follows the file's identifier, so the root table moves by its length."""
    (root,) = struct.unpack_from("<I", body)
    return struct.pack("<I", root + len(header)) + body[4:8] + header + body[8:]


def _flatbuffer(schema: Schema, root: str, table: Table, identifier: bytes) -> bytes:
    import flatbuffers

    builder = flatbuffers.Builder()
    builder.Finish(_table(builder, schema, root, table), identifier)
    return bytes(builder.Output())


def _table(builder: Any, schema: Schema, name: str, table: Table) -> int:
    """What a table points to must be written before the table begins."""
    fields = schema.tables[name]
    slots = []
    for key, value in table.items():
        slot, kind = fields[key].slot, fields[key].type
        if kind in schema.enums:
            numbers = {text: number for number, text in schema.enums[kind].names.items()}
            kind, value = schema.enums[kind].scalar, numbers[value]
        if kind in SCALARS:
            slots.append((_BUILDER_TYPES[SCALARS[kind]], slot, value))
            continue
        if kind in schema.unions:
            members = {member: (tag, own) for tag, (member, own) in schema.unions[kind].items()}
            (tag, kind), value = members[value[0]], value[1]
            slots.append(("Uint8", slot - 1, tag))
        slots.append(("UOffsetTRelative", slot, _pointed_to(builder, schema, kind, value)))
    builder.StartObject(max((field.slot + 1 for field in fields.values()), default=0))
    for kind, slot, value in slots:
        getattr(builder, f"Prepend{kind}Slot")(slot, value, None)
    return int(builder.EndObject())


def _pointed_to(builder: Any, schema: Schema, kind: str, value: Any) -> int:
    if kind == "string":
        return int(builder.CreateString(value))
    if not kind.startswith("["):
        return _table(builder, schema, kind, value)
    element = kind[1:-1]
    if element in SCALARS:
        prepend, width = f"Prepend{_BUILDER_TYPES[SCALARS[element]]}", struct.calcsize(f"<{SCALARS[element]}")
    else:
        prepend, width = "PrependUOffsetTRelative", 4
        value = [_table(builder, schema, element, item) for item in value]
    builder.StartVector(width, len(value), width)
    for item in reversed(value):
        getattr(builder, prepend)(item)
    return int(builder.EndVector())
