"""Runs a file, or one of its nodes, on a plain CPU path of its format."""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path

from workbench.backends.spec import parse_spec
from workbench.execution.cache import content_key
from workbench.execution.sessions.job import UNTIMED_CPU_SECONDS, Job
from workbench.execution.sessions.session import Session
from workbench.execution.sessions.target import Target
from workbench.formats.protocol import ModelFile, PlainPath
from workbench.graph.ir import Tensors
from workbench.results.errors import UnavailableError
from workbench.worker.protocol.forms import FileForm

_MOST_LOADED = 200  # files in one process, which keeps each of them


class NoEnd(UnavailableError):
    """A run on a plain path took longer than its timeout."""


class PlainRunner:
    """One plain path, beside a backend that it is to judge. Its process ends when that backend's target is closed.

    It has neither the backend's plugin nor its variables. If both are the same engine, it has the same release.
    """

    def __init__(self, path: PlainPath, backend: Target) -> None:
        self.title, self._backend = path.title, backend
        spec = dataclasses.replace(parse_spec(path.spec), exports=False)
        self._choices = list(spec.options)
        if spec.info.packages[:1] == backend.spec.info.packages[:1]:
            shared = {key: value for key, value in backend.spec.options.items() if key in ("python", "release")}
            spec = spec.changed(shared, {})
        if timeout := backend.spec.get("timeout"):
            spec = spec.changed({"timeout": timeout}, {})
        self.target = Target(spec, backend.blobs, backend.clock)
        self._open = contextlib.ExitStack()
        self._loaded = set[Path]()
        self._session: Session | None = None
        backend.on_close.append(self.close)

    @property
    def shares_kernels(self) -> bool:
        """The backend is the same engine on the same device, so one fault can be in both."""
        ours, theirs = self.target.facts, self._backend.facts
        return not self._backend.spec.get("plugin") and all(
            ours[key] == theirs.get(key) for key in ("engine", "device")
        )

    @property
    def is_the_backend(self) -> bool:
        ours, theirs = self.target.backend, self._backend.backend
        return self.shares_kernels and all(getattr(ours, key) == getattr(theirs, key, None) for key in self._choices)

    def load(self, path: Path) -> Session:
        """Raises UnavailableError if it does not take the file."""
        if len(self._loaded) >= _MOST_LOADED or (self._session and not self._session.worker.usable):
            self.close()
        if self._session is None:
            self._session = self._open.enter_context(self.target.session())
        self._loaded.add(path)
        self._session.load(file_job(path, ()))
        return self._session

    def run(self, path: Path, inputs: Tensors) -> Tensors:
        """Raises UnavailableError if it gives no outputs, for whatever reason."""
        result = self.load(path).run(file_job(path, inputs))
        if result.failure:
            self.close()
            raise (NoEnd if result.failure == "hang" else UnavailableError)(result.detail)
        return result.outputs

    def close(self) -> None:
        self._open.close()
        self.target.close()
        self._session, self._loaded = None, set()


def plain_runners(file: ModelFile, backend: Target) -> list[PlainRunner]:
    """Those whose engine is installed, the plainest first."""
    runners = []
    for path in file.format.plain_paths(file):
        with contextlib.suppress(UnavailableError):
            runner = PlainRunner(path, backend)
            assert runner.target.facts
            runners.append(runner)
    return runners


def file_job(path: Path, inputs: Tensors, cpu_seconds: float = UNTIMED_CPU_SECONDS) -> Job:
    return Job(content_key(str(path)), FileForm(str(path)), inputs, cpu_seconds, lasting=False)
