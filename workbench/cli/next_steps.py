"""The commands that the terminal offers after an investigation."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping

from workbench.backends.spec import is_harmless
from workbench.investigation.request import BUDGET
from workbench.report.text import printable
from workbench.results.investigation import Investigation, cut_short, opened, untried_on_newest


def next_steps(found: Investigation, case: str | None, specs: Mapping[str, str], budget: float) -> Iterator[str]:
    """`specs` has each backend's SPEC as the user typed it, since the saved ones are redacted."""

    def command(probes: str, backend: str, *more: str) -> str:
        words = ["workbench", "probe", str(found.folder), probes]
        if case:
            words += ["--case", case]
        if len(specs) > 1:
            words += ["--backend", backend]
        if not is_harmless(specs[backend]):
            words += ["--spec", specs[backend]]
        return f"  {shlex.join([*words, *more])}"

    unfinished: dict[tuple[str, str], list[str]] = {}
    for asked in cut_short(found):
        if found.verdicts.get(asked.backend) != "inconclusive":  # No probe would give it a verdict.
            unfinished.setdefault((asked.backend, asked.stage), []).append(asked.probe)
    for (backend, stage), probes in unfinished.items():
        yield f"\nThe budget of {budget:g} s ended the probes. {_suspicion(found, backend, stage)} This goes on:"
        more = ["--stage", stage] if len(opened(found).stages) > 1 else []
        if budget >= BUDGET:
            more += ["--budget", f"{2 * budget:g}"]
        yield command(",".join(dict.fromkeys(probes)), backend, *more)

    untried = untried_on_newest(found)
    if untried:
        yield "\nDoes it still happen on the newest release? This downloads it and tries:"
    for finding in untried:
        yield command("releases", finding.backend)


def _suspicion(found: Investigation, backend: str, stage: str) -> str:
    for finding in found.findings:
        if (finding.backend, finding.stage) == (backend, stage) and finding.culprits:
            first = finding.culprits[0]
            return printable(f"The {'culprit' if first.proven else 'suspect so far'} is {first.pattern or first.op}.")
    return "There is no suspect yet."
