"""Judges runs that were recorded elsewhere, in place of making them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from workbench.execution.plan.call import StageCall
from workbench.execution.plan.run_plan import RunPlan
from workbench.execution.runs.meter import Position, RunMeter
from workbench.numerics.floor import Floor
from workbench.readers.recordings.read import RecordedRun, Recording
from workbench.results.records import Run, Status

_SOUND = ("ok", "unjudged")
_EXTREMES = ("min", "max", "absmax")
_MOMENTS = ("mean", "std")
# Rounding, even to bfloat16, moves no statistic by this share of the output's size.
_GROSS_SHARE = 0.25


def judge_recording(plan: RunPlan, meter: RunMeter, recording: Recording) -> Iterator[Run]:
    """We cannot know how the app spread its runs over processes, so they all count as calls of one process."""
    spoiled_run = None
    calls: dict[int, int] = {}
    logged: dict[str, list[RecordedRun]] = {}  # the runs of each stage whose statistics show nothing wrong
    for done, recorded in enumerate(recording.runs):
        plan.progress(f"reading {recorded.name}", done, len(recording.runs))
        call = plan.of_stage(recorded.stage)[0]
        feed = "input" if recorded.stage == plan.stages[0] else "chained"
        number = calls.setdefault(recorded.run, len(calls))
        position = Position(recorded.run, process=0, call=number, feed=feed, detail=recorded.name)
        if recorded.outputs is None:
            rows = [_from_statistics(meter.blank_row(call, position, "unjudged"), call, recorded)]
        else:
            floors = call.floors and tuple(_as_printed(floor, recorded.rounding) for floor in call.floors)
            rows = meter.rows(call, recorded.outputs, position, floors)
        if spoiled_run == recorded.run:
            rows = [row if row.status in _SOUND else dataclasses.replace(row, status="inherited") for row in rows]
        elif any(row.status not in _SOUND for row in rows):
            spoiled_run = recorded.run
        if recorded.outputs is None and rows[0].status == "unjudged":
            logged.setdefault(recorded.stage, []).append(recorded)
        yield from rows
    for stage, runs in logged.items():
        if _differ_grossly(runs):
            meter.disagreement[stage] = math.inf


def _differ_grossly(runs: Sequence[RecordedRun]) -> bool:
    """The mean and the deviation are held against the RMS, since one outlier can be 50 times that."""
    values: dict[str, list[float]] = {}
    for run in runs:
        for name, value in (run.statistics or {}).items():
            if name in (*_EXTREMES, *_MOMENTS) and math.isfinite(value):
                values.setdefault(name, []).append(value)
    sizes = {name: max(map(abs, own)) for name, own in values.items()}
    largest = max(sizes.values(), default=0.0)
    printing = 2 * max(run.rounding for run in runs)
    rms = math.hypot(sizes["mean"], sizes["std"]) if sizes.keys() >= set(_MOMENTS) else largest
    return any(
        max(own) - min(own) - printing > _GROSS_SHARE * (rms if name in _MOMENTS else largest)
        for name, own in values.items()
    )


def _as_printed(floor: Floor, rounding: float) -> Floor:
    """The floor, widened by the error of printing few digits, which is uniform within ± `rounding`."""
    if not rounding:
        return floor
    return Floor(floor.expected, (floor.spread.square() + rounding**2 / 3).sqrt(), floor.worst + rounding, floor.dtype)


def _from_statistics(row: Run, call: StageCall, recorded: RecordedRun) -> Run:
    """A few statistics can show that a run is dead, but never that it is right."""
    given: dict[str, Any] = dict(recorded.statistics or {})
    nans = int(given.pop("nan_count", 0))
    infinities = int(given.pop("inf_count", 0))
    floor = call.floors[0] if call.floors else None
    status: Status = "unjudged"
    if nans or infinities or not all(map(math.isfinite, given.values())):
        status = "non-finite" if floor is None or floor.judged.all() else status
    elif len(given) > 1 and not any(given.values()):
        status = "all-zero" if floor is None or floor.signal > 2 * recorded.rounding else status
    if {"min", "max"} <= given.keys():
        given.setdefault("absmax", max(abs(given["min"]), abs(given["max"])))
    return dataclasses.replace(row, status=status, nan_count=nans, inf_count=infinities, **given)
