"""Which project's issue form a fault belongs in."""

from __future__ import annotations

import re
from dataclasses import replace
from urllib.parse import quote, urlencode

from workbench.report.summary import Summary
from workbench.report.text import escape
from workbench.results.issue_forms import FORMS, IssueForm

# Where a project shares the blame ("owner/name or the GPU's vendor"), its tracker is the place to start.
_REPOSITORY = re.compile(r"[A-Za-z0-9-]{1,39}/\w[\w.-]{0,99}(?=\Z| or )", re.ASCII)

# Release 0.1.0 saved no form, so its investigations get one by their backend's name. No new engine goes here.
_FORMS_OF_FIRST_RELEASE = {
    **dict.fromkeys(("cpu", "cuda", "mps"), "pytorch"),
    "inductor": "torch-compile",
    "executorch": "executorch",
    "onnxruntime": "onnxruntime",
}


def form_for(summary: Summary, name: str | None) -> IssueForm:
    """The named form, or that of the project at fault. The generic form links to that project's blank issue."""
    if name not in (None, "generic"):
        return FORMS[name]
    project = _project_at_fault(summary)
    candidates = [_engines_form(summary), *FORMS.values()] if project and name is None else []
    return next((form for form in candidates if form.project == project), IssueForm(project))


def link_to(form: IssueForm, title: str) -> str | None:
    """Opens the form with the title filled in. The rest would not fit a URL, and `labels` gives strangers a 404."""
    if form.project is None:
        return None
    query = {"template": form.file, "title": title} if form.file else {"title": title}
    return f"https://github.com/{form.project}/issues/new?{urlencode(query, quote_via=quote)}"


def _project_at_fault(summary: Summary) -> str | None:
    """None where there is nothing to file, or nobody known to file it with."""
    if summary.verdict != "faulty":
        return None
    worst = summary.outcomes[0]
    if worst.engine and worst.engine.simulated:
        return None
    blamed = next((origin.project for origin in summary.origins if origin.backend == worst.backend), "")
    named = _REPOSITORY.match(blamed)
    return named[0] if named else None


def _engines_form(summary: Summary) -> IssueForm:
    engine = summary.outcomes[0].engine
    if engine and engine.issue_form:  # its labels become headings, and the folder may come from a stranger
        return replace(engine.issue_form, fields={escape(k): parts for k, parts in engine.issue_form.fields.items()})
    return FORMS[
        _FORMS_OF_FIRST_RELEASE.get(re.split("[-:,]", summary.case.spec_of(summary.outcomes[0].backend))[0], "generic")
    ]
