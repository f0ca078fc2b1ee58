"""Exports and references on disk, named by a hash of everything that went into them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from workbench.worker.launch import scratch_root

MAX_BYTES = 8 << 30  # room for a few exports of the catalogue's largest models


def content_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps([_own_code(), *parts], default=str).encode()).hexdigest()[:32]


def cached(key: str, make: Callable[[Path], object], elsewhere: Path | None = None) -> Path:
    """The folder for `key`, which `make` fills if there is none. `elsewhere` keeps it out of the lasting cache."""
    root = elsewhere or _root()
    folder = root / key
    if not folder.is_dir():
        partial = Path(tempfile.mkdtemp(dir=root, prefix="partial-"))
        try:
            make(partial)
            with contextlib.suppress(OSError):  # another process may have been quicker
                partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        if not elsewhere:
            _trim(root, keep=folder)
    os.utime(folder)
    return folder


def _root() -> Path:
    root = Path(os.environ.get("WORKBENCH_CACHE") or platformdirs.user_cache_path("numerics-workbench") / "results")
    with contextlib.suppress(OSError):
        root.mkdir(mode=0o700, parents=True, exist_ok=True)  # exports hold the user's weights
    return root if os.access(root, os.W_OK) else scratch_root()


def _trim(root: Path, keep: Path) -> None:
    """Drop the entries that were used longest ago. The folder may be the user's own, so touch only what is ours."""
    with contextlib.suppress(OSError):
        total = 0
        ours = [*root.glob("[0-9a-f]" * 32), *root.glob("partial-" + "?" * 8)]
        for entry in sorted(ours, key=lambda path: -path.stat().st_mtime):
            total += sum(file.stat().st_size for file in entry.iterdir())
            if total > MAX_BYTES and entry != keep:
                shutil.rmtree(entry, ignore_errors=True)


@functools.cache
def _own_code() -> str:
    package, hasher = Path(__file__).parents[1], hashlib.sha256()
    for folder in ("numerics", "graph", "worker", "backends", "execution"):
        for file in sorted((package / folder).rglob("*.py")):
            hasher.update(file.read_bytes())
    return hasher.hexdigest()
