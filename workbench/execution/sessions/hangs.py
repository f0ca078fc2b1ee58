"""Tells a call that is still at work, such as one that compiles its kernels, from one that hangs.

| What the worker and its children do | Taken for |
|---|---|
| Write files, or start and end processes | Work, which restarts the clock |
| Nothing | A hang, at the limit |
| Compute, or wait for a new child, in a call that has never finished | Either, so it gets longer |

After that longer time, a loop whose memory has stood still hangs. Of anything else we cannot tell.
"""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass

import psutil

from workbench.worker.process import WorkerProcess

_TIMES_LONGER_IF_BUSY = 5
_TIMES_LONGER_AT_WORK = 30
_MOST_EXTRA_SECONDS = 1800.0
_LOOKS = 20  # within one limit
_BUSY_SHARE = 0.1  # of one core
_NOTABLE_BYTES = 1 << 20  # of memory


@dataclass(frozen=True)
class _Look:
    at: float
    children: frozenset[int]
    reaped: float  # the CPU seconds of children that have ended, which may be too quick to be seen
    written: int  # bytes, other than those printed
    cpu: float
    memory: int


class Patience:
    """Says of one call whether its time is up. `doubt` is then a clause if that does not show a hang.

    Args:
        may_be_compiling: Nothing says yet how long the call should take.
    """

    def __init__(self, worker: WorkerProcess, limit: float, *, may_be_compiling: bool) -> None:
        self.worker = worker
        self.limit = limit
        self.may_be_compiling = may_be_compiling
        self.doubt = ""
        self.spins = False  # It was given longer, and only used the CPU.
        self._last = self._look() if may_be_compiling else None
        self._old_children = self._last.children if self._last else frozenset()
        self._worked = self._busy = self._allocated = -limit  # when each was last seen

    def is_over(self, waited: float) -> bool:
        """`waited` is the time since the worker last sent anything."""
        if waited < self.limit / _LOOKS:
            return False
        now = time.monotonic()
        if self._last is None or now - self._last.at >= self.limit / _LOOKS:
            self._note(self._look())
        if waited < self.limit:
            return False
        if now - self._worked < self.limit:
            self.doubt = "it was still writing files or running other programs"
            return waited > self._longer(_TIMES_LONGER_AT_WORK)
        self.doubt = ""
        has_new_child = bool(self._last and self._last.children - self._old_children)
        if not self.may_be_compiling or not (has_new_child or now - self._busy < self.limit / 2):
            return True
        if min(waited, now - self._worked) < self._longer(_TIMES_LONGER_IF_BUSY):
            return False
        if has_new_child:
            self.doubt = "a program that it had started was still running"
        elif now - self._allocated < 2 * self.limit:
            self.doubt = "it was still computing, and its memory was changing"
        self.spins = not self.doubt
        return True

    def _longer(self, times: int) -> float:
        return min(times * self.limit, self.limit + _MOST_EXTRA_SECONDS)

    def _note(self, look: _Look) -> None:
        last, self._last = self._last, look
        if last is None:
            return
        if look.children != last.children or look.reaped > last.reaped or look.written > last.written:
            self._worked = look.at
        if look.cpu - last.cpu > _BUSY_SHARE * (look.at - last.at):
            self._busy = look.at
        if abs(look.memory - last.memory) > _NOTABLE_BYTES:
            self._allocated = look.at

    def _look(self) -> _Look:
        children = set()
        reaped = 0.0
        written = 0
        cpu = 0.0
        memory = 0
        with contextlib.suppress(psutil.Error):  # A process may end at any moment.
            own = psutil.Process(self.worker.pid)
            for process in (own, *own.children(recursive=True)):
                children.add(process.pid)
                times = process.cpu_times()
                reaped += times.children_user + times.children_system
                cpu += times.user + times.system
                memory += process.memory_info().rss
                if hasattr(process, "io_counters"):  # macOS has none.
                    written += process.io_counters().write_chars
        return _Look(time.monotonic(), frozenset(children), reaped, max(0, written - self.worker.printed), cpu, memory)
