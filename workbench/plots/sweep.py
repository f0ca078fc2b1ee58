"""The pass/fail map of a sweep."""

from __future__ import annotations

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.plots import canvas
from workbench.plots.sweep_layout import MapLayout, layout
from workbench.results.sweep import Point, Sweep, points_of, stated_rule

_MARKS = {
    "healthy": canvas.Mark(canvas.BLUE, "o"),
    "faulty": canvas.Mark(canvas.RED, "X"),
    "inconclusive": canvas.Mark(canvas.ORANGE, "^"),
    "could not run": canvas.Mark(canvas.INK, "s"),
    "refused": canvas.Mark(canvas.GREY, "."),
}


def sweep_map(sweep: Sweep) -> Figure:
    """A mark for each point tried. A ring means that the point was chosen to test the rule."""
    points = points_of(sweep)
    if not points:
        return canvas.message("No point has finished yet.")
    plan, end = layout(sweep), stated_rule(sweep)
    columns = min(2, len(plan.panels))
    rows = -(-len(plan.panels) // columns)
    height = 3.0 if plan.y.continuous else 0.5 + 0.4 * min(len(plan.y.values), 20)
    figure, panels = canvas.new_figure(0.9 + rows * height, rows, columns, sharex=True, sharey=True)
    for axes, (title, shown) in zip(panels, plan.panels.items(), strict=False):
        _draw(axes, plan, shown)
        axes.set_title(canvas.label(title), fontsize=9, color=canvas.INK)
    for axes in panels[len(plan.panels) :]:
        axes.set_visible(False)
    for axes in panels[::columns]:
        axes.set_ylabel(canvas.label(plan.y.name))

    simulated = "Simulated device. " if any(point.engine and point.engine.simulated for point in points) else ""
    words = end.words if end else f"{len(points)} points so far"
    canvas.heading(figure, f"{simulated}{words[:1].upper()}{words[1:]}")
    canvas.legend(figure)
    return figure


def _draw(axes: Axes, plan: MapLayout, points: list[Point]) -> None:
    size = 36 if plan.x.continuous else 150

    def mark(some: list[Point], **style: object) -> None:
        if some:
            axes.scatter(list(map(plan.x.place, some)), list(map(plan.y.place, some)), **style)  # type: ignore[arg-type]

    for result, look in _MARKS.items():
        some = [point for point in points if point.result == result]
        mark(some, s=size, color=look.colour, marker=look.marker, linewidths=0, alpha=0.9, label=result)
    tests = [point for point in points if point.role == "confirmation"]
    mark(tests, s=3 * size, facecolors="none", edgecolors=canvas.GREY, linewidths=0.7, label="tested the rule")

    for scale, axis, limit in ((plan.x, axes.xaxis, axes.set_xlim), (plan.y, axes.yaxis, axes.set_ylim)):
        if not scale.continuous:
            step = -(-len(scale.values) // 20)
            axis.set_ticks(range(0, len(scale.values), step), [canvas.label(v, 18) for v in scale.values[::step]])
            limit(-0.6, len(scale.values) - 0.4)
    others = f" ({', '.join(plan.hidden)} not shown)" if plan.hidden else ""
    axes.set_xlabel(canvas.label(plan.x.name + others, 60))
