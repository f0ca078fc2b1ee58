"""Calls the user's own export function, in a worker."""

from __future__ import annotations

import keyword
import linecache
import os
import sysconfig
import traceback
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from workbench.cases.script import import_function
from workbench.graph.flat import Flat
from workbench.graph.ir import Tensors
from workbench.results.errors import InputError
from workbench.worker.models import Models, unpickle
from workbench.worker.protocol.blobs import Blobs
from workbench.worker.protocol.forms import ModelForm, Pickled
from workbench.worker.user_code.dependency_walk import DependencyWalk
from workbench.worker.user_code.file_backups import KeptFiles
from workbench.worker.user_code.function_source import DEFINES, function_source

_LONGEST_MESSAGE = 1500  # characters; exporters add pages of advice
_NOT_THE_USERS = (sysconfig.get_path("stdlib"), str(Path(torch.__file__).parents[1]), str(Path(__file__).parents[2]))


@dataclass(frozen=True)
class PrintedFunction:
    """A function as the source that `function_source` gives, for a Python that a pickle would crash."""

    source: str


ExportForm = str | Pickled | PrintedFunction  # The text is FILE.py:FUNC.


@dataclass(frozen=True)
class ExportResult:
    path: str = ""  # of the file that it wrote, or that its bytes were written to
    error: str = ""  # what it raised instead
    frames: Sequence[tuple[str, int, str]] = ()  # the user's own, and the one that raised: file, line and function


class Exporter:
    def __init__(self, blobs: Blobs) -> None:
        self.blobs = blobs
        self._functions: dict[ExportForm, Callable[..., object]] = {}

    def export(
        self, form: ExportForm, model: ModelForm, names: Sequence[str], inputs: Tensors, to: str
    ) -> ExportResult:
        """`names` are those of the inputs. Bytes are written to the file `to`."""
        function = self._function(form)
        module = _as_the_user_has_it(Models(self.blobs).get(model), names)  # a copy, since the function may change it
        reach = DependencyWalk()
        reach.describe(function)
        try:
            with KeptFiles(self.blobs.folder).watching(reach.named_files()):
                made = function(module, inputs)
        except (Exception, SystemExit) as error:
            return _failure(error)
        if isinstance(made, bytes | bytearray | memoryview):
            Path(to).write_bytes(made)
            return ExportResult(to)
        if isinstance(made, str | os.PathLike):
            return ExportResult(os.path.abspath(os.path.expanduser(made)))
        raise InputError(
            f"The export function returned {'None' if made is None else f'a {type(made).__name__}'}. Return the file, "
            "as bytes or a path: to_executorch().buffer for ExecuTorch, or the path that torch.onnx.export wrote to."
        )

    def source(self, form: ExportForm) -> str:
        return function_source(self._function(form))

    def _function(self, form: ExportForm) -> Callable[..., object]:
        if form not in self._functions:
            if isinstance(form, str):
                self._functions[form] = import_function(form)
            elif isinstance(form, Pickled):
                self._functions[form] = typing.cast(Callable[..., object], unpickle(form, self.blobs))
            else:
                scope: dict[str, Callable[[], Callable[..., object]]] = {}
                linecache.cache["<export>"] = (len(form.source), None, form.source.splitlines(True), "<export>")
                exec(compile(form.source, "<export>", "exec"), scope)
                self._functions[form] = scope[DEFINES]()
        return self._functions[form]


def _as_the_user_has_it(module: nn.Module, names: Sequence[str]) -> nn.Module:
    """The user's own module if plain tensors are all that it takes, since their function may look inside it.

    Otherwise one that takes the tensors under their own names, so that `dynamic_shapes` can speak of them.
    """
    if not isinstance(module, Flat):
        return module
    args, kwargs = module.template or ((), {})
    takes_tensors = not kwargs and len(args) in (0, len(names)) and all(type(arg).__name__ == "_Slot" for arg in args)
    if takes_tensors and not module.parts:
        return module.model
    if len(set(names)) < len(names) or not all(name.isidentifier() and not keyword.iskeyword(name) for name in names):
        names = [f"input{index}" for index in range(len(names))]
    arguments = ", ".join(names)
    scope: dict[str, object] = {"Flat": Flat}
    exec(f"def forward(self, {arguments}):\n    return Flat.forward(self, {arguments})", scope)
    module.__class__ = type(type(module.model).__name__, (Flat,), {"forward": scope["forward"]})
    return module


def _failure(error: BaseException) -> ExportResult:
    frames = traceback.extract_tb(error.__traceback__)
    while error.__cause__ is not None:  # Exporters wrap the error that tells most.
        error = error.__cause__
        frames += traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames[1:-1] if not frame.filename.startswith(_NOT_THE_USERS)]
    kept = [(frame.filename, frame.lineno or 0, frame.name) for frame in (*own, *frames[1:][-1:])]
    return ExportResult(error=f"{type(error).__name__}: {str(error).strip()[:_LONGEST_MESSAGE]}", frames=kept)
