"""Draws off the kernel's thread, so that a click on Stop never waits behind a figure."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

_LEAST_REST = 0.25  # Seconds between redraws that are not urgent.


class Painter:
    """Calls `paint` after each request. Requests that arrive meanwhile become one. Its thread ends when it is idle."""

    def __init__(self, paint: Callable[[], None]) -> None:
        self._paint = paint
        self._lock = threading.Lock()
        self._urgent = threading.Event()
        self._wanted = False
        self._rested = 0.0
        self.thread: threading.Thread | None = None

    def request(self, *, urgent: bool = True) -> None:
        """A request that is not urgent waits a little, since drawing slows down the work that it shows."""
        with self._lock:
            self._wanted = True
            if urgent:
                self._urgent.set()
            if self.thread is None:
                self.thread = threading.Thread(target=self._run, name="workbench-painter", daemon=True)
                self.thread.start()

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._wanted:
                    self.thread = None
                    return
            self._urgent.wait(max(0.0, self._rested - time.monotonic()))
            with self._lock:
                self._wanted = False
                self._urgent.clear()
            began = time.monotonic()
            try:
                self._paint()
            except Exception:  # the next request must still be served
                logging.getLogger(__name__).exception("The panel could not be drawn.")
            self._rested = time.monotonic() + max(_LEAST_REST, 2 * (time.monotonic() - began))
