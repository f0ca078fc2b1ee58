"""Exports and references on disk, named by a hash of everything that went into them."""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

import platformdirs

from workbench.results.errors import UnavailableError
from workbench.worker.launch import scratch_root

MAX_BYTES = 8 << 30  # room for a few exports of the catalogue's largest models
_CHECKSUMS = "checksums.json"  # of an entry's other files
_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
_NEARLY_FULL = 1 << 20  # bytes free; some exporters report a failed write in words of their own
_TRIMS_TO_FILL = 16  # Trimming looks at every entry, so it waits until this part of the room has been added.
_added_since_trim: dict[Path, int] = {}  # bytes, by the cache's folder
_known_checksums: dict[tuple[int, int, int], int] = {}  # so that a file that has not changed is read only once


def content_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps([_own_code(), *parts], default=str).encode()).hexdigest()[:32]


def cached(key: str, make: Callable[[Path], object], elsewhere: Path | None = None) -> Path:
    """The folder for `key`, which `make` fills unless it is whole. `elsewhere` keeps it out of the lasting cache."""
    root = elsewhere or cache_root()
    folder, partial = root / key, None
    try:
        if not _is_whole(folder):
            partial = Path(tempfile.mkdtemp(dir=root, prefix="partial-"))
            make(partial)
            files = (file for file in partial.rglob("*") if file.is_file())
            checksums = {str(file.relative_to(partial)): _checksum(file) for file in files}
            (partial / _CHECKSUMS).write_text(json.dumps(checksums))
            _move_into_place(partial, folder)
            if not elsewhere:
                _make_room(root, folder)
        os.utime(folder)
    except (OSError, UnavailableError) as error:
        problem = next((words for words in _NO_ROOM if words in str(error)), None)
        if not problem and not (root.is_dir() and shutil.disk_usage(root).free < _NEARLY_FULL):
            raise
        raise UnavailableError(
            f"Cannot write to the cache in {root}: {problem or _NO_ROOM[0]}. Free some space there, or point "
            f"{'TMPDIR' if root.is_relative_to(scratch_root()) else 'WORKBENCH_CACHE'} at another disk."
        ) from None
    finally:
        if partial:
            shutil.rmtree(partial, ignore_errors=True)
    return folder


def _move_into_place(partial: Path, folder: Path) -> None:
    if _is_whole(folder):  # another process was quicker
        return
    shutil.rmtree(folder, ignore_errors=True)
    try:
        partial.rename(folder)
    except OSError:
        if not _is_whole(folder):
            raise


def _is_whole(folder: Path) -> bool:
    """A damaged export would be blamed on the engine, so every file is checked."""
    try:
        checksums = dict(json.loads((folder / _CHECKSUMS).read_bytes()))
        return all(_checksum(folder / name) == known for name, known in checksums.items())
    except (OSError, ValueError, TypeError):
        return False


def _checksum(file: Path) -> int:
    status = file.stat()
    if (state := (status.st_ino, status.st_size, status.st_ctime_ns)) not in _known_checksums:
        checksum = 0
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
        _known_checksums[state] = checksum
    return _known_checksums[state]


def cache_root() -> Path:
    root = Path(os.environ.get("WORKBENCH_CACHE") or platformdirs.user_cache_path("numerics-workbench") / "results")
    with contextlib.suppress(OSError):
        root.mkdir(mode=0o700, parents=True, exist_ok=True)  # exports hold the user's weights
    return root if os.access(root, os.W_OK) else scratch_root()


def _make_room(root: Path, new: Path) -> None:
    """A process trims at its first new entry, since others may have filled the cache."""
    added = _added_since_trim.get(root, MAX_BYTES) + _size(new)
    if added * _TRIMS_TO_FILL >= MAX_BYTES:
        _trim(root, keep=new)
        added = 0
    _added_since_trim[root] = added


def _size(entry: Path) -> int:
    return sum(file.stat().st_size for file in entry.iterdir())


def _trim(root: Path, keep: Path) -> None:
    """Drop the entries that were used longest ago. The folder may be the user's own, so touch only what is ours."""
    with contextlib.suppress(OSError):
        total = 0
        ours = [*root.glob("[0-9a-f]" * 32), *root.glob("partial-" + "?" * 8)]
        for entry in sorted(ours, key=lambda path: -path.stat().st_mtime):
            total += _size(entry)
            if total > MAX_BYTES and entry != keep:
                shutil.rmtree(entry, ignore_errors=True)


@functools.cache
def _own_code() -> str:
    package = Path(__file__).parents[1]
    hasher = hashlib.sha256()
    for folder in ("numerics", "graph", "formats", "worker", "backends", "execution"):
        for file in sorted((package / folder).rglob("*.py")):
            hasher.update(file.read_bytes())
    return hasher.hexdigest()
