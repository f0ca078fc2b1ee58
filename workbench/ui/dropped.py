"""A model's file that was dropped on the panel, with what came along. It fills in Set up, and runs nothing."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from workbench.backends.executorch.delegates import backend_for
from workbench.backends.files import formats_of
from workbench.backends.spec import Spec, split_spec
from workbench.formats.protocol import FileFormat, ModelFile
from workbench.formats.registry import any_suffix, format_of, read_file
from workbench.readers.images import is_image
from workbench.results.errors import InputError
from workbench.ui import form
from workbench.ui.state import PanelState

_TENSORS = (".npy", ".npz")


def take_as_the_case(state: PanelState, files: Sequence[Path]) -> None:
    models = [(path, own) for path in files if (own := format_of(path))]
    if len(models) != 1:
        raise InputError(
            f"{len(models) or 'None'} of these files are models. Drop one {any_suffix()} file, together with any file "
            "that holds its weights."
        )
    ((path, file_format),) = models
    inputs = [str(each) for each in files if is_image(each) or each.suffix.lower() in _TENSORS]
    state.values |= {"page": "setup", "source": "file", "file": str(path), "files": "\n".join(inputs)}
    # These would apply to a torch model, or stand for another file.
    state.values |= {f"spec.{key}": "" for key in form.SHARED_KEYS if key != "release"}
    for name in form.backends():
        if state.text(f"backend.{name}") and not _runs(name, file_format):
            state.values[f"backend.{name}"] = ""

    def read() -> None:
        file = read_file(path)
        if not state.text("specs") and not any(state.text(f"backend.{name}") for name in form.backends()):
            state.values[f"backend.{_own_engine(file)}"] = "on"

    state.in_background(f"Reading {path.name}", read)


def _runs(backend: str, file_format: FileFormat) -> bool:
    kind, arguments = Spec(backend).backend()
    return file_format in formats_of(kind(**arguments))


def _own_engine(file: ModelFile) -> str:
    paths = file.format.plain_paths(file)
    return split_spec(paths[0].spec)[0] if paths else backend_for(file.delegates)
