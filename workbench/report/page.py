"""report.html: one file that needs no network."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from workbench.plots import Plot, figures, selection
from workbench.plots.charts import MAX_POINTS, ChartGroup, for_page
from workbench.plots.depth import layer_tables
from workbench.plots.drawing import charts_of
from workbench.plots.registry import MAX_OF_A_KIND
from workbench.report import layers, render, tables
from workbench.report.issue import Issue
from workbench.report.pictures import Drawn, draw
from workbench.report.scrubber import scrubber_data
from workbench.report.summary import summarize
from workbench.results.investigation import Investigation
from workbench.results.records import Table

MAX_BYTES = 3_000_000  # so that the file opens at once, and can be attached or mailed
_MOST_ROWS = 2000  # of one table
_SHARES = (1, 0.6, 0.3, 0.1, 0.02)  # of each limit on rows, points and pictures, tried in turn until the page fits


class _LayerView(NamedTuple):
    table: Table
    place: str
    parts: Sequence[layers.Fold | layers.LayerEntry]
    around: layers.Neighbourhood


def drawings(inv: Investigation, *, include_data: bool) -> list[Drawn]:
    return draw(plot for plot in figures(inv) if include_data or not plot.shows_data)


def page(inv: Investigation, issue: Issue, drawn: list[Drawn], *, include_data: bool) -> str:
    report = summarize(inv, issue.title)
    live = {plot: group for plot in figures(inv) if (group := _charts(plot)) and for_page(group)}
    for share in _SHARES:
        scrubber = scrubber_data(inv, include_data=include_data, share=share)
        pictured = scrubber is not None and any(series["pictures"] for series in scrubber["series"])
        # The scrubber shows the same three pictures as the figure "output", for every run.
        shown = {plot.name for plot in live} | ({"output"} if pictured else set())
        rows = math.ceil(share * _MOST_ROWS)
        points = math.ceil(share * MAX_POINTS)
        html = render.html(
            "investigation.html.j2",
            report=report,
            issue=issue,
            observed=tables.observed(inv, 200),
            failing_runs=tables.failing_runs(inv),
            details=[tables.every_call(inv, rows), *tables.probe_tables(inv, rows)],
            live={plot: for_page(group, points) for plot, group in live.items()},
            figures=[figure for figure in drawn if figure.name not in shown],
            layer_views=[_layer_view(inv, table, rows) for table in layer_tables(inv)[:MAX_OF_A_KIND]],
            scrubber=scrubber,
            pictured=pictured,
        )
        if len(html.encode(errors="replace")) <= MAX_BYTES:
            break
    return html


def _charts(plot: Plot) -> ChartGroup | None:
    assert isinstance(plot.draw, partial)
    return charts_of(plot.draw.func, *plot.draw.args, **plot.draw.keywords)


def _layer_view(inv: Investigation, table: Table, most: int) -> _LayerView:
    every = layers.layers_of(inv, table)
    centre = layers.first_to_look_at(every)
    parts = layers.folded(layers.nearest(every, centre, most))
    return _LayerView(
        table, selection.place(inv, table.backend, table.stage), parts, layers.neighbourhood(every, centre)
    )
