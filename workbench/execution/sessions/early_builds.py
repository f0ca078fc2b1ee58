"""Builds that are likely to be needed, made on other cores before anything asks for them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

from workbench.results.control import Control
from workbench.results.errors import WorkbenchError

_POLL_SECONDS = 0.1


class EarlyBuilds:
    """A build leaves its result in the cache. One that fails leaves nothing, and whoever needs it meets the error."""

    def __init__(self) -> None:
        self._threads: dict[str, threading.Thread] = {}
        self._control = Control()

    def start(self, key: str, build: Callable[[Control], object]) -> None:
        """`build` must end soon after its control is stopped."""

        def quietly() -> None:
            with contextlib.suppress(WorkbenchError):
                build(self._control)

        if key not in self._threads:
            self._threads[key] = threading.Thread(target=quietly, daemon=True)
            self._threads[key].start()

    def wait_for(self, key: str, check: Callable[[], None]) -> None:
        thread = self._threads.get(key)
        while thread and thread.is_alive():
            check()
            thread.join(_POLL_SECONDS)

    def end(self) -> None:
        self._control.stop()
        while self._threads:
            self._threads.popitem()[1].join()
        self._control = Control()
