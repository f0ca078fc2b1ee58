"""Chooses the probes to run on a fault, in an order that puts the most useful answers inside the time budget."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from workbench.execution.clock import OutOfTime
from workbench.investigation.request import PROBES
from workbench.probes import (
    locate,
    origin,
    pattern,
    pin,
    precision,
    races,
    reduce,
    sequence,
    stale_memory,
    switches,
    trigger,
    workaround,
)
from workbench.probes.fault import Fault
from workbench.probes.tools.question import Question
from workbench.results.errors import UnavailableError
from workbench.results.records import Finding, Hypothesis, Record


@dataclasses.dataclass(frozen=True)
class Probe:
    run: Callable[..., Iterator[Record]]
    question: Question  # to answer when it cannot run
    after: tuple[str, ...] = ()
    needs_engine: bool = True
    needs_graph: bool = True


_PROBES = {
    "sequence": Probe(sequence.sequence, sequence.LEAK, needs_graph=False),
    "stale-memory": Probe(stale_memory.stale_memory, stale_memory.QUESTION, needs_graph=False),
    "locate": Probe(locate.locate, locate.QUESTION),
    "pattern": Probe(pattern.pattern, pattern.QUESTION, needs_engine=False, needs_graph=False),
    "precision": Probe(precision.precision, precision.NARROWER, needs_engine=False),
    "origin": Probe(origin.origin, origin.QUESTION, after=("locate",)),
    "workaround": Probe(workaround.workaround, workaround.QUESTION, after=("locate",)),
    "reduce": Probe(reduce.reproduce, reduce.QUESTION, after=("locate",)),
    "trigger": Probe(trigger.trigger, trigger.QUESTION, after=("locate", "reduce")),
    "races": Probe(races.races, races.QUESTION, needs_graph=False),
    "switches": Probe(switches.vendor_switches, switches.QUESTION),
    "pin": Probe(pin.pin, Question("pin", "Does pinning a few operators to the CPU heal the model?")),
}


def plan(fault: Fault, allowed: Sequence[str] | None) -> list[str]:
    if allowed is not None:
        return [name for name in PROBES if name in allowed]
    names = [name for name in PROBES if name != "pin"]  # locating does the pinning that a report needs
    if not fault.prepared.executes:  # saying once or twice that a recording cannot be run is enough
        return ["stale-memory", "locate", "pattern", "precision"]
    if not switches.pattern_for(fault):
        names.remove("switches")
    # A fault that shows on every first call needs no help from the history or from poisoned memory to be located.
    return sorted(names, key=lambda name: name != "locate") if fault.rate == 1 and not fault.before else names


def run_probe(fault: Fault, name: str, findings: dict[str, Finding], **options: Any) -> Iterator[Record]:
    """Also runs what the probe builds on. `findings` holds the stage's so far, by kind; all get the culprits."""
    probe = _PROBES[name]
    for earlier in probe.after:
        if earlier not in fault.done:
            yield from run_probe(fault, earlier, findings)
    fault.done.add(name)
    answered: set[str] = set()
    try:
        for record in _skipped(fault, probe) or probe.run(fault, **options):
            if isinstance(record, Hypothesis):
                answered.add(record.question)
            if isinstance(record, Finding):
                findings[record.kind] = record = dataclasses.replace(record, culprits=fault.culprits)
            yield record
            yield from _with_culprits(fault, findings)
    except (OutOfTime, UnavailableError) as error:
        if name == "reduce" and fault.reduced is None:
            fault.done.discard(name)
        if probe.question.text not in answered:
            why = str(error) or f"The time budget ran out. Go on with wb.probe(investigation, {name!r})."
            yield probe.question.answer(fault.prepared, fault.stage, "not tested", why)
    yield from _with_culprits(fault, findings)


def _skipped(fault: Fault, probe: Probe) -> list[Record]:
    if probe.needs_engine and not fault.prepared.executes:
        why = "A recording cannot be run again. Run the model itself, through runner=PATH for a phone."
    elif (probe.needs_graph and fault.subject.trace is None) or (fault.subject.floors is None and not fault.dies):
        why = "It needs the model itself as the case, to look inside and to compute a reference."
    else:
        if probe.needs_engine:
            fault.prepared.clock.check()
        return []
    return [probe.question.answer(fault.prepared, fault.stage, "not tested", why)]


def _with_culprits(fault: Fault, findings: dict[str, Finding]) -> Iterator[Finding]:
    if fault.culprits and all(finding.note for finding in findings.values()):  # found by a probe of a healthy stage
        summary = f"{fault.culprits[0].op} is wrong given its inputs, though the model's output stays near the floor."
        findings["wrong"] = Finding("wrong", fault.prepared.label, fault.stage, summary)
    for kind, finding in findings.items():
        if not finding.note and finding.culprits != fault.culprits and fault.culprits:
            findings[kind] = dataclasses.replace(finding, culprits=fault.culprits)
            yield findings[kind]


def options_of(name: str) -> list[str]:
    return list(inspect.signature(_PROBES[name].run).parameters)[1:]
