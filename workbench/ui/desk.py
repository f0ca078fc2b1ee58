"""What the panel holds: the controls' values, the open result, the work in hand, and the code of the session."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from workbench.results.errors import InputError, WorkbenchError
from workbench.results.investigation import Investigation
from workbench.results.records import Progress
from workbench.results.sweep import Sweep
from workbench.ui.calls import Call, Name
from workbench.ui.job import Job

_OF_ONE_RESULT = ("look.", "go.", "export.")


@dataclass(frozen=True)
class Problem:
    text: str
    trace: str = ""  # of an error that we did not raise on purpose

    @classmethod
    def of(cls, error: BaseException) -> Problem:
        if isinstance(error, WorkbenchError):
            return cls(str(error))
        text = f"An unexpected error, which says nothing of the backend: {type(error).__name__}: {error}"
        return cls(text, "".join(traceback.format_exception(error)))


@dataclass(eq=False)
class Step:
    """One statement of the session's code."""

    source: str


class Desk:
    """`changed(urgent, whole)` asks for a redraw, of the status line alone or of the whole panel."""

    def __init__(self, changed: Callable[[bool, bool], None]) -> None:
        self._changed = changed
        self.values: dict[str, str] = {"page": "setup", "source": "catalogue"}
        self.given: dict[str, Any] = {}  # objects that were passed to the panel, by their names in the code
        self.inv: Name | None = None
        self.sweep: Name | None = None  # stays while one of its points is open
        self.steps: list[Step] = []
        self.job: Job | None = None
        self.lingering: list[Job] = []  # stopped, but not yet over
        self.problem: Problem | None = None
        self.notice = ""
        self.chores: list[threading.Thread] = []
        self.doing = ""  # what a chore is at
        self.settings: dict[str, dict[str, Any]] = {}  # the defaults of each CASE that has been read
        self.cache: dict[Any, Any] = {}

    @property
    def result(self) -> Investigation | Sweep | None:
        shown = self.inv or self.sweep
        return shown.value if shown else None

    @property
    def busy(self) -> bool:
        return self.job is not None and self.job.busy

    def text(self, name: str) -> str:
        return self.values.get(name, "").strip()

    def changed(self) -> None:
        self._changed(True, True)

    def show(self, result: Name, *, within_sweep: bool = False) -> None:
        for name in list(self.values):
            if name.startswith(_OF_ONE_RESULT):
                del self.values[name]
        self.values["page"], self.cache = "look", {}
        if isinstance(result.value, Sweep):
            self.inv, self.sweep = None, result
        else:
            self.inv, self.sweep = result, self.sweep if within_sweep else None

    def open(self, call: Call, *, within_sweep: bool = False) -> None:
        self.check_free()
        result = call.run()
        name = Name("sweep" if isinstance(result, Sweep) else "inv", result)
        self.steps.append(Step(call.source(name.text)))
        self.show(name, within_sweep=within_sweep)

    def investigate(self, call: Call) -> None:
        def work(job: Job) -> None:
            def opened(event: object) -> None:
                if isinstance(event, Investigation) and self.job is job:
                    job.has_result = True
                    self.show(Name("inv", event))
                    self.changed()

            job.control.listeners.append(opened)
            job.wait_to_load()
            call.run(progress=job.control)

        self.start(call.source("inv"), work)

    def start(self, source: str, work: Callable[[Job], object]) -> None:
        self.check_free()
        step = Step(source)

        def heard(event: object) -> None:
            self._changed(False, not isinstance(event, Progress))

        def ended(job: Job) -> None:
            if job.error or not job.has_result:  # it would not replay
                self.steps.remove(step)
            elif job.control.stopped:
                step.source += "  # stopped early"
            if job.error and self.job is job:
                self.problem = Problem.of(job.error)
            self.changed()

        self.steps.append(step)
        self.job = Job(work, heard, ended)
        self.job.thread.start()

    def stop(self) -> None:
        if self.job and self.job.busy:
            self.job.control.stop()
            self.lingering = [job for job in (*self.lingering, self.job) if job.alive]

    def check_free(self) -> None:
        if self.busy:
            raise InputError("The panel is at work. Wait for it, or press Stop.")

    def chore(self, doing: str, work: Callable[[], object]) -> None:
        """Short work that is still too slow for the kernel's thread."""

        def run() -> None:
            try:
                work()
            except BaseException as error:
                self.problem = Problem.of(error)
            self.doing = "" if self.doing == doing else self.doing
            self.changed()

        self.doing = doing or self.doing
        thread = threading.Thread(target=run, name="workbench-chore", daemon=True)
        self.chores = [*(chore for chore in self.chores if chore.is_alive()), thread]
        thread.start()

    def remembered(self, key: object, make: Callable[[], Any]) -> Any:
        """Made again once the result has grown."""
        cache, result = self.cache, self.result
        key = (key, id(result), len(result._events) if result else 0)
        if key not in cache:
            cache[key] = make()
            for old in list(cache)[:-24]:
                del cache[old]
        return cache[key]
