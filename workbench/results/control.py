"""How long work is watched and stopped."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable

from workbench.results.errors import Cancelled
from workbench.results.records import Progress

Listener = Callable[[object], None]


class Control:
    """Carries events out of a piece of work, and a request to stop into it. `stop` may come from any thread."""

    def __init__(self, *listeners: Listener) -> None:
        self.listeners = list(listeners)
        self._stop = threading.Event()

    def stop(self) -> None:
        self._stop.set()

    @property
    def stopped(self) -> bool:
        return self._stop.is_set()

    def check(self) -> None:
        """Long work calls this several times a second."""
        if self.stopped:
            raise Cancelled("Stopped.")

    def emit(self, event: object) -> None:
        for listener in self.listeners:
            listener(event)

    def progress(self, message: str, done: int = 0, total: int = 0) -> None:
        self.check()
        self.emit(Progress(message, done, total))


class Pace:
    """Tells from progress events how long the present step will still take."""

    def __init__(self) -> None:
        self._updated = time.monotonic()
        self._step = ("", 0)
        self._began = (self._updated, 0)
        self._seconds_each = 0.0
        self._to_do = 0

    def note(self, event: Progress) -> None:
        now = time.monotonic()
        step = (re.sub(r"\d+", "", event.message), event.total)
        since, first = self._began
        if step != self._step or event.done < first:
            self._step = step
            self._began = (now, event.done)
            self._seconds_each = 0.0
        elif event.total and event.done > first:
            self._seconds_each = (now - since) / (event.done - first)
        self._to_do = event.total - event.done
        self._updated = now

    @property
    def seconds_left(self) -> float | None:
        """None until the step has made some way."""
        left = self._seconds_each * self._to_do - (time.monotonic() - self._updated)
        return max(left, 1.0) if self._seconds_each else None
