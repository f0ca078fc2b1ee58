"""The text of a GitHub issue: a title, one string for each field of the form, and a link to the form."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jinja2

from workbench.plots import Plot, figures
from workbench.report import render, tables
from workbench.report.environment_facts import taking_part
from workbench.report.forms import form_for, link_to
from workbench.report.pictures import error_sketch
from workbench.report.summary import summarize
from workbench.report.text import clip, escape
from workbench.results.errors import InputError
from workbench.results.investigation import Investigation, select
from workbench.results.issue_forms import FORMS, IssueForm
from workbench.results.records import FAILED, Run
from workbench.results.report_files import name_for

MAX_BODY = 65_536  # GitHub's limit, in characters
MOST_WORDS = 300  # outside folds and code, which a maintainer reads in about a minute
# The most words in one text and the most culprits, tried in turn until the issue keeps to that.
_BRIEFINGS = ((math.inf, 4), (45, 3), (25, 2), (10, 1))
_FOLDS_AND_CODE = re.compile(r"^(`{3,}).*?^\1$|^<details>.*?^</details>$|^<!--.*?-->", re.MULTILINE | re.DOTALL)
Template = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Issue:
    title: str
    fields: dict[str, str]  # Markdown, by the label of the form's field
    link: str | None  # opens the form with the title filled in; None when no project is known to be at fault

    @property
    def markdown(self) -> str:
        """The whole of issue.md."""
        fields = "\n".join(f"### {label}\n\n{text}" for label, text in self.fields.items())
        link = f"\n<!-- To file this, open {self.link} -->\n" if self.link else ""
        return f"# {escape(self.title)}\n\n{fields}{link}"


def issue(
    inv: Investigation,
    *,
    template: Template = None,
    title: str | None = None,
    notes: str | None = None,
    include_data: bool = False,
) -> Issue:
    """The fullest issue that fits GitHub's limit. The arguments are those of `export`."""
    summary = summarize(inv, title, notes)
    own = None
    form_name = None if template is None else str(template)
    if template is not None and template not in FORMS:
        own = _read_template(template)
        form_name = "generic"
    form = form_for(summary, form_name)
    failures = (run for run in select(inv, Run) if run.status in FAILED and run.detail)
    plot = _plot_to_attach(inv, include_data)
    context: dict[str, object] = {
        "report": summary,
        "observed": tables.observed(inv, 16),
        "details": (
            tables.differing_calls(inv, 12),
            *tables.probe_tables(inv, 12, with_layers=False, with_ruled_out=False),
        ),
        "around_culprits": tuple(tables.around_culprits(inv)),
        "software": taking_part(summary),
        "attach": plot and {"file": name_for(inv.folder, f"plots/{plot.name}.png"), "title": plot.title},
        "logs": tuple(dict.fromkeys(f"{run.status}: {run.detail}" for run in failures))[:5],
        "sketch": error_sketch(inv) if include_data else None,
        "shortened": False,
    }
    for attempt in _ever_shorter(context):
        if own:
            fields = {"Description": _render_own(own, template, attempt | _Briefing(*_BRIEFINGS[0]).context)}
        else:
            fields = _quick_to_read(form, attempt, MOST_WORDS + len(summary.notes.split()) - len(summary.title.split()))
        result = Issue(summary.title, fields, link_to(form, summary.title))
        if len(result.markdown) <= MAX_BODY:
            return result
    raise InputError(f"The template {template} gives more than GitHub's {MAX_BODY:,} characters. Shorten it.")


class _Briefing:
    """Shortens texts to whole sentences, and keeps those that it shortened for the fold that has them in full."""

    def __init__(self, most_words: float, most_culprits: int) -> None:
        self.most_words = most_words
        self.cut: list[str] = []
        self.context = {"brief": self.brief, "cut": self.cut, "most_culprits": most_culprits}

    def brief(self, text: str) -> str:
        sentences = re.split(r"(?<=\.) (?=[A-Z])", text)
        totals = itertools.accumulate(len(sentence.split()) for sentence in sentences)
        fitting = max(1, sum(total <= self.most_words for total in totals))
        if fitting < len(sentences) and text not in self.cut:
            self.cut.append(text)
        return " ".join(sentences[:fitting])


def _quick_to_read(form: IssueForm, context: dict[str, object], most_words: int) -> dict[str, str]:
    """The form's fields, with texts as long as the limit on the words outside folds and code allows."""
    for limits in _BRIEFINGS:
        briefing = _Briefing(*limits)
        # The evidence comes last, since it holds the fold with whatever the other parts have shortened.
        names = sorted({part for parts in form.fields.values() for part in parts}, key=lambda part: part == "evidence")
        texts = {part: render.markdown(f"issue/{part}.md.j2", **context, **briefing.context) for part in names}
        fields = {label: "\n".join(texts[part] for part in parts) for label, parts in form.fields.items()}
        if len(_FOLDS_AND_CODE.sub("", "\n".join(itertools.chain(fields, fields.values()))).split()) < most_words:
            break
    return fields


def _plot_to_attach(inv: Investigation, include_data: bool) -> Plot | None:
    """The one that tells most. A fault that comes and goes shows over the runs, and a steady one in its operator."""
    if inv.verdict != "faulty":
        return None
    offered = {plot.name: plot for plot in figures(inv) if include_data or not plot.shows_data}
    over_runs = ("psnr", "statistics", "status") if tables.failing_runs(inv) else ()
    order = (*over_runs, "steps", "error-by-input", "depth", "output")
    return next((offered[name] for name in order if name in offered), None)


def _ever_shorter(context: dict[str, object]) -> Iterator[dict[str, object]]:
    yield context
    context = {**context, "details": (), "shortened": True}
    yield context
    for items, characters in ((60, 12_000), (20, 4000), (10, 1000), (4, 300), (2, 80), (1, 40)):
        yield {name: _shorten(value, items, characters) for name, value in context.items()}


def _shorten(value: object, items: int, characters: int) -> object:
    """A copy with no collection or string over these lengths. A long script is dropped, as half of one is useless."""
    if isinstance(value, str):
        return clip(value, characters)
    if isinstance(value, tuple):
        return tuple(_shorten(item, items, characters) for item in value[:items])
    if isinstance(value, dict):
        return {clip(k, characters): _shorten(v, items, characters) for k, v in list(value.items())[:items]}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {name: _shorten(item, items, characters) for name, item in vars(value).items()}
        if len(getattr(value, "code", "")) > characters:
            fields["code"] = ""
        return dataclasses.replace(value, **fields)
    return value


def _read_template(path: str | os.PathLike[str]) -> jinja2.Template:
    file = Path(path).expanduser()
    if not os.path.isfile(file):
        raise InputError(f"template={str(path)!r} is no file. Pass a Jinja file, or one of: {', '.join(FORMS)}.")
    try:
        return render.markdown_environment().from_string(file.read_text(encoding="utf-8-sig"))
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"Line {error.lineno} of the template {path} is not valid Jinja: {error.message}") from None
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read the template {path} as UTF-8 text: {error}") from None


def _render_own(template: jinja2.Template, path: Template, context: dict[str, object]) -> str:
    try:
        return render.markdown(template, **context)
    except Exception as error:  # a template is a program, and can raise anything
        raise InputError(f"The template {path} failed: {error}. It can use: {', '.join(context)}.") from None
