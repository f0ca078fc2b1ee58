"""Recipes that go through the user's own export, for reproducers and workarounds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from workbench.backends.protocol import EngineInfo, Program, Tensors, info_of
from workbench.backends.pytorch.exported import Decomposition, export, short_names, still_whole
from workbench.backends.recipes.keeping_off import KeepsOff
from workbench.backends.recipes.printer import print_recipe
from workbench.worker.user_code.function_source import DEFINES

_PRINTED = "def load(model, inputs, to_file):"


@dataclass(frozen=True)
class ThroughExport:
    """It offers only what can be done around the user's function. A partitioner's options are inside it."""

    backend: Any  # one that has `load_file`
    source: str  # of the user's function, as `function_source` prints it

    @property
    def engine_info(self) -> EngineInfo:
        return info_of(self.backend)

    def load(
        self,
        model: nn.Module,
        inputs: Tensors,
        to_file: Callable[[nn.Module, Tensors], bytes | Path],
        *,
        decompose: Decomposition | None = None,
    ) -> Program:
        if decompose:
            program = export(model, inputs, decompose=decompose)
            model = program.module()
        if self._has_libraries:
            self.backend.load_libraries()
        file = to_file(model, inputs)
        return self.backend.load_file(file)

    @property
    def _has_libraries(self) -> bool:
        return hasattr(self.backend, "load_libraries")

    def recipe(self, decompose: Decomposition | None = None) -> str:
        printed = print_recipe(self.load, decompose=decompose)
        return printed.replace(_PRINTED, f"{self.source}\n\nto_file = {DEFINES}()\n\n\ndef load(model, inputs):")

    def workarounds(self, ops: Sequence[str]) -> Sequence[tuple[str, str]]:
        title = f"Decompose {', '.join(short_names(ops))} into simpler operators before your export"
        return [(title, KeepsOff(self.recipe(Decomposition(ops)), ops, still_whole))] if ops else []
