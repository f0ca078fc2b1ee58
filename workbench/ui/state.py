"""What the panel holds: the controls' values, the open result, the work in hand, and the code of the session."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar, cast

from workbench.results.errors import InputError, WorkbenchError
from workbench.results.investigation import Investigation
from workbench.results.records import Progress
from workbench.results.sweep import Sweep
from workbench.ui.calls import Call, Variable
from workbench.ui.task import BackgroundTask

T = TypeVar("T")

_OF_ONE_RESULT = ("look.", "go.", "export.")  # Controls whose names start so are reset when another result is shown.
_CACHED = 24  # This many figures and exports are kept, which covers a few pages.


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
class Statement:
    """One statement of the session's code."""

    source: str


class PanelState:
    """`changed(urgent, whole)` asks for a redraw, of the status line alone or of the whole panel."""

    def __init__(self, changed: Callable[[bool, bool], None]) -> None:
        self._changed = changed
        self.values: dict[str, str] = {"page": "setup", "source": "catalogue"}
        self.given: dict[str, object] = {}  # objects that were passed to the panel, by their names in the code
        self.inv: Variable[Investigation] | None = None
        self.sweep: Variable[Sweep] | None = None  # stays while one of its points is open
        self.statements: list[Statement] = []
        self.task: BackgroundTask | None = None
        self.stopping: list[BackgroundTask] = []  # stopped, but not yet over
        self.problem: Problem | None = None
        self.notice = ""
        self.side_threads: list[threading.Thread] = []
        self.doing = ""  # what a side thread is doing
        self.settings: dict[str, dict[str, object]] = {}  # the defaults of each CASE that has been read
        self.cache: dict[object, object] = {}

    @property
    def result(self) -> Investigation | Sweep | None:
        shown = self.inv or self.sweep
        return shown.value if shown else None

    @property
    def busy(self) -> bool:
        return self.task is not None and self.task.busy

    def text(self, name: str) -> str:
        return self.values.get(name, "").strip()

    def changed(self) -> None:
        self._changed(True, True)

    def show(self, result: Variable[Investigation | Sweep], *, within_sweep: bool = False) -> None:
        for name in list(self.values):
            if name.startswith(_OF_ONE_RESULT):
                del self.values[name]
        self.values["page"], self.cache = "look", {}
        if isinstance(result.value, Sweep):
            self.inv, self.sweep = None, Variable(result.text, result.value)
        else:
            self.inv, self.sweep = Variable(result.text, result.value), self.sweep if within_sweep else None

    def open(self, call: Call[Investigation | Sweep], *, within_sweep: bool = False) -> None:
        self.check_free()
        result = call.run()
        name = Variable("sweep" if isinstance(result, Sweep) else "inv", result)
        self.statements.append(Statement(call.source(name.text)))
        self.show(name, within_sweep=within_sweep)

    def investigate(self, call: Call[Investigation]) -> None:
        def work(task: BackgroundTask) -> None:
            def opened(event: object) -> None:
                if isinstance(event, Investigation) and self.task is task:
                    task.has_result = True
                    self.show(Variable("inv", event))
                    self.changed()

            task.control.listeners.append(opened)
            task.wait_to_load()
            call.run(progress=task.control)

        self.start(call.source("inv"), work)

    def start(self, source: str, work: Callable[[BackgroundTask], object]) -> None:
        self.check_free()
        statement = Statement(source)

        def heard(event: object) -> None:
            self._changed(False, not isinstance(event, Progress))

        def ended(task: BackgroundTask) -> None:
            if task.error or not task.has_result:  # The statement would fail if the code were run again.
                self.statements.remove(statement)
            elif task.control.stopped:
                statement.source += "  # stopped early"
            if task.error and self.task is task:
                self.problem = Problem.of(task.error)
            self.changed()

        self.statements.append(statement)
        self.task = BackgroundTask(work, heard, ended)
        self.task.thread.start()

    def stop(self) -> None:
        if self.task and self.task.busy:
            self.task.control.stop()
            self.stopping = [task for task in (*self.stopping, self.task) if task.alive]

    def check_free(self) -> None:
        if self.busy:
            raise InputError("The panel is at work. Wait for it, or press Stop.")

    def in_background(self, doing: str, work: Callable[[], object]) -> None:
        """Run short work on a side thread, so that the kernel stays free. It cannot be stopped."""

        def run() -> None:
            try:
                work()
            except BaseException as error:
                self.problem = Problem.of(error)
            self.doing = "" if self.doing == doing else self.doing
            self.changed()

        self.doing = doing or self.doing
        thread = threading.Thread(target=run, name="workbench-side-thread", daemon=True)
        self.side_threads = [*(other for other in self.side_threads if other.is_alive()), thread]
        thread.start()

    def cached(self, key: object, make: Callable[[], T]) -> T:
        """What `make` returned for this key. It is called again once the result has more records."""
        cache, result = self.cache, self.result
        key = (key, id(result), len(result._events) if result else 0)
        if key not in cache:
            cache[key] = make()
            for old in list(cache)[:-_CACHED]:
                del cache[old]
        return cast(T, cache[key])
