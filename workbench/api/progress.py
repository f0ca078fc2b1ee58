"""Shows the progress of long work, in a terminal, a log or a notebook."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from workbench.report.text import printable
from workbench.results.control import Control, Pace
from workbench.results.records import Conclusion, Opened, Progress

_LOG_SECONDS, _LINE_SECONDS = 15.0, 0.2  # between the counts of one step
_WORTH_TELLING = 5.0  # seconds that are left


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
            yield Control(_Teller(line.set_description_str, lambda text: line.write(text, sys.stderr)))
    else:
        yield Control(_Log())


class _Teller:
    """Words each step for `show`. It words a fault for `announce` as soon as that is known, while probes go on."""

    def __init__(self, show: Callable[[str], object], announce: Callable[[str], object]) -> None:
        self.show, self.announce = show, announce
        self.pace, self.shown = Pace(), 0.0

    def __call__(self, event: object) -> None:
        if isinstance(event, Conclusion) and event.verdict == "faulty":
            self.announce(printable(f"FAULTY on {event.backend}: {event.reason}"))
        elif isinstance(event, Progress):
            self.pace.note(event)
            if self.is_due(event):
                self.shown = time.monotonic()
                self.show(self.text(event))

    def is_due(self, event: Progress) -> bool:
        return not event.done or time.monotonic() - self.shown > _LINE_SECONDS

    def text(self, event: Progress) -> str:
        if not (event.total and event.done):
            return printable(event.message)
        left = self.pace.seconds_left
        ending = f", about {tqdm.format_interval(left)} left" if left and left >= _WORTH_TELLING else ""
        return f"{printable(event.message)}: {event.done:,} of {event.total:,}{ending}"


@contextmanager
def _notebook_line() -> Iterator[Control]:
    """Plain text that is replaced in place, so that a saved notebook holds no dead widget."""
    from IPython.display import display

    handle = display({"text/plain": ""}, raw=True, display_id=True)
    verdicts: list[str] = []

    def show(text: str) -> None:
        if handle:
            handle.update({"text/plain": "\n".join([*verdicts, text])}, raw=True)

    try:
        yield Control(_Teller(show, verdicts.append))
    finally:
        if handle:
            handle.update({}, raw=True)


class _Log(_Teller):
    """A line for each kind of step, and one now and then while a step goes on."""

    def __init__(self) -> None:
        super().__init__(self._print, self._print)
        self.began = time.monotonic()
        self.step = ""

    def __call__(self, event: object) -> None:
        if isinstance(event, Opened) and event.random_weights:
            print(f"WARNING: {printable(event.random_weights)}", file=sys.stderr, flush=True)
        super().__call__(event)

    def is_due(self, event: Progress) -> bool:
        before = self.step
        self.step = re.sub(r"\d+", "", event.message)[:48]
        return self.step != before or time.monotonic() - self.shown > _LOG_SECONDS

    def _print(self, text: str) -> None:
        print(f"[{time.monotonic() - self.began:4.0f} s] {text}", file=sys.stderr, flush=True)
