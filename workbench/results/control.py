"""How long work is watched and stopped."""

from __future__ import annotations

import threading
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
