"""Fits the probes that look inside a model to a run of the user's own file.

Our graph of the model is not that file. So a probe works on a file's own nodes where it can, and otherwise on a
fresh export, if that shows the same fault. It then says so.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator

from workbench.backends.protocol import InPages
from workbench.judging.taps.nodes import NodeTaps, node_references_of
from workbench.judging.verdict.party import Trials
from workbench.probes import locate, origin, reduce, workaround
from workbench.probes.base.fault import Diagnosis, Fault, FileDiagnosis, Pending, Probe, ProbeResult, ProbeResults
from workbench.probes.locating.node_search import NodeSearch
from workbench.probes.mending.candidate import Candidate
from workbench.probes.mending.in_float32 import suspects_in_float32
from workbench.probes.mending.off_the_engine import around_nodes
from workbench.probes.scripts.check import CHECKING, check_script
from workbench.probes.scripts.node_script import node_scripts, tolerance_for, with_random_values
from workbench.probes.scripts.page import page_reproducer
from workbench.results.errors import UnavailableError
from workbench.results.records import Culprit, Hypothesis, Mend, Reproducer, Workaround
from workbench.results.words import count


def for_what_runs(probe: Probe, fault: Fault) -> Probe:
    """For a backend that runs a file of the user's."""
    if not probe.needs_graph:
        return probe
    after = probe.after
    if fault.replay.call.fresh_job is not None:
        after = ("export", *after)
    if probe.name == "quantization":  # It works on the model, and runs nothing in the file's place.
        return dataclasses.replace(probe, needs_graph=fault.conditions.stage not in fault.plan.quantized)
    if probe.name in _ON_NODES and node_references_of(fault.replay):
        run = functools.partial(_ON_NODES[probe.name], probe)
        return dataclasses.replace(probe, run=run, after=after, needs_graph=False)
    run = functools.partial(_origin if probe.name == "origin" else _on_a_fresh_export, probe)
    return dataclasses.replace(probe, run=run, after=after)


def _known(fault: Fault) -> FileDiagnosis:
    return fault.diagnosis.file or FileDiagnosis()


def _on_a_fresh_export(probe: Probe, fault: Fault, **options: object) -> ProbeResults:
    stand_in = _known(fault).stand_in
    if stand_in is None:
        why = "It needs an export that shows the same fault and can be cut up, and there is none."
        if fault.replay.call.fresh_job is None:
            why = "It needs the torch model as the case, and the file as the backend's file=."
        yield fault.answer(probe.question, "not tested", why)
        return
    is_theirs = stand_in.target.user_export is not None
    if probe.name == "workaround" and fault.replay.target.user_export and not is_theirs:
        yield fault.answer(probe.question, "not tested", "Your export takes only your own module, as it stands.")
        return
    taps = None if isinstance(fault.diagnosis.taps, NodeTaps) else fault.diagnosis.taps
    other = Fault(stand_in.under(fault.conditions), fault.runs, dataclasses.replace(fault.diagnosis, taps=taps))
    place = "" if is_theirs else "the workbench's export"
    if fault.replay.target.spec.get("file"):
        place = "a fresh export"
    for result in probe.run(other, **options):
        yield _found_in(place, result) if place else result


def _found_in(place: str, result: ProbeResult) -> ProbeResult:
    if isinstance(result, Pending):
        return Pending(result.work, (_found_in(place, each) for each in result.results))
    sentence = f"This was found in {place}, which shows the same fault as your file."
    if isinstance(result, Hypothesis) and result.answer != "not tested":
        return dataclasses.replace(result, evidence=f"In {place} that shows the same fault: {result.evidence}")
    if isinstance(result, Workaround):
        return dataclasses.replace(result, title=f"{result.title}, in a new export")
    if isinstance(result, Mend):
        return dataclasses.replace(result, summary=f"{result.summary} That is in a new export.")
    if isinstance(result, Diagnosis):
        culprits = (dataclasses.replace(each, evidence=f"{each.evidence} {sentence}") for each in result.culprits)
        return dataclasses.replace(result, culprits=tuple(culprits))
    return result


def _locate(probe: Probe, fault: Fault) -> ProbeResults:
    references = node_references_of(fault.replay)
    taps = fault.diagnosis.taps
    known = _known(fault)
    assert references is not None
    search = NodeSearch(fault.replay, references, taps if isinstance(taps, NodeTaps) else None)
    try:
        search.find()
        if search.taps:
            yield fault.table("layers", search.taps.layers)
        if search.suspects:
            yield Diagnosis(culprits=search.culprits())
            search.prove()
            names = tuple(node.name for node in search.suspects if node.name)
            found = dataclasses.replace(known, nodes=search.failing, is_confirmed=search.is_confirmed, suspects=names)
            yield Diagnosis(culprits=search.culprits(), file=found)
        answer = _answer(fault, search)
    except UnavailableError as error:
        answer = fault.answer(
            locate.QUESTION, "not tested", f"The results of the file's nodes could not be read: {error}"
        )
    yield answer
    if known.stand_in is None:
        return
    # Later probes need the fault in the model's own operators too, whose names and lines the file may not hold.
    for result in _on_a_fresh_export(probe, fault):
        if not search.is_proven:
            yield result
        elif isinstance(result, Diagnosis):
            yield dataclasses.replace(result, culprits=tuple(_named(c, result.culprits) for c in search.culprits()))


def _answer(fault: Fault, search: NodeSearch) -> Hypothesis:
    if search.suspects:
        nodes = list(search.suspects)
        names = " and ".join(map(str, nodes)) if len(nodes) <= 2 else f"{count(len(nodes), 'node')}, first {nodes[0]}"
        if search.is_proven:
            return fault.answer(locate.QUESTION, "confirmed", f"Proven in the file itself: {names}.")
        return fault.answer(locate.QUESTION, "undecided", f"Suspected in the file, but not proven: {names}.")
    taps = search.taps
    if taps and (taps.shown or taps.unjudged or not fault.shows_in_output):
        return locate.nothing_found(fault, taps)
    return fault.answer(
        locate.QUESTION, "undecided", f"No search among the file's {len(search.graph.nodes):,} nodes led to one."
    )


def _named(node: Culprit, operators: tuple[Culprit, ...]) -> Culprit:
    """The node under the name of the model's operator that it stands for, if that can be told."""
    proven = [each for each in operators if each.proven and node.engine_op in (each.engine_op or "").split(", ")]
    alike = [each for each in proven if f"{node.module}.".endswith(f"{each.module}.")] if proven[1:] else proven
    if len(alike) != 1:
        return node
    return dataclasses.replace(node, op=alike[0].op, module=alike[0].module, source=alike[0].source)


def _reduce(probe: Probe, fault: Fault, **options: object) -> ProbeResults:
    failing = _known(fault).nodes
    if fault.diagnosis.subgraph:
        yield from _on_a_fresh_export(probe, fault, **options)
        return
    if failing is None:
        yield fault.answer(reduce.QUESTION, "not tested", "No node of the file was found to fail alone.")
        return
    nodes = f"{count(len(failing.nodes), 'node')} of the file ({', '.join(n.op for n in failing.nodes)})"
    what = f"{nodes}, with seeded random values"
    if fault.replay.target.can(InPages):
        drawn = with_random_values(failing, fault.replay)
        record = Reproducer(*fault.place, "", len(failing.nodes), what)
        yield from page_reproducer(fault, reduce.QUESTION, drawn.replay, tolerance_for(drawn), record)
        return
    fault.plan.progress(CHECKING)
    for code in node_scripts(failing):
        if (script := check_script(code, fault.replay)).reproduces:
            break
    if not script.reproduces:
        yield fault.answer(reduce.QUESTION, "undecided", f"With random values, the script {script.outcome}.")
        return
    summary = f"The script runs {what}. It exits 1 on the engine and 0 with --cpu."
    yield fault.answer(reduce.QUESTION, "confirmed", summary)
    yield Reproducer(*fault.place, script.code, len(failing.nodes), summary, prints=script.prints)


def _origin(probe: Probe, fault: Fault) -> ProbeResults:
    """The phases on the way to an engine are those of the workbench's own export."""
    known = _known(fault)
    target = fault.replay.target
    if known.at_fault:
        yield from origin.conclude(fault, Trials(file=known.at_fault))
    elif known.nodes:
        # These nodes were judged by the file's own meaning, so what comes before the engine has no part in it.
        phases = [phase for phase in origin.phases_of(target) if phase.party != "exporter"]
        trials = Trials(fails_alone=True, unconfirmed=not known.is_confirmed)
        if phases:
            yield from origin.find_party(fault, phases, known.nodes.replay, trials)
        else:  # The backend is a reference that stands for its converter, which had no part in this.
            yield from origin.conclude(fault, Trials())
    elif known.ours:
        yield from probe.run(dataclasses.replace(fault, replay=known.ours.under(fault.conditions)))
    elif fault.shows_in_output:
        yield from origin.conclude(fault, Trials())
    else:
        yield fault.answer(origin.QUESTION, "not tested", "There is no fault to trace.")


def _workaround(probe: Probe, fault: Fault) -> ProbeResults:
    """One that needs no new export comes first."""
    is_the_files = fault.diagnosis.blame and fault.diagnosis.blame.party == "file"
    found = list(workaround.around_the_engine(fault, None if is_the_files else _around_nodes))
    if any(isinstance(each, Workaround) for each in found) or (found and _known(fault).stand_in is None):
        yield from found
    elif is_the_files:
        yield fault.answer(workaround.QUESTION, "not tested", "No setting of the engine can mend the export.")
    else:
        yield from _on_a_fresh_export(probe, fault)


def _around_nodes(fault: Fault) -> Iterator[Candidate]:
    yield from suspects_in_float32(fault)
    yield from around_nodes(fault)


_ON_NODES: dict[str, Callable[..., ProbeResults]] = {
    "locate": _locate,
    "reduce": _reduce,
    "origin": _origin,
    "workaround": _workaround,
}
