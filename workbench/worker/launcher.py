"""Starts workers, and kills them when the user's process ends, however it ends. Run as a script, by path.

Importing torch takes seconds and an investigation needs many processes, so the launcher imports it once and forks.
It runs no model and opens no device: each fork meets the driver for the first time, like a newly started program.

The process that the user's starts is a trunk, which imports only what all workers need. It forks a launcher for each
family of engines, which imports the rest and forks the workers.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import importlib
import importlib.util
import json
import os
import select
import shutil
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TypedDict

_HARMLESS_DEVICES = ("/dev/null", "/dev/urandom", "/dev/random", "/dev/tty", "/dev/pts", "/dev/shm")
_MADV_COLLAPSE = 25  # Kernels before Linux 6.1 refuse it, which does no harm.
_FORKS_BETWEEN_GATHERINGS = 60  # Gathering takes as long as it saves in some thirty.


class StartRequest(TypedDict):
    python: str
    preload: list[str]  # the modules to import before forking; with none, the worker is a new interpreter
    log: str  # the file for its standard output and error
    cwd: str
    env: dict[str, str]


class BranchRequest(TypedDict):
    preload: list[str]  # the modules that the trunk imports first
    branch_env: dict[str, str]  # variables that the new launcher sets before it imports anything more


def _import_workbench() -> None:
    """By path, so that nothing else from the user's environment leaks into a vendor's."""
    package = Path(__file__).resolve().parents[1]
    spec = importlib.util.spec_from_file_location("workbench", package / "__init__.py")
    assert spec and spec.loader
    sys.modules["workbench"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Imports leave little garbage, and searching for it takes a fifth of their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def _counting_gpus_in_a_fork(torch: Any) -> Iterator[None]:
    """Libraries ask whether there is a GPU as they are imported, and asking opens it.

    `torch.cuda.is_available` itself stays as it is, since dynamo notes which function that is.
    """
    count = getattr(torch._C, "_cuda_getDeviceCount", None)
    if count is None:  # This torch was built without CUDA.
        yield
        return
    torch._C._cuda_getDeviceCount = functools.partial(_ask_a_fork, count)
    try:
        yield
    finally:
        torch._C._cuda_getDeviceCount = count


@functools.cache
def _ask_a_fork(count: Callable[[], int]) -> int:
    if (pid := os.fork()) == 0:
        try:
            os._exit(count())
        finally:
            os._exit(0)
    return max(0, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _gather_into_huge_pages() -> None:
    """A fork copies the table of pages and its exit clears it. A short table saves a fifth of a brief worker's time."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, rights, _, _, inode, *_ = line.split()
        if rights == b"rw-p" and inode == b"0":
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)


def _serve(descriptor: int, threads: int = 0) -> NoReturn:
    status = 1
    try:
        with _without_garbage_collection():
            server = importlib.import_module("workbench.worker.serve")
        server.serve(socket.socket(fileno=descriptor), threads)
        status = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


class _Launcher:
    def __init__(self, link: socket.socket, scratch: str) -> None:
        self.link = link
        self.scratch = scratch  # the user's process's temporary folder
        self.user = os.getppid()
        self.children: set[int] = set()
        self.threads = 0
        self.forks = 0

    def run(self, preload: list[str]) -> None:
        try:
            if preload:
                self._preload(preload)
            while request := self._next_request():
                self._answer(*request)
        except OSError:
            pass
        finally:
            for pid in self.children:
                with contextlib.suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
            shutil.rmtree(self.scratch, ignore_errors=True)

    def _next_request(self) -> tuple[Any, list[int]] | None:
        """The request and the file descriptors that came with it. None, or an OSError, once the user's process ends."""
        while not select.select([self.link], [], [], 1.0)[0]:
            os.kill(self.user, 0)  # Its own forks may hold the connection open after it has ended.
        line, descriptors, _, _ = socket.recv_fds(self.link, 1 << 16, 1)
        while line and not line.endswith(b"\n") and (more := self.link.recv(1 << 16)):
            line += more
        return (json.loads(line), descriptors) if line.endswith(b"\n") else None

    def _answer(self, request: Any, descriptors: list[int]) -> None:
        if "branch_env" in request:
            self._branch(request, descriptors[0])
            return
        reply = self._start(request, descriptors[0]) if descriptors else self._status(request["pid"])
        self.link.sendall(json.dumps([request["id"], reply]).encode() + b"\n")

    def _branch(self, request: BranchRequest, descriptor: int) -> None:
        """Forks a launcher, which goes on with the same loop but listens on the new connection."""
        if request["preload"]:
            self._preload(request["preload"])
        if os.fork():
            os.close(descriptor)
            return
        self.link.close()
        self.link = socket.socket(fileno=descriptor)
        os.environ.update(request["branch_env"])

    def _start(self, request: StartRequest, descriptor: int) -> int:
        forkable = bool(request["preload"]) and self._preload(request["preload"])
        if forkable:
            self.forks += 1
            if self.forks % _FORKS_BETWEEN_GATHERINGS == 0:
                _gather_into_huge_pages()
        pid = os.fork()
        if pid:
            os.close(descriptor)
            self.children.add(pid)
            return pid
        try:
            os.setsid()
            self.link.close()
            log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            os.dup2(log, 1)
            os.dup2(log, 2)
            os.chdir(request["cwd"])
            os.environ.clear()
            os.environ.update(request["env"])
            if forkable:
                os.set_inheritable(descriptor, False)
                _serve(descriptor, self.threads)
            os.set_inheritable(descriptor, True)
            os.execv(request["python"], [request["python"], __file__, "serve", str(descriptor)])
        except OSError as error:
            os.write(2, f"{error}\n".encode())
        finally:
            os._exit(1)

    @_without_garbage_collection()
    def _preload(self, modules: list[str]) -> bool:
        """Import the modules. Returns False if one of them opened a device, which a fork must not inherit."""
        try:
            torch: Any = importlib.import_module("torch")
            if not self.threads:
                self.threads = torch.get_num_threads()
                torch.set_num_threads(1)  # a thread pool does not survive a fork
            with _counting_gpus_in_a_fork(torch):
                for name in modules:
                    with contextlib.suppress(Exception):  # the worker will meet the same error, and report it
                        importlib.import_module(name)
        except Exception:
            return False
        opened = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
        return not any(path.startswith("/dev/") and not path.startswith(_HARMLESS_DEVICES) for path in opened)

    def _status(self, pid: int) -> int | None:
        """None while it runs. A worker that a signal has suspended is ended, and counts as killed by that signal."""
        ended, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED)
        if not ended:
            return None
        self.children.discard(pid)
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)  # whatever it had started
        if os.WIFSTOPPED(status):
            os.waitpid(pid, 0)
            return -os.WSTOPSIG(status)
        return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    if sys.path and Path(sys.path[0]).resolve() == Path(__file__).resolve().parent:
        del sys.path[0]
    _import_workbench()
    if sys.argv[1] == "serve":
        os.set_inheritable(int(sys.argv[2]), False)
        with _without_garbage_collection():
            importlib.import_module("workbench.worker.plugin").import_before_torch()
        _serve(int(sys.argv[2]))
    _Launcher(socket.socket(fileno=int(sys.argv[2])), sys.argv[3]).run(sys.argv[4:])
    os._exit(0)
