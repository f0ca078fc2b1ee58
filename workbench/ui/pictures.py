"""Figures as the panel shows them: charts for the browser to draw, or else a PNG with places that can be clicked."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.plots.canvas import png
from workbench.plots.charts import Chart, for_page
from workbench.plots.drawing import charts_of
from workbench.ui.calls import PythonCall
from workbench.ui.state import PanelState


class ClickArea(NamedTuple):
    """A part of a picture that can be clicked, measured in percent of the picture from its top left."""

    left: float
    top: float
    width: float
    height: float
    title: str
    value: int


@dataclass(frozen=True)
class Picture:
    png: bytes
    title: str
    caption: str
    spots: tuple[ClickArea, ...]
    true_colours: str  # a CSS polygon around the parts whose colours are data, which dark mode must not invert


@dataclass(frozen=True)
class LiveFigure:
    charts: list[Chart]
    caption: str


class Gallery:
    """Draws the figures of one page, and keeps their calls for "Show code"."""

    def __init__(self, state: PanelState) -> None:
        self.state = state
        self.calls: list[PythonCall[object]] = []

    def draw(
        self,
        call: PythonCall[Figure],
        title: str,
        caption: str = "",
        spots: Callable[[Figure], Iterable[ClickArea]] = lambda _: (),
    ) -> Picture | LiveFigure:
        def make() -> Picture | LiveFigure:
            group = call.through(charts_of)
            if group and (charts := for_page(group)):
                return LiveFigure(charts, caption)
            figure = call.run()
            drawn = png(figure)  # which also lays the figure out
            return Picture(drawn, title, caption, tuple(spots(figure)), _true_colours(figure))

        self.calls.append(call)
        return self.state.cached((call.source(), title, caption), make)


def plot(function: Callable[..., Figure], /, *args: object, **selectors: object) -> PythonCall[Figure]:
    return PythonCall(f"plots.{function.__name__}", function, *args, **selectors)


def place(axes: Axes, x: float, y: float) -> tuple[float, float]:
    """Where a data point is, in percent of the figure from its top left."""
    left, bottom = (axes.transData - axes.figure.transFigure).transform((x, y))
    return 100 * float(left), 100 * (1 - float(bottom))


def _true_colours(figure: Figure) -> str:
    if not any(axes.images for axes in figure.axes):
        return ""
    corners = []
    for axes in figure.axes:  # the maps and their colour bars, joined by lines of no width through the origin
        x0, y0, x1, y1 = (100 * edge for edge in axes.get_position().extents)
        corners += [(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0), (0, 100)]
    return ", ".join(f"{x:.2f}% {100 - y:.2f}%" for x, y in corners)
