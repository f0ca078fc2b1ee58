"""Builds that are sure to be needed, made on other cores before anything asks for them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

from workbench.results.errors import Cancelled, WorkbenchError

Check = Callable[[], None]  # It is called during every wait, and raises to end the wait.

_POLL_SECONDS = 0.1


class EarlyBuilds:
    """A build leaves its result in the cache. One that fails leaves nothing, and whoever needs it meets the error."""

    def __init__(self) -> None:
        self._threads: dict[str, threading.Thread] = {}
        self._ending = False

    def start(self, key: str, build: Callable[[Check], object]) -> None:
        def quietly() -> None:
            with contextlib.suppress(WorkbenchError):
                build(self._check)

        if key not in self._threads:
            self._threads[key] = threading.Thread(target=quietly, daemon=True)
            self._threads[key].start()

    def wait_for(self, key: str, check: Check) -> None:
        thread = self._threads.get(key)
        while thread and thread.is_alive():
            check()
            thread.join(_POLL_SECONDS)

    def end(self) -> None:
        self._ending = True
        while self._threads:
            self._threads.popitem()[1].join()
        self._ending = False

    def _check(self) -> None:
        if self._ending:
            raise Cancelled
