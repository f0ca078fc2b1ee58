"""The user's side of one worker process."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import signal
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import cast

from workbench.results.errors import Crashed, Hung, InputError, UnavailableError, WorkbenchError
from workbench.worker.instruments import HeldTensors, TapListener, TapNotice
from workbench.worker.launch import SERVE, Launcher, scratch_root
from workbench.worker.protocol import wire
from workbench.worker.protocol.messages import Command, Count, Reply, Result

_OUR_ERRORS = {kind.__name__: kind for kind in (InputError, UnavailableError, Crashed, Hung)}
_BARE_CODE = re.compile(r".{,80}\b0x[0-9a-fA-F]+\W*")  # a short error that ends in a code
_LONGEST_ERROR = 600  # characters
_POLL_SECONDS = 0.1  # between looks at whether the user has stopped the work
_GRACE_SECONDS = 1.0  # for a busy worker to end when it is told to
_CLEAN_UP_SECONDS = 15.0  # for an idle one, which may have files to remove on another machine
_DYING_SECONDS = 5.0  # between a worker's closing its connection and its exit
# A process raises these by its own doing. Any other signal was sent to it.
_CRASHES = {"SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGTRAP", "SIGSYS"}
# Libraries import much of themselves on first use. The launcher does that ahead for later workers.
_SAFE_TO_PRELOAD = ("torch.", "torchao.", "sympy", "onnx.", "workbench.")


class RaisedInWorker(WorkbenchError):
    """The model or the engine raised an exception in a worker, which lives on."""


class WorkerProcess:
    """A process that carries out one command at a time.

    Args:
        check: Called during every wait. It raises to end the wait.
        forkable: Whether `python` has a published torch, which is known to survive a fork. A vendor's may not.
        fresh: Start a new interpreter in any case, which has not imported torch yet.
        family: Slow modules of the engine. Workers of one family are forked from a process that has imported them.
        libraries: Further modules for that process to import, such as the model's.
        env: Variables that must be set before torch is imported.
        late_env: Variables that nothing reads until the worker has started.
        no_telemetry, safe_to_preload: As the engine declares them.
    """

    def __init__(
        self,
        check: Callable[[], None],
        *,
        python: str | None = None,
        forkable: bool = False,
        fresh: bool = False,
        env: Mapping[str, str] | None = None,
        family: Sequence[str] = (),
        libraries: Sequence[str] = (),
        late_env: Mapping[str, str] | None = None,
        no_telemetry: Mapping[str, str] | None = None,
        safe_to_preload: Sequence[str] = (),
    ) -> None:
        self.check = check
        self._safe_to_preload = (*_SAFE_TO_PRELOAD, *safe_to_preload)
        self._log = scratch_root() / f"{uuid.uuid4().hex}.log"
        self._is_over: Callable[[float], bool] | None = None
        self._waiting_since = 0.0
        self._busy = self._closed = False
        self._status: int | None = None
        forked = self._forked = (python is None or forkable) and not fresh and sys.platform == "linux"
        if forked:
            shared = [SERVE]
            if family or libraries:
                shared.append("torch._dynamo")  # They all import it.
            preload = [*shared, *family, *libraries]
            self._launcher = Launcher.take(shared, family, env or {}, no_telemetry or {}, python)
        else:
            preload = []
            self._launcher = Launcher.take((), (), {}, no_telemetry or {})
        self._link, theirs = socket.socketpair()
        self._link.settimeout(_POLL_SECONDS)
        try:
            variables = {**(env or {}), **(late_env or {})}
            self.pid = self._launcher.start(theirs, python or sys.executable, variables, preload, self._log, check)
        except BaseException:
            self._launcher.release()
            self._link.close()
            raise
        finally:
            theirs.close()

    def __enter__(self) -> WorkerProcess:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def usable(self) -> bool:
        return not self._closed and not self._busy

    @property
    def printed(self) -> int:
        """How many bytes it has written to its standard output and error."""
        return self._log.stat().st_size if self._log.exists() else 0

    def ask(
        self,
        command: Command[Result],
        *,
        timeout: float | Callable[[float], bool] = math.inf,
        listener: TapListener | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> Result:
        """The command's result. `listener` hears of taps meanwhile, and each of those restarts the timeout.

        That is in seconds, or is a function which says whether so many seconds are too long.
        """
        self._busy = True
        held: HeldTensors = {}
        logged = self.printed
        try:
            self._is_over = None
            wire.write(command, self._send)
            self._is_over = timeout if callable(timeout) else lambda waited: waited > timeout
            while True:
                self._waiting_since = time.monotonic()
                reply = wire.read(self._receive_into)
                if isinstance(reply, Reply):
                    break
                if listener and isinstance(reply, TapNotice):
                    reply.deliver(listener, held)
                elif progress and isinstance(reply, Count):
                    progress(reply.done, reply.total)
        except (EOFError, ConnectionError):
            raise self._death() from None
        except TimeoutError:
            waited = time.monotonic() - self._waiting_since
            if self._wait(_POLL_SECONDS) is not None:  # it was suspended, or its children hold the connection open
                raise self._death() from None
            self.close()
            raise Hung(f"no result after {int(waited)} s") from None
        self._busy = False
        if self._forked:
            self._launcher.worth_preloading += [m for m in reply.imported if m.startswith(self._safe_to_preload)]
        if reply.error is not None:
            raise _OUR_ERRORS.get(reply.error_class, RaisedInWorker)(self._explained(reply, logged))
        return cast(Result, reply.result)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._link.close()
        if self._busy:
            self._signal(signal.SIGTERM)
        if self._wait(_GRACE_SECONDS if self._busy else _CLEAN_UP_SECONDS) is None:
            self._signal(signal.SIGKILL)
            self._wait(_GRACE_SECONDS)
        self._launcher.release()
        self._log.unlink(missing_ok=True)

    def _explained(self, reply: Reply, logged: int) -> str:
        """An error that is only a code gets what the engine printed meanwhile, from byte `logged` of the log."""
        error = str(reply.error)
        if not _BARE_CODE.fullmatch(error) or reply.error_class:
            return error
        lines = self._log.read_bytes()[logged:].decode(errors="replace").splitlines()
        return " | ".join([error, *filter(None, map(str.strip, lines))])[:_LONGEST_ERROR]

    def _death(self) -> WorkbenchError:
        status = self._wait(_DYING_SECONDS)
        lines = self._log.read_bytes()[-4000:].decode(errors="replace").splitlines() if self._log.exists() else []
        last_words = " | ".join([line.strip() for line in lines if line.strip()][-3:])[-400:]
        self.close()
        if status is None and not self._launcher.is_alive:
            return UnavailableError("The worker was killed from outside, along with the process that starts workers.")
        name = _signal_name(-status) if status and status < 0 else ""
        if name == "SIGKILL":
            return UnavailableError(
                "The worker was killed from outside, most likely for lack of memory. Try a smaller size."
            )
        if name and name not in _CRASHES:
            return UnavailableError(f"The worker was stopped from outside, by {name}. Run it again.")
        how = f"died of {name}" if name else f"exited with status {status}"
        return Crashed(f"the process {how}" + (f" after printing: {last_words}" if last_words else ""))

    def _wait(self, seconds: float) -> int | None:
        end = time.monotonic() + seconds
        with contextlib.suppress(UnavailableError):
            while self._status is None and time.monotonic() < end:
                self._status = self._launcher.exit_status(self.pid)
                time.sleep(0.005 if self._status is None else 0)
        return self._status

    def _signal(self, number: int) -> None:
        if self._status is None:
            with contextlib.suppress(OSError):
                os.kill(self.pid, number)

    def _send(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        while len(view):
            view = view[self._patiently(self._link.send, view) :]

    def _receive_into(self, view: memoryview) -> int:
        return self._patiently(self._link.recv_into, view)

    def _patiently(self, transfer: Callable[[memoryview], int], view: memoryview) -> int:
        while True:
            self.check()
            try:
                return transfer(view)
            except TimeoutError:
                if self._is_over and self._is_over(time.monotonic() - self._waiting_since):
                    raise


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


@functools.cache
def warm_up_launcher(family: tuple[str, ...], libraries: tuple[str, ...] = (), **no_telemetry: str) -> None:
    """Start a launcher, so that it does its slow imports while the caller does its own."""

    def start() -> None:
        with contextlib.suppress(WorkbenchError, OSError):
            WorkerProcess(lambda: None, family=family, libraries=libraries, no_telemetry=no_telemetry).close()

    threading.Thread(target=start, daemon=True).start()
