"""The four questions that every view of an investigation leads with, answered for one backend.

This module decides what is said under which question. The terminal, the issue, the report and the panel only set it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from workbench.report.changes import Change, of_mend
from workbench.results import records
from workbench.results.investigation import OUT_OF_TIME, Investigation, effects, opened, select
from workbench.results.records import Conclusion, Culprit, Finding, Hypothesis, Origin
from workbench.results.words import WIDER_QUESTION

QUESTIONS = {
    "bug": "Is it a bug?",
    "cause": "What is the cause?",
    "party": "Whose is it?",
    "cure": "What do I do now?",
}
_IS_IT_A_BUG = {"faulty": "Yes.", "healthy": "No.", "inconclusive": "Not known."}
# What these probes confirm is a cause, and no finding repeats it.
_CAUSAL_PROBES = ("export", "dynamic", "races")
_OVERFLOWS_TOO = "The overflow is no engine's fault: the model's own values are too large for fp16."
_RUN_THE_MODEL = (
    "Run the model itself on that device, through runner=PATH for a phone. That can find the operator and a workaround."
)


@dataclass(frozen=True)
class Statement:
    """One paragraph of an answer."""

    kind: str  # such as "reason", "culprit" or "mend", by which a view can set it in its own way
    text: str
    label: str = ""  # what stands before the text, with its punctuation
    is_aside: bool = False  # It is background, which a view may play down.
    culprits: tuple[Culprit, ...] = ()  # the calls of one operator; `text` names them in plain words
    changes: tuple[Change, ...] = ()  # what a mend does, as before and after
    file: str = ""  # a mended file, relative to the investigation's folder


@dataclass(frozen=True)
class Answer:
    name: str  # a key of QUESTIONS
    short: str  # the answer in a word or two, or nothing if the first statement is that
    statements: tuple[Statement, ...]

    @property
    def question(self) -> str:
        return QUESTIONS[self.name]


def answers(inv: Investigation, conclusion: Conclusion) -> tuple[Answer, ...]:
    """A fault gets all four. Any other verdict gets those on which there is something to say."""
    backend = _Backend(inv, conclusion)
    found = (backend.is_it_a_bug(), backend.cause(), backend.party(), backend.cure())
    return tuple(answer for answer in found if answer.statements)


def distinct_culprits(findings: Iterable[Finding]) -> list[tuple[Finding, Culprit]]:
    """One fault may be of several kinds, whose findings then name the same operators."""
    distinct: dict[tuple[str, ...], tuple[Finding, Culprit]] = {}
    for finding in findings:
        if finding.note:
            continue
        for culprit in finding.culprits:
            key: tuple[str, ...]
            key = (finding.backend, finding.stage, culprit.op, culprit.module, culprit.source, *culprit.inputs)
            if culprit.pattern:  # Its first operator stands for it.
                key = (finding.backend, finding.stage, culprit.pattern)
            if key not in distinct or culprit.proven > distinct[key][1].proven:
                distinct[key] = (finding, culprit)
    return list(distinct.values())


class _Backend:
    def __init__(self, inv: Investigation, conclusion: Conclusion) -> None:
        self.inv = inv
        self.name = conclusion.backend
        self.conclusion = conclusion
        self.is_faulty = conclusion.verdict == "faulty"
        self.findings = [finding for finding in inv.findings if finding.backend == self.name]
        self.culprits = distinct_culprits(self.findings)
        self.origins = self._worst_first(select(inv, Origin, backend=self.name))
        self.is_recording = opened(inv).spec_of(self.name).partition(",")[0] == "recorded"
        self.file_is_at_fault = any(origin.party == "file" for origin in self.origins)
        self.mends = select(inv, records.Mend, backend=self.name)
        self.has_overflow_finding = any(finding.kind == "overflow" for finding in self.findings)
        self.overflows = self.has_overflow_finding or bool(
            select(inv, records.Conditions, backend=self.name, overflows=True)
        )

    def is_it_a_bug(self) -> Answer:
        reason = self.conclusion.reason
        said = [Statement("reason", reason)]
        for finding in self.findings:
            if finding.summary not in reason:
                note = " (a note, not a fault)" if finding.note else ""
                said.append(Statement("finding", finding.summary, f"{finding.kind}{note}{self._in(finding.stage)}:"))
        said += [Statement("effect", text, "Does it matter?") for text in effects(self.inv, self.name)]
        for loss in select(self.inv, records.Quantization, backend=self.name):
            said.append(Statement("quantization", loss.summary, f"Quantization{self._in(loss.stage)}:"))
            said += [Statement("calibration", warning, "Warning:") for warning in loss.warnings]
        if not self.overflows:
            said += self._half_precision(is_aside=self.is_faulty)
        return Answer("bug", _IS_IT_A_BUG[self.conclusion.verdict], (*said, *self._engine()))

    def cause(self) -> Answer:
        confirmed = [each for each in self._asked(*_CAUSAL_PROBES) if each.answer == "confirmed"]
        said = [Statement("cause", each.evidence, self._place(each.stage)) for each in confirmed]
        # A finding of an overflow has given its layers and its effect already.
        if self.overflows and not self.has_overflow_finding:
            said += self._half_precision()
        said += self._culprits()
        for trigger in select(self.inv, records.Trigger, backend=self.name):
            text = trigger.summary
            if trigger.expression and trigger.expression not in text:
                text += f" Rule: {trigger.expression}"
            said.append(Statement("trigger", text, self._about("Trigger", trigger.stage, trigger.culprit)))
        losses = [each for each in self._asked("quantization") if each.question != WIDER_QUESTION]
        said += [Statement("loss", each.evidence, self._place(each.stage)) for each in losses]
        if not said and self.is_faulty:
            return Answer("cause", "", (self._nothing("locate", "No operator was found at fault.", "Not known"),))
        if self.file_is_at_fault:
            return Answer("cause", "The file is not the model.", tuple(said))
        if self.findings and self.findings[0].kind == "overflow":
            return Answer("cause", "An overflow.", tuple(said))
        if self.overflows and self.culprits:
            return Answer("cause", "An overflow, and a wrong operator as well.", tuple(said))
        return Answer("cause", "", tuple(said))

    def party(self) -> Answer:
        causes = " ".join(each.evidence for each in self._asked("export") if each.answer == "confirmed")
        said = []
        for origin in self.origins:
            text = origin.statement
            for sentence in re.findall(r"(?<=\. )[A-Z][^.]*\.", text):
                if sentence in causes:  # It stands just above.
                    text = text.replace(f" {sentence}", "")
            if "/" not in origin.project:  # A repository's name keeps its spelling.
                text = text[:1].upper() + text[1:]
            said.append(Statement("origin", text, self._place(origin.stage, self._culprit_of(origin))))
        if said and self.overflows and not self.has_overflow_finding:
            said.append(Statement("overflow-party", _OVERFLOWS_TOO))
        for asked in self._asked("export"):
            if asked.answer != "confirmed" and not any(asked.evidence in each.text for each in said):
                said.append(Statement("export", asked.evidence, self._place(asked.stage), is_aside=bool(self.origins)))
        if not said and self.is_faulty:
            said.append(self._nothing("origin", "Not known.", "Not known"))
        return Answer("party", "", tuple(said))

    def cure(self) -> Answer:
        said = []
        for history in select(self.inv, records.ReleaseHistory, backend=self.name):
            said.append(Statement("releases", history.summary, self._about("Releases", history.stage)))
        for mend in self.mends:
            label = self._about("Mend", mend.stage)
            changes = of_mend(self.inv, mend, self.conclusion.verdict)
            said.append(Statement("mend", mend.summary, label, changes=changes, file=mend.file or ""))
        workarounds = select(self.inv, records.Workaround, backend=self.name)
        is_narrowed = any(finding.kind == "lower-precision" for finding in self.findings)
        what = "For full precision" if is_narrowed and self.conclusion.verdict == "healthy" else "Workaround"
        for workaround in workarounds:
            if not self._is_in_a_mend(workaround.title.removesuffix(", in a new export")):
                text = f"{workaround.title}. {workaround.cost}".strip()
                said.append(Statement("workaround", text, self._about(what, workaround.stage)))
        for asked in self._asked("quantization"):
            if asked.question == WIDER_QUESTION and not self._is_in_a_mend(asked.evidence):
                said.append(Statement("tried", asked.evidence, self._place(asked.stage)))
        if self.is_faulty and self.is_recording:
            said.append(Statement("open", _RUN_THE_MODEL))
        elif self.is_faulty and not (self.mends or workarounds):
            said.append(self._nothing("workaround", "No workaround was found.", "No workaround has been sought"))
        projects = dict.fromkeys(origin.project for origin in self.origins if origin.project)
        if self.is_faulty and projects and not select(self.inv, records.Engine, backend=self.name, simulated=True):
            said.append(Statement("report", f"Report it to {' and '.join(projects)}."))
        return Answer("cure", "", tuple(said))

    def _engine(self) -> Iterator[Statement]:
        for engine in select(self.inv, records.Engine, backend=self.name):
            device = engine.device
            if engine.simulated and "simulated" not in device:
                device += " (simulated)"
            dtype = f", in {engine.dtype}" if engine.dtype else ""
            text = f"Ran with {engine.engine} on {device}{dtype}. {engine.placement}".strip()
            if records.REFERENCE in engine.facts and "The reference is " not in self.conclusion.reason:
                text += f" The reference is {engine.facts[records.REFERENCE]}."
            yield Statement("engine", text, is_aside=True)

    def _half_precision(self, *, is_aside: bool = False) -> Iterator[Statement]:
        for loss in select(self.inv, records.HalfPrecision, backend=self.name):
            yield Statement("half-precision", loss.summary, f"Half precision{self._in(loss.stage)}:", is_aside)

    def _culprits(self) -> Iterator[Statement]:
        by_operator: dict[tuple[str, str, str], list[Culprit]] = {}
        for finding, culprit in self.culprits:
            if culprit.proven:
                role = "Proven culprit"
            elif finding.kind == "overflow":
                role = "Out of range"
            elif self.file_is_at_fault:
                role = "First to differ"
            else:
                role = "Suspect, not proven"
            by_operator.setdefault((role, finding.stage, culprit.pattern or culprit.op), []).append(culprit)
        for (role, stage, operator), calls in by_operator.items():
            text = f"{operator} in module {calls[0].module}" if calls[0].module else operator
            if len(calls) > 1:
                text += f", the first of {len(calls)} places"
            yield Statement("culprit", text, self._about(role, stage), culprits=tuple(calls))

    def _nothing(self, probe: str, in_vain: str, unknown: str) -> Statement:
        """An answer for a probe that has given none, with its reason. `unknown` gets "yet" if the probe may still."""
        asked = select(self.inv, Hypothesis, backend=self.name, probe=probe)
        if not asked:
            return Statement("open", f"{unknown}." if self.is_recording else f"{unknown} yet.")
        if OUT_OF_TIME in asked[0].evidence:
            return Statement("open", f"{unknown} yet. {OUT_OF_TIME}")
        if asked[0].answer == "not tested":  # Nothing was looked for, so it cannot be said that nothing was found.
            return Statement("open", f"{unknown}. {asked[0].evidence}")
        return Statement("open", f"{in_vain} {asked[0].evidence}")

    def _asked(self, *probes: str) -> list[Hypothesis]:
        asked = select(self.inv, Hypothesis, backend=self.name)
        return [each for each in asked if each.probe in probes and each.answer != "not tested"]

    def _is_in_a_mend(self, text: str) -> bool:
        return any(text in mend.summary for mend in self.mends)

    def _worst_first(self, origins: list[Origin]) -> list[Origin]:
        stages = [finding.stage for finding in self.findings]
        return sorted(origins, key=lambda origin: stages.index(origin.stage) if origin.stage in stages else math.inf)

    def _culprit_of(self, origin: Origin) -> str:
        return origin.culprit or self._first_of_several(origin.stage)

    def _first_of_several(self, stage: str) -> str:
        """A record that names no culprit is about its stage's first."""
        ops = [culprit.op for finding, culprit in self.culprits if finding.stage == stage and not culprit.pattern]
        return ops[0] if len(set(ops)) > 1 else ""

    def _in(self, stage: str) -> str:
        return f" in {stage}" if stage and len(opened(self.inv).stages) > 1 else ""

    def _where(self, stage: str, culprit: str) -> str:
        return " · ".join(filter(None, [stage if self._in(stage) else "", culprit]))

    def _place(self, stage: str, culprit: str = "") -> str:
        """A label that tells apart the stages and culprits, where there are several."""
        where = self._where(stage, culprit)
        return f"{where}:" if where else ""

    def _about(self, label: str, stage: str, culprit: str | None = None) -> str:
        """`culprit` is None for what holds of the whole stage."""
        where = self._where(stage, "" if culprit is None else culprit or self._first_of_several(stage))
        return f"{label} ({where}):" if where else f"{label}:"
