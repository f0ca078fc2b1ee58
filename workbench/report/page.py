"""report.html: one file that needs no network."""

from __future__ import annotations

from workbench.plots import figures
from workbench.report import render, tables
from workbench.report.issue import Issue
from workbench.report.pictures import Drawn, draw
from workbench.report.scrubber import scrubber_data
from workbench.report.summary import summarize
from workbench.results.investigation import Investigation


def drawings(inv: Investigation, *, include_data: bool) -> list[Drawn]:
    return draw(plot for plot in figures(inv) if include_data or not plot.shows_data)


def page(inv: Investigation, issue: Issue, drawn: list[Drawn], *, notes: str = "", include_data: bool) -> str:
    scrubber = scrubber_data(inv, include_data=include_data)
    pictured = scrubber is not None and any(series["pictures"] for series in scrubber["series"])
    return render.html(
        "investigation.html.j2",
        report=summarize(inv, issue.title, notes),
        issue=issue,
        observed=tables.observed(inv, 200),
        details=[tables.every_call(inv, 1500), *tables.probe_tables(inv, 2000)],
        # The scrubber shows the same three pictures, for every run.
        figures=[figure for figure in drawn if not (pictured and figure.name == "output")],
        scrubber=scrubber,
        pictured=pictured,
    )
