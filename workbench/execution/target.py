"""A backend as probes see it: something that starts fresh processes and runs jobs in them."""

from __future__ import annotations

import copy
import functools
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from workbench.backends.protocol import Compiler, OpensFiles
from workbench.backends.spec import Spec
from workbench.execution.cache import cached, content_key
from workbench.graph.ir import Graph, Site, Tensors
from workbench.graph.serial import graph_from_json, graph_to_json
from workbench.graph.tap import Observation
from workbench.numerics.layout import Layout
from workbench.results.errors import Crashed, Hung, InputError, UnavailableError
from workbench.worker.blobs import Blobs
from workbench.worker.instruments import Instruments, TapListener
from workbench.worker.process import Raised, Worker

_START_SECONDS = 600.0
_LOAD_SECONDS = 3600.0
# An exception like this is the device failing, where most mean that the engine does not support the model.
_DEVICE_FAILURE = re.compile(r"illegal (memory|instr)|misaligned addr|device.?lost|launch fail|AcceleratorError", re.I)


@dataclass(frozen=True, eq=False)
class Job:
    """A model and the layout of the inputs that it will get."""

    key: str  # equal for jobs that one loaded program can serve
    model: Mapping[str, Any]  # in a form that worker.models understands, or {"file": path}
    inputs: Tensors
    cpu_seconds: float = 0.0
    lasting: bool = True  # the key covers all of the content, so a build may be kept for later investigations
    size: int = 0  # operators


@dataclass(frozen=True, eq=False)
class CallResult:
    outputs: Tensors = ()
    seconds: float = math.nan
    failure: Literal["crash", "hang"] | None = None
    detail: str = ""


@dataclass(frozen=True)
class Inspection:
    """What a loaded program tells of itself."""

    facts: Mapping[str, str]
    # Operator counts by the engine's own names: those on the engine, and those that fell back.
    placement: tuple[Mapping[str, int], Mapping[str, int]] | None


@dataclass
class _History:
    """Shared by a target and its variants."""

    slowest: float = 0.0
    succeeded: set[str] = field(default_factory=set)
    operators_built: int = 0


class Target:
    def __init__(self, spec: Spec, blobs: Blobs, check: Callable[[], None], libraries: Sequence[str] = ()) -> None:
        self.spec, self.blobs, self.check, self.libraries = spec, blobs, check, libraries
        self.kind, self.options = spec.backend()
        self.backend = self.kind(**self.options)
        self.family: Sequence[str] = getattr(self.backend, "build_imports", ())
        self.extra_env: dict[str, str] = {}
        self.history = _History()
        self._facts: dict[str, str] | None = None
        self._builder: Worker | None = None
        self._parked: Session | None = None

    def __enter__(self) -> Target:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def can(self, ability: type) -> bool:
        return isinstance(self.backend, ability)

    def switched(self, options: Mapping[str, Any], env: Mapping[str, str]) -> Target:
        """The same backend with other settings."""
        other = Target(self.spec.changed(options, env), self.blobs, self.check, self.libraries)
        other.history, other.extra_env = self.history, self.extra_env
        return other

    def replaced(self, kind: type, options: Mapping[str, Any]) -> Target:
        """Another backend in the same environment."""
        other = self.with_late_env({})
        other.kind, other.options, other.backend, other._facts = kind, dict(options), kind(**options), None
        return other

    def with_late_env(self, variables: Mapping[str, str]) -> Target:
        """With variables that are read only after torch has been imported, which spares importing it again."""
        other = copy.copy(self)
        other._builder = other._parked = None
        other.extra_env = {**self.extra_env, **variables}
        return other

    @property
    def facts(self) -> dict[str, str]:
        """Raises UnavailableError if the backend cannot run here."""
        if self._facts is None:
            with self.start() as worker, not_a_finding(f"{self.spec.name} does not start"):
                self._facts = worker.ask("describe", timeout=_START_SECONDS)
        assert self._facts is not None
        return self._facts

    def graph_job(self, graph: Graph, inputs: Tensors, cpu_seconds: float = 0.0) -> Job:
        form = {"graph": graph_to_json(graph, self.blobs.put)}
        key = content_key(form, [Layout.of(tensor) for tensor in inputs])
        return Job(key, form, inputs, cpu_seconds, size=len(graph.nodes))

    def run_script(self, path: Path, env: Mapping[str, str]) -> tuple[int, int]:
        """A reproducer's exit statuses, on the engine and with --cpu.

        It runs in the backend's Python environment, with no plugin, and with `env` in place of the SPEC's variables.
        """
        python, quiet = self.spec.get("python"), self.spec.info.no_telemetry
        with Worker(self.check, python=python, family=self.family, late_env=env, no_telemetry=quiet) as worker:
            on_engine, on_cpu = worker.ask("run_script", path=str(path))
        return on_engine, on_cpu

    def start(self) -> Worker:
        spec = self.spec
        given = " ".join({**spec.env, **self.extra_env})  # for a backend that passes them on to another machine
        worker = Worker(
            self.check,
            python=spec.get("python"),
            env=spec.env,
            late_env={**self.extra_env, "WORKBENCH_GIVEN_VARIABLES": given},
            family=self.family,
            libraries=self.libraries,
            no_telemetry=spec.info.no_telemetry,
            safe_to_preload=spec.info.safe_to_preload,
        )
        # Another environment must not see our packages, but it does need the file of a third party's backend.
        home = Path(sys.modules[self.kind.__module__].__file__ or "").parents[self.kind.__module__.count(".")]
        path = (
            sys.path if not spec.get("python") else [] if self.kind.__module__.startswith("workbench.") else [str(home)]
        )
        try:
            with not_a_finding(f"The worker for {spec.name} does not start", "It needs torch 2.10 or later."):
                worker.ask(
                    "start",
                    timeout=_START_SECONDS,
                    scratch=str(self.blobs.folder),
                    path=path,
                    backend=[self.kind.__module__, self.kind.__qualname__],
                    options=self.options,
                    plugin=spec.get("plugin"),
                    threads=spec.get("threads"),
                )
        except BaseException:
            worker.close()
            raise
        return worker

    def built(self, job: Job) -> Path:
        def build(folder: Path) -> None:
            if "file" in job.model:
                if not self.can(OpensFiles):
                    raise InputError(
                        f"{self.spec.name} cannot run {Path(job.model['file']).name}. Use an executorch backend."
                    )
                self.backend.adopt(Path(job.model["file"]), folder)
                return
            if self._builder is None or not self._builder.usable:
                self._builder = self.start()  # kept, since an exporter's first use is by far its slowest
            advice = "Change that part of the model, or run it on an eager backend such as cpu."
            if self.spec.name != "cpu" and "graph" not in job.model:
                advice += " If its shapes depend on its inputs' values, wrap it in Case(..., freeze=True)."
            with not_a_finding(f"The model does not export for {self.spec.name}", advice):
                self._builder.ask("build", model=job.model, inputs=job.inputs, folder=str(folder))
            self.history.operators_built += job.size

        settings = getattr(self.backend, "build_settings", self.options)
        versions = {key: value for key, value in self.facts.items() if key not in ("device", "MALLOC_PERTURB_")}
        key = content_key(job.key, self.kind, settings, self.spec.get("python"), dict(self.spec.env), versions)
        # A third party's backend, or a plugin, can change without its version doing so.
        lasting = job.lasting and self.kind.__module__.startswith("workbench.") and not self.spec.get("plugin")
        return cached(key, build, None if lasting else self.blobs.folder)

    @contextmanager
    def session(self) -> Iterator[Session]:
        """A fresh process of the engine."""
        session, self._parked = self._parked, None
        if session is None:
            session = Session(self, self.start())
        else:
            session.relaunch()
        try:
            yield session
        finally:
            if session.relaunchable and session.worker.usable and self._parked is None:
                self._parked = session
            else:
                session.worker.close()

    def close(self) -> None:
        for worker in (self._builder, self._parked and self._parked.worker):
            if worker:
                worker.close()
        self._builder = self._parked = None

    def timeout(self, job: Job, first_call: bool) -> float:
        """Generous, since calling a slow engine hung is a wrong verdict: software drivers are 100 times slower."""
        compiling = getattr(self.backend, "first_call_seconds", 0.0) if first_call else 0.0
        if given := self.spec.get("timeout"):
            return given + compiling
        if job.key in self.history.succeeded:
            return compiling + max(20.0, 20 * self.history.slowest)
        return compiling + max(60.0, 300 * job.cpu_seconds, 20 * self.history.slowest)


class Session:
    def __init__(self, target: Target, worker: Worker) -> None:
        self.target, self.worker = target, worker
        self.relaunchable = False
        self.dead = False
        self._loaded: set[str] = set()
        self._called: set[str] = set()

    def relaunch(self) -> None:
        self.worker.ask("relaunch")
        self.dead = False

    def load(self, job: Job) -> None:
        if job.key in self._loaded:
            return
        target = self.target
        how = {"folder": str(target.built(job))} if target.can(Compiler) else {"model": job.model, "inputs": job.inputs}
        if "file" in how.get("model", ()):
            raise InputError(f"{target.spec.name} cannot run a .pte file. Use an executorch backend.")
        with not_a_finding(f"{target.spec.name} cannot load the model"):
            command = "open" if "folder" in how else "load"
            self.relaunchable = self.worker.ask(command, timeout=_LOAD_SECONDS, key=job.key, **how)
        self._loaded.add(job.key)

    def run(
        self,
        job: Job,
        inputs: Tensors | None = None,
        *,
        instruments: Instruments | None = None,
        listener: TapListener | None = None,
        keep: bool = False,
    ) -> CallResult:
        """One call. With `keep`, the outputs stay in the worker, for `kept_outputs` to fetch one by one."""
        self.load(job)
        target, history = self.target, self.target.history
        timeout = target.timeout(job, job.key not in self._called)
        self._called.add(job.key)
        inputs = job.inputs if inputs is None else inputs
        extras = {**(instruments.to_json() if instruments else {}), **({"keep": True} if keep else {})}
        notify = listener and functools.partial(_pass_on, listener)
        try:
            reply = self.worker.ask("run", timeout=timeout, notify=notify, key=job.key, inputs=inputs, **extras)
        except (Crashed, Hung) as error:
            self.dead = True
            return CallResult(failure="hang" if isinstance(error, Hung) else "crash", detail=str(error))
        except Raised as error:
            worked_before = job.key in history.succeeded and not extras and "memory" not in str(error).lower()
            if not worked_before and not _DEVICE_FAILURE.search(str(error)):
                raise UnavailableError(f"{target.spec.name} cannot run the model ({error}).") from None
            self.dead = True
            return CallResult(failure="crash", detail=f"it raised {error}")
        if not extras:
            history.succeeded.add(job.key)
            history.slowest = max(history.slowest, reply["seconds"])
        return CallResult(tuple(reply["outputs"]), reply["seconds"])

    def kept_outputs(self, count: int) -> Iterator[torch.Tensor]:
        """One at a time, after a run with keep=True."""
        return (self.worker.ask("take", index=index) for index in range(count))

    def inspect(self, job: Job) -> Inspection:
        told = self._ask("inspect", job)
        return Inspection(told.get("facts", {}), told.get("placement"))

    def overwritten(self, job: Job) -> list[str]:
        """Run once, and name the inputs, weights and earlier outputs that the call has changed."""
        return self._ask("overwritten", job, inputs=job.inputs)

    def kernels(self, job: Job) -> list[str]:
        """Run once, and name the operators as a watchable device gets them."""
        return self._ask("kernels", job, inputs=job.inputs)

    def _ask(self, command: str, job: Job, **arguments: Any) -> Any:
        self.load(job)
        with not_a_finding(f"{self.target.spec.name} failed"):
            return self.worker.ask(command, timeout=self.target.timeout(job, True), key=job.key, **arguments)


def _pass_on(listener: TapListener, notice: dict[str, Any]) -> None:
    if "starting" in notice:
        listener.starting(Site(*notice["starting"]))
        return
    seen = None
    if "graph" in notice:
        graph = graph_from_json(notice["graph"], torch.empty)
        seen = Observation(graph, tuple(notice["inputs"]), tuple(notice["outputs"]), notice["overwrote"])
    site, contents = notice["fingerprint"][:3], notice["fingerprint"][3:]
    listener.observed(Site(*site), tuple(contents), seen)


@contextmanager
def not_a_finding(what: str, advice: str = "") -> Iterator[None]:
    """A death or an exception before the model runs means that we could not test it."""
    try:
        yield
    except (Raised, Crashed, Hung) as error:
        raise UnavailableError(f"{what} ({error}). {advice}".strip()) from None


def reference_worker(blobs: Blobs, check: Callable[[], None], libraries: Sequence[str]) -> Worker:
    worker = Worker(check, late_env={"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, libraries=libraries)
    try:
        with not_a_finding("The worker for the reference does not start"):
            worker.ask("start", scratch=str(blobs.folder), path=[os.fspath(entry) for entry in sys.path])
    except BaseException:
        worker.close()
        raise
    return worker
