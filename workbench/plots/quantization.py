"""What each layer's rounding costs, and for the costliest, their values against their range."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from workbench.plots import canvas
from workbench.plots.canvas import floats, label
from workbench.plots.selection import place, tables_named
from workbench.results.investigation import Investigation

_MOST_BARS, _MOST_RANGES = 10, 3


def quantization_by_layer(inv: Investigation, *, backend: str | None = None, stage: str | None = None) -> Figure:
    """The layers whose rounding moves the output most."""
    if not (found := tables_named(inv, "quantization", backend, stage)):
        return canvas.message("The quantization probe has not run.")
    table = found[0]
    rows = found[0].rows[:_MOST_BARS]
    figure, (axes,) = canvas.new_figure(1.1 + 0.25 * len(rows))
    canvas.heading(figure, f"Quantization loss by layer: {place(inv, table.backend, table.stage)}")
    errors = np.nan_to_num(floats(row.get("error") for row in rows), posinf=0.0, neginf=0.0)
    bars = axes.barh(range(len(rows)), errors, color=canvas.BLUE, height=0.7)
    causes = [label(row.get("cause") or "", 24) for row in rows]
    axes.bar_label(bars, causes, padding=4, fontsize=9, color=canvas.INK)
    axes.set_yticks(range(len(rows)), [label(row.get("module") or "(the model)", 44) for row in rows])
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlim=(0, 1.4 * errors.max() or 1))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("error of the output with this layer alone rounded")
    return figure


def quantization_ranges(inv: Investigation, *, backend: str | None = None, stage: str | None = None) -> Figure:
    """For the costliest layers, the values that they round against the range that their integers cover."""
    if not (found := tables_named(inv, "quantization-ranges", backend, stage)):
        return canvas.message("The quantization probe has not run.")
    table = found[0]
    rows = found[0].rows[:_MOST_RANGES]
    figure, panels = canvas.new_figure(0.8 + 1.4 * len(rows), len(rows))
    canvas.heading(figure, f"Values against their range: {place(inv, table.backend, table.stage)}")
    for axes, row in zip(panels, rows, strict=True):
        _one_range(axes, row)
    canvas.legend(figure)
    return figure


def _one_range(axes: Axes, row: dict[str, object]) -> None:
    first, last, low, high = np.nan_to_num(floats(row.get(key) for key in ("first", "last", "low", "high")))
    given = row.get("counts")
    counts = np.nan_to_num(floats(given if isinstance(given, list | tuple) and given else [0]))
    edges = np.linspace(first, last, len(counts) + 1)
    outside = (edges[1:] <= low) | (edges[:-1] >= high)
    axes.axvspan(low, high, color=canvas.FAINT, zorder=0, label="range of the integers")
    for shown, colour, name in ((~outside, canvas.BLUE, "values"), (outside, canvas.RED, "clipped values")):
        if counts[shown].any():
            axes.stairs(counts * shown, edges, fill=True, color=colour, label=name)
    canvas.log_scale(axes, 0.5, max(10.0, 3 * counts.max()))
    cause = f": {row.get('cause')}" if row.get("cause") else ""
    title = f"{label(row.get('module') or '(the model)', 50)}, {label(row.get('part'), 10)}{label(cause, 24)}"
    axes.set_title(title, loc="left", fontsize=9, color=canvas.INK)
    axes.set_ylabel("count")
    axes.set_xlabel(
        "value, without zeros" if row.get("one_range") else "place in its own channel's range, without zeros"
    )
