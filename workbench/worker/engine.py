"""The commands of a worker that runs an engine."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import importlib.util
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from workbench.environment.collect import package_versions, precision_flags, relevant_variables
from workbench.graph.ir import Site
from workbench.graph.serial import graph_to_json
from workbench.graph.tap import Observation, Pin, Tap, to_host
from workbench.graph.watch import Call
from workbench.numerics.layout import Layout, digest
from workbench.results.errors import InputError, UnavailableError
from workbench.worker.blobs import Blobs
from workbench.worker.device import DeviceProgram
from workbench.worker.models import Models

_M_PERTURB = -6  # glibc's malloc.h


class Engine:
    def __init__(
        self,
        blobs: Blobs,
        notify: Callable[[Any], None],
        backend: list[str],
        options: dict[str, Any],
        plugin: str | None,
        threads: int | None,
    ) -> None:
        if threads:
            torch.set_num_threads(threads)
        if fill := os.environ.get("MALLOC_PERTURB_"):  # glibc read its variables before this process was forked
            with contextlib.suppress(AttributeError, ValueError):
                ctypes.CDLL(None).mallopt(_M_PERTURB, int(fill))
        if plugin:
            _import_plugin(plugin)
        module, name = backend
        self.backend = getattr(importlib.import_module(module), name)(**options)
        self.models = Models(blobs, getattr(self.backend, "eager_device", None) or options.get("on", "cpu"))
        self.notify, self.plugin = notify, plugin
        self.programs: dict[str, Any] = {}
        self.kept: list[torch.Tensor] = []
        self.reported: set[tuple[Any, ...]] = set()

    def describe(self) -> dict[str, str]:
        declared = [self.backend.engine_info] if hasattr(self.backend, "engine_info") else []
        facts = {**self.backend.describe(), "python": sys.version.split()[0], **package_versions(declared)}
        if self.plugin in sys.modules and hasattr(sys.modules[self.plugin], "__version__"):
            facts[self.plugin] = sys.modules[self.plugin].__version__
        facts |= {**precision_flags(), **relevant_variables(declared)}
        return {key: str(value) for key, value in facts.items()}

    def build(self, model: dict[str, Any], inputs: list[torch.Tensor], folder: str) -> None:
        with torch.no_grad():
            self.backend.build(self.models.get(model), tuple(inputs), Path(folder))

    def rebuilds(self, model: dict[str, Any]) -> None:
        """Raises if the model cannot be made in this environment."""
        self.models.get(model)

    def open(self, key: str, folder: str) -> bool:
        """Whether the program runs in processes of its own."""
        self.programs[key] = self.backend.open(Path(folder))
        return hasattr(self.programs[key], "relaunch")

    def load(self, key: str, model: dict[str, Any], inputs: list[torch.Tensor]) -> bool:
        self.programs[key] = self.backend.load(self.models.get(model), tuple(inputs))
        return hasattr(self.programs[key], "relaunch")

    def run(self, key: str, inputs: list[torch.Tensor], keep: bool = False, **instruments: Any) -> dict[str, Any]:
        """With `keep`, the outputs stay here for `take`, so that they never all sit in the user's process at once."""
        program, start = self.programs[key], time.perf_counter()
        with torch.no_grad():
            outputs = self._instrumented(program, inputs, **instruments) if instruments else program(*inputs)
            self.kept = [tensor if tensor.device.type == "cpu" else to_host(tensor) for tensor in outputs]
        del outputs
        return {"seconds": time.perf_counter() - start, "outputs": [] if keep else self.kept}

    def take(self, index: int) -> torch.Tensor:
        return self.kept[index]

    def inspect(self, key: str) -> dict[str, Any]:
        program = self.programs[key]
        return {name: getattr(program, name)() for name in ("placement", "facts") if hasattr(program, name)}

    def overwritten(self, key: str, inputs: list[torch.Tensor]) -> list[str]:
        program = self.programs[key]
        if isinstance(program, DeviceProgram):
            return program.overwritten(tuple(inputs))
        before = [digest(tensor) for tensor in inputs]
        self.run(key, inputs)
        return [f"input {index}" for index, tensor in enumerate(inputs) if digest(tensor) != before[index]]

    def kernels(self, key: str, inputs: list[torch.Tensor]) -> list[str]:
        return self.programs[key].kernels(tuple(inputs))

    def relaunch(self) -> None:
        for program in self.programs.values():
            program.relaunch()

    def close(self) -> None:
        for program in self.programs.values():
            if hasattr(program, "close"):
                program.close()

    def _instrumented(
        self,
        program: DeviceProgram,
        inputs: list[torch.Tensor],
        tap: str = "",
        pins: list[list[Any]] | None = None,
        pin_to: str = "cpu",
        synchronize: bool = False,
        poison: tuple[float, dict[str, list[Any]]] | None = None,
    ) -> Any:
        pin = Pin({Site(*site) for site in pins or ()}, str(program.device), pin_to)
        tapper = Tap(self._report, self._announce, program.weights, deferred=tap == "deferred") if tap else None

        if poison:  # kernels' scratch space can have any size
            program.poison(poison[0], [Layout.dense([1 << power], torch.float32) for power in range(4, 21)], ())

        def handle(call: Call) -> Any:
            # Before each operator, since a run reuses its own blocks and would soon have overwritten the poison.
            if poison and not call.may_alias:
                program.poison(poison[0], [*map(Layout.from_json, poison[1].get(call.site.op, ()))], call.tensors)
            result = tapper(call) if tapper and call.site not in pin.sites else pin(call)
            if synchronize:
                program.synchronize()
            return result

        outputs = program.run(tuple(inputs), handle)
        if tapper:
            tapper.flush()
        return outputs

    def _announce(self, site: Site) -> None:
        self.notify({"starting": [site.op, site.module, site.occurrence]})

    def _report(self, seen: Observation) -> None:
        """A call that this process has reported before, with the same values, goes as its fingerprint alone."""
        site = seen.node.site
        fingerprint = [site.op, site.module, site.occurrence, seen.overwrote, *map(digest, seen.inputs + seen.outputs)]
        notice: dict[str, Any] = {"fingerprint": fingerprint}
        if tuple(fingerprint) not in self.reported:
            self.reported.add(tuple(fingerprint))
            graph = graph_to_json(seen.graph, lambda _: None)
            notice.update(graph=graph, inputs=seen.inputs, outputs=seen.outputs, overwrote=seen.overwrote)
        self.notify(notice)


def _import_plugin(plugin: str) -> None:
    try:
        if not plugin.endswith(".py"):
            importlib.import_module(plugin)
            return
        spec = importlib.util.spec_from_file_location(Path(plugin).stem, plugin)
        assert spec and spec.loader
        sys.path.insert(0, str(Path(plugin).parent))
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except (InputError, UnavailableError):
        raise
    except Exception as error:
        raise UnavailableError(
            f"The plugin {plugin} does not import ({type(error).__name__}: {error}). Install it in this environment, "
            "or pass python=PATH for the one that has it."
        ) from None
