"""An exported file in a Hugging Face repository, named as `owner/model/onnx/model.onnx` or by its address."""

from __future__ import annotations

import dataclasses
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from workbench.cases.case import Prebuilt
from workbench.cases.huggingface import hub
from workbench.cases.lone_file import lone_file
from workbench.cases.prepared_inputs import PROCESSOR, TOKENIZER
from workbench.formats.protocol import MissingData
from workbench.formats.registry import read_file
from workbench.readers.images import is_image

_REPOSITORY = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
_FILE = r"(?P<file>\w[\w.+-]*(/\w[\w.+-]*)*)"
_NAME = re.compile(rf"{_REPOSITORY}(@(?P<revision>\w[\w.-]*))?/{_FILE}")
_ADDRESS = re.compile(rf"https://huggingface\.co/{_REPOSITORY}/(blob|resolve)/(?P<revision>\w[\w.-]*)/{_FILE}")


def is_on_the_hub(source: str) -> bool:
    """A path into a folder that is here is never taken for one, even if the file is missing."""
    return _parts(source) is not None and not os.path.exists(source.partition("/")[0])


def file_on_the_hub(source: str, paths: Sequence[Path], /, *, prompt: str | None = None, decode: int = 0) -> Prebuilt:
    parts = _parts(source)
    assert parts is not None
    repository, name = "@".join(filter(None, [parts["repository"], parts["revision"]])), parts["file"]
    path = _fetch(repository, name, f"There is no file {source}, here or on the Hugging Face Hub. Check the path.")
    # A branch can move, so the other files come from the commit of the first.
    commit = path.parents[name.count("/")].name
    repository, folder = f"{parts['repository']}@{commit}", posixpath.dirname(name)

    fetched = set()
    while missing := _missing_data(path):
        lacking = f"{source} keeps weights in {missing!r}, which its repository lacks."
        if missing in fetched:
            raise hub.MissingError(lacking)
        _fetch(repository, posixpath.join(folder, missing), lacking)
        fetched.add(missing)
    for other, is_needed in ((TOKENIZER, prompt is not None), (PROCESSOR, any(map(is_image, paths)))):
        if is_needed:
            hub.find_optional_file(repository, *dict.fromkeys([posixpath.join(folder, other), other]))

    case = lone_file(path, paths, prompt=prompt, decode=decode)
    note = f"The file is {name} of {parts['repository']} at commit {commit}."
    return dataclasses.replace(case, notes=(note, *case.notes))


def _parts(source: str) -> re.Match[str] | None:
    return _NAME.fullmatch(source) or _ADDRESS.fullmatch(source)


def _fetch(repository: str, name: str, if_missing: str) -> Path:
    path = hub.find_file(repository, name)
    if path is None:
        raise hub.MissingError(if_missing)
    return path


def _missing_data(path: Path) -> str:
    try:
        read_file(path)
    except MissingData as error:
        return error.name
    return ""
