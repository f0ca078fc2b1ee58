"""Keeps copies of the files that the user's export function may overwrite, and puts them back.

A release script writes where the shipped file lies. We call it to test it, and on pieces of the model too.
"""

from __future__ import annotations

import filecmp
import functools
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# Where nothing shows that the function writes a file, only one that an exporter might make is kept. The user may be
# editing any other meanwhile.
_MADE_BY_EXPORTERS = re.compile(r"\.(onnx|onnx_data|data|ort|pte|ptd|pt|pt2|pth|safetensors|bin|xml|tflite|param)\Z")
_watchers: list[_WriteWatcher] = []


class KeptFiles:
    """Each copy lies under its original's whole path, so a worker and the user's process need share only the folder."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch.resolve()
        self.folder = scratch.resolve() / "kept"

    def keep(self, path: str | os.PathLike[str]) -> None:
        """Through a link, that is the file which it leads to."""
        original = Path(path).resolve()
        copy = self.folder / original.relative_to(original.anchor)
        is_ours = original.is_relative_to(self.scratch) or "__pycache__" in original.parts
        if not is_ours and not copy.exists() and original.is_file() and os.access(original, os.R_OK):
            partial = self.scratch / f"keeping-{os.getpid()}"
            shutil.copy2(original, partial)
            copy.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(copy)

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """In the user's process, so that it holds even if the worker dies."""
        for original, copy in self._changed():  # The user has done that since the last call.
            copy.unlink()
            self.keep(original)
        try:
            yield
        finally:
            for original, copy in self._changed():
                if not _has_only_grown(original, copy):  # as a log does
                    original.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(copy, original)

    @contextmanager
    def watching(self, named: Iterable[Path]) -> Iterator[None]:
        """In the worker: keeps each file just before Python replaces or removes it, or names it to another program.

        Native code writes unseen, as torch.save does, so the files that the function has `named` are kept first.
        """
        for path in named:
            if _MADE_BY_EXPORTERS.search(path.name):
                self.keep(path)
        _listen()
        _watchers.append(_WriteWatcher(self))
        try:
            yield
        finally:
            _watchers.pop()

    def _changed(self) -> list[tuple[Path, Path]]:
        pairs = ((Path(os.sep, copy.relative_to(self.folder)), copy) for copy in self.folder.rglob("*"))
        return [(own, copy) for own, copy in pairs if copy.is_file() and not (own.is_file() and filecmp.cmp(own, copy))]


class _WriteWatcher:
    def __init__(self, kept: KeptFiles) -> None:
        self.kept = kept
        self.seen: set[str] = set()  # A file that this call has made is not the user's when it is written again.

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        for path in _endangered(event, arguments):
            if isinstance(path, str | bytes | os.PathLike):
                name = os.path.realpath(os.fsdecode(path))
                if name not in self.seen:
                    self.seen.add(name)
                    if os.path.isfile(name):
                        self.kept.keep(name)


def _endangered(event: str, arguments: tuple[Any, ...]) -> list[object]:
    """The paths that one of Python's audit events puts at risk."""
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and not arguments[2] & os.O_APPEND:
        return [arguments[0]]
    if event in ("os.remove", "os.truncate"):
        return [arguments[0]]
    if event == "os.rename":
        return [*_files_in(arguments[0]), arguments[1]]
    if event == "shutil.rmtree":
        return _files_in(arguments[0])
    if event == "subprocess.Popen":
        return _named_in(arguments[1], os.fsdecode(arguments[2] or ""))
    if event == "os.system":
        return _named_in(arguments[:1], "")
    return []


def _named_in(command: Iterable[Any], folder: str) -> list[object]:
    texts = [os.fsdecode(argument) for argument in command]
    words = [*texts, *(word for text in texts for word in re.split(r"""[\s='">]""", text))]
    return [os.path.join(folder, word) for word in words if _MADE_BY_EXPORTERS.search(word)]


def _files_in(path: Any) -> list[object]:
    return [path, *(os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)]


def _has_only_grown(original: Path, copy: Path) -> bool:
    if not original.is_file() or original.stat().st_size <= copy.stat().st_size:
        return False
    with original.open("rb") as now, copy.open("rb") as before:
        return all(block == now.read(len(block)) for block in iter(lambda: before.read(1 << 20), b""))


@functools.cache
def _listen() -> None:
    """An audit hook cannot be removed, so a process gets one for all calls."""
    sys.addaudithook(lambda event, arguments: _watchers[-1].hear(event, arguments) if _watchers else None)
