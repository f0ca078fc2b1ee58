"""A worker's main loop: one command at a time, until the other side closes the connection."""

from __future__ import annotations

import contextlib
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, cast

import torch

from workbench.cases.torch_settings import TorchSettings
from workbench.environment.collect import TorchFacts, describe_torch
from workbench.results.errors import WorkbenchError
from workbench.worker.eager import EagerCommands
from workbench.worker.engine import EngineCommands, EngineSettings
from workbench.worker.instruments import TapNotice
from workbench.worker.models import unpickle
from workbench.worker.protocol import wire
from workbench.worker.protocol.blobs import Blobs
from workbench.worker.protocol.forms import Operators, Pickled
from workbench.worker.protocol.messages import Command, Count, Reply
from workbench.worker.reference import ReferenceCommands
from workbench.worker.twin import TwinCommands
from workbench.worker.user_code.dependency_walk import file_of, is_users_module
from workbench.worker.user_code.imported_files import imports_digest
from workbench.worker.user_code.operators import register

_SCRIPT_ERROR = 3  # the exit status if even the script's hook for exceptions raises
_ONLY_A_PLACE = re.compile(r"Exception from \S+:\d+:")  # Each layer of OpenVINO puts one before the cause.


class _Terminated(BaseException):
    """Its argument is the signal."""


def serve(link: socket.socket, forked_threads: int) -> None:
    if forked_threads:
        _finish_starting(forked_threads)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _terminate)
    server, ended_by = Server(link), 0
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                server.answer(wire.read(link.recv_into))
    except _Terminated as terminated:
        (ended_by,) = terminated.args
    finally:
        if server.engine:
            server.engine.close()
    if ended_by:  # die of the signal after all, so that the other side does not take this for a crash
        signal.signal(ended_by, signal.SIG_DFL)
        signal.raise_signal(ended_by)


class Server:
    """Has the commands that set a worker up, and passes the others on."""

    reference: ReferenceCommands
    twin: TwinCommands
    eager: EagerCommands

    def __init__(self, link: socket.socket) -> None:
        self.link = link
        self.engine: EngineCommands | None = None
        self.modules = set(sys.modules)
        self.sending = threading.Lock()

    def start(
        self,
        scratch: str,
        path: list[str],
        operators: Operators,
        settings: TorchSettings,
        engine: EngineSettings | None = None,
    ) -> None:
        """`scratch` is the folder of the blobs, and `path` is added to `sys.path`."""
        sys.path[:0] = [entry for entry in path if entry not in sys.path]
        blobs = Blobs(Path(scratch))
        self.reference = ReferenceCommands(blobs, self._send)
        self.twin = TwinCommands(blobs)
        if engine:
            self.engine = EngineCommands(blobs, self._send, engine)
            self.eager = EagerCommands(self.engine.models, self.engine.backend)
        register(operators, blobs)
        settings.apply()

    def plugin_code(self, plugin: str) -> str:
        """A hash of the user's code that starting the engine has imported, and of all that this may yet import."""
        files = [file_of(module) for module in list(sys.modules.values()) if is_users_module(module)]
        return imports_digest(files, [] if plugin.endswith(".py") else [plugin])

    def describe_torch(self) -> TorchFacts:
        return describe_torch()

    def call(self, function: Pickled) -> Pickled:
        """For work that needs the user's own Python environment, and so may be written in any part of the workbench."""
        return cast(Callable[[], Pickled], unpickle(function, self.reference.blobs))()

    def run_script(self, words: list[str], log: str, in_a_fork: bool = False) -> int:
        """The exit status of a Python script, given with its arguments. Its standard error goes to the file `log`.

        A fork of this worker, which must be unused, spares the script whatever the worker has imported.
        """
        with open(log, "wb") as errors:
            if not in_a_fork or sys.platform != "linux":  # On macOS, a fork is unsafe once torch has loaded.
                return subprocess.call([sys.executable, *words], stderr=errors)
            if (pid := os.fork()) == 0:
                self.link.close()
                os.dup2(errors.fileno(), sys.stderr.fileno())
                _become_script(words)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def answer(self, command: object) -> None:
        assert isinstance(command, Command)
        owner, method = command.method.split(".")
        result = None
        error = None
        error_class = ""
        try:
            service = self if owner == "Server" else getattr(self, owner.removesuffix("Commands").lower())
            result = getattr(service, method)(*command.args, **command.kwargs)
        except Exception as raised:
            error = _explain(raised)
            error_class = type(raised).__name__ if isinstance(raised, WorkbenchError) else ""
        fresh = []
        if len(sys.modules) != len(self.modules):
            fresh = [name for name in list(sys.modules) if name not in self.modules]
            self.modules = set(sys.modules)
        self._send(Reply(fresh, result, error, error_class))

    def _send(self, message: Reply | TapNotice | Count) -> None:
        with self.sending:
            wire.write(message, self.link.sendall)


def _finish_starting(threads: int) -> None:
    """Do what `import torch` does in a new process, which the launcher held back."""
    torch.set_num_threads(threads)
    torch.default_generator.seed()
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1":
        torch._import_device_backends()


def _become_script(words: list[str]) -> NoReturn:
    """Ends this process with the status and the message of an interpreter that ran the script."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    sys.argv = words
    status = _SCRIPT_ERROR
    try:
        runpy.run_path(words[0], run_name="__main__")
        status = 0
    except SystemExit as end:
        if end.code is None or isinstance(end.code, int):
            status = end.code or 0
        else:
            print(end.code, file=sys.stderr)
            status = 1
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)  # A reproducer's own hook ends it with another status.
        status = 1
    finally:
        sys.stderr.flush()
        os._exit(status)


def _terminate(number: int, _: object) -> None:
    raise _Terminated(number)


def _explain(error: BaseException) -> str:
    """The first lines of the root cause: exporters wrap it in pages of advice."""
    if isinstance(error, WorkbenchError):
        return str(error)
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    telling = [line for line in lines if not _ONLY_A_PLACE.fullmatch(line)] or lines
    return f"{type(error).__name__}: {' '.join(telling[:2])[:400]}"
