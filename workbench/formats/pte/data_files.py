"""The `.ptd` files that hold the weights of a `.pte`. It names its weights, and never the files."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from workbench.formats.protocol import MissingData
from workbench.formats.pte.audit.container import WEIGHTS_SCHEMA, map_file
from workbench.formats.pte.audit.flatbuffer import MalformedError, pick
from workbench.formats.pte.audit.schema import load_schema
from workbench.formats.pte.writing import Table, write_weights
from workbench.results.errors import InputError

SUFFIX = ".ptd"


@dataclass(frozen=True)
class Stored:
    """Where a weight's bytes lie."""

    path: Path
    offset: int
    size: int
    layout: Table | None = None  # as a .ptd declares it

    def read(self) -> bytes:
        with self.path.open("rb") as stream:
            stream.seek(self.offset)
            return stream.read(self.size)


def stored_in(paths: Iterable[Path]) -> dict[str, Stored]:
    """By their keys. Raises InputError for a file that is damaged, or is no .ptd."""
    return {key: stored for path in paths for key, stored in _entries(path)}


def find_data(pte: Path, needed: Collection[str], given: Path | None) -> list[Path]:
    """The files that hold these keys: the one that is given, or else those beside the program."""
    if given:
        if not needed:
            raise InputError(f"{pte.name} holds all its weights, so it has no use for {given.name}. Leave out data=.")
        if lacking := sorted(set(needed) - stored_in([given]).keys()):
            raise InputError(f"{given.name} lacks the weight {lacking[0]} of {pte.name}. Pass its own .ptd as data=.")
        return [given]
    if not needed:
        return []
    useful: dict[Path, set[str]] = {}
    unread = ""
    for path in sorted(pte.parent.glob(f"*{SUFFIX}")):
        try:
            _check_is_beside(path, pte)
            if held := set(needed) & stored_in([path]).keys():
                useful[path] = held
        except InputError as error:  # It may belong to another model.
            unread = f" {error}"
    if useful.get(pte.with_suffix(SUFFIX)) == set(needed):
        return [pte.with_suffix(SUFFIX)]
    if lacking := sorted(set(needed).difference(*useful.values())):
        raise MissingData(
            f"{pte.name} keeps weights in a .ptd, and none beside it has {lacking[0]}. Put that file there, or pass "
            f"data=PATH in the backend's SPEC.{unread}",
            "" if pte.with_suffix(SUFFIX).exists() else pte.with_suffix(SUFFIX).name,
        )
    if sum(map(len, useful.values())) > len(set(needed)):
        names = " and ".join(path.name for path in useful)
        raise InputError(f"{names} have the same weights of {pte.name}. Name one with data=PATH in the backend's SPEC.")
    return list(useful)


def merge(paths: Iterable[Path], merged: Path) -> None:
    """The runtime's Python module and its runner each take one file."""
    entries = []
    for key, stored in stored_in(paths).items():
        table = {"key": key, "tensor_layout": stored.layout} if stored.layout else {"key": key}
        entries.append((table, stored.path, stored.offset, stored.size))
    write_weights(merged, entries)


def _check_is_beside(path: Path, pte: Path) -> None:
    # In a Hugging Face cache, the program and its data are both links into one other folder.
    with contextlib.suppress(OSError, RuntimeError):  # The links may run in a circle.
        if path.resolve().parent in (pte.parent.resolve(), pte.resolve().parent):
            return
    raise InputError(f"{path.name} is a link that leads out of that folder, so it was not read.")


def _entries(path: Path) -> Iterator[tuple[str, Stored]]:
    with map_file(path) as whole:
        if whole.head(12)[4:] != b"FT01FH01":
            raise InputError(f"{path.name} is no .ptd. Pass the file that write_tensor_data_to_file wrote.")
        (base,) = whole.unpack("Q", 32)
        schema = load_schema(*WEIGHTS_SCHEMA)
        root = whole.root(schema, "FlatTensor")
        segments = root["segments"]
        for entry in root["named_data"]:
            segment = pick(segments, entry["segment_index"], "segment")
            size = segment["size"]
            region = whole.part(base + segment["offset"] if size else 0, size)
            layout = None
            if own := entry["tensor_layout"]:
                if own["scalar_type"] not in schema.enums["ScalarType"].names.values():
                    raise MalformedError("a weight has an unknown dtype")
                order = own["dim_order"]
                layout = {"scalar_type": own["scalar_type"], "sizes": own["sizes"], "dim_order": order}
            yield entry["key"], Stored(path, region.start, size, layout)
