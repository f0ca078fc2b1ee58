"""The error at each step of a model that keeps state, such as a language model that decodes."""

from __future__ import annotations

import numpy as np

from workbench.plots.canvas import MARKS, floats, log_limits
from workbench.plots.charts import Chart, ChartGroup, ChartPoint, Line, hover_text
from workbench.plots.drawing import as_figure
from workbench.plots.selection import place, tables_named
from workbench.results.investigation import Investigation
from workbench.results.records import Table


@as_figure
def error_by_step(inv: Investigation, *, backend: str | None = None, stage: str | None = None) -> ChartGroup:
    """Each step's worst error beside its noise floor, with a ring where the backend would pick another token."""
    tables = tables_named(inv, "by-step", backend, stage)
    if not tables:
        return ChartGroup("The model keeps no state from call to call, so it has no steps.")
    table = tables[0]
    error = floats(row.get("error") for row in table.rows)
    floor = floats(row.get("floor") for row in table.rows)
    limits = log_limits(error, floor)
    heights = np.nan_to_num(error, nan=limits[1]).clip(*limits)  # A step with no finite error sits on the top edge.
    chart = Chart(
        title=f"Error by step: {place(inv, table.backend, table.stage)}",
        x_label="step (0 is the prefill)" if "differs" in table.rows[0] else "step",
        y_label="relative error",
        points=[_point(table, position, y) for position, y in enumerate(heights)],
        limits=limits,
        log=True,
        line=Line("noise floor", [None if np.isnan(y) else y for y in floor.clip(*limits)], limits[0]),
        ring="another token",
        joined=True,
    )
    return ChartGroup(chart.title, [chart])


def _point(table: Table, position: int, y: float) -> ChartPoint:
    row = table.rows[position]
    step = row["step"] if type(row.get("step")) is int else position
    status = str(row.get("status"))
    figures = {"relative error": row.get("error"), "× rounding": row.get("floor_ratio")}
    text = hover_text(f"Step {step}: {status}", figures)
    if "reference_picks" in row:
        text += f"\nThe reference picks {row.get('reference_picks')!r}, and the backend {row.get('backend_picks')!r}"
    kind = status if status in MARKS else "unjudged"
    pick = {"backend": table.backend, "stage": table.stage, "sample": step}
    return ChartPoint(floats([step])[0], y, kind, text, pick, ringed=row.get("differs") is True)
