"""The commands of a worker that runs an engine."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from workbench.environment.collect import package_versions, precision_flags, relevant_variables
from workbench.graph.ir import Site, Tensors
from workbench.graph.tracing.tap import Pin, Tap, on_cpu
from workbench.graph.tracing.watch import Call
from workbench.numerics.layout import Layout, digest
from workbench.results.errors import UnavailableError
from workbench.worker.aftermath import Aftermath, Observer
from workbench.worker.device import DeviceProgram
from workbench.worker.fingerprint import export_fingerprint
from workbench.worker.instruments import Instruments, TapNotice, TapSender
from workbench.worker.models import Models
from workbench.worker.plugin import import_plugin
from workbench.worker.protocol.blobs import Blobs
from workbench.worker.protocol.forms import ModelForm
from workbench.worker.user_code.user_export import Exporter, ExportForm, ExportResult
from workbench.worker.wiring import Wired, Wiring

_M_PERTURB = -6  # from glibc's malloc.h
# A kernel's scratch space can have any size, so poison blocks of every power of two from 64 bytes to 4 MiB.
_SCRATCH_BLOCKS = [Layout.dense([1 << power], torch.float32) for power in range(4, 21)]


@dataclass(frozen=True)
class EngineSettings:
    module: str  # with `name`, where the backend's class is found
    name: str
    options: Mapping[str, object]
    plugin: str | None = None  # a module's name or a file, to import first
    threads: int | None = None


@dataclass(frozen=True)
class Ran:
    outputs: Tensors
    seconds: float
    overwritten: tuple[str, ...]  # the inputs and buffers that the call changed, and the model does not
    shared: tuple[tuple[int, str], ...]  # each output that should have memory of its own, and what it shares that with


@dataclass(frozen=True)
class Inspection:
    """What a loaded program tells of itself."""

    facts: Mapping[str, str]
    # Operator counts by the engine's own names: those on the engine, and those that fell back.
    placement: tuple[Mapping[str, int], Mapping[str, int]] | None
    not_checked: tuple[str, ...]


class EngineCommands:
    def __init__(self, blobs: Blobs, notify: Callable[[TapNotice], None], settings: EngineSettings) -> None:
        if settings.threads:
            torch.set_num_threads(settings.threads)
        if fill := os.environ.get("MALLOC_PERTURB_"):  # glibc read its variables before this process was forked
            with contextlib.suppress(AttributeError, ValueError):
                ctypes.CDLL(None).mallopt(_M_PERTURB, int(fill))
        if settings.plugin:
            import_plugin(settings.plugin)
        self.backend = getattr(importlib.import_module(settings.module), settings.name)(**settings.options)
        self.models = Models(
            blobs, getattr(self.backend, "eager_device", None) or str(settings.options.get("on", "cpu"))
        )
        self.exporter = Exporter(blobs)
        self.notify, self.plugin = notify, settings.plugin
        self.programs: dict[str, Any] = {}  # by job; backends/protocol.py lists the methods that one may have
        self.observers: dict[str, Observer] = {}
        self.kept: Tensors = ()
        self.reported: set[tuple[Site, tuple[str, ...]]] = set()

    def describe(self, exports: bool = True) -> dict[str, str]:
        if exports and hasattr(self.backend, "check_exporter"):
            self.backend.check_exporter()
        declared = [self.backend.engine_info] if hasattr(self.backend, "engine_info") else []
        facts = {**self.backend.describe(), "python": sys.version.split()[0], **package_versions(declared)}
        if self.plugin in sys.modules and hasattr(sys.modules[self.plugin], "__version__"):
            facts[self.plugin] = sys.modules[self.plugin].__version__
        facts |= {**precision_flags(), **relevant_variables(declared)}
        return {key: str(value) for key, value in facts.items()}

    def build(self, model: ModelForm, inputs: Tensors, folder: str) -> None:
        with torch.no_grad():
            self.backend.build(self.models.get(model), inputs, Path(folder))

    def export(
        self, form: ExportForm, model: ModelForm, names: Sequence[str], inputs: Tensors, to: str
    ) -> ExportResult:
        if hasattr(self.backend, "load_libraries"):
            self.backend.load_libraries()
        return self.exporter.export(form, model, names, inputs, to)

    def export_source(self, form: ExportForm) -> str:
        return self.exporter.source(form)

    def fingerprint(self, model: ModelForm, inputs: Tensors) -> str:
        return export_fingerprint(Models(self.models.blobs).get(model), inputs)  # a copy, since a call may change it

    def rebuild(self, model: ModelForm) -> None:
        """Raises if the model cannot be made in this environment."""
        self.models.get(model)

    def open(self, key: str, folder: str, wiring: Wiring | None = None) -> bool:
        """Like `load`, it returns whether the program runs in processes of its own."""
        program = self.backend.open(Path(folder))
        self.observers[key] = Observer()
        self.programs[key] = Wired(program, wiring) if wiring else program
        return hasattr(self.programs[key], "relaunch")

    def load(self, key: str, model: ModelForm, inputs: Tensors) -> bool:
        module = self.models.get(model)
        self.observers[key] = Observer(module, self.models.device)
        self.programs[key] = self.backend.load(module, inputs)
        return hasattr(self.programs[key], "relaunch")

    def run(
        self,
        key: str,
        inputs: Tensors,
        instruments: Instruments | None = None,
        keep: bool = False,
        aftermath: Aftermath | None = None,
    ) -> Ran:
        """With `keep`, the outputs stay here for `take`, so that they never all sit in the user's process at once."""
        program = self.programs[key]
        watched = aftermath or Aftermath()
        seconds = 0.0
        if watched.needs_state and getattr(program, "starts_anew", False):
            raise UnavailableError(
                "This runner starts anew for each call, so it cannot keep the model's state. Build one that has "
                "--server_mode."
            )

        shared: dict[int, str] = {}

        def call(given: Tensors) -> Sequence[torch.Tensor]:
            nonlocal seconds
            kept = {f"input {index}": given[index] for index in watched.kept_inputs}
            start = time.perf_counter()
            outputs = self._instrumented(program, given, instruments, kept) if instruments else program(*given)
            fetched = list(outputs if keep else map(on_cpu, outputs))
            seconds = time.perf_counter() - start
            shared.update(self.observers[key].sharing_memory(outputs, given, watched))
            return fetched

        with torch.no_grad():
            self.kept, overwritten = self.observers[key].call(call, inputs, watched)
        return Ran(() if keep else self.kept, seconds, overwritten, tuple(shared.items()))

    def take(self, index: int) -> torch.Tensor:
        return on_cpu(self.kept[index])

    def inspect(self, key: str) -> Inspection:
        program = self.programs[key]
        placement = program.placement() if hasattr(program, "placement") else None
        not_checked = tuple(program.not_checked()) if hasattr(program, "not_checked") else ()
        return Inspection(program.facts() if hasattr(program, "facts") else {}, placement, not_checked)

    def overwritten(self, key: str, inputs: Tensors) -> list[str]:
        program = self.programs[key]
        if isinstance(program, DeviceProgram):
            return program.overwritten(inputs)
        before = [digest(tensor) for tensor in inputs]
        self.run(key, inputs)
        return [f"input {index}" for index, tensor in enumerate(inputs) if digest(tensor) != before[index]]

    def kernels(self, key: str, inputs: Tensors) -> list[str]:
        return self.programs[key].kernels(inputs)

    def relaunch(self) -> None:
        for program in self.programs.values():
            program.relaunch()

    def close(self) -> None:
        for program in self.programs.values():
            if hasattr(program, "close"):
                program.close()

    def _instrumented(
        self, program: DeviceProgram, inputs: Tensors, instruments: Instruments, kept: Mapping[str, torch.Tensor]
    ) -> Tensors:
        tap, poison = instruments.tap, instruments.poison
        pin = Pin(set(instruments.pins), str(program.device), instruments.pin_to)
        deferred = tap == "deferred"
        sender = TapSender(self.notify, self.reported)
        tapper = Tap(sender.report, sender.announce, program.weights, deferred=deferred, kept=kept) if tap else None
        if poison:
            program.poison(poison.value, _SCRATCH_BLOCKS, ())

        def handle(call: Call) -> object:
            # Poison again before each operator, since a run reuses its own blocks and soon overwrites them.
            if poison and not call.may_alias:
                program.poison(poison.value, poison.blocks.get(call.site.op, ()), call.tensors)
            result = tapper(call) if tapper and call.site not in pin.sites else pin(call)
            if instruments.synchronize:
                program.synchronize()
            return result

        outputs = program.run(inputs, handle)
        if tapper:
            tapper.flush()
        return outputs
