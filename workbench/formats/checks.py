"""What every format checks of a file that may come from a stranger, before it parses any of it."""

from __future__ import annotations

import os
from pathlib import Path

from workbench.formats.protocol import MissingData
from workbench.results.errors import InputError

COPY_AGAIN = "Copy or export it again, and compare checksums."
MOST_OPERATORS = 200_000  # A large language model has about 20,000.
_OTHER_KINDS = (
    (0, b"version https://git-lfs", "a Git LFS pointer. Run `git lfs pull` to fetch the model itself."),
    (0, b"PK\x03\x04", "a zip archive. Unpack it, and pass the model that it holds."),
    (4, b"ET12", "an ExecuTorch program. Name it .pte, and run it on an executorch backend."),
    (0, b"LITERTLM", "a bundle for LiteRT-LM. Unpack it, and pass a .tflite that it holds."),
)
_START = 64  # bytes that tell what kind of file it is


def read_start(path: Path) -> bytes:
    """The first bytes. Raises InputError for a file that is missing, empty or plainly of another kind."""
    if not path.is_file():  # Opening a pipe would wait for ever.
        raise InputError(f"There is no file {path}. Check the path.")
    try:
        with path.open("rb") as stream:
            start = stream.read(_START)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    if not start:
        raise InputError(f"{path.name} is empty. {COPY_AGAIN}")
    for offset, magic, what in _OTHER_KINDS:
        if start.startswith(magic, offset):
            raise InputError(f"{path.name} is {what}")
    return start


def read_whole(path: Path, most_bytes: int) -> bytes:
    read_start(path)
    if (size := path.stat().st_size) > most_bytes:
        raise InputError(
            f"{path.name} holds {size:,} bytes, and such a file is read only up to {most_bytes:,}. Check that it is "
            "the right file."
        )
    return path.read_bytes()


def weights_beside(path: Path, *, needed: bool) -> dict[str, Path]:
    """`ModelFile.data` for a format that keeps the weights of m.xml in m.bin. A model with none may lack that."""
    named = path.with_suffix(".bin")
    if not needed:
        return {}
    file = Path(os.path.realpath(named))
    # In a Hugging Face cache, the model and its weights are both links into one other folder.
    if file.parent not in (path.parent.resolve(), path.resolve().parent):
        raise InputError(f"{named.name} is a link that leads out of its folder. It was not read. Put the file there.")
    if not file.is_file():
        message = f"{path.name} keeps its weights in {named.name}, which is not beside it. Copy that file too."
        raise MissingData(message, named.name)
    read_start(named)
    return {named.name: file}


def damaged(path: Path, why: str) -> InputError:
    return InputError(f"{path.name} is damaged or cut short: {why}. {COPY_AGAIN}")


def needs_foreign_code(path: Path, operator: str, engine: str) -> InputError:
    return InputError(
        f"{path.name} has the operator {operator[:80]!r}, which is not one of {engine}'s own. It would need code from "
        "elsewhere, which is never loaded for a file. Convert the model with built-in operators only."
    )
