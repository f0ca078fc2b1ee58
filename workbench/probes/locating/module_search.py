"""Locates a fault and finds its party, where only a model's modules can be held against its twin's.

Our graph is the twin's, and not the model's. So the model is located by its modules, and never cut up.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from workbench.execution.plan.call import StageCall
from workbench.graph.arithmetic.reference import measure_floors
from workbench.graph.ir import Site, name_sites
from workbench.graph.programs.source import source_line
from workbench.judging.replay import Replay, judge_call
from workbench.judging.taps.twin import DifferingCall, TwinTaps, read_twin_taps
from workbench.judging.verdict.party import Blame
from workbench.numerics.layout import Layout
from workbench.probes.base.experiment import experiment
from workbench.probes.base.fault import Diagnosis, Fault, ProbeResults, Question
from workbench.results.errors import UnavailableError
from workbench.results.records import Culprit
from workbench.results.words import count

_ALONE = "If the twin itself is faulty on this backend, investigating it gives a reproducer."
_MOST_CULPRITS = 16


def locate_module(question: Question, fault: Fault) -> ProbeResults:
    taps = fault.diagnosis.taps if isinstance(fault.diagnosis.taps, TwinTaps) else read_twin_taps(fault.replay)
    if not taps.suspects:
        died = f" It died in {taps.died_in}, or in a kernel that torch does not see after it." if taps.died_in else ""
        evidence = f"None of {count(taps.compared, 'call')} of its modules parts from the twin's on equal inputs."
        yield fault.answer(question, "undecided", died.strip() or evidence)
        return
    yield Diagnosis(taps=taps, culprits=_culprits(taps, proven=False))
    evidence = f"The first to part from the twin on equal inputs is {next(iter(taps.suspects))}."
    if (
        taps.suspects.keys() == taps.partings.keys()
        and fault.shows_in_output
        and _can_swap(fault.replay, taps.partings)
    ):
        fault.plan.progress("running the model with the twin's modules in their place")
        trial = experiment(fault.replay, _with_the_twins(fault.replay, {site.module for site in taps.partings}))
        evidence += f" With the twin's module in the place of {name_sites(taps.partings)}, the model is {trial}."
        if trial.healed:
            yield Diagnosis(culprits=_culprits(taps, proven=True))
    yield fault.answer(question, "confirmed", evidence)


def _culprits(taps: TwinTaps, *, proven: bool) -> tuple[Culprit, ...]:
    found: dict[tuple[str, str], Culprit] = {}
    for site, suspect in taps.suspects.items():
        parting = taps.partings.get(site)
        seen = parting.seen if parting else suspect.seen
        source = ("", 0)
        inputs: tuple[str, ...] = ()
        if seen:
            inputs = tuple(str(Layout.of(tensor)) for tensor in seen.inputs)
            source = parting.call.source if parting else seen.node.source
        culprit = Culprit(
            site.op,
            site.module,
            proven=proven,
            source=source_line(source),
            inputs=inputs,
            evidence=f"{'; '.join(filter(None, [suspect.why, suspect.judgement.pattern]))}.",
        )
        found.setdefault((site.op, site.module), culprit)
    return tuple(found.values())[:_MOST_CULPRITS]


def _can_swap(replay: Replay, sites: Collection[Site]) -> bool:
    """The twin travels as a pickle, which another Python cannot take. And the whole model has no place to be put in."""
    return not replay.target.spec.get("python") and all(site.module for site in sites)


def _with_the_twins(replay: Replay, paths: Collection[str]) -> Replay:
    def swapped(call: StageCall) -> StageCall:
        job = call.job.with_form(twin=replay.plan.model.twin, from_twin=tuple(sorted(paths)))
        return call.with_job(dataclasses.replace(job, key=f"{call.job.key}-twin", lasting=False))

    return replay.with_each_call(swapped)


def origin_of_module(question: Question, fault: Fault) -> ProbeResults:
    taps = fault.diagnosis.taps
    if not isinstance(taps, TwinTaps) or not taps.suspects:
        yield fault.answer(question, "not tested", "No module was found to part from the twin's.")
        return
    site = next(iter(taps.suspects))
    blame = _blame(fault, taps.partings[site]) if site in taps.partings else None
    blame = blame or Blame("unknown", f"{site} is wrong on this backend, but has not been run alone. {_ALONE}")
    yield fault.answer(question, "undecided" if blame.party == "unknown" else "confirmed", blame.evidence)
    yield blame.origin(*fault.place)


def _blame(fault: Fault, parting: DifferingCall) -> Blame:
    """The control is the twin's module, on the same backend and the same inputs."""
    seen, replay = parting.seen, fault.replay
    module = f"module {parting.call.path}" if parting.call.path else "forward"
    floors, _ = measure_floors(seen.graph, seen.inputs, fault.plan.narrow, lenient=True)
    try:
        with replay.session() as session:
            result = session.run(replay.job_for(seen.graph, seen.inputs))
    except UnavailableError as error:
        return Blame("unknown", f"The twin's {module} could not be run on this backend: {error}")
    if judge_call(result, floors, max(floor.far for floor in floors))[0]:
        return Blame("unknown", f"The twin's {module} is wrong on this backend too. {_ALONE}")
    evidence = f"On the same backend and the same inputs, the twin's {module} is right."
    if parting.differences:
        return Blame(
            "model", f"{evidence} The two differ in {parting.differences[0]}.", "the model's weights or settings"
        )
    return Blame("model", evidence, f"{parting.call.forward}, or a kernel that it calls")
