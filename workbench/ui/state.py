"""What the panel holds: the controls' values, the open result, the work in hand, and the code of the session."""

from __future__ import annotations

import itertools
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

from workbench.report.scans import scan_title
from workbench.results.errors import InputError, NotTrusted, WorkbenchError
from workbench.results.investigation import Investigation, opened, select
from workbench.results.records import Progress, Run
from workbench.results.scan import Scan
from workbench.results.sweep import Sweep, request_of
from workbench.results.words import numbered
from workbench.ui.calls import PythonCall, Variable
from workbench.ui.notebook import notebook_variables
from workbench.ui.task import BackgroundTask

T = TypeVar("T")
Result = Investigation | Sweep | Scan

_OF_ONE_RESULT = ("look.", "go.", "export.")  # Each result has its own values for the controls whose names start so.
_CACHED = 24  # This many figures and exports are kept, which covers a few pages.


class Busy(InputError):
    """The panel does one piece of work at a time."""


@dataclass(frozen=True)
class Problem:
    text: str
    trace: str = ""  # of an error that we did not raise on purpose
    passes: bool = False  # It is over when the work in hand is.

    @classmethod
    def of(cls, error: BaseException) -> Problem:
        if isinstance(error, NotTrusted):
            return cls(
                "This result was opened from a folder, which can name any program. Under Go on, check its case and "
                "backend, tick “I trust these”, and press the button again."
            )
        if isinstance(error, WorkbenchError):
            # The panel has a field where the command has a flag.
            return cls(str(error).replace(" with --input", " under Set up"), passes=isinstance(error, Busy))
        text = f"An unexpected error, which says nothing of the backend: {type(error).__name__}: {error}"
        return cls(text, "".join(traceback.format_exception(error)))


class Setting(NamedTuple):
    """A keyword parameter of a case."""

    default: object
    choices: tuple[object, ...] = ()  # empty if any value may be typed


class Asked(NamedTuple):
    inv: Investigation
    probe: str
    backend: str
    stage: str
    since: int  # how many records the investigation had before


@dataclass(eq=False)
class CodeLine:
    """One statement of the session's code."""

    source: str
    result: Result | None = None  # what it makes, or adds to


class PanelState:
    """`changed(urgent, whole)` asks for a redraw, of the status line alone or of the whole panel."""

    def __init__(self, changed: Callable[[bool, bool], None]) -> None:
        self._changed = changed
        self.values: dict[str, str] = {"page": "setup", "source": "catalogue"}
        self.given: dict[str, object] = {}  # the "model" and the "inputs" that were passed to the panel
        self.results: list[Variable[Result]] = []  # of the session, oldest first. A sweep stands for its points.
        self.calls: dict[Result, PythonCall[Result]] = {}  # by which the panel made them
        self.sources: dict[Result, tuple[Result, str]] = {}  # for a rerun, the result and the backend that it repeats
        self.asked: Asked | None = None  # the probe that was last pressed, whose answer is shown beside its button
        self._values_of: dict[Result, dict[str, str]] = {}  # for the results that are not on show
        self.picked: dict[str, object] = {}  # the run or layer that was last clicked
        self.point = ""  # which point of the sweep is open
        self.inv: Variable[Investigation] | None = None
        self.sweep: Variable[Sweep | Scan] | None = None  # stays while one of its points or faults is open
        self.statements: list[CodeLine] = []
        self.task: BackgroundTask | None = None
        self.stopping: list[BackgroundTask] = []  # stopped, but not yet over
        self.problem: Problem | None = None
        self.notice = ""
        self.side_threads: list[threading.Thread] = []
        self.doing = ""  # what a side thread is doing
        self.settings: dict[str, dict[str, Setting]] = {}  # of each CASE that has been read
        self.cache: dict[object, object] = {}

    @property
    def result(self) -> Result | None:
        shown = self.inv or self.sweep
        return shown.value if shown else None

    @property
    def busy(self) -> bool:
        return self.task is not None and self.task.busy

    def is_filling(self, result: Result) -> bool:
        return self.task is not None and self.task.busy and self.task.result is result

    def text(self, name: str) -> str:
        return self.values.get(name, "").strip()

    def changed(self) -> None:
        self._changed(True, True)

    def show(self, result: Variable[Result], *, point: str = "") -> None:
        """`point` names the point of the open sweep that this is."""
        own = {name: self.values.pop(name) for name in list(self.values) if name.startswith(_OF_ONE_RESULT)}
        if self.result is not None:
            self._values_of[self.result] = own
        self.values |= {**self._values_of.pop(result.value, {}), "page": "look"}
        self.cache = {}
        self.picked = {}
        self.point = point
        if not point and all(each.value is not result.value for each in self.results):
            self.results.append(result)
        self.values |= {name: "" for name in self.values if name.startswith("compare.")}
        if isinstance(result.value, Sweep | Scan):
            self.inv = None
            self.sweep = Variable(result.text, result.value)
        else:
            self.inv = Variable(result.text, result.value)
            self.sweep = self.sweep if point else None

    def new_name(self, stem: str) -> str:
        """What the session's code calls its next result. Running that code must not overwrite the user's own."""
        taken = {*(each.text for each in self.results), *notebook_variables()}
        return next(name for n in itertools.count(1) if (name := numbered(stem, n)) not in taken)

    def open(self, call: PythonCall[Result], *, point: str = "") -> None:
        if not point:  # A finished point can be looked at while its sweep goes on.
            self.check_free()
        result = call.run()
        name = Variable(self.new_name("point" if point else stem_of(result)), result)
        self.statements.append(CodeLine(call.source(name.text)))
        self.show(name, point=point)

    def first_call(self, result: Result) -> PythonCall[Result] | None:
        """The call that made this result, or the one that it is a rerun of."""
        while result in self.sources:
            result = self.sources[result][0]
        return self.calls.get(result)

    def value_for(self, result: Result, name: str) -> str:
        """What a control of this result holds, even if another result is on show."""
        return (self.values if result is self.result else self._values_of.get(result, {})).get(name, "").strip()

    def produce(self, call: PythonCall[Result], source: tuple[Result, str] | None = None) -> None:
        """Run a call that makes a new result, which is shown beside the others while it fills."""
        name = self.new_name(stem_of(call))
        shown, whole, point, page = self.inv or self.sweep, self.sweep, self.point, self.text("page")

        def work(task: BackgroundTask) -> None:
            def begun(event: object) -> None:
                if isinstance(event, Result) and self.task is task and task.result is None:
                    task.result = event
                    self.calls[event] = call
                    if source:
                        self.sources[event] = source
                    self.show(Variable(name, event))
                    self.changed()

            task.control.listeners.append(begun)
            task.wait_to_load()
            try:
                call.run(progress=task.control)
            except InputError:
                if isinstance(task.result, Investigation) and not select(task.result, Run):
                    take_back(task.result)
                raise

        def take_back(refused: Investigation) -> None:
            """A call that was refused has judged nothing. The user is back where it can be put right."""
            self.results = [each for each in self.results if each.value is not refused]
            if self.result is refused:
                self.inv, self.sweep = None, whole
                if shown:
                    self.show(shown, point=point)
                self.values["page"] = page

        self.start(call.source(name), work)

    def start(self, source: str, work: Callable[[BackgroundTask], object]) -> None:
        self.check_free()
        statement = CodeLine(source)

        def heard(event: object) -> None:
            statement.result = task.result
            self._changed(False, not isinstance(event, Progress))

        def ended(task: BackgroundTask) -> None:
            statement.result = task.result
            if self.problem and self.problem.passes:
                self.problem = None
            if task.error or task.result is None:  # The statement would fail if the code were run again.
                self.statements.remove(statement)
            elif task.control.stopped:
                statement.source += "  # stopped early"
            if task.error and self.task is task:
                self.problem = Problem.of(task.error)
                if isinstance(task.error, NotTrusted):
                    self.ask_for_trust(task.result)
            self.changed()

        self.statements.append(statement)
        self.task = task = BackgroundTask(work, heard, ended)
        task.thread.start()

    def ask_for_trust(self, result: Result | None) -> None:
        for each in self.results:
            if each.value is result and result is not self.result:
                self.show(each)
        self.values["page"] = "go_on"

    def stop(self) -> None:
        if self.task and self.task.busy:
            self.task.control.stop()
            self.stopping = [task for task in (*self.stopping, self.task) if task.alive]

    def check_free(self) -> None:
        if self.busy:
            raise Busy("The panel is at work. Wait for it, or press Stop.")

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
        """What `make` returned for this key. It is called again once a result has more records."""
        results = [self.result, *(each.value for each in self.results)]
        cache = self.cache
        key = (key, id(self.result), sum(len(each._events) for each in results if each))
        if key not in cache:
            cache[key] = make()
            for old in list(cache)[:-_CACHED]:
                del cache[old]
        return cast(T, cache[key])


def stem_of(result: object) -> str:
    """The usual name of a variable for this result, or for that of this call."""
    kind = result.name.removeprefix("wb.") if isinstance(result, PythonCall) else type(result).__name__.lower()
    return kind if kind in ("sweep", "scan") else "inv"


def title_of(result: Result, backend: str = "") -> str:
    """With `backend`, of only that part of an investigation."""
    if isinstance(result, Scan):
        return scan_title(result).replace("Scan", "scan", 1)
    if isinstance(result, Sweep):
        return f"sweep of {request_of(result).name} on {request_of(result).backend}"
    case = opened(result)
    return f"{case.name} on {', '.join(map(case.with_its_file, [backend] if backend else case.backends))}"
