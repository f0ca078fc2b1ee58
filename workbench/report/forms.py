"""The projects' issue forms, and which of them a fault belongs in."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from urllib.parse import quote, urlencode

from workbench.report.summary import Summary


@dataclass(frozen=True)
class Form:
    project: str | None  # "owner/name" on GitHub
    file: str | None  # in the project's .github/ISSUE_TEMPLATE
    fields: dict[str, tuple[str, ...]]  # each text field's label, and the parts that fill it

    def link(self, title: str) -> str | None:
        """Opens the form with the title filled in. The rest would not fit a URL, and `labels` gives strangers a 404."""
        if self.project is None:
            return None
        query = {"template": self.file, "title": title} if self.file else {"title": title}
        return f"https://github.com/{self.project}/issues/new?{urlencode(query, quote_via=quote)}"


_DESCRIPTION = ("conclusion", "reproduce", "evidence")
_TORCH_FIELDS = {"🐛 Describe the bug": _DESCRIPTION, "Versions": ("versions",)}
FORMS = {
    "executorch": Form("pytorch/executorch", "bug-report.yml", _TORCH_FIELDS),
    "pytorch": Form("pytorch/pytorch", "bug-report.yml", _TORCH_FIELDS),
    "torch-compile": Form(
        "pytorch/pytorch",
        "pt2-bug-report.yml",
        {"🐛 Describe the bug": _DESCRIPTION, "Error logs": ("logs",), "Versions": ("versions",)},
    ),
    "onnxruntime": Form(
        "microsoft/onnxruntime",
        "08-general.yml",
        {"Describe the issue": ("conclusion", "evidence"), "To reproduce": ("reproduce", "versions")},
    ),
    "generic": Form(None, None, _TORCH_FIELDS),
}

_PROJECT_OF_BACKEND = {
    "executorch": "pytorch/executorch",
    "onnxruntime": "microsoft/onnxruntime",
    **dict.fromkeys(("cpu", "cuda", "mps", "inductor"), "pytorch/pytorch"),
}


def form_for(summary: Summary, name: str | None) -> Form:
    """The named form, or that of the project at fault. The generic form links to that project's blank issue."""
    project = _project(summary)
    if name is None:
        compiled = project == "pytorch/pytorch" and _spec(summary).startswith("inductor")
        known = (key for key, form in FORMS.items() if form.project == project)
        name = "torch-compile" if compiled else next(known, "generic")
    return replace(FORMS[name], project=project) if name == "generic" else FORMS[name]


def _project(summary: Summary) -> str | None:
    """None where there is nothing to file, or nobody known to file it with."""
    if summary.verdict != "faulty":
        return None
    worst = summary.outcomes[0]
    if worst.engine and worst.engine.simulated:
        return None
    origin = next((origin for origin in summary.origins if origin.backend == worst.backend), None)
    if origin:
        # Where a project shares the blame ("owner/name or the GPU's vendor"), its tracker is the place to start.
        named = re.match(r"[A-Za-z0-9-]{1,39}/\w[\w.-]{0,99}(?=\Z| or )", origin.project, re.ASCII)
        return named[0] if named else None
    spec = _spec(summary)
    return None if "plugin=" in spec else _PROJECT_OF_BACKEND.get(re.split("[-:,]", spec)[0])


def _spec(summary: Summary) -> str:
    backend = summary.outcomes[0].backend
    return dict(zip(summary.case.backends, summary.case.specs, strict=False)).get(backend, backend)
