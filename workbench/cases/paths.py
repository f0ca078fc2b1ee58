"""The paths that a case is given by. This loads no torch, so that the command can refuse a wrong one at once."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from workbench.results.errors import InputError

# It ends in a suffix, and cannot be "owner/model" on Hugging Face. The catalogue's names end in no suffix.
_IS_LOCAL_FILE = re.compile(r"([./~].*|[^/]+)\.[A-Za-z]\w{1,6}")


def is_script(source: str) -> bool:
    return re.search(r"\.py(:[^/\\]*)?\Z", source) is not None


def split_source(source: str) -> tuple[Path, str]:
    file, _, function = (f"{source}:" if source.endswith(".py") else source).rpartition(":")
    return Path(file).expanduser().absolute(), function


def check_paths(source: str, inputs: Sequence[str | os.PathLike[str]]) -> None:
    """Raises InputError if the case's own file or an input is missing."""
    for path in (Path(each).expanduser() for each in inputs):
        if not path.is_file():
            raise InputError(f"The input {path} is not a file. Give the path of an image, audio or tensor file.")
    if is_script(source):
        path, _ = split_source(source)
        if not os.path.exists(path):
            raise InputError(f"There is no file {path}. Give the case as FILE.py:FUNC.")
    elif _IS_LOCAL_FILE.fullmatch(source) and not os.path.exists(os.path.expanduser(source)):
        raise InputError(f"There is no file {Path(source).expanduser()}. Check the path.")
