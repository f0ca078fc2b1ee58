"""Shows the progress of long work, in a terminal, a log or a notebook."""

from __future__ import annotations

import html
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from workbench.report.text import printable
from workbench.results.control import Control, Link, Pace
from workbench.results.records import Conclusion, Finding, Opened, Progress

_LONGEST_SILENCE = 4.0  # seconds
_LINE_SECONDS = 0.2  # between the counts of one step, on a line that is replaced in place
_WORTH_TELLING = 5.0  # seconds that are left
_OPEN_IT = "Open this link in the browser to test:"


@contextmanager
def watched(show: bool | Control) -> Iterator[Control]:
    """The panel passes a Control of its own as `progress`, to hear the events and to stop the work."""
    with _control_for(show) as control, control.keeping():
        yield control


@contextmanager
def _control_for(show: bool | Control) -> Iterator[Control]:
    if isinstance(show, Control):
        yield show
    elif not show:
        yield Control(_LinkShower())
    elif "ipykernel" in sys.modules:
        with _notebook_line() as teller, teller:
            yield Control(_LinkShower(), teller)
    elif sys.stderr.isatty():
        line = tqdm(leave=False, bar_format="{desc}", dynamic_ncols=True)
        with line, _Teller(line.set_description_str, lambda text: line.write(text, sys.stderr)) as teller:
            yield Control(_LinkShower(), teller)
    else:
        with _Log() as teller:
            yield Control(_LinkShower(), teller)


class _LinkShower:
    """Shows a link that the work waits for, even when it is otherwise quiet. A notebook does not keep it."""

    def __init__(self) -> None:
        self._shown: Any = None  # a notebook's handle

    def __call__(self, event: object) -> None:
        if not isinstance(event, Link):
            return
        if "ipykernel" in sys.modules:
            self._in_notebook(event)
        elif event.url:
            tqdm.write(f"{_OPEN_IT}\n\n    {event.url}\n\n{printable(event.advice)}", sys.stderr)
            sys.stderr.flush()

    def _in_notebook(self, link: Link) -> None:
        from IPython.display import display

        if self._shown:
            self._shown.update({}, raw=True)
        if link.url:
            url = html.escape(link.url)
            anchor = f'<a href="{url}" target="_blank" rel="noreferrer">{url}</a>'
            forms = {
                "text/plain": f"{_OPEN_IT} {link.url}\n{link.advice}",
                "text/html": f"<p>{_OPEN_IT} {anchor}<br>{html.escape(link.advice)}</p>",
            }
            self._shown = display(forms, raw=True, display_id=True)


class _Teller:
    """Words each step for `show`, and for `announce` a fault and its suspect as soon as they are known.

    As a context manager, it also repeats a step that takes long, so that nobody takes the wait for a hang.
    """

    def __init__(self, show: Callable[[str], object], announce: Callable[[str], object]) -> None:
        self.show, self.announce = show, announce
        self.pace = Pace()
        self.suspected: set[tuple[str, str]] = set()  # backends and stages
        self.latest = Progress("starting")
        self.heard = self.shown = time.monotonic()
        self._ended = threading.Event()
        self._reminder = threading.Thread(target=self._remind, daemon=True)

    def __enter__(self) -> _Teller:
        self._reminder.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._reminder.join()

    def _remind(self) -> None:
        while not self._ended.wait(self.shown + _LONGEST_SILENCE - time.monotonic()):
            now = time.monotonic()
            if now - self.shown >= _LONGEST_SILENCE:
                self.shown = now
                waited = f" ({now - self.heard:.0f} s so far)" if now - self.heard >= _LONGEST_SILENCE else ""
                self.show(self.text(self.latest) + waited)

    def __call__(self, event: object) -> None:
        if isinstance(event, Conclusion) and event.verdict == "faulty":
            self.announce(printable(f"FAULTY on {event.backend}: {event.reason}"))
        elif isinstance(event, Finding) and event.culprits and (event.backend, event.stage) not in self.suspected:
            self.suspected.add((event.backend, event.stage))
            first = event.culprits[0]
            place = f" in {first.module}" if first.module else ""
            label = " (a simulated device)" if event.simulated else ""
            self.announce(printable(f"Suspect on {event.backend}: {first.pattern or first.op}{place}{label}"))
        elif isinstance(event, Progress):
            self.pace.note(event)
            self.latest, self.heard = event, time.monotonic()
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
def _notebook_line() -> Iterator[_Teller]:
    """Plain text that is replaced in place, so that a saved notebook holds no dead widget."""
    from IPython.display import display

    handle = display({"text/plain": ""}, raw=True, display_id=True)
    verdicts: list[str] = []

    def show(text: str) -> None:
        if handle:
            handle.update({"text/plain": "\n".join([*verdicts, text])}, raw=True)

    try:
        yield _Teller(show, verdicts.append)
    finally:
        if handle:
            handle.update({}, raw=True)


class _Log(_Teller):
    """A line for each kind of step."""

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
        return self.step != before

    def _print(self, text: str) -> None:
        print(f"[{time.monotonic() - self.began:4.0f} s] {text}", file=sys.stderr, flush=True)
