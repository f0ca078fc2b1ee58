"""Rebuilds a model inside a worker, from whichever form could make the journey."""

from __future__ import annotations

import inspect
import json
import pickle
import sys
from typing import Any

import torch
from torch import nn

from workbench.cases.case import Sample, samples_of, stages_of
from workbench.graph.flat import Flat, cast
from workbench.graph.module import to_module
from workbench.graph.serial import graph_from_json
from workbench.numerics.formats import parse_dtype
from workbench.worker.blobs import Blobs

Bundle = tuple[dict[str, nn.Module], list[Sample]]


class Models:
    """Keeps what it has rebuilt, so that all samples of a case meet the same modules and whatever state those hold."""

    def __init__(self, blobs: Blobs, device: str = "cpu") -> None:
        self.blobs, self.device = blobs, device
        self._bundles: dict[str, Bundle] = {}

    def get(self, form: dict[str, Any]) -> nn.Module:
        if "graph" in form:
            return to_module(graph_from_json(form["graph"], self.blobs.get), self.device)
        key = json.dumps([form.get("pickle"), form.get("script"), form["casts"]])
        if key not in self._bundles:
            stages, _ = self._bundles[key] = self._unpickle(form["pickle"]) if "pickle" in form else self._rerun(form)
            for stage in stages.values():
                _keep_padding(stage)
                _give_code_a_home(stage)
                for dtype in form["casts"]:
                    cast(stage, parse_dtype(dtype))
        stages, samples = self._bundles[key]
        return Flat(stages[form["stage"]], None if form["sample"] is None else samples[form["sample"]])

    def _unpickle(self, name: str) -> Bundle:
        """Written moments ago by the process that started this one, in a folder that only its user can read."""
        tensors: dict[int, torch.Tensor] = {}
        blobs = self.blobs

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: Any) -> torch.Tensor:
                if key[0] not in tensors:
                    tensors[key[0]] = blobs.get(key[1])
                return tensors[key[0]]

        with (blobs.folder / name).open("rb") as file:
            return Unpickler(file).load()

    def _rerun(self, form: dict[str, Any]) -> Bundle:
        """Another torch may draw other random weights from the same seed, so ours replace them."""
        from workbench.cases.script import call_file

        case = call_file(*form["script"])
        stages = stages_of(case.model)
        for stage, tensors in form["weights"].items():
            own = held_tensors(stages[stage])
            if own.keys() != tensors.keys():
                raise ValueError("the file builds another model in this environment")
            for path, key in tensors.items():
                own[path].data = self.blobs.get(key)
        return stages, samples_of(case.inputs)


def held_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers and plain tensor attributes, by path."""
    return {
        f"{path}.{name}": value
        for path, module in model.named_modules()
        for name, value in (*module._parameters.items(), *module._buffers.items(), *vars(module).items())
        if isinstance(value, torch.Tensor)
    }


def _give_code_a_home(model: nn.Module) -> None:
    """torch.compile looks up a function's globals by its module's name, which code that came by value has lost."""
    for kind in {kind for module in model.modules() for kind in type(module).__mro__}:
        for function in filter(inspect.isfunction, vars(kind).values()):
            scope = function.__globals__
            if getattr(sys.modules.get(scope.get("__name__", "")), "__dict__", None) is not scope:
                scope.pop("__name__", None)


def _keep_padding(model: nn.Module) -> None:
    """torch's nested-tensor path gives zeros for padded tokens by design, which no reference would match."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
