"""A recipe for any backend, also one from another package that offers none."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import nn

from workbench.backends.protocol import Compiler, EngineInfo, Program, Tensors, info_of
from workbench.backends.recipes.printer import NotPrintable, print_recipe


def recipe_for(kind: type, options: Mapping[str, object]) -> str:
    """The backend's own code where that can be printed, and else a recipe that imports the backend."""
    backend = kind(**options)
    if hasattr(backend, "recipe"):
        return backend.recipe()
    printable = _Printable(backend, kind.__module__, kind.__name__, dict(options), isinstance(backend, Compiler))
    with contextlib.suppress(NotPrintable, OSError, AttributeError, RecursionError):  # OSError: it has no source
        return print_recipe(printable.load_by_its_code)
    return print_recipe(printable.load_by_import)


@dataclass(frozen=True)
class _Printable:
    backend: Any
    module: str
    name: str
    options: dict[str, object]
    builds: bool

    @property
    def engine_info(self) -> EngineInfo:
        return info_of(self.backend)

    def load_by_its_code(self, model: nn.Module, inputs: Tensors) -> Program:
        if not self.builds:
            return self.backend.load(model, inputs)
        folder = Path(tempfile.mkdtemp())
        self.backend.build(model, inputs, folder)
        return self.backend.open(folder)

    def load_by_import(self, model: nn.Module, inputs: Tensors) -> Program:
        backend = getattr(import_module(self.module), self.name)(**self.options)
        if not self.builds:
            return backend.load(model, inputs)
        folder = Path(tempfile.mkdtemp())
        backend.build(model, inputs, folder)
        return backend.open(folder)
