"""A chart as plain data. drawing.py draws it with Matplotlib, and report/templates/views.js in a browser.

The charts themselves are defined in runs.py, depth.py and steps.py.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from workbench.plots import canvas
from workbench.plots.canvas import Mark, floats

MAX_POINTS = 1500  # of one chart on a page. More could not be told apart, and would make each redraw slow.
ROLE_MARKS = {"culprit": Mark(canvas.RED, "s"), "suspect": Mark(canvas.ORANGE, "^")}
_MARKS = {**ROLE_MARKS, **canvas.MARKS, "operator": Mark(canvas.BLUE, "o")}  # worst first


@dataclass(frozen=True)
class ChartPoint:
    x: float
    y: float  # NaN for a call that gave no such figure
    kind: str  # such as a run's status. It chooses the mark.
    text: str  # what hovering shows
    pick: Mapping[str, object]  # the run or the layer that a click goes to
    ringed: bool = False
    name: str = ""  # An image has no hovering, so it writes this beside the point.


@dataclass(frozen=True)
class Line:
    """What rounding explains."""

    label: str
    y: Sequence[float | None]  # at each point
    shaded_to: float  # An image shades the area between the line and this height.


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    points: Sequence[ChartPoint]  # in order of x
    limits: tuple[float, float]  # of y
    ticks: Mapping[float, str] | None = None  # None leaves them to whoever draws it.
    log: bool = False
    line: Line | None = None
    ring: str = ""  # what a ring around a point means
    joined: bool = False  # An image joins each point to the next.
    cells: bool = False  # The ticks name rows, which an image fills with coloured cells.
    height: int = 190  # pixels on a page
    marks: Mapping[str, Mark] = field(init=False)  # of the kinds that it has, worst first

    def __post_init__(self) -> None:
        kinds = {point.kind for point in self.points}
        object.__setattr__(self, "marks", {kind: mark for kind, mark in _MARKS.items() if kind in kinds})


@dataclass(frozen=True)
class ChartGroup:
    """The charts of one figure, over one x axis."""

    title: str  # With no charts, it says why there are none.
    charts: Sequence[Chart] = ()
    columns: int = 1
    # An image marks the chosen layer. A page does that by itself, so that a zoom survives the choice.
    chosen_layer: int | None = None


def for_page(group: ChartGroup, most: int = MAX_POINTS) -> list[Chart]:
    """The charts that have something to show, each with at most so many points."""
    charts = []
    for chart in group.charts:
        if finite := [position for position, point in enumerate(chart.points) if math.isfinite(point.y)]:
            charts.append(_thinned(_with_points(chart, finite), most))
    return charts


def hover_text(headline: str, figures: Mapping[str, object]) -> str:
    """Under the headline, those of the figures that are numbers."""
    values = zip(figures, floats(figures.values()), strict=True)
    return headline + "\n" + " · ".join(f"{name} {value:.3g}" for name, value in values if not math.isnan(value))


def _thinned(chart: Chart, most: int) -> Chart:
    """Each point that is kept is the worst of its neighbours."""
    count = len(chart.points)
    if count <= most:
        return chart
    step = math.ceil(count / most)
    kinds = list(chart.marks)
    groups = (range(start, min(start + step, count)) for start in range(0, count, step))
    kept = [min(group, key=lambda position: kinds.index(chart.points[position].kind)) for group in groups]
    return replace(_with_points(chart, kept), title=f"{chart.title} (a point is the worst of {step})")


def _with_points(chart: Chart, positions: Sequence[int]) -> Chart:
    line = chart.line and replace(chart.line, y=[chart.line.y[position] for position in positions])
    return replace(chart, points=[chart.points[position] for position in positions], line=line)
