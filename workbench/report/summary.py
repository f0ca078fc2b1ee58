"""One summary of an investigation feeds the terminal, the issue, the report and the panel, and users' templates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar, get_args

from workbench.report.answers import Answer, answers, distinct_culprits
from workbench.report.text import clip, one_line
from workbench.results import records
from workbench.results.investigation import Investigation, conclusions, effects, opened, select
from workbench.results.records import Culprit, Engine, Finding, Hypothesis, Verdict

OfStage = TypeVar(
    "OfStage",
    records.Origin,
    records.Trigger,
    records.Reproducer,
    records.Workaround,
    records.Mend,
    records.ReleaseHistory,
)
OfCulprit = records.Origin | records.Reproducer | records.Trigger

MAX_TITLE = 256  # GitHub's limit
_SHORT_EVIDENCE = 60  # Evidence of up to this many characters is quicker to repeat than to point to.
_VERDICTS = ("faulty", "inconclusive", "healthy")
_SYMPTOMS = {
    "crash": "Crash from {}",
    "hang": "Hang from {}",
    "refused": "Error at run time from {}",
    "state-leak": "Output of {} depends on earlier calls",
    "stale-memory": "Output of {} depends on stale memory",
    "non-finite": "NaN or infinite output from {}",
    "all-zero": "Zeroed output from {}",
    "wrong": "Wrong output from {}",
    "unstable": "Output of {} changes between runs",
    "overflow": "Overflow in {}",
    "lower-precision": "Lower precision than declared from {}",
    "jitter": "Rounding of {} changes between runs",
}


@dataclass(frozen=True)
class BackendResult:
    """One backend's verdict."""

    backend: str
    verdict: Verdict
    reason: str
    engine: Engine | None
    findings: tuple[Finding, ...]  # those that the reason does not already quote
    quantization: tuple[records.Quantization, ...]  # of each quantized stage
    half_precision: tuple[records.HalfPrecision, ...]  # of each stage that runs in a narrow float
    ruling: str  # the reason, without the line on other releases
    effects: tuple[str, ...]  # what each fault does to the model's result
    answers: tuple[Answer, ...]  # what every view leads with


@dataclass(frozen=True)
class Located:
    backend: str
    stage: str
    culprit: Culprit


@dataclass(frozen=True)
class Summary:
    title: str
    notes: str  # the user's
    verdict: Verdict
    case: records.Opened
    warnings: tuple[str, ...]  # what a reader must know first: random weights, a simulated device, unfinished work
    outcomes: tuple[BackendResult, ...]  # worst first
    culprits: tuple[Located, ...]
    origins: tuple[records.Origin, ...]
    triggers: tuple[records.Trigger, ...]
    release_histories: tuple[records.ReleaseHistory, ...]  # each one's line is in its backend's reason too
    reproducers: tuple[records.Reproducer, ...]
    workarounds: tuple[records.Workaround, ...]
    mends: tuple[records.Mend, ...]
    hypotheses: tuple[Hypothesis, ...]  # confirmed first
    collect_env: str
    facts: dict[str, dict[str, str]]  # what collect_env lacks, by heading; a backend's, where they add to those
    seconds: float | None

    @property
    def reference(self) -> str:
        """How it was computed, which for a large model can differ between backends."""
        engines = [each.engine for each in self.outcomes if each.engine]
        ways = dict.fromkeys(engine.facts.get(records.REFERENCE, self.case.reference) for engine in engines)
        return "; ".join(ways) or self.case.reference

    def place(self, record: Located | Finding | Hypothesis | OfStage) -> str:
        """A record's backend, stage and culprit, without those of which there is only one."""
        backend = record.backend if len(self.case.backends) > 1 else ""
        culprit = self._culprit_of(record) if isinstance(record, OfCulprit) else ""
        return " · ".join(filter(None, [backend, record.stage if len(self.case.stages) > 1 else "", culprit]))

    def _culprit_of(self, record: OfCulprit) -> str:
        ops = [
            each.culprit.op for each in self.culprits if (each.backend, each.stage) == (record.backend, record.stage)
        ]
        return record.culprit or (ops[0] if len(set(ops)) > 1 else "")

    def evidence(self, hypothesis: Hypothesis) -> str:
        """A hypothesis's evidence, unless another part of the report gives it word for word."""
        answered = [answer for outcome in self.outcomes for answer in outcome.answers]
        said = [each.text for answer in answered for each in answer.statements if not each.is_aside]
        parts = {
            "See the conclusion above.": said,
            "See the reproducer.": [reproducer.summary for reproducer in self.reproducers],
        }
        for pointer, texts in parts.items():
            if len(hypothesis.evidence) > _SHORT_EVIDENCE and any(hypothesis.evidence in text for text in texts):
                return pointer
        return hypothesis.evidence


def summarize(inv: Investigation, title: str | None = None, notes: str | None = None) -> Summary:
    findings = inv.findings
    engines = {engine.backend: engine for engine in select(inv, Engine)}
    rulings = {each.backend: each for each in conclusions(inv, with_releases=False)}
    outcomes = [
        BackendResult(
            c.backend,
            c.verdict,
            c.reason,
            engines.get(c.backend),
            tuple(f for f in findings if f.backend == c.backend and f.summary not in c.reason),
            tuple(select(inv, records.Quantization, backend=c.backend)),
            tuple(select(inv, records.HalfPrecision, backend=c.backend)),
            rulings[c.backend].reason,
            tuple(effects(inv, c.backend)),
            answers(inv, rulings[c.backend]),
        )
        for c in sorted(conclusions(inv), key=lambda c: _VERDICTS.index(c.verdict))
    ]
    environment = (select(inv, records.Environment) or [records.Environment("")])[-1]
    known = {fact for section in environment.sections.values() for fact in section.items()}
    facts = {
        f"Backend {name}": {key: value for key, value in engine.facts.items() if (key, value) not in known}
        for name, engine in engines.items()
    } | environment.sections
    closed = select(inv, records.Closed)
    own = remarks(inv, title, notes)
    return Summary(
        title=clip(one_line(own.title or _title(inv)), MAX_TITLE),
        notes=own.notes,
        verdict=inv.verdict,
        case=opened(inv),
        warnings=_warnings(inv),
        outcomes=tuple(outcomes),
        culprits=tuple(Located(each.backend, each.stage, culprit) for each, culprit in distinct_culprits(findings)),
        origins=worst_first(inv, records.Origin),
        triggers=worst_first(inv, records.Trigger),
        release_histories=worst_first(inv, records.ReleaseHistory),
        reproducers=worst_first(inv, records.Reproducer),
        workarounds=worst_first(inv, records.Workaround),
        mends=worst_first(inv, records.Mend),
        hypotheses=tuple(sorted(inv.hypotheses, key=lambda h: get_args(records.Answer).index(h.answer))),
        collect_env=environment.collect_env,
        facts={heading: section for heading, section in facts.items() if section},
        seconds=closed[-1].seconds if closed else None,
    )


def remarks(inv: Investigation, title: str | None = None, notes: str | None = None) -> records.Remarks:
    """The title and notes that are given now, and for None those that the investigation was exported with."""
    saved = (select(inv, records.Remarks) or [records.Remarks()])[-1]
    return records.Remarks(
        saved.title if title is None else title.strip(), saved.notes if notes is None else notes.strip()
    )


def worst_first(inv: Investigation, kind: type[OfStage]) -> tuple[OfStage, ...]:
    """The records of one kind, in the order of the findings that they belong to."""
    places = dict.fromkeys((finding.backend, finding.stage) for finding in inv.findings)
    rank = {place: position for position, place in enumerate(places)}
    return tuple(sorted(select(inv, kind), key=lambda record: rank.get((record.backend, record.stage), len(rank))))


def _warnings(inv: Investigation) -> tuple[str, ...]:
    warnings = list(filter(None, [opened(inv).random_weights]))
    warnings += [
        f"{engine.backend} is a simulated device: these results say nothing of real hardware."
        for engine in select(inv, Engine, simulated=True)
    ]
    warnings += [
        f"{engine.backend} ran on an emulator, not on the chip. Real hardware may differ, so confirm the verdict there."
        for engine in select(inv, Engine)
        if "emulator" in engine.facts
    ]
    closed = select(inv, records.Closed)
    if not closed:
        warnings.append("This investigation has not finished: it is still running, or was cut off.")
    elif closed[-1].stopped:
        warnings.append("This investigation was stopped early, and shows what was finished by then.")
    return tuple(warnings)


def title_tags(*, simulated: bool, random_weights: bool, emulated: bool = False) -> str:
    """What a title must begin with, so that nobody takes a stand-in for the real thing."""
    tags = {"simulated": simulated, "emulator": emulated, "random weights": random_weights}
    return "".join(f"[{tag}] " for tag, applies in tags.items() if applies)


def _title(inv: Investigation) -> str:
    case = opened(inv)
    fault = next((finding for finding in inv.findings if not finding.note), None)
    backends = [fault.backend] if fault else [name for name, v in inv.verdicts.items() if v == inv.verdict]
    simulated = any(engine.backend in backends for engine in select(inv, Engine, simulated=True))
    emulated = any(engine.backend in backends and "emulator" in engine.facts for engine in select(inv, Engine))
    prefix = title_tags(simulated=simulated, emulated=emulated, random_weights=bool(case.random_weights))
    where = clip(", ".join(backends), 60)
    subject = clip(case.name, 60)
    if backends == ["recorded"]:  # It names no device, and with no model it names no case either.
        subject = "a model" if case.name == "recording" else subject
        where = "a device, as recorded"
    for origin in select(inv, records.Origin, party="plugin", culprit=""):
        if fault and (origin.backend, origin.stage) == (fault.backend, fault.stage):
            where += f" with {clip(origin.step, 60)}"
    if fault is None:
        opening = {"healthy": "No fault found in", "inconclusive": "No verdict for", "faulty": "Fault in"}[inv.verdict]
        return f"{prefix}{opening} {subject} on {where}"

    proven = list(dict.fromkeys(culprit.pattern or culprit.op for culprit in fault.culprits if culprit.proven))
    if not proven:
        stage = f" ({fault.stage})" if fault.stage and len(case.stages) > 1 else ""
        return prefix + _SYMPTOMS[fault.kind].format(f"{subject}{stage} on {where}") + _unproven_cause(inv, fault)
    operators = " and ".join(proven) if len(proven) <= 2 else f"{proven[0]} and {len(proven) - 1} other operators"
    rules = [t.expression for t in select(inv, records.Trigger, backend=fault.backend, stage=fault.stage)]
    # A trigger is found for one reduced operator, and must not be claimed for a second.
    when = f" when {rules[0]}" if len(fault.culprits) == 1 and rules and rules[0] and len(rules[0]) <= 50 else ""
    if len(proven) == 1 and (behaves := fault.culprits[0].behaves):
        return f"{prefix}{operators} on {where} behaves {behaves.replace('`', '')}"
    return prefix + _SYMPTOMS[fault.kind].format(f"{operators} on {where}") + when


def _unproven_cause(inv: Investigation, fault: Finding) -> str:
    """The end of a title. An operator is called a suspect only where the engine may be at fault."""
    if select(inv, records.Origin, backend=fault.backend, stage=fault.stage, party="file"):
        return ": the file is not the model"
    if not fault.culprits:
        return ""
    operator = fault.culprits[0].pattern or fault.culprits[0].op
    return f", at {operator}" if fault.kind == "overflow" else f", suspect {operator}"
