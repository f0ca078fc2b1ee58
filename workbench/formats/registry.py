"""The formats, and the one way to read or copy a file of any of them."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import weakref
from pathlib import Path

from workbench.formats.choices import NO_CHOICES, Choices, OffersChoices, chosen
from workbench.formats.ncnn.format import NCNN
from workbench.formats.onnx.format import ONNX
from workbench.formats.openvino.format import IR
from workbench.formats.protocol import FileFormat, ModelFile
from workbench.formats.pte.format import PTE
from workbench.formats.tflite.format import TFLITE
from workbench.results.errors import InputError

FORMATS: tuple[FileFormat, ...] = (
    PTE,
    ONNX,
    TFLITE,
    IR,
    NCNN,
)

_Stamp = list[tuple[int, int, int]]
# A parsed file can take gigabytes, so it is remembered only while something else holds it.
_known: weakref.WeakValueDictionary[tuple[Path, str, Choices], ModelFile] = weakref.WeakValueDictionary()
# How a user's file stood on disk when it was parsed. Our own copies never change, and have no entry.
_stamps: weakref.WeakKeyDictionary[ModelFile, _Stamp] = weakref.WeakKeyDictionary()


def format_of(path: str | Path) -> FileFormat | None:
    """By its suffix."""
    return next((each for each in FORMATS if str(path).lower().endswith(each.suffix)), None)


def any_suffix() -> str:
    """For messages: ".pte or .onnx"."""
    *others, last = (each.suffix for each in FORMATS)
    return f"{', '.join(others)} or {last}"


def read_file(path: Path, file_format: FileFormat | None = None, choices: Choices | None = None) -> ModelFile:
    """By default its suffix tells the format. A file that is still held, and has not changed, is not parsed again."""
    file_format = file_format or format_of(path)
    if file_format is None:
        raise InputError(f"{path.name} has no suffix that tells its format. Name it {any_suffix()}.")
    choices = (choices or chosen()) if isinstance(file_format, OffersChoices) else NO_CHOICES
    key = path, file_format.suffix, choices
    known = _known.get(key)
    if known and _is_unchanged(known):
        return known
    before = _stamp_of(path)
    file = file_format.read_with(path, choices) if isinstance(file_format, OffersChoices) else file_format.read(path)
    _known[key] = file
    _stamps[file] = [before, *map(_stamp_of, file.data.values())]
    return file


def copy_file(file: ModelFile, path: Path, *, link: bool = False) -> ModelFile:
    """A copy in a folder of ours, with its data files beside it. `link` is for a file that is ours already."""
    data = dict(file.data)
    if file.data_shares_stem:
        data = {path.stem + Path(name).suffix: source for name, source in data.items()}
    if path.name in data:
        raise InputError(f"{file.path.name} keeps weights in a file called {path.name}. Save it with another name.")
    for name, source in {path.name: file.path, **data}.items():
        _place(source, path.parent / name, link)
    if link:
        _stamps.pop(file, None)  # Linking has changed its stamp, and nothing else will.
    if not _is_unchanged(file):  # What was checked must be what runs.
        raise InputError(f"{file.path.name} changed while it was being read. Try again once it has been written.")
    copy = dataclasses.replace(file, path=path, data={name: path.parent / name for name in data})
    # Whoever reads the copy gets it with the choices that were made for the original.
    return _known.setdefault((path, file.format.suffix, NO_CHOICES), copy)


def file_in(folder: Path, file_format: FileFormat) -> Path:
    """Where an engine keeps the file that it has built or adopted."""
    return folder / f"model{file_format.suffix}"


def _place(source: Path, copy: Path, link: bool) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    if link:
        with contextlib.suppress(OSError):  # Some file systems have no links.
            os.link(source, copy)
    if not copy.exists():
        Path(shutil.copyfile(source, f"{copy}.partial")).replace(copy)


def _is_unchanged(file: ModelFile) -> bool:
    return file not in _stamps or _stamps[file] == [_stamp_of(path) for path in (file.path, *file.data.values())]


def _stamp_of(path: Path) -> tuple[int, int, int]:
    try:
        status = path.stat()
    except OSError:  # The format says what is wrong with the path.
        return 0, 0, 0
    return status.st_ino, status.st_size, status.st_ctime_ns
