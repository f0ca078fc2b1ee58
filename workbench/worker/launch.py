"""The user's side of the launchers: one for each set of preloaded modules and variables."""

from __future__ import annotations

import functools
import itertools
import json
import os
import re
import select
import site
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from workbench.results.errors import UnavailableError
from workbench.worker.launcher import StartRequest

_NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}  # each engine declares its own switches
# Libraries read these as they load, so a launcher that started with other values cannot serve.
_READ_AT_LOAD = re.compile(
    r"(LD|GLIBC|OMP|MKL|KMP|GOMP|OPENBLAS|ATEN|ONEDNN|DNNL|NVIDIA|HF)_|PYTHON|TORCH|PYTORCH|CUDA|CUBLAS|CUDNN|TRITON"
)
_SET_BY_TORCH = "TORCHINDUCTOR_CACHE_DIR"  # dynamo sets it on import and reads it at each use, so it does not count
_MOST_SPARE = 2  # idle launchers with variables of their own; each holds a torch in memory
_launchers: dict[tuple[object, ...], Launcher] = {}
_lock = threading.Lock()


def scratch_root() -> Path:
    """Temporary files of this process. The launchers remove them when it ends."""
    root = _scratch_root(os.getpid())
    root.mkdir(mode=0o700, exist_ok=True)
    return root


@functools.cache
def _scratch_root(pid: int) -> Path:
    return Path(tempfile.mkdtemp(prefix="workbench-"))


def _inherited(python: str) -> dict[str, str]:
    """Our variables, without a notebook's plot backend, and for another environment without our packages."""
    left_out = ("MPLBACKEND",) if python == sys.executable else ("MPLBACKEND", "PYTHONHOME", "PYTHONPATH")
    return {name: value for name, value in os.environ.items() if name not in left_out}


class Launcher:
    def __init__(self, env: Mapping[str, str], no_telemetry: Mapping[str, str], python: str) -> None:
        self._no_telemetry = {**_NO_TELEMETRY, **no_telemetry}
        self._link, theirs = socket.socketpair()
        with theirs:
            script = Path(__file__).with_name("launcher.py")
            is_spare = bool(env) or python != sys.executable  # it may be ended early, so it must not clean up
            self._process = subprocess.Popen(
                [python, script, "launch", str(theirs.fileno()), "" if is_spare else scratch_root()],
                pass_fds=[theirs.fileno()],
                env={**_inherited(python), **env, **self._no_telemetry, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the user's process, which then stops its workers in order
            )
        self.workers = 0
        self._ids = itertools.count()
        self._turn = threading.Lock()
        self._unread = b""
        self.worth_preloading: list[str] = []

    @classmethod
    def take(
        cls, family: Sequence[str], env: Mapping[str, str], no_telemetry: Mapping[str, str], python: str | None = None
    ) -> Launcher:
        """A launcher that started with `env`, which a library may read as it loads. Call `release` when done."""
        if os.name != "posix":
            raise UnavailableError("The workbench needs Linux or macOS. On Windows, run it in WSL.")
        names = sorted(name for name in os.environ if _READ_AT_LOAD.match(name) and name != _SET_BY_TORCH)
        # Installing a package changes its folder, and a launcher still has the release that it imported before.
        installed = [os.stat(folder).st_mtime_ns for folder in site.getsitepackages() if os.path.isdir(folder)]
        settings = (*((name, os.environ[name]) for name in names), *installed)
        unusual = (*sorted(env.items()), *filter(None, [python]))
        key = (os.getpid(), tuple(family), tuple(no_telemetry), settings if family else (), unusual)
        with _lock:
            launcher = _launchers.pop(key, None)
            if launcher is None or not launcher.is_alive:
                launcher = cls(env, no_telemetry, python or sys.executable)
            launcher.workers += 1
            # A search can try dozens of settings, so end the oldest idle launchers that were made for one.
            for old in [k for k, other in _launchers.items() if k[-1] and not other.workers][:-_MOST_SPARE]:
                _launchers.pop(old)._end()
            _launchers[key] = launcher
            return launcher

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def release(self) -> None:
        with _lock:
            self.workers -= 1

    def _end(self) -> None:
        self._link.close()
        self._process.kill()
        self._process.wait()

    def start(
        self,
        link: socket.socket,
        python: str,
        env: Mapping[str, str],
        preload: Sequence[str],
        log: Path,
        check: Callable[[], None],
    ) -> int:
        """The new worker's process id. With nothing to preload, it is a new interpreter and not a fork."""
        inherited = _inherited(python)
        if preload:
            preload = [*preload, *self.worth_preloading]
            self.worth_preloading = []
        variables = {**inherited, **env, **self._no_telemetry}
        request = StartRequest(python=python, preload=list(preload), log=str(log), cwd=os.getcwd(), env=variables)
        pid = self._ask(request, [link.fileno()], check)
        assert pid is not None
        return pid

    def exit_status(self, pid: int) -> int | None:
        return self._ask({"pid": pid}, [], lambda: None)

    def _ask(self, request: Mapping[str, object], descriptors: list[int], check: Callable[[], None]) -> int | None:
        while not self._turn.acquire(timeout=0.1):
            check()
        try:
            number = next(self._ids)
            line = json.dumps({**request, "id": number}).encode() + b"\n"
            self._link.sendall(line[socket.send_fds(self._link, [line], descriptors) :])
            while True:  # replies to requests that were cancelled come first
                answered, reply = self._next_reply(check)
                if answered == number:
                    return reply
        except (OSError, EOFError):
            raise UnavailableError("The process that starts workers was killed, perhaps for lack of memory.") from None
        finally:
            self._turn.release()

    def _next_reply(self, check: Callable[[], None]) -> tuple[int, int | None]:
        while b"\n" not in self._unread:
            check()
            if select.select([self._link], [], [], 0.1)[0]:
                if not (more := self._link.recv(4096)):
                    raise EOFError
                self._unread += more
        line, self._unread = self._unread.split(b"\n", 1)
        return json.loads(line)
