"""One piece of long work in a background thread, which leaves the kernel free."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable

from workbench.results.control import Control, Listener
from workbench.results.errors import Cancelled
from workbench.results.records import Progress


class Job:
    def __init__(self, work: Callable[[Job], object], listener: Listener, ended: Callable[[Job], None]) -> None:
        self.control = Control(self._note, listener)
        self.progress = Progress("starting")
        self.error: BaseException | None = None
        self.has_result = False  # there is an investigation to keep
        self.alive = True
        self.began = time.monotonic()
        self._step, self._step_began, self._seconds_each = ("", 0), (self.began, 0), 0.0
        self._updated = self.began
        self._over = threading.Event()
        self.thread = threading.Thread(target=self._run, args=(work, ended), name="workbench-job", daemon=True)

    @property
    def busy(self) -> bool:
        """A stopped job frees the panel at once: an import or a download cannot be interrupted, and may linger."""
        return self.alive and not self.control.stopped

    @property
    def seconds_left(self) -> float | None:
        """Of the present step, at its pace so far."""
        left = self._seconds_each * (self.progress.total - self.progress.done) - (time.monotonic() - self._updated)
        return max(left, 1.0) if self._seconds_each else None

    def wait(self, seconds: float | None = None) -> bool:
        return self._over.wait(seconds)

    def _note(self, event: object) -> None:
        if not isinstance(event, Progress):
            return
        now, step = time.monotonic(), (re.sub(r"\d+", "", event.message), event.total)
        since, first = self._step_began
        if step != self._step or event.done < first:
            self._step, self._step_began, self._seconds_each = step, (now, event.done), 0.0
        elif event.total and event.done > first:
            self._seconds_each = (now - since) / (event.done - first)
        self.progress, self._updated = event, now

    def _run(self, work: Callable[[Job], object], ended: Callable[[Job], None]) -> None:
        try:
            work(self)
        except Cancelled:
            pass
        except BaseException as error:  # a user's file may even call sys.exit
            self.error = error
        finally:
            self.alive = False
            ended(self)
            self._over.set()
