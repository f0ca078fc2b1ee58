"""The figures over runs, steps and depth as plain data, which a browser draws with hover, zoom and clicks.

Each function here takes the arguments of the matplotlib figure that it stands in for.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from matplotlib.figure import Figure

from workbench.plots import canvas, depth, runs, selection, steps
from workbench.plots.canvas import Mark, floats
from workbench.results.investigation import Investigation, opened
from workbench.results.records import Run, Table

MAX_POINTS = 1500  # of one chart. More could not be told apart, and would make each redraw slow.
_MARKS = {
    **canvas.MARKS,
    "another token": Mark(canvas.BLUE, "D"),
    **depth.ROLE_MARKS,
    "operator": Mark(canvas.BLUE, "o"),
}


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    kind: str  # such as a run's status. It chooses the mark.
    text: str  # what hovering shows
    pick: Mapping[str, object]  # the run or the layer that a click goes to


@dataclass(frozen=True)
class Line:
    label: str
    y: Sequence[float | None]  # at each point


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    points: Sequence[Point]  # in order of x
    marks: Mapping[str, Mark]  # by kind, worst first
    limits: tuple[float, float]  # of y
    ticks: Mapping[float, str] | None = None  # None leaves them to the browser
    log: bool = False
    line: Line | None = None  # what rounding explains
    height: int = 190  # pixels


def psnr_by_run(
    inv: Investigation, *, backend: str | None = None, stage: str | None = None, output: str | None = None
) -> list[Chart]:
    calls = selection.series(inv, backend, stage, output)
    focus = selection.worst(inv, calls)
    if focus is None:
        return []
    floors = runs.psnr_floors(inv, focus)
    values, ticks, limits = runs.psnr_scale(calls, floors)
    points = _run_points(inv, calls, values)
    line = Line("noise floor (an ideal engine)", [floors.min()] * len(points)) if floors.size else None
    title = f"PSNR by run: {selection.place(inv, focus.backend, focus.stage, focus.output)}"
    return [Chart(title, "run", "PSNR (dB)", points, _marks(points), limits, ticks, line=line)]


def statistics_by_run(
    inv: Investigation, *, backend: str | None = None, stage: str | None = None, output: str | None = None
) -> list[Chart]:
    calls = selection.series(inv, backend, stage, output)
    focus = selection.worst(inv, calls)
    charts = []
    for name in ("min", "max", "mean", "std"):
        if focus and (points := _run_points(inv, calls, floats(getattr(run, name) for run in calls))):
            low, high = min(point.y for point in points), max(point.y for point in points)
            room = 0.15 * (high - low) or 0.15 * abs(high) or 1.0
            title = f"{name} by run: {selection.place(inv, focus.backend, focus.stage, focus.output)}"
            charts.append(Chart(title, "run", name, points, _marks(points), (low - room, high + room), height=130))
    return charts


def health_strip(inv: Investigation, *, backend: str | None = None, stage: str | None = None) -> list[Chart]:
    rows, _ = runs.status_rows(selection.matching(inv, backend=backend, stage=stage), lambda number: number)
    if not rows:
        return []
    several = len({key[0] for key in rows}) > 1
    calls = [(run, -row) for row, cells in enumerate(rows.values()) for run in cells.values()]
    points = _run_points(inv, [run for run, _ in calls], floats(row for _, row in calls))
    ticks = {float(-row): runs.row_name(inv, key, several) for row, key in enumerate(rows)}
    title = f"Status by run: {', '.join(dict.fromkeys(selection.backend_name(inv, key[0]) for key in rows))}"
    return [Chart(title, "run", "", points, _marks(points), (0.4 - len(rows), 0.6), ticks, height=64 + 22 * len(rows))]


def equal_runs(
    inv: Investigation,
    *,
    backend: str | None = None,
    stage: str | None = None,
    output: str | None = None,
    sample: int | None = None,
) -> list[Chart]:
    calls, rank = runs.distinct_outputs(inv, backend, stage, output, sample)
    if not calls:
        return []
    points = _run_points(inv, calls, floats(rank[run.hash] for run in calls))
    ticks = {float(number): str(number) for number in range(1, len(rank) + 1, -(-len(rank) // 6))}
    title = f"Equal runs: {selection.place(inv, calls[0].backend, calls[0].stage, calls[0].output, calls[0].sample)}"
    room = max(0.6, 0.05 * len(rank))
    return [Chart(title, "run", "distinct output", points, _marks(points), (1 - room, len(rank) + room), ticks)]


def error_by_depth(
    inv: Investigation, *, backend: str | None = None, stage: str | None = None, layer: int | None = None
) -> list[Chart]:
    """`layer` is not used: the page marks the chosen layer itself, so that a zoom survives the choice."""
    table = depth.table_of(inv, backend, stage)
    if table is None:
        return []
    x, error, floor, ratio = depth.columns(table)
    roles, where = depth.roles(inv, table), selection.place(inv, table.backend, table.stage)
    ratio = np.where(np.isnan(ratio), [math.inf if role else 0.0 for role in roles], ratio)

    def chart(title: str, y_label: str, y: np.ndarray, limits: tuple[float, float], line: str, at: np.ndarray) -> Chart:
        rows = np.flatnonzero(~np.isnan(y)).tolist()
        points = [_layer_point(table, row, x[row], y[row].clip(*limits), roles[row]) for row in rows]
        heights = [None if np.isnan(at[row]) else at[row].clip(*limits) for row in rows]
        x_label, marks = "operator, in order of execution", _marks(points)
        return Chart(title, x_label, y_label, points, marks, limits, log=True, line=Line(line, heights), height=170)

    limit, top = np.full(len(x), float(depth.SUSPECT_RATIO)), max(canvas.log_limits(ratio)[1], 100.0)
    charts = [
        chart(f"Error so far: {where}", "relative error", error, canvas.log_limits(error, floor), "noise floor", floor),
        chart(f"Each operator's own error: {where}", "÷ allowance", ratio, (0.01, top), "limit if sound", limit),
    ]
    return [each for each in charts if each.points]


def error_by_step(inv: Investigation, *, backend: str | None = None, stage: str | None = None) -> list[Chart]:
    charts = []
    for table in steps.step_tables(inv, backend, stage)[:1]:
        rows = table.rows
        error, floor = (floats(row.get(key) for row in rows) for key in ("error", "floor"))
        limits = canvas.log_limits(error, floor)
        heights = np.nan_to_num(error, nan=limits[1]).clip(*limits)  # A step with no finite error sits on the top edge.
        points = [_step_point(table, position, y) for position, y in enumerate(heights)]
        line = Line("noise floor", [None if np.isnan(y) else y.clip(*limits) for y in floor])
        title = f"Error by step: {selection.place(inv, table.backend, table.stage)}"
        x_label = "step (0 is the prefill)" if "differs" in rows[0] else "step"
        charts.append(Chart(title, x_label, "relative error", points, _marks(points), limits, log=True, line=line))
    return charts


_STANDS_IN_FOR: dict[Callable[..., Figure], Callable[..., list[Chart]]] = {
    runs.psnr_by_run: psnr_by_run,
    runs.statistics_by_run: statistics_by_run,
    runs.health_strip: health_strip,
    runs.equal_runs: equal_runs,
    depth.error_by_depth: error_by_depth,
    steps.error_by_step: error_by_step,
}


def charts_for(figure: Callable[..., Figure], /, *args: object, **selectors: object) -> list[Chart] | None:
    """What stands in for `figure(*args, **selectors)`, or None for a figure that is only drawn as an image."""
    if figure not in _STANDS_IN_FOR:
        return None
    return [thinned(chart, MAX_POINTS) for chart in _STANDS_IN_FOR[figure](*args, **selectors)]


def thinned(chart: Chart, most: int) -> Chart:
    """With at most so many points, each of which is the worst of its neighbours."""
    step, points, kinds = -(-len(chart.points) // most), chart.points, list(chart.marks)
    if step <= 1:
        return chart
    groups = (range(start, min(start + step, len(points))) for start in range(0, len(points), step))
    kept = [min(group, key=lambda position: kinds.index(points[position].kind)) for group in groups]
    line = chart.line and Line(chart.line.label, [chart.line.y[position] for position in kept])
    title = f"{chart.title} (a point is the worst of {step})"
    return replace(chart, title=title, points=[points[position] for position in kept], line=line)


def _run_points(inv: Investigation, calls: Sequence[Run], values: np.ndarray) -> list[Point]:
    drawn = sorted(np.flatnonzero(np.isfinite(values)).tolist(), key=lambda position: calls[position].run)
    several = opened(inv).samples > 1
    return [_run_point(calls[position], values[position], several) for position in drawn]


def _run_point(run: Run, y: float, several_samples: bool) -> Point:
    figures = {"PSNR": run.psnr, "× floor": run.floor_ratio, "min": run.min, "max": run.max, "std": run.std}
    where = f"Run {run.run}{f', sample {run.sample}' * several_samples}, call {run.call} of process {run.process}"
    pick = {name: getattr(run, name) for name in ("backend", "stage", "output", "sample", "run")}
    return Point(floats([run.run])[0], y, run.status, f"{where}: {run.status}\n{_spelled(figures)}", pick)


def _layer_point(table: Table, position: int, x: float, y: float, role: str) -> Point:
    row = table.rows[position]
    name = " in ".join(str(row[key])[:80] for key in ("op", "module") if row.get(key))
    figures = {"own error ÷ allowance": row.get("own_ratio"), "error so far": row.get("error")}
    pick = {"backend": table.backend, "stage": table.stage, "layer": position}
    return Point(x, y, role or "operator", f"{x:g} {name}\n{_spelled(figures)}", pick)


def _step_point(table: Table, position: int, y: float) -> Point:
    row = table.rows[position]
    step, status = row["step"] if type(row.get("step")) is int else position, str(row.get("status"))
    text = f"Step {step}: {status}\n{_spelled({'relative error': row.get('error'), '× floor': row.get('floor_ratio')})}"
    if "reference_picks" in row:
        text += f"\nThe reference picks {row.get('reference_picks')!r}, and the backend {row.get('backend_picks')!r}"
    kind = "another token" if row.get("differs") and status == "ok" else status if status in _MARKS else "unjudged"
    return Point(floats([step])[0], y, kind, text, {"backend": table.backend, "stage": table.stage, "sample": step})


def _spelled(figures: Mapping[str, object]) -> str:
    values = zip(figures, floats(figures.values()), strict=True)
    return " · ".join(f"{name} {value:.3g}" for name, value in values if not math.isnan(value))


def _marks(points: Iterable[Point]) -> dict[str, Mark]:
    kinds = {point.kind for point in points}
    return {kind: mark for kind, mark in _MARKS.items() if kind in kinds}
