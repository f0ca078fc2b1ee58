"""Results as static HTML for a notebook's output: no script, and legible where styles are stripped, as on GitHub."""

from __future__ import annotations

import functools

from markupsafe import escape

from workbench.plots import figures
from workbench.report import render, tables
from workbench.report.pictures import draw
from workbench.report.summary import summarize
from workbench.results.investigation import Investigation
from workbench.results.records import Finding

MAX_FIGURES = 2


@functools.singledispatch
def static_html(result: object) -> str:
    # These register their own results. They import this module, so they cannot be imported at its top.
    from workbench.report import comparison, sweep  # noqa: F401

    show = static_html.dispatch(type(result))
    return f"<pre>{escape(repr(result))}</pre>" if show is static_html.dispatch(object) else show(result)


@static_html.register
def _investigation(result: Investigation) -> str:
    return render.html(
        "investigation_cell.html.j2",
        report=summarize(result),
        observed=tables.observed(result, 12),
        figures=draw(figures(result)[:MAX_FIGURES]),
    )


@static_html.register
def _finding(result: Finding) -> str:
    return render.html("finding_cell.html.j2", finding=result)


@static_html.register(list)
def _several(result: list[object]) -> str:
    return "\n".join(map(static_html, result)) or "<p>None.</p>"
