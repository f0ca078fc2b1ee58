"""Has an operator's suspects investigated alone, as any model is. Nothing else makes an operator faulty."""

from __future__ import annotations

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from workbench.backends.spec import Spec
from workbench.cases.case import Case
from workbench.environment.redact import redact
from workbench.graph.portable import GraphModel
from workbench.investigation.conduct import Investigator
from workbench.investigation.request import Request
from workbench.numerics.floor import NEAR
from workbench.results.control import Control
from workbench.results.errors import InputError, UnavailableError
from workbench.results.investigation import Investigation, scripts, select
from workbench.results.records import Origin, Run
from workbench.results.scan import ScanFault
from workbench.scans.cases.case import OperatorCase
from workbench.scans.screening import Suspicion
from workbench.scans.search import Outcome

_RUNS = 3  # each in a process of its own
_MOST_FAULTS = 3  # of one operator in one dtype, apart from one that the known scan lacks
_MOST_INVESTIGATIONS = 6
_PLAIN_TO_SEE = 1000.0  # floors
_ENOUGH_ELEMENTS = 16  # for an error to have a pattern
_AS_FAR_OFF = 4 * NEAR  # Two errors within this factor may be the same rounding, in another order.
_LONGEST_CALLS = 400  # characters
_WAS_HEALTHY = "it was healthy in the known scan"


@dataclass
class Confirmation:
    """
    Attributes:
        name: Of the operator and its dtype.
        probes, budget: For each investigation.
        write_reports: Writes an investigation's reports into its folder.
    """

    spec: Spec
    name: str
    probes: Sequence[str] | None
    budget: float
    write_reports: Callable[[Investigation], None]
    control: Control
    outcomes: dict[OperatorCase, Outcome] = field(default_factory=dict)
    faults: list[ScanFault] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)  # of the faults' investigations, under the scan's folder

    def run(self, suspicions: Sequence[Suspicion], were_healthy: Collection[str]) -> None:
        """One faulty case stands for those with its symptom. `were_healthy` has keys from the known scan."""
        groups: dict[str, list[Suspicion]] = defaultdict(list)
        for suspicion in sorted(suspicions, key=_clearest_first):
            groups[_WAS_HEALTHY if suspicion.case.key in were_healthy else suspicion.symptom].append(suspicion)
        most_faults = _MOST_FAULTS + (_WAS_HEALTHY in groups)
        waiting = [groups[symptom] for symptom in sorted(groups, key=lambda symptom: symptom != _WAS_HEALTHY)]
        for _ in range(_MOST_INVESTIGATIONS):
            if not waiting or len(self.faults) == most_faults:
                return
            first, *others = waiting.pop(0)
            self.outcomes[first.case] = self._investigate(first)
            if others and self.outcomes[first.case].verdict != "faulty":
                waiting.append(others)

    def _investigate(self, suspicion: Suspicion) -> Outcome:
        case = suspicion.case
        note = f"A scan of the backend's operators made this case ({case.label})."
        model = Case(GraphModel(case.graph), case.inputs, name=self.name, notes=(note,))
        with tempfile.TemporaryDirectory(prefix="workbench-scan-") as folder:
            request = Request(
                model, [self.spec], runs=_RUNS, out=folder, probes=self.probes, budget=self.budget, ships=False
            )
            investigator = Investigator(request, self.control)
            try:
                investigator.begin()
                investigator.carry_out()
            except (UnavailableError, InputError) as error:
                return Outcome("inconclusive", f"It looked wrong, and could not be investigated: {error}")
            found = investigator.investigation
            found._live = None  # This frees the model now, since the two refer to each other.
            if found.verdict == "faulty":
                self._keep(case, found)
                return Outcome("faulty", found.reason)
        if found.verdict == "healthy" and not _shows_the_same(found, suspicion):
            return Outcome("inconclusive", "It looked wrong in the scan's own build, and is healthy alone.")
        return Outcome(found.verdict, found.reason)

    def _keep(self, case: OperatorCase, found: Investigation) -> None:
        self.write_reports(found)
        folder = f"faults/{re.sub(r'[^A-Za-z0-9_.+]+', '-', self.name).strip('.')}-{case.key}"
        for path in found.folder.rglob("*"):
            if path.is_file():
                self.files[f"{folder}/{os.fspath(path.relative_to(found.folder))}"] = path.read_bytes()
        findings = [finding for finding in found.findings if not finding.note]
        culprits = next((finding.culprits for finding in findings if finding.culprits), ())
        self.faults.append(
            ScanFault(
                redact(case.label),
                case.key,
                case.text[:_LONGEST_CALLS],
                folder,
                kinds=tuple(dict.fromkeys(finding.kind for finding in findings)),
                summary=findings[0].summary if findings else found.reason,
                culprit=" + ".join(dict.fromkeys(culprit.op for culprit in culprits) or case.ops),
                behaves=culprits[0].behaves if culprits else "",
                project=next((origin.project for origin in select(found, Origin)), ""),
                trigger=found.trigger,
                has_reproducer=bool(scripts(found)),
                reproducer_is_a_page="repro.html" in scripts(found),
            )
        )


def _clearest_first(suspicion: Suspicion) -> tuple[object, ...]:
    """A maintainer is best served by an ordinary, small case that is far off."""
    case = suspicion.case
    return case.is_degenerate, -min(suspicion.ratio, _PLAIN_TO_SEE), case.size < _ENOUGH_ELEMENTS, case.size


def _shows_the_same(found: Investigation, suspicion: Suspicion) -> bool:
    """Whether what the judge has cleared is what the scan saw."""
    runs = select(found, Run)
    if suspicion.hashes and suspicion.hashes <= {run.hash for run in runs}:
        return True
    return bool(suspicion.hashes) and suspicion.ratio <= _AS_FAR_OFF * max(run.floor_ratio for run in runs)
