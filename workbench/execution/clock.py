"""Lets long work be cut short, by the user or by the time budget."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from workbench.results.control import Control


class OutOfTime(Exception):
    """The time budget is spent."""


class Clock:
    def __init__(self, control: Control) -> None:
        self.control, self.deadline = control, math.inf

    def check(self) -> None:
        """Raises Cancelled if the user has stopped the work, and OutOfTime after the deadline."""
        self.control.check()
        if time.monotonic() > self.deadline:
            raise OutOfTime

    @contextmanager
    def until(self, deadline: float) -> Iterator[None]:
        """Whoever sets a deadline must catch OutOfTime."""
        before, self.deadline = self.deadline, deadline
        try:
            yield
        finally:
            self.deadline = before
