"""Draws the charts of charts.py with Matplotlib."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import ParamSpec

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from workbench.plots import canvas
from workbench.plots.canvas import MARKS, UNCLIPPED, floats, label
from workbench.plots.charts import ROLE_MARKS, Chart, ChartGroup, Line
from workbench.plots.selection import DEAD

P = ParamSpec("P")

_FLAGGED = (*DEAD, *ROLE_MARKS)  # These kinds also get a vertical line.
_MOST_NAMES = 3
_ROOM_FOR_NAMES = 30  # a factor on the top of a logarithmic axis
_MOST_LARGE_MARKS = 100
_MOST_MARKED_CELLS = 60  # across a strip. Narrower cells have no room for a mark or a border.
_MOST_CELLS = 250  # across a strip. With more runs, a cell shows the worst of several.
_INCHES_PER_PIXEL = 1 / 100
_HEADING_AND_LEGEND = 0.9  # inches


def as_figure(define: Callable[P, ChartGroup]) -> Callable[P, Figure]:
    """Turns a function that defines charts into the public one that draws them. `charts_of` gets at the charts."""

    @functools.wraps(define)
    def figure(*args: P.args, **selectors: P.kwargs) -> Figure:
        return draw(define(*args, **selectors))

    signature = inspect.signature(define).replace(return_annotation="Figure")  # for help()
    vars(figure).update(define_charts=define, __signature__=signature)
    return figure


def charts_of(figure: Callable[..., Figure], /, *args: object, **selectors: object) -> ChartGroup | None:
    """What `figure(*args, **selectors)` draws, or None for a figure that is only an image."""
    define = getattr(figure, "define_charts", None)
    return define(*args, **selectors) if define else None


def draw(group: ChartGroup) -> Figure:
    if not group.charts:
        return canvas.message(group.title)
    if group.charts[0].cells:
        return _strip(group.title, group.charts[0])

    rows = math.ceil(len(group.charts) / group.columns)
    height = _HEADING_AND_LEGEND + rows * group.charts[0].height * _INCHES_PER_PIXEL
    figure, panels = canvas.new_figure(height, rows, group.columns, sharex=True)
    canvas.heading(figure, group.title)
    x = floats(point.x for chart in group.charts for point in chart.points)
    margin = max(0.6, 0.02 * np.ptp(x), 1e-9 * np.abs(x).max())
    panels[0].set_xlim(x.min() - margin, x.max() + margin)
    for axes, chart in zip(panels, group.charts, strict=True):
        _scale(axes, chart)
        if chart.line:
            _line(axes, chart, chart.line)
        _points(axes, chart)
        _names(axes, chart)
        if group.chosen_layer is not None:
            axes.axvline(group.chosen_layer, color=canvas.INK, linestyle=":", label="chosen layer")
        canvas.whole_numbers(axes, chart.x_label if axes in panels[-group.columns :] else "")
    canvas.legend(figure)
    return figure


def _scale(axes: Axes, chart: Chart) -> None:
    low, high = chart.limits
    axes.set_ylabel(chart.y_label)
    if chart.log:
        has_names = any(point.name for point in chart.points)
        canvas.log_scale(axes, low, high * _ROOM_FOR_NAMES if has_names else high)
        return
    if chart.ticks is None:
        axes.ticklabel_format(axis="y", useOffset=False)
    else:
        axes.set_yticks(list(chart.ticks), list(chart.ticks.values()))
        axes.grid(axis="y", color=canvas.FAINT)
    axes.set_ylim(low, high)


def _line(axes: Axes, chart: Chart, line: Line) -> None:
    x = floats(point.x for point in chart.points)
    y = floats(line.y)
    if (y == y[0]).all():  # A level line goes from edge to edge.
        x = np.array(axes.get_xlim())
        y = y[[0, 0]]
    axes.fill_between(x, line.shaded_to, y, color=canvas.FAINT, linewidth=0, zorder=0)
    axes.plot(x, y, color=canvas.GREY, linestyle="--", linewidth=1, label=line.label)


def _points(axes: Axes, chart: Chart) -> None:
    x = floats(point.x for point in chart.points)
    y = floats(point.y for point in chart.points)
    kinds = np.array([point.kind for point in chart.points])
    usual_size = 5.5 if len(x) <= _MOST_LARGE_MARKS else 3.0
    if chart.joined:
        axes.plot(x, y, color=canvas.GREY, linewidth=0.8)
    for kind, mark in reversed(list(chart.marks.items())):  # The worst are drawn on top.
        own = kinds == kind
        size = 6.0 if kind in ROLE_MARKS else usual_size
        axes.plot(x[own], y[own], mark.marker, color=mark.colour, markersize=size, label=kind, **UNCLIPPED)
        if kind in _FLAGGED:
            flags = axes.vlines(x[own], 0, 1, color=mark.colour, transform=axes.get_xaxis_transform())
            flags.set(alpha=0.3, linewidth=usual_size / 4, zorder=1)
    ringed = np.array([point.ringed for point in chart.points])
    if ringed.any():
        (rings,) = axes.plot(x[ringed], y[ringed], "o", color=canvas.GREY, label=chart.ring, **UNCLIPPED)
        rings.set(fillstyle="none", markersize=usual_size + 6, markeredgewidth=0.8)


def _names(axes: Axes, chart: Chart) -> None:
    """Each name gets a line of its own, since neighbours would overlap."""
    middle = sum(axes.get_xlim()) / 2
    named = [point for point in chart.points if point.name]
    for line, point in enumerate(named[:_MOST_NAMES]):
        leftwards = point.x > middle
        axes.annotate(
            label(point.name, 36),
            (point.x, 0.98),
            xycoords=axes.get_xaxis_transform(),
            xytext=(-7 if leftwards else 7, -12 * line),
            textcoords="offset points",
            ha="right" if leftwards else "left",
            va="top",
            fontsize=9,
            color=canvas.INK,
        ).set_in_layout(False)


def _strip(title: str, chart: Chart) -> Figure:
    """A chart whose points are drawn as coloured cells, in a row for each of its ticks."""
    assert chart.ticks is not None
    row_at = {y: row for row, y in enumerate(chart.ticks)}
    every_x = sorted({point.x for point in chart.points})
    step = math.ceil(len(every_x) / _MOST_CELLS)
    column_at = {x: position // step for position, x in enumerate(every_x)}
    width = math.ceil(len(every_x) / step)

    kind_at: dict[tuple[int, int], str] = {}
    for kind in chart.marks:  # The worst kind comes first, and so takes the cell.
        for point in chart.points:
            if point.kind == kind:
                kind_at.setdefault((column_at[point.x], row_at[point.y]), kind)
    colours = np.ones((len(row_at), width, 3))
    for (column, row), kind in kind_at.items():
        colours[row, column] = to_rgb(_cell_colour(kind))

    figure, (axes,) = canvas.new_figure(1.35 + 0.27 * len(row_at))
    canvas.heading(figure, title)
    x_edges = np.arange(width + 1) - 0.5
    y_edges = np.arange(len(row_at) + 1) - 0.5
    is_wide = width <= _MOST_MARKED_CELLS
    axes.pcolormesh(x_edges, y_edges, colours, edgecolors="white", linewidth=1.2 if is_wide else 0)
    axes.hlines(y_edges, -0.5, width - 0.5, color="white", linewidth=1.5)
    keys = []
    for kind, mark in chart.marks.items():
        cells = [cell for cell, own in kind_at.items() if own == kind]
        if not cells:
            continue
        keys.append(Line2D([], [], color=_cell_colour(kind), marker=mark.marker, linestyle="", label=kind))
        if is_wide and kind not in ("ok", "unjudged"):
            axes.plot(*zip(*cells, strict=True), mark.marker, color="white", markersize=5, markeredgewidth=0)

    axes.set_yticks(range(len(row_at)), [label(name) for name in chart.ticks.values()])
    axes.set(xlim=(-0.5, width - 0.5), ylim=(len(row_at) - 0.5, -0.5))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    canvas.whole_numbers(axes, chart.x_label if step == 1 else f"{chart.x_label} (a cell is the worst of {step})")
    firsts = every_x[::step]
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{firsts[int(x)]:g}" if 0 <= x < width else ""))
    canvas.legend(figure, keys)
    return figure


def _cell_colour(status: str) -> str:
    # Pale for what is fine, so that failures stand out by darkness where a cell is too narrow for its mark.
    return {"ok": "#a9d3ee", "unjudged": "#cfd4da"}.get(status, MARKS[status].colour)
