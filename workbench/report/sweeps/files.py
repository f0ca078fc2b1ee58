"""The report files of a sweep's folder, and its view in a notebook."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from workbench.plots.canvas import png
from workbench.plots.sweep import sweep_map
from workbench.report import render
from workbench.report.comparison import cosine_text
from workbench.report.grid import Grid, csv_text, grid
from workbench.report.issue import MAX_BODY
from workbench.report.json_files import FORMAT
from workbench.report.summary import MAX_TITLE, title_tags
from workbench.report.sweeps.text_map import text_map
from workbench.report.text import clip, one_line
from workbench.results.records import Engine
from workbench.results.report_files import write_report_file
from workbench.results.sweep import (
    Point,
    Sweep,
    points_of,
    random_weights_warning,
    request_of,
    size_of,
    stated_rule,
    workers_of,
)


def write_sweep_reports(sweep: Sweep) -> None:
    for name, content in sweep_files(sweep):
        write_report_file(sweep.folder, name, content)


def sweep_files(sweep: Sweep) -> Iterator[tuple[str, str]]:
    """Each file's name and content. The slow one comes last."""
    yield "sweep.csv", csv_text(sweep.points)
    yield "report.json", render.strict_json(_report_data(sweep))
    yield "issue.md", (issue := sweep_issue(sweep))
    yield "report.html", render.html("sweep.html.j2", **_context(sweep, 2000), issue=issue, map=png(sweep_map(sweep)))


def sweep_issue(sweep: Sweep) -> str:
    """The fullest text that fits GitHub's limit."""
    for rows, machines in ((100, 8), (20, 2), (5, 1), (5, 0)):
        workers = dict(list(workers_of(sweep).items())[:machines])
        shared = [fact for each in workers.values() for facts in each.sections.values() for fact in facts.items()]
        context = _context(sweep, rows) | {"workers": workers, "shared_facts": shared}
        text = render.markdown("sweep_issue.md.j2", **context, map=text_map(sweep))
        if len(text) <= MAX_BODY:
            break
    return clip(text, MAX_BODY)


def sweep_cell(result: Sweep) -> str:
    return render.html("sweep_cell.html.j2", **_context(result, 200), map=png(sweep_map(result)))


def _context(sweep: Sweep, rows: int) -> dict[str, object]:
    engines = _engines(sweep)
    return {
        "title": _title(sweep),
        "asked": request_of(sweep),
        "verdict": sweep.verdict,
        "reason": sweep.reason,
        "trigger": sweep.trigger,
        "findings": sweep.findings,
        "engines": engines,
        "simulated": any(engine.simulated for engine in engines),
        "random_weights": random_weights_warning(sweep),
        "points": _points(sweep, rows),
        "workers": workers_of(sweep),
    }


def _title(sweep: Sweep) -> str:
    asked, end = request_of(sweep), stated_rule(sweep)
    subject = f"{clip(asked.name, 60)} on {clip(asked.backend.partition(',')[0], 60)}"
    if end and end.expression:
        title = f"{subject} {end.words}"
    elif sweep.verdict == "faulty":
        points = points_of(sweep)
        title = f"{subject} fails at {sum(point.failed is True for point in points)} of {len(points)} points"
    else:
        opening = "No fault found in" if sweep.verdict == "healthy" else "No verdict for"
        title = f"{opening} {subject} over {', '.join(asked.params)}"
    simulated = any(engine.simulated for engine in _engines(sweep))
    tags = title_tags(simulated=simulated, random_weights=bool(random_weights_warning(sweep)))
    return clip(one_line(tags + title), MAX_TITLE)


def _engines(sweep: Sweep) -> list[Engine]:
    return list({(p.engine.engine, p.engine.device): p.engine for p in points_of(sweep) if p.engine}.values())


def _points(sweep: Sweep, limit: int) -> Grid:
    """Smallest first. Over the limit, the smallest of each result stay."""
    several = len(workers_of(sweep)) > 1
    rows = [
        {
            **{f"{name} ": value if type(value) is int else str(value) for name, value in point.values.items()},
            "verdict": point.result,
            "fault": point.kinds,
            "cosine": cosine_text(point.figures.cosine),
            "error": point.figures.error,
            "scale": point.figures.scale,
            "× rounding": point.figures.floor_ratio,
            "worker": point.worker if several else "",
            "note": _note(point),
        }
        for point in sorted(points_of(sweep), key=lambda point: (size_of(point), point.key))
    ]
    return grid(rows, "Points", limit, mark=lambda row: row["verdict"] == "faulty")


def _note(point: Point) -> str:
    if point.failed is None:
        return point.reason
    return "tested the rule" if point.role == "confirmation" else ""


def _report_data(sweep: Sweep) -> dict[str, object]:
    asked, end = request_of(sweep), stated_rule(sweep)
    return {
        "format": FORMAT,
        "warnings": list(filter(None, [random_weights_warning(sweep)])),
        "verdict": sweep.verdict,
        "culprit": sweep.culprit,
        "findings": sweep.findings,
        "trigger": sweep.trigger,
        "confirmed": bool(end and end.confirmed),
        "finished": end is not None,
        "title": _title(sweep),
        "reason": sweep.reason,
        "points": Counter(point.result for point in points_of(sweep)),
        "sweep": {name: value for name, value in vars(asked).items() if name != "request"},
        "engines": _engines(sweep),
        "workers": workers_of(sweep),
    }
