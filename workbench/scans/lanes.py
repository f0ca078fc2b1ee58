"""The processes in which a scan's work is done, one for each operator that is being scanned at a time.

They put every core to use, keep PyTorch's test suite out of the user's process, and may die of a sample.
"""

from __future__ import annotations

import functools
import json
import shutil
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar, cast

import torch

from workbench.cases.torch_settings import TorchSettings
from workbench.execution.packing.pickling import pack
from workbench.results.control import Control, Link
from workbench.results.errors import Crashed, Hung, UnavailableError, WorkbenchError
from workbench.results.store import write_whole
from workbench.worker.launch import scratch_root
from workbench.worker.models import unpickle
from workbench.worker.process import WorkerProcess
from workbench.worker.protocol.blobs import Blobs
from workbench.worker.protocol.forms import Operators, Pickled
from workbench.worker.protocol.messages import command
from workbench.worker.serve import Server

T = TypeVar("T")

_RISK_SECONDS = 300.0  # for torch to compute one case on the CPU
_MOST_DEATHS = 5  # within one piece of work
_IDLE_SECONDS = 30.0  # after which a lane ends, since nothing tells a cluster's worker that the scan is over
_NOTE = "risking"  # a file that holds the label of what the lane is risking now
_LINK = "link"  # a file that holds a link which the user must open
_ENDING_SECONDS = 20.0

at_the_end = ExitStack()  # Within a lane, it holds what outlasts one piece of work, such as a browser.
_idle: dict[_Lane, threading.Timer] = {}
_lock = threading.Lock()
_note: Path | None = None  # This and the next are set within a lane.
_fatal: frozenset[str] = frozenset()


class LaneDied(Exception):
    """An earlier lane died of this very step."""


class LaneLost(UnavailableError):
    """A lane died of something other than a step that could be left out."""


@contextmanager
def risking(label: str) -> Iterator[None]:
    """For a step that might crash or hang this process. The work is then begun again, and this raises LaneDied."""
    if label in _fatal:
        raise LaneDied(label)
    if _note:
        _note.write_text(label)
    try:
        yield
    finally:
        if _note:
            _note.unlink()


def pass_on_links(event: object) -> None:
    """A listener for work within a lane, which would otherwise wait for a link that nobody has seen."""
    if isinstance(event, Link) and _note:
        write_whole(_note.with_name(_LINK), json.dumps(vars(event)))


def in_a_lane(work: Callable[[], T], control: Control, fallbacks: Sequence[Callable[[], T]] = ()) -> T:
    """`work` and its result are pickled. A stop ends the lane. If the work kills it, the next fallback is tried."""
    *earlier, last = work, *fallbacks
    for attempt in earlier:
        with suppress(LaneLost):
            return _leaving_out_fatal_steps(attempt, control)
    return _leaving_out_fatal_steps(last, control)


def _leaving_out_fatal_steps(work: Callable[[], T], control: Control) -> T:
    fatal: set[str] = set()
    while True:
        lane = _take()
        try:
            return lane.run(work, frozenset(fatal), control)
        except (Crashed, Hung) as error:
            if not lane.note.exists() or len(fatal) == _MOST_DEATHS:
                raise LaneLost(f"A process of the scan was lost ({error}).") from None
            fatal.add(lane.note.read_text())
        finally:
            _give_back(lane)


def close_lanes() -> None:
    with _lock:
        lanes = list(_idle)
    for lane in lanes:
        _close_if_idle(lane)


class _Lane:
    def __init__(self) -> None:
        self.blobs = Blobs(Path(tempfile.mkdtemp(dir=scratch_root())))
        self.note = self.blobs.folder / _NOTE
        self.worker: WorkerProcess | None = None

    def run(self, work: Callable[[], T], fatal: frozenset[str], control: Control) -> T:
        def check() -> None:
            control.check()
            self._show_link(control)

        if self.worker is None:
            self.worker = WorkerProcess(check, libraries=("workbench.scans.tasks",))
            self.worker.ask(command(Server.start, str(self.blobs.folder), sys.path, Operators(), TorchSettings()))
        self.worker.check = check
        packed = pack(functools.partial(_serve, work, self.blobs.folder, fatal), self.blobs, for_a_worker=False)
        try:
            result = self.worker.ask(command(Server.call, packed), timeout=self._is_stuck)
            self._show_link(control)
            return cast(T, unpickle(result, self.blobs))
        finally:
            for file in self.blobs.folder.iterdir():
                if file != self.note:
                    file.unlink()

    def _show_link(self, control: Control) -> None:
        with suppress(FileNotFoundError):
            taken = self.note.with_name(_LINK).rename(self.note.with_name(f"{_LINK}.taken"))
            link = Link(**json.loads(taken.read_text()))
            taken.unlink()  # It holds the link's secret.
            control.emit(link)

    def _is_stuck(self, _: float) -> bool:
        try:
            return time.time() - self.note.stat().st_mtime > _RISK_SECONDS
        except FileNotFoundError:
            return False

    def close(self) -> None:
        if self.worker and self.worker.usable:
            self.worker.check = lambda: None
            with suppress(WorkbenchError):
                ending = pack(
                    functools.partial(_serve, _end, self.blobs.folder, frozenset()), self.blobs, for_a_worker=False
                )
                self.worker.ask(command(Server.call, ending), timeout=_ENDING_SECONDS)
        if self.worker:
            self.worker.close()
        shutil.rmtree(self.blobs.folder, ignore_errors=True)


def _serve(work: Callable[[], object], folder: Path, fatal: frozenset[str]) -> Pickled:
    global _note, _fatal
    _note, _fatal = folder / _NOTE, fatal
    torch.set_num_threads(1)  # The other cores have lanes of their own.
    warnings.simplefilter("ignore")
    try:
        return pack(work(), Blobs(folder), for_a_worker=False)
    except BaseException:  # The lane may have been told to end.
        _end()
        raise


def _end() -> None:
    at_the_end.close()


def _take() -> _Lane:
    with _lock:
        if not _idle:
            return _Lane()
        lane, timer = _idle.popitem()
    timer.cancel()
    return lane


def _give_back(lane: _Lane) -> None:
    if lane.worker is None or not lane.worker.usable:
        lane.close()
        return
    timer = threading.Timer(_IDLE_SECONDS, _close_if_idle, [lane])
    timer.daemon = True
    with _lock:
        _idle[lane] = timer
    timer.start()


def _close_if_idle(lane: _Lane) -> None:
    with _lock:
        timer = _idle.pop(lane, None)
    if timer:
        timer.cancel()
        lane.close()
