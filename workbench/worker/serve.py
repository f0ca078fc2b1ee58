"""A worker's main loop: one command at a time, until the other side closes the connection."""

from __future__ import annotations

import contextlib
import functools
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import torch

from workbench.results.errors import WorkbenchError
from workbench.worker import reference, wire
from workbench.worker.blobs import Blobs
from workbench.worker.engine import Engine

_REFERENCE = {
    f.__name__: f for f in (reference.trace_model, reference.fold, reference.floors, reference.repeats_itself)
}


class _Terminated(BaseException):
    pass


def serve(link: socket.socket, forked_threads: int) -> None:
    if forked_threads:
        _finish_starting(forked_threads)
    signal.signal(signal.SIGTERM, _terminate)
    server = _Server(link)
    try:
        with contextlib.suppress(EOFError, ConnectionError, _Terminated):
            while True:
                server.answer(**wire.read(link.recv_into))
    finally:
        if server.engine:
            server.engine.close()


class _Server:
    blobs: Blobs

    def __init__(self, link: socket.socket) -> None:
        self.link = link
        self.engine: Engine | None = None
        self.modules = set(sys.modules)
        self.sending = threading.Lock()

    def answer(self, command: str, arguments: dict[str, Any]) -> None:
        try:
            message = {"reply": self._handler(command)(**arguments)}
        except Exception as error:
            message = {
                "kind": type(error).__name__ if isinstance(error, WorkbenchError) else "",
                "error": _explain(error),
            }
        fresh = [name for name in list(sys.modules) if name not in self.modules]
        self.modules.update(fresh)
        self._send({**message, "imported": fresh})

    def _handler(self, command: str) -> Any:
        if command == "start":
            return self._start
        if command == "run_script":
            return _run_script
        if command in _REFERENCE:
            return functools.partial(_REFERENCE[command], self.blobs)
        return getattr(self.engine, command)

    def _start(self, scratch: str, path: list[str], **engine: Any) -> None:
        sys.path[:0] = [entry for entry in path if entry not in sys.path]
        self.blobs = Blobs(Path(scratch))
        if engine:
            self.engine = Engine(self.blobs, lambda notice: self._send({"notice": notice}), **engine)

    def _send(self, message: dict[str, Any]) -> None:
        with self.sending:
            wire.write(message, self.link.sendall)


def _run_script(path: str) -> tuple[int, int]:
    """A reproducer's exit statuses, on the engine and with --cpu.

    The first run is a new interpreter, just as a maintainer will start it. The second is a fork of this unused worker,
    which spares importing the engine again.
    """
    on_engine = subprocess.Popen([sys.executable, path])
    if (pid := os.fork()) == 0:
        status, sys.argv = 3, [path, "--cpu"]
        try:
            runpy.run_path(path, run_name="__main__")
            status = 0
        except SystemExit as end:
            status = end.code if isinstance(end.code, int) else int(end.code is not None)
        finally:
            os._exit(status)
    return on_engine.wait(), os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _finish_starting(threads: int) -> None:
    """Do what `import torch` does in a new process, and the launcher held back."""
    torch.set_num_threads(threads)
    torch.default_generator.seed()
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1":
        torch._import_device_backends()


def _terminate(*_: object) -> None:
    raise _Terminated


def _explain(error: BaseException) -> str:
    """The first lines of the root cause: exporters wrap it in pages of advice."""
    if isinstance(error, WorkbenchError):
        return str(error)
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:2])[:400]}"
