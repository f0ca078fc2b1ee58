"""The outside of a `.pte`: what kind of file it is, whether it is whole, and where its delegates' graphs lie."""

import mmap
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from workbench.formats.pte.audit.flatbuffer import FlatbufferTable, MalformedError, ReadingBudget, Region, pick
from workbench.formats.pte.audit.schema import load_schema
from workbench.results.errors import InputError

# A file may describe one item (a field, a list element) for each of its bytes, plus the first figure, up to the second.
BASE_ITEMS, MAX_ITEMS = 200_000, 2_000_000

PROGRAM_SCHEMA = ("schema/program.fbs", "schema/scalar_type.fbs")
WEIGHTS_SCHEMA = ("extension/flat_tensor/serialize/flat_tensor.fbs", "schema/scalar_type.fbs")

_EXPORT = "Pass the file written from `to_edge_transform_and_lower(...).to_executorch().buffer`."
_FOREIGN = (
    (0, b"PK\x03\x04", f"a zip archive, such as a .pt2 or a torch checkpoint. {_EXPORT}"),
    (0, b"version https://git-lfs", "a Git LFS pointer. Run `git lfs pull` to fetch the model itself."),
    (0, b"GGUF", f"a GGUF model. {_EXPORT}"),
    (4, b"TFL3", f"a LiteRT model. {_EXPORT}"),
    (4, b"FT01", "an ExecuTorch .ptd, which holds weights only. Pass the .pte that goes with it."),
    (4, b"BP0", "an ExecuTorch bundled program. Pass the plain .pte that it was made from."),
    (4, b"ET", "in an ExecuTorch format other than ET12. Export it again with the installed executorch."),
)


@dataclass(frozen=True)
class PteContainer:
    size: int
    program: FlatbufferTable
    segments: list[Region]
    inline_data: list[FlatbufferTable]
    budget: ReadingBudget

    def payload(self, delegate: FlatbufferTable) -> Region:
        """Return the bytes that a delegate's backend is given."""
        reference = delegate["processed"]
        if reference is None:
            raise MalformedError("a delegate has no data")
        if reference["location"] == "SEGMENT":
            return pick(self.segments, reference["index"], "segment")
        data: Region = pick(self.inline_data, reference["index"], "delegate data")["data"]
        return data


@contextmanager
def open_pte(path: Path) -> Iterator[PteContainer]:
    with map_file(path) as whole:
        _require_pte(path, whole.head(32))
        yield _read_layout(path, whole)


@contextmanager
def map_file(path: Path) -> Iterator[Region]:
    """Damage found while it is open becomes an `InputError`."""
    with _map(path) as data:
        try:
            yield Region(data, 0, len(data), ReadingBudget(min(BASE_ITEMS + len(data), MAX_ITEMS)))
        except MalformedError as error:
            raise InputError(
                f"{path.name} is damaged or cut short: {error}. Copy or export it again, and compare checksums."
            ) from None


def delegate_graph(payload: Region, header_magic: bytes, graph_magics: tuple[bytes, ...]) -> Region | None:
    """Step over the header that Vulkan and XNNPACK put before their graphs. None means an unknown format."""
    if payload.head(8)[4:] == header_magic:
        payload = payload.part(*payload.unpack("II", 10))
    return payload if payload.head(8)[4:] in graph_magics else None


def _map(path: Path) -> mmap.mmap:
    try:
        status = path.stat()
        # Opening a pipe would wait for ever.
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is not a regular file. Pass the path of a {path.suffix or '.pte'} file.")
        if status.st_size == 0:
            raise InputError(f"{path.name} is empty. Copy or export it again.")
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None


def _require_pte(path: Path, head: bytes) -> None:
    if head[4:8] == b"ET12":
        return
    for offset, magic, what in _FOREIGN:
        if head.startswith(magic, offset):
            raise InputError(f"{path.name} is {what}")
    raise InputError(f"{path.name} is not an ExecuTorch program: bytes 4 to 7 are {head[4:8]!r}, not ET12. {_EXPORT}")


def _read_layout(path: Path, whole: Region) -> PteContainer:
    # Only a file with segments has the extended header.
    program_size, base = whole.unpack("QQ", 16) if whole.head(12)[8:] == b"eh00" else (whole.size, 0)
    _require_size(path, whole, program_size)
    program = whole.part(0, program_size).root(load_schema(*PROGRAM_SCHEMA), "Program")
    spans = [(base + segment["offset"], segment["size"]) for segment in program["segments"]]
    # An empty segment may be placed past the end of the file.
    spans = [(offset if size else 0, size) for offset, size in spans]
    _require_size(path, whole, max(map(sum, spans), default=0))
    segments = [whole.part(offset, size) for offset, size in spans]
    return PteContainer(whole.size, program, segments, program["backend_delegate_data"], whole.budget)


def _require_size(path: Path, whole: Region, needed: int) -> None:
    if needed > whole.size:
        raise InputError(
            f"{path.name} is cut short: it holds {whole.size:,} bytes, but declares at least {needed:,}. "
            "Copy or export it again, and compare checksums."
        )
