"""Asks a device what a model's autocast casts there, so that the reference is traced in the same dtypes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, FunctionType, MethodType

import torch
from torch import nn

from workbench.execution.packing.model import PackedModel
from workbench.execution.sessions.job import Job
from workbench.execution.sessions.target import Target
from workbench.graph.ir import Tensors
from workbench.graph.tracing.device_casts import DeviceCasts
from workbench.results.errors import Crashed, Hung
from workbench.worker.eager import EagerCommands
from workbench.worker.process import RaisedInWorker, WorkerProcess
from workbench.worker.protocol.forms import StageForm
from workbench.worker.protocol.messages import command
from workbench.worker.user_code.dependency_walk import DependencyWalk, file_of, is_users_file, is_users_module

# Libraries often turn autocast off around a few lines, which by itself casts nothing.
_TURNS_IT_ON = re.compile(rb"autocast\((?![^)]*enabled=False)")
_ATTEMPTS = 3  # since a fault may crash only some calls


class CastSurvey(contextlib.ExitStack):
    """One process of the backend, which gets the case's calls in order. It starts only if the model may autocast."""

    def __init__(self, packed: PackedModel, target: Target) -> None:
        super().__init__()
        info = target.spec.info
        self.packed, self.target = packed, target
        self._worker: WorkerProcess | None = None
        on_a_device = info.runs_module and (info.device or "cpu") != "cpu"
        self._is_needed = on_a_device and bool(packed.torch_settings.autocasts or mentions_autocast(packed.stages))

    def ask(self, stage: str, sample: int, inputs: Tensors) -> None:
        """Notes the casts of this call in the packed model, whose forms then carry them."""
        if self._is_needed:
            self.packed.device_casts[stage, sample] = self._casts(self.packed.job(stage, sample, inputs))

    def _casts(self, job: Job) -> DeviceCasts:
        """There are none if the call fails, which is left to the runs to judge."""
        for _ in range(_ATTEMPTS):
            try:
                asked = command(EagerCommands.casts, self._form(job), job.inputs)
                return self._started().ask(asked, timeout=self.target.timeout(job, True))
            except Crashed:
                self._worker = None
            except (RaisedInWorker, Hung):
                self._worker = None
                break
        return ()

    def _form(self, job: Job) -> StageForm:
        assert isinstance(job.model, StageForm)
        if not self.target.spec.get("python"):
            return job.model
        file = self.packed.own_file()
        if not file:
            raise RaisedInWorker("A pickle would crash another Python.")
        return dataclasses.replace(job.model, case=file)

    def _started(self) -> WorkerProcess:
        if self._worker is None:
            self.target.operators = self.packed.operators
            self._worker = self.enter_context(self.target.start())
        return self._worker


def mentions_autocast(stages: Mapping[str, nn.Module]) -> bool:
    """Whether the model's code names it. A run on the CPU cannot tell, since the model may use it only elsewhere."""
    modules = [module for stage in stages.values() for module in stage.modules()]
    kinds = {kind for module in modules for kind in type(module).__mro__ if not kind.__module__.startswith("torch.")}
    attributes = (item for owner in (*kinds, *modules) for item in vars(owner).values())
    members = (item.__func__ if isinstance(item, MethodType | staticmethod) else item for item in attributes)
    functions = [item for item in members if isinstance(item, FunctionType | torch.autocast)]
    reach = DependencyWalk(into_imports=True)
    reach.describe(functions)
    reached = [definition.value for definition in reach.definitions()]
    libraries = (sys.modules.get(kind.__module__) for kind in kinds)
    files = {file_of(module) for module in libraries if not is_users_module(module)}
    return any(map(_is_or_names_it, (*functions, *reached))) or any(map(_turns_it_on, files))


def _is_or_names_it(value: object) -> bool:
    if isinstance(value, FunctionType):
        code = value.__code__
        if code.co_name == "decorate_autocast":
            return True
        return (is_users_file(code.co_filename) and _is_or_names_it(code)) or _is_or_names_it(
            vars(value).get("__wrapped__")
        )
    if isinstance(value, CodeType):
        return any("autocast" in name for name in value.co_names) or any(map(_is_or_names_it, value.co_consts))
    return value is torch.autocast or isinstance(value, torch.autocast)


@functools.cache
def _turns_it_on(file: str) -> bool:
    return file.endswith(".py") and Path(file).is_file() and bool(_TURNS_IT_ON.search(Path(file).read_bytes()))
