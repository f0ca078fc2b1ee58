"""Runs a recipe as a backend, so that the very lines which a report offers are the ones that were checked."""

from __future__ import annotations

import ast
import linecache
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.backends.protocol import Program, Tensors
from workbench.backends.recipes.keeping_off import Variables
from workbench.graph.state import buffers_stay_shared

STAYED = "still on the engine"  # the fact that lists such operators, with spaces between them


@dataclass(frozen=True)
class Script:
    source: str  # always a recipe that a backend wrote in this process, never one from a saved investigation
    first_call_seconds: float = 0.0
    on: str = "cpu"  # the device on which a graph's own tensors are made
    check: str = ""  # "module:function" of a `KeepsOff` recipe's check
    ops: Sequence[str] = ()  # those that it is meant to keep off the engine
    save_to: str = ""  # where to leave the file that these lines give the engine

    def describe(self) -> Mapping[str, str]:
        return {"engine": "a recipe", "device": self.on}

    def load(self, model: nn.Module, inputs: Tensors) -> Program:
        scope: dict[str, Any] = {"__name__": "recipe", "_variables": {}}
        linecache.cache["<recipe>"] = (len(self.source), None, self.source.splitlines(True), "<recipe>")
        exec(compile(_keeping_variables(self.source), "<recipe>", "exec"), scope)
        with torch.no_grad(), buffers_stay_shared(model):  # The lines may move the model to a device.
            run = scope["load"](model, inputs)
        if self.save_to:
            _save_its_file(scope["_variables"], Path(self.save_to))
        return _Checked(run, self, {**scope["_variables"], "run": run}) if self.check else run


@dataclass(frozen=True)
class _Checked:
    run: Program
    script: Script
    variables: Variables

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return self.run(*inputs)

    def facts(self) -> Mapping[str, str]:
        return {STAYED: " ".join(pkgutil.resolve_name(self.script.check)(self.variables, self.script.ops))}


def _save_its_file(variables: Variables, path: Path) -> None:
    """Recipes hold a .pte as the bytes `pte`, and an ONNX program as `converted`."""
    if path.exists():
        return
    if path.suffix == ".pte" and "pte" in variables:
        path.write_bytes(variables["pte"])
    elif path.suffix == ".onnx" and "converted" in variables:
        variables["converted"].save(path)


def _keeping_variables(source: str) -> ast.Module:
    """`load` then leaves its local variables behind, so that a check sees what these very lines gave the engine."""
    tree = ast.parse(source)
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name == "load":
            node.body = [ast.Try(node.body, [], [], ast.parse("_variables.update(locals())").body)]
    return ast.fix_missing_locations(tree)
