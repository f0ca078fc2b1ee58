"""Runs a recipe as a backend, so that the very lines which a report offers are the ones that were checked."""

from __future__ import annotations

import linecache
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from workbench.backends.protocol import Program, Tensors


@dataclass(frozen=True)
class Script:
    source: str  # always a recipe that a backend wrote in this process, never one from a saved investigation
    first_call_seconds: float = 0.0
    on: str = "cpu"  # the device on which a graph's own tensors are made

    def describe(self) -> Mapping[str, str]:
        return {"engine": "a recipe", "device": self.on}

    def load(self, model: nn.Module, inputs: Tensors) -> Program:
        scope: dict[str, Any] = {"__name__": "recipe"}
        linecache.cache["<recipe>"] = (len(self.source), None, self.source.splitlines(True), "<recipe>")
        exec(compile(self.source, "<recipe>", "exec"), scope)
        with torch.no_grad():
            return scope["load"](model, inputs)
