"""What the terminal shows of a finished investigation."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from workbench.report.answers import Answer
from workbench.report.summary import summarize
from workbench.report.text import printable
from workbench.results.investigation import Investigation, scripts
from workbench.results.words import MADE_INPUTS, count

_WIDTH = 110
_MOST_CULPRITS = 4


def summary(found: Investigation) -> str:
    report = summarize(found)
    lines = []
    if report.case.random_weights:
        lines.append(f"WARNING: {report.case.random_weights}")
    for note in report.case.notes:
        advice = " Pass yours with --input." if note == MADE_INPUTS else ""
        lines.append(textwrap.fill(f"Note: {note}{advice}", _WIDTH, subsequent_indent="  ", break_on_hyphens=False))
    for outcome in report.outcomes:
        lines += ["", f"{outcome.verdict.upper()} on {outcome.backend}"]
        for answer in outcome.answers:
            lines.append(f"  {answer.question} {answer.short}".rstrip())
            for text in dict.fromkeys(_paragraphs(answer)):
                lines.append(textwrap.fill(text, _WIDTH, initial_indent="    ", subsequent_indent="      "))
    mended = [mend.file for mend in report.mends if mend.file]
    files = [found.folder / name for name in ("report.html", "issue.md", "report.json", *scripts(found), *mended)]
    return printable("\n".join([*lines, "", *(str(file) for file in files if file.exists())]))


def _paragraphs(answer: Answer) -> Iterator[str]:
    left_out = [statement for statement in answer.statements if statement.culprits][_MOST_CULPRITS:]
    for statement in answer.statements:
        if statement not in left_out:
            yield f"{statement.label} {statement.text}".strip()
    if left_out:
        yield f"The report lists {count(len(left_out), 'more operator')}."
