"""Shows the progress of long work, in a terminal, a log or a notebook."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from workbench.report.text import printable
from workbench.results.control import Control
from workbench.results.records import Opened, Progress

_LOG_SECONDS = 15.0


@contextmanager
def watched(show: bool | Control) -> Iterator[Control]:
    """The panel passes a Control of its own as `progress`, to hear the events and to stop the work."""
    if isinstance(show, Control):
        yield show
    elif not show:
        yield Control()
    elif "ipykernel" in sys.modules:
        with _notebook_line() as control:
            yield control
    elif sys.stderr.isatty():
        with tqdm(leave=False, bar_format="{desc}", dynamic_ncols=True) as line:
            yield Control(lambda event: isinstance(event, Progress) and line.set_description_str(_text(event)))  # type: ignore[arg-type]
    else:
        yield Control(_Log())


@contextmanager
def _notebook_line() -> Iterator[Control]:
    """Plain text that is replaced in place, so that a saved notebook holds no dead widget."""
    from IPython.display import display

    handle, shown = display({"text/plain": ""}, raw=True, display_id=True), 0.0

    def update(event: object) -> None:
        nonlocal shown
        if handle and isinstance(event, Progress) and (not event.done or time.monotonic() - shown > 0.2):
            shown = time.monotonic()
            handle.update({"text/plain": _text(event)}, raw=True)

    try:
        yield Control(update)
    finally:
        if handle:
            handle.update({}, raw=True)


class _Log:
    """A line for each kind of step, and one now and then while a step goes on."""

    def __init__(self) -> None:
        self.began = self.printed = time.monotonic()
        self.step = ""

    def __call__(self, event: object) -> None:
        if isinstance(event, Opened) and event.random_weights:
            print(f"WARNING: {printable(event.random_weights)}", file=sys.stderr, flush=True)
        if not isinstance(event, Progress):
            return
        now, step = time.monotonic(), re.sub(r"\d+", "", event.message)[:48]
        if step != self.step or now - self.printed > _LOG_SECONDS:
            self.step, self.printed = step, now
            print(f"[{now - self.began:4.0f} s] {printable(event.message)}", file=sys.stderr, flush=True)


def _text(event: Progress) -> str:
    bar = tqdm.format_meter(event.done, event.total, 0, ncols=12, bar_format="{bar}") if event.total else ""
    return f"{printable(event.message)} {bar and f'|{bar}|'}"
