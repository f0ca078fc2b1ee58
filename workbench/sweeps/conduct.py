"""Conducts a sweep: asks the search for points, has them run, and saves each one as it ends."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import time
from collections.abc import Callable, Iterable
from datetime import datetime, timezone
from pathlib import Path

from workbench.cases.load import earlier_defaults
from workbench.environment.redact import redact, without_secrets
from workbench.results import sweep as saved
from workbench.results.control import Control
from workbench.results.errors import Cancelled, InputError, UnavailableError, WorkbenchError
from workbench.results.records import Closed, Progress
from workbench.results.store import SWEEP_LOG, Store, check_unused, write_whole
from workbench.results.sweep import Stated, Sweep, SweepRecord, Swept, Worker, key_of, points_of, saved_value
from workbench.rules.search import FILLED, SearchResult, find_rule
from workbench.rules.space import Space
from workbench.sweeps.executor import Dispatcher
from workbench.sweeps.locks import folder_lock
from workbench.sweeps.plan import Plan
from workbench.sweeps.point import PointResult, PointTask, run_point
from workbench.sweeps.request import SweepRequest, param_text
from workbench.sweeps.resuming import HELD_VALUES, changed_engine, request_hashes
from workbench.version import __version__

_SINGULAR = ("case", "backend", "reference")
_NO_RESUMING = "Its points would not be answers to this call, and are never overwritten. Choose another folder for out."
GIVE_UP_AFTER = 6  # points in a row that could not run for one and the same reason


def conduct_sweep(
    request: SweepRequest, folder: Path, control: Control, dispatcher: Dispatcher, report: Callable[[Sweep], None]
) -> Sweep:
    """Run the sweep, or resume it if the folder holds it. A stop ends it quietly, with every finished point saved.

    Listeners get the `Sweep` itself first, and then each record and each `Progress`. `report` is called at the
    end, also after an error.
    """
    plan = Plan.of(request, here=dispatcher.executor is None)
    asked = request
    with folder_lock(folder):
        sweep = _opened(request, folder)
        earlier = earlier_defaults(request.source, saved.request_of(sweep).version)
        if earlier := {name: value for name, value in earlier.items() if name not in request.params}:
            request = dataclasses.replace(request, settings={**earlier, **request.settings})
            plan = dataclasses.replace(plan, request=request)
        runner = _SweepRunner(request, plan, sweep, control, dispatcher)
        runner.check_engine()
        control.emit(sweep)
        try:
            runner.run()
        finally:
            _note_own_changes(asked, sweep)
            report(sweep)
    return sweep


def _opened(request: SweepRequest, folder: Path) -> Sweep:
    hashes = request_hashes(request)
    if os.path.lexists(folder / SWEEP_LOG):
        sweep = saved.load(folder)
        if hashes not in _hashes_of(sweep):
            was = saved.request_of(sweep).request
            changed = [name for name in hashes | was if hashes.get(name) != was.get(name)]
            words = [f"a different {name}" if name in _SINGULAR else f"different {name}" for name in changed]
            raise InputError(f"{folder} holds a sweep with {' and '.join(words)}. {_NO_RESUMING}")
        return sweep
    sweep = Sweep(Store.create(check_unused(folder), SWEEP_LOG))
    asked = Swept(
        name=redact(request.name),
        created=datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
        version=__version__,
        backend=redact(request.spec),
        params={name: redact(param_text(values)) for name, values in request.params.items()},
        request=hashes,
        settings={name: redact(str(value)) for name, value in without_secrets(request.settings).items()},
        command=request.command(),
    )
    saved.add(sweep, asked)
    return sweep


def _hashes_of(sweep: Sweep) -> list[dict[str, str]]:
    return [event.request for event in sweep._events if isinstance(event, Swept)]


def _note_own_changes(request: SweepRequest, sweep: Sweep) -> None:
    """A case may count its calls or fill a cache in a global, and that is no change by the user."""
    with contextlib.suppress(WorkbenchError, OSError):
        hashes = request_hashes(request)
        was = saved.request_of(sweep).request
        differing = {name for name in hashes if hashes[name] != was.get(name)}
        if differing == {HELD_VALUES} and hashes not in _hashes_of(sweep):
            saved.add(sweep, dataclasses.replace(saved.request_of(sweep), request=hashes))


class _SweepRunner:
    def __init__(self, request: SweepRequest, plan: Plan, sweep: Sweep, control: Control, dispatcher: Dispatcher):
        self.request = request
        self.plan = plan
        self.sweep = sweep
        self.control = control
        self.dispatcher = dispatcher
        self.space = Space(request.params)
        self.exhaustive = request.exhaustive or (plan.picks_sample and request.max_points is None)
        # A point that could not run gets another chance: the device may be back.
        self.done = {point.key: point for point in points_of(sweep) if point.result != "could not run"}
        self.role = "search"
        self.failed_starts: list[str] = []

    def check_engine(self) -> None:
        """Raises if the finished points ran on another release of the backend."""
        points = [(values, self.done[_key(values)]) for values in self._saved_points() if _key(values) in self.done]
        if change := changed_engine(self.plan, points, self.dispatcher, self.control):
            raise InputError(f"{self.sweep.folder} holds a sweep of another backend: {change}. {_NO_RESUMING}")

    def run(self) -> None:
        budget = "all" if self.exhaustive else str(self.request.max_points)
        first = self._first_points()
        end = saved.stated_rule(self.sweep)
        if end and end.budget == budget and all(_key(p) in self.done for p in [*first, *self._saved_points()]):
            return
        started, stopped = time.monotonic(), True
        try:
            self._run(first)
            found = self._search()
            self._check_something_ran()
            self._correct_roles(found)
            expression = found.expression and redact(found.expression)
            self._add(Stated(expression, redact(found.words), found.confirmed, self.space.size, budget))
            stopped = False
        except Cancelled:
            pass
        except BaseException:
            self.control.stop()  # ends the points that still run in other threads
            raise
        finally:
            with contextlib.suppress(UnavailableError):
                self._add(Closed(time.monotonic() - started, stopped))

    def _first_points(self) -> list[dict[str, object]]:
        if self.exhaustive:
            return [self.space.point(row) for row in itertools.product(*map(range, self.space.shape))]
        return self._in_space(self.request.include)

    def _saved_points(self) -> list[dict[str, object]]:
        return self._in_space(point.values for point in points_of(self.sweep))

    def _in_space(self, points: Iterable[dict[str, object]]) -> list[dict[str, object]]:
        """Take points as a log holds them, and return those that lie in this space, with their real values."""
        points = [point for point in points if point.keys() == self.request.params.keys()]
        if not points:
            return []
        real = {axis.name: {repr(_as_logged(value)): value for value in axis.values} for axis in self.space.axes}
        inside = [point for point in points if all(repr(point[name]) in real[name] for name in real)]
        return [{name: real[name][repr(point[name])] for name in real} for point in inside]

    def _search(self) -> SearchResult:
        self._run(self._saved_points())
        known = [(point, self.done[_key(point)].failed) for point in self._saved_points()]
        most_new = None
        if self.exhaustive:
            most_new = 0
        elif self.request.max_points is not None:
            most_new = max(0, self.request.max_points - len(known))
        return find_rule(
            self.request.params,
            self._run,
            known=known,
            max_points=most_new,
            seed=self.request.seed,
            batch=max(2, self.dispatcher.slots),
            on_batch=lambda role: setattr(self, "role", role),
        )

    def _run(self, points: list[dict[str, object]]) -> list[bool | None]:
        tasks = [PointTask(self.plan, point, self.control) for point in points if _key(point) not in self.done]
        if tasks:
            self._progress()
            self.dispatcher.run(run_point, tasks, self.control, self._keep)
        return [self.done[_key(point)].failed for point in points]

    def _keep(self, task: PointTask, done: PointResult) -> None:
        values = {name: _as_logged(value) for name, value in task.values.items()}
        folder = f"points/{len(points_of(self.sweep)):04}-{os.urandom(2).hex()}" if done.files else ""
        for name, content in done.files.items():
            write_whole(self.sweep.folder / folder / name, content)
        if done.environment and done.point.worker not in saved.workers_of(self.sweep):
            self._add(Worker(done.point.worker, done.environment))
        point = dataclasses.replace(done.point, values=values, role=self.role, folder=folder)
        self.done[point.key] = point
        self._add(point)
        self._progress()

        if point.result != "refused":
            self.failed_starts = [*self.failed_starts, point.reason] if point.result == "could not run" else []
        stuck = self.failed_starts[-GIVE_UP_AFTER:] == [point.reason] * GIVE_UP_AFTER and self.space.size > FILLED
        if stuck or (done.never_started and not self.plan.options):
            self._check_something_ran()

    def _correct_roles(self, found: SearchResult) -> None:
        """A point that tested an earlier, refuted rule is no test of the final one."""
        for tried in found.points:
            point = self.done[_key(tried.values)]
            if point.role == "confirmation" and tried.role != point.role:
                self._add(dataclasses.replace(point, role="search"))

    def _check_something_ran(self) -> None:
        points = list(self.done.values())
        if points and all(point.result in ("refused", "could not run") for point in points):
            point = next((point for point in points if point.result != "refused"), points[0])
            error = InputError if point.result == "refused" else UnavailableError
            raise error(f"No point could run. At {saved.label(point.values)}: {point.reason}")

    def _add(self, record: SweepRecord) -> None:
        saved.add(self.sweep, record)
        self.control.emit(record)

    def _progress(self) -> None:
        """The search's length is not known beforehand, so only a filled space has a total."""
        failing = sum(point.failed is True for point in self.done.values())
        doing = "Testing the rule" if self.role == "confirmation" else "Trying points"
        total = (
            self.space.size
            if self.exhaustive or self.space.size <= min(FILLED, self.request.max_points or FILLED)
            else 0
        )
        self.control.emit(Progress(f"{doing}: {failing} of {len(self.done)} fail", len(self.done), total))


def _as_logged(value: object) -> object:
    """A value as the log holds it. Text is redacted, since a swept path may lead through the user's home."""
    value = saved_value(value)
    return redact(value) if isinstance(value, str) else value


def _key(point: dict[str, object]) -> str:
    return key_of({name: _as_logged(value) for name, value in point.items()})
