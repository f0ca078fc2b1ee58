"""Conducts a scan: has its operators scanned side by side, and saves each one as it ends."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Generic, TypeVar

from workbench.environment.redact import redact
from workbench.results import scan as saved
from workbench.results.control import Control
from workbench.results.errors import Cancelled, InputError, UnavailableError
from workbench.results.investigation import Investigation
from workbench.results.records import Closed, Engine, Progress
from workbench.results.scan import Cell, Known, OperatorResult, Scan, Scanned, ScanRecord
from workbench.results.store import SCAN_LOG, Store, check_unused, write_whole
from workbench.scans.lanes import close_lanes, in_a_lane
from workbench.scans.request import ScanRequest
from workbench.scans.tasks import OperatorDone, OperatorTask, Survey, fallbacks_of, scan_operator, survey
from workbench.sweeps.executor import Dispatcher
from workbench.sweeps.locks import device_lock, folder_lock
from workbench.sweeps.resuming import engine_difference, engine_facts
from workbench.version import __version__

T = TypeVar("T")

_NO_RESUMING = (
    "Its verdicts would not be answers to this call, and are never overwritten. Choose another folder for out."
)


@dataclass(frozen=True)
class Reports:
    """How reports are written, which a scan leaves to its caller."""

    of_scan: Callable[[Scan], None]
    of_fault: Callable[[Investigation], None]


class _Errand(Generic[T]):
    """Work for a lane. `control` can stop it in this process only, since it is not pickled with the work."""

    def __init__(
        self, work: Callable[[], T], control: Control | None = None, fallbacks: Sequence[Callable[[], T]] = ()
    ) -> None:
        self.work, self.fallbacks = work, fallbacks
        self.control = control or Control()

    def __reduce__(self) -> tuple[object, ...]:
        return _Errand, (self.work, None, self.fallbacks)

    def run(self) -> T:
        return in_a_lane(self.work, self.control, self.fallbacks)


def conduct_scan(
    request: ScanRequest, folder: Path, known: Known, control: Control, dispatcher: Dispatcher, reports: Reports
) -> Scan:
    """Run the scan, or resume it if the folder holds it. A stop ends it quietly, with every finished operator saved.

    Listeners get the `Scan` itself first, and then each record and each `Progress`.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(folder_lock(folder))
        earlier = _earlier_scan(request, folder)
        # The lanes take their own turns on another machine, and a cluster's devices are not ours to lock.
        if dispatcher.client is None and not request.spec.get("via"):
            stack.enter_context(device_lock(request.spec, control.check))
        stack.callback(close_lanes)
        sent = request.for_another_machine()
        control.progress(f"starting {request.spec.name}, and listing the operators")
        surveys: list[Survey] = []
        errand = _Errand(functools.partial(survey, sent), control)
        dispatcher.run(_Errand.run, [errand], control, lambda _, found: surveys.append(found))

        scan = _resumed(earlier, surveys[0]) if earlier else _created(request, folder, surveys[0])
        if known != (saved.latest(scan, Known) or Known()):
            saved.add(scan, known)
        control.emit(scan)
        try:
            _ScanRunner(sent, scan, control).run(surveys[0], dispatcher, reports)
        finally:
            reports.of_scan(scan)
    return scan


def _earlier_scan(request: ScanRequest, folder: Path) -> Scan | None:
    if not os.path.lexists(folder / SCAN_LOG):
        check_unused(folder)
        return None
    scan = saved.load(folder)
    was = saved.request_of(scan).request
    if changed := [words for words, now in request.hashes().items() if was.get(words) != now]:
        raise InputError(f"{folder} holds a scan with {' and '.join(changed)}. {_NO_RESUMING}")
    return scan


def _resumed(scan: Scan, found: Survey) -> Scan:
    engine = saved.latest(scan, Engine) or found.engine
    if change := engine_difference(engine_facts(engine), engine_facts(found.engine)):
        raise InputError(f"{scan.folder} holds a scan of another backend: {change}. {_NO_RESUMING}")
    if set(saved.request_of(scan).cells) != set(found.cells):
        raise InputError(f"{scan.folder} holds a scan of another list of operators. {_NO_RESUMING}")
    return scan


def _created(request: ScanRequest, folder: Path, found: Survey) -> Scan:
    scan = Scan(Store.create(folder, SCAN_LOG))
    asked = Scanned(
        created=datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
        version=__version__,
        backend=redact(str(request.spec)),
        request=request.hashes(),
        cells=tuple(found.cells),
        source=request.source_name,
        command=request.command(),
    )
    for record in (asked, found.engine, found.environment):
        saved.add(scan, record)
    return scan


class _ScanRunner:
    def __init__(self, request: ScanRequest, scan: Scan, control: Control) -> None:
        self.request, self.scan, self.control = request, scan, control
        self.done: dict[Cell, OperatorResult] = {result.cell: result for result in saved.results_of(scan)}

    def run(self, found: Survey, dispatcher: Dispatcher, reports: Reports) -> None:
        known: Mapping[Cell, OperatorResult] = saved.known_of(self.scan)
        tasks = [
            OperatorTask(self.request, cell, calls, known[cell].passed if cell in known else (), reports.of_fault)
            for cell, calls in found.cells.items()
            if cell not in self.done
        ]
        if not tasks:
            return
        began, stopped = time.monotonic(), True
        errands = [_Errand(functools.partial(scan_operator, task), self.control, fallbacks_of(task)) for task in tasks]
        try:
            self._progress()
            dispatcher.run(_Errand.run, errands, self.control, self._keep)
            stopped = False
        except Cancelled:
            pass
        except BaseException:
            self.control.stop()  # This ends the lanes that are still at work.
            raise
        finally:
            with contextlib.suppress(UnavailableError):
                self._add(Closed(time.monotonic() - began, stopped))

    def _keep(self, _: object, done: OperatorDone) -> None:
        for name, content in done.files.items():
            write_whole(self.scan.folder / name, content)
        self.done[done.result.cell] = done.result
        self._add(done.result)
        self._progress()

    def _add(self, record: ScanRecord) -> None:
        saved.add(self.scan, record)
        self.control.emit(record)

    def _progress(self) -> None:
        faulty = sum(result.verdict == "faulty" for result in self.done.values())
        total = len(saved.request_of(self.scan).cells)
        self.control.emit(Progress(f"Scanning operators, {faulty} faulty so far", len(self.done), total))
