"""Charts over repeated runs. They need the runs' statistics only, never a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.ticker import MaxNLocator

from workbench.plots.canvas import floats, shortened
from workbench.plots.charts import Chart, ChartGroup, ChartPoint, Line, hover_text
from workbench.plots.drawing import as_figure
from workbench.plots.selection import backend_name, badness, matching, place, series, worst
from workbench.results.investigation import Investigation, opened, select
from workbench.results.records import Expected, Run

_NO_RUNS = ChartGroup("No runs yet.")
_FIRST_CALL = "first call of a process"
_MOST_ROWS = 24  # of the health strip
_MOST_RINGED = 30  # processes. More rings would hide the marks.
_PSNR_TICKS = 4  # More would overlap once the rows for "exact" and "none" have taken their room.
_OUTPUT_TICKS = 6

_RowKey = tuple[str, str, int | None]  # backend, stage and sample


@as_figure
def psnr_by_run(
    inv: Investigation, *, backend: str | None = None, stage: str | None = None, output: str | None = None
) -> ChartGroup:
    """PSNR against the reference for each call, with the noise floor drawn in and dead runs marked."""
    runs = series(inv, backend, stage, output)
    focus = worst(inv, runs)
    if focus is None:
        return _NO_RUNS
    floors = _psnr_floors(inv, focus)
    psnr, ticks, limits = _psnr_scale(runs, floors)
    line = Line("noise floor (rounding alone)", [floors.min()] * len(runs), floors.max()) if floors.size else None
    title = f"PSNR by run: {place(inv, focus.backend, focus.stage, focus.output)}"
    chart = Chart(title, "run", "PSNR (dB)", _points(inv, runs, psnr), limits, ticks, line=line, ring=_FIRST_CALL)
    return ChartGroup(title, [chart])


@as_figure
def statistics_by_run(
    inv: Investigation, *, backend: str | None = None, stage: str | None = None, output: str | None = None
) -> ChartGroup:
    """Min, max, mean and std of each call, with dead runs marked. All that a log of statistics can show."""
    runs = series(inv, backend, stage, output)
    focus = worst(inv, runs)
    if focus is None:
        return _NO_RUNS
    where = place(inv, focus.backend, focus.stage, focus.output)
    charts = []
    for name in ("min", "max", "mean", "std"):
        values = floats(getattr(run, name) for run in runs)
        values[~np.isfinite(values)] = math.nan
        points = _points(inv, runs, values)
        title = f"{name} by run: {where}"
        charts.append(Chart(title, "run", name, points, _limits(values), ring=_FIRST_CALL, height=140))
    return ChartGroup(f"Statistics by run: {where}", charts, columns=2)


@as_figure
def health_strip(inv: Investigation, *, backend: str | None = None, stage: str | None = None) -> ChartGroup:
    """Run × stage: each cell has the worst status of that stage's calls in that run."""
    rows = _status_rows(matching(inv, backend=backend, stage=stage))
    if not rows:
        return _NO_RUNS
    worst_rows = sorted(rows, key=lambda key: min(map(badness, rows[key])))[:_MOST_ROWS]
    shown = [key for key in rows if key in worst_rows]
    backends = list(dict.fromkeys(key[0] for key in shown))

    runs = [run for key in shown for run in rows[key]]
    heights = floats(-row for row, key in enumerate(shown) for _ in rows[key])
    points = _points(inv, runs, heights, rings=False)
    ticks = {float(-row): _row_name(inv, key, len(backends) > 1) for row, key in enumerate(shown)}
    cut = f" (worst {len(shown)} of {len(rows)} rows)" if len(shown) < len(rows) else ""
    title = f"Status by run{cut}: {', '.join(backend_name(inv, name) for name in backends)}"
    chart = Chart(title, "run", "", points, (0.4 - len(shown), 0.6), ticks, cells=True, height=64 + 22 * len(shown))
    return ChartGroup(title, [chart])


@as_figure
def equal_runs(
    inv: Investigation,
    *,
    backend: str | None = None,
    stage: str | None = None,
    output: str | None = None,
    sample: int | None = None,
) -> ChartGroup:
    """Which runs gave the same bits: one row for each different output, in order of first appearance."""
    runs, rank = _distinct_outputs(inv, backend, stage, output, sample)
    if not runs:
        return ChartGroup("No run has an output to compare.")
    points = _points(inv, runs, floats(rank[run.hash] for run in runs))
    ticks = {float(row): str(row) for row in range(1, len(rank) + 1, math.ceil(len(rank) / _OUTPUT_TICKS))}
    room = max(0.6, 0.05 * len(rank))
    title = f"Equal runs: {place(inv, runs[0].backend, runs[0].stage, runs[0].output, runs[0].sample)}"
    chart = Chart(title, "run", "distinct output", points, (1 - room, len(rank) + room), ticks, ring=_FIRST_CALL)
    return ChartGroup(title, [chart])


def _points(inv: Investigation, runs: Sequence[Run], heights: np.ndarray, *, rings: bool = True) -> list[ChartPoint]:
    """Each process's first call gets a ring, where that tells it from others."""
    rings = rings and any(run.call for run in runs) and 1 < len({run.process for run in runs}) <= _MOST_RINGED
    several_samples = opened(inv).samples > 1
    points = []
    for run, x, y in zip(runs, floats(run.run for run in runs), heights, strict=True):
        sample = f", sample {run.sample}" if several_samples else ""
        headline = f"Run {run.run}{sample}, call {run.call} of process {run.process}: {run.status}"
        figures = {"PSNR": run.psnr, "× rounding": run.floor_ratio, "min": run.min, "max": run.max, "std": run.std}
        pick = {name: getattr(run, name) for name in ("backend", "stage", "output", "sample", "run")}
        points.append(ChartPoint(x, y, run.status, hover_text(headline, figures), pick, rings and run.call == 0))
    return sorted(points, key=lambda point: point.x)


def _limits(values: np.ndarray) -> tuple[float, float]:
    known = values[~np.isnan(values)]
    if not known.size:
        return -1.0, 1.0
    low, high = known.min(), known.max()
    room = 0.15 * (high - low) or 0.15 * abs(high) or 1.0
    return low - room, high + room


def _psnr_floors(inv: Investigation, run: Run) -> np.ndarray:
    """The PSNR of an ideal engine for this run's output, on each sample."""
    expected = select(inv, Expected, backend=run.backend, stage=run.stage, output=run.output)
    floors = floats(each.floor_psnr for each in expected)
    return floors[np.isfinite(floors)]


def _psnr_scale(runs: Sequence[Run], floors: np.ndarray) -> tuple[np.ndarray, dict[float, str], tuple[float, float]]:
    """Where each run is drawn, the ticks and the limits.

    An exact output has no finite PSNR and a dead one may have none, so each gets a labelled row beyond the scale.
    """
    psnr = floats(run.psnr for run in runs)
    known = np.concatenate([psnr[np.isfinite(psnr)], floors])
    low, high = (known.min(), known.max()) if known.size else (0.0, 0.0)
    room = max(0.18 * (high - low), 4.0)
    bottom, top = low - room / 2, high + room / 2
    candidates = MaxNLocator(_PSNR_TICKS, steps=[1, 2, 5, 10]).tick_values(bottom, top) if known.size else ()
    ticks = {float(tick): f"{tick:g}" for tick in candidates if bottom <= tick <= top}
    exact = np.isposinf(psnr)
    missing = np.isnan(psnr) | np.isneginf(psnr)
    if exact.any():
        psnr[exact] = high = high + 1.5 * room
        ticks[high] = "exact"
    if missing.any():
        psnr[missing] = low = low - 1.5 * room
        ticks[low] = "none"
    return psnr, ticks, (low - 0.7 * room, high + 0.7 * room)


def _status_rows(runs: Sequence[Run]) -> dict[_RowKey, list[Run]]:
    """For each row of the health strip, the worst call of each run."""
    by_sample = len({(run.backend, run.stage, run.sample) for run in runs}) <= _MOST_ROWS
    rows: dict[_RowKey, dict[int, Run]] = {}
    for run in runs:
        cells = rows.setdefault((run.backend, run.stage, run.sample if by_sample else None), {})
        cells[run.run] = min(cells.get(run.run, run), run, key=badness)
    return {key: list(cells.values()) for key, cells in rows.items()}


def _row_name(inv: Investigation, key: _RowKey, several_backends: bool) -> str:
    backend, stage, sample = key
    case = opened(inv)
    parts = []
    if several_backends:
        parts.append(backend)
    if len(case.stages) > 1:
        parts.append(stage)
    if sample is not None and case.samples > 1:
        parts.append(f"sample {sample}")
    return shortened(" · ".join(parts), 34)


def _distinct_outputs(
    inv: Investigation, backend: str | None, stage: str | None, output: str | None, sample: int | None
) -> tuple[list[Run], dict[str, int]]:
    """The runs of the sample that has the most different outputs, and a number from 1 for each of those outputs."""
    runs = [run for run in series(inv, backend, stage, output) if run.hash and sample in (None, run.sample)]
    outputs: dict[int, dict[str, int]] = {}
    for run in runs:
        seen = outputs.setdefault(run.sample, {})
        seen.setdefault(run.hash, len(seen) + 1)
    chosen = max(outputs, key=lambda number: len(outputs[number]), default=0)
    return [run for run in runs if run.sample == chosen], outputs.get(chosen, {})
