"""What can be told from a stage's outputs alone, without looking at its operators."""

from __future__ import annotations

import math

from workbench.graph import cut, ops
from workbench.graph.reference import measure_floors, working_dtype
from workbench.numerics.assessment import assess
from workbench.numerics.floor import Floor
from workbench.numerics.formats import is_narrow
from workbench.probes.fault import Fault

_ILL_CONDITIONED = 0.1  # with a floor of this share of the signal, even an output of zeros is only ten floors off
_GROSS = 0.05


def is_gross(fault: Fault) -> bool:
    """Too far off for a flipped quantization step, a narrow accumulator or TF32."""
    subject = fault.subject
    gross = any(run.error > _GROSS and 50 < run.floor_ratio < math.inf for run in fault.suspicious)
    if not gross or not subject.trace or not fault.prepared.measured_floor:
        return gross
    graph = subject.graph
    return not any(
        (ops.steps(n, graph) or ops.chooses(n, graph)) and not ops.is_quantization(n.site) for n in graph.nodes
    )


def is_spread_thin(fault: Fault) -> bool:
    """A small error, with no element that stands out from it."""
    return all(
        run.floor_ratio < 50 and run.error < _GROSS and run.worst_error < 0.25 * run.absmax for run in fault.suspicious
    )


def against_a_wider_floor(fault: Fault) -> float:
    """The worst suspicious output, against trials noisy enough to cross every step that is within reach."""
    if not ops.has_steps(fault.subject.graph):
        return math.inf
    worst = 0.0
    for subject in fault.prepared.of_stage(fault.stage):
        runs = {run.hash: run for run in fault.suspicious if run.sample == subject.sample}
        if not runs or not subject.floors:
            continue
        graph, inputs, narrow = subject.graph, subject.job.inputs, fault.prepared.narrow
        check, gain = fault.prepared.clock.control.check, 1.5 if is_narrow(working_dtype(graph, narrow)) else 8.0
        wider = [measure_floors(graph, inputs, narrow, least_trials=6, lenient=gain > 2, gain=gain, check=check)[0]]
        if finer := cut.with_exact_activations(graph):
            wider.append(measure_floors(finer, inputs, narrow, check=check)[0])
        for name, run in runs.items():
            if (output := fault.prepared.fetch(name)) is None or run.output not in subject.names:
                return math.inf
            index = list(subject.names).index(run.output)
            worst = max(worst, min(assess(output, floors[index]).ratio for floors in wider))
    return worst


def tells_little(floor: Floor) -> bool:
    undecided = floor.spread.isinf().sum() > floor.spread.numel() / 2
    return bool(undecided) or (floor.relative > _ILL_CONDITIONED and bool(floor.spread.any()))
