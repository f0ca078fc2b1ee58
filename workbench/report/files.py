"""The report files of an investigation's folder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from workbench.report.issue import Template, issue
from workbench.report.json_files import layers_data, report_data
from workbench.report.page import drawings, page
from workbench.report.render import strict_json
from workbench.results.errors import InputError
from workbench.results.investigation import Investigation, scripts
from workbench.results.report_files import write_report_file


def write_reports(inv: Investigation, folder: str | os.PathLike[str] | None = None) -> None:
    """Write report.json, issue.md, report.html, layers.json and plots/*.png. An existing reproducer is left alone."""
    target = inv.folder if folder is None else Path(folder).expanduser()
    if (target / "plots").is_symlink():
        raise InputError(f"{target / 'plots'} is a link, and plots are never written through one. Remove it.")
    for name, content in report_files(inv, include_data=True):
        if not name.endswith(".py") or not os.path.lexists(target / name):
            write_report_file(target, name, content)


def report_files(
    inv: Investigation, *, template: Template = None, include_data: bool
) -> Iterator[tuple[str, str | bytes]]:
    """Each file's name and content. The slow ones come last, so that an interrupt still leaves the verdict."""
    yield "report.json", strict_json(report_data(inv))
    text = issue(inv, template=template, include_data=include_data)
    yield "issue.md", text.markdown
    yield from ((name, reproducer.code) for name, reproducer in scripts(inv).items())
    if layers := layers_data(inv):
        yield "layers.json", strict_json(layers)
    drawn = drawings(inv, include_data=include_data)
    yield "report.html", page(inv, text, drawn, include_data=include_data)
    for figure in drawn:
        yield f"plots/{figure.name}.png", figure.png
