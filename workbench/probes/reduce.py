"""Produces repro.py, and runs it both ways in fresh processes before calling it a reproducer."""

from __future__ import annotations

import functools
import io
import math
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from workbench.backends.protocol import Compiler, InPages
from workbench.graph import cut
from workbench.graph.programs.source import variable_names
from workbench.graph.serialization import graph_to_json
from workbench.graph.tracing.tap import Observation
from workbench.judging.operators import integer_kernels
from workbench.judging.operators.check import clearest_contrast, is_judged_by_size
from workbench.judging.replay import Replay, judge_call
from workbench.numerics.floor import error_of
from workbench.numerics.formats import is_inexact
from workbench.numerics.layout import digest
from workbench.probes.base.fault import Diagnosis, Fault, Pending, Probe, ProbeResults, Question
from workbench.probes.locating.subgraph import FailingSubgraph, replay_of
from workbench.probes.scripts.check import CHECKING, CheckedScript, check_script
from workbench.probes.scripts.page import page_reproducer
from workbench.probes.scripts.reproducer import (
    DATA_FILE,
    OutputCheck,
    QuantizationStepsCheck,
    RelativeRmsCheck,
    WorstElementCheck,
    write_script,
)
from workbench.probes.scripts.shrinking import Synthetic, shrink
from workbench.results.records import Reproducer
from workbench.results.report_files import write_report_file
from workbench.results.words import count

QUESTION = Question("reduce", "Does it reproduce in a few lines, without the model's weights or inputs?")
_WORST_OF_NOISE = 4  # The worst of many elements is off by about this many times the RMS error.
# The script's tolerance, as multiples of what rounding explains: the most, and the one for an error with no size.
_LOOSEST_TOLERANCE = 30
_TOLERANCE_IF_NOT_FINITE = 10
_ANY_FINITE_ERROR = 1e30  # the tolerance of a script whose fault is no wrong value


def reduce(fault: Fault, *, real_values: bool = False) -> ProbeResults:
    """`real_values` allows saving the operator's real inputs and weights, for a fault that needs them."""
    # There is one file for real values, which the first culprit gets.
    return fault.for_each_culprit(lambda own: _reduce(own, real_values and not own.culprit))


def _reduce(fault: Fault, real_values: bool) -> ProbeResults:
    subgraph = fault.diagnosis.subgraph
    if subgraph is None:
        yield fault.answer(QUESTION, "not tested", "No small part of the model was found to fail alone.")
        return
    case = None
    for reduced in shrink(fault.replay, subgraph):
        case = reduced.smallest
        yield Diagnosis(reduced=reduced)
    if fault.replay.target.can(InPages):
        yield from _as_a_page(fault, subgraph, case)
        return
    if case is None and not real_values:
        evidence = (
            "No random tensors that were tried brought it out. The real ones may be private, so they are saved "
            "only when asked: wb.probe(investigation, 'reduce', real_values=True)."
        )
        yield fault.answer(QUESTION, "ruled out", evidence)
        return

    subgraph = case.in_place_of(subgraph) if case else subgraph
    small = replay_of(subgraph, fault.replay)
    checking = _check_scripts(small, subgraph, case)
    results = _conclude(fault, small, subgraph, case, checking)
    yield from results if checking.done() else [Pending(checking, results)]


def _conclude(
    fault: Fault, small: Replay, subgraph: FailingSubgraph, case: Synthetic | None, checking: Future[CheckedScript]
) -> ProbeResults:
    if not checking.done():
        fault.plan.progress("waiting for the reproducer")
    script = checking.result()
    if not script.reproduces:
        yield fault.answer(QUESTION, "undecided", f"The script {script.outcome}.")
        return
    operators, what = _described(subgraph, "seeded random values" if case else f"the real values, in {DATA_FILE}")
    summary = f"The script runs {what}. It exits 1 on the engine and 0 with --cpu."
    if case is None:
        _save_real_values(subgraph, fault.plan.store.folder)
    yield fault.answer(QUESTION, "confirmed" if case else "ruled out", summary)
    # A program is code, which a folder must not hold in any form that we would run.
    saved = _saved(fault, subgraph) if case and not subgraph.program else None
    prints = script.prints if case else ""  # It would show real values.
    yield Reproducer(*fault.place, script.code, operators, summary, saved, small.conditions, fault.culprit, prints)


def _as_a_page(fault: Fault, subgraph: FailingSubgraph, case: Synthetic | None) -> ProbeResults:
    if case is None:
        evidence = "No random tensors that were tried brought it out, and a page never holds the real ones."
        yield fault.answer(QUESTION, "ruled out", evidence)
        return
    subgraph = case.in_place_of(subgraph)
    small = replay_of(subgraph, fault.replay)
    operators, what = _described(subgraph, "seeded random values")
    saved = None if subgraph.program else _saved(fault, subgraph)
    record = Reproducer(*fault.place, "", operators, what, saved, small.conditions, fault.culprit)
    yield from page_reproducer(fault, QUESTION, small, _tolerance(small), record)


def _described(subgraph: FailingSubgraph, values: str) -> tuple[int, str]:
    """How many operators it has, and the start of its summary."""
    operators = len(subgraph.program.operations if subgraph.program else cut.observable_nodes(subgraph.graph))
    shapes = ", ".join(str(subgraph.graph.layouts[name]) for name in subgraph.graph.inputs)
    given = f" on {shapes}, with {values}" if shapes else ", with no inputs"
    return operators, f"{count(operators, 'operator')}{given}"


def _check_scripts(small: Replay, subgraph: FailingSubgraph, case: Synthetic | None) -> Future[CheckedScript]:
    """A script spends most of its time in imports, so on the CPU it runs beside the probes that follow."""
    check = _subtle_check(small) or WorstElementCheck(min(_tolerance(small), _ANY_FINITE_ERROR))
    add_files = None if case else functools.partial(_save_real_values, subgraph)
    # A public function may take other arguments than its operator. If so, the script calls torch.ops instead.
    usual, plain = (write_script(small, subgraph, case, check, plain=plain) for plain in (False, True))

    def work() -> CheckedScript:
        script = check_script(usual, small, add_files)
        return check_script(plain, small, add_files) if script.is_broken else script

    small.plan.progress(CHECKING)
    # Two processes on one device could disturb each other, and so could any load a fault that comes and goes.
    can_share = small.target.can(Compiler) and small.target.spec.info.device == "cpu" and small.conditions.rate == 1
    can_share = can_share and not small.target.user_export  # That may write each file to the same path.
    threads = ThreadPoolExecutor(1)
    checking = threads.submit(work)
    threads.shutdown(wait=not can_share)
    return checking


def _subtle_check(small: Replay) -> OutputCheck | None:
    """For a fault that no single element gives away. None for any other."""
    if not small.subtle:
        return None
    for result in small.attempts():
        if not result.failure and small.judge(result)[0]:
            seen = Observation(small.call.graph, small.call.job.inputs, result.outputs)
            if integer_kernels.is_kernel(seen.graph):
                errors = result.outputs[0] - cut.run_exactly(seen.graph, seen.inputs)[0]
                return QuantizationStepsCheck.for_errors(integer_kernels.spacing_of(seen), errors)
            index, contrast = clearest_contrast(seen, small.plan.narrow)
            return RelativeRmsCheck(index, contrast, by_size=is_judged_by_size(seen.graph, index))
    return None


def _tolerance(small: Replay) -> float:
    """Midway, by ratio, between what rounding explains and what the engine did."""
    floors = small.call.floors or ()
    if small.dies:
        return math.inf
    allowed = max((max(f.worst, _WORST_OF_NOISE * f.noise) for f in floors if is_inexact(f.dtype)), default=0.0)
    for result in small.attempts():
        if judge_call(result, floors, small.conditions.threshold)[0] and len(result.outputs) == len(floors):
            errors = [
                error_of(output, floor).abs().nan_to_num(math.inf).max().item()
                for output, floor in zip(result.outputs, floors, strict=True)
                if output.shape == floor.expected.shape and output.numel()
            ]
            if 0 < (observed := max(errors, default=0.0)) < math.inf:
                return min(math.sqrt(allowed * observed), _LOOSEST_TOLERANCE * allowed)
            return _TOLERANCE_IF_NOT_FINITE * allowed
    return _WORST_OF_NOISE * allowed


def _save_real_values(subgraph: FailingSubgraph, folder: Path) -> None:
    names = variable_names(subgraph.graph)
    weights = {names[name]: tensor.clone() for name, tensor in subgraph.graph.constants.items()}
    file = io.BytesIO()
    torch.save({**weights, "inputs": subgraph.inputs, "earlier": list(subgraph.earlier)}, file)
    write_report_file(folder, DATA_FILE, file.getvalue())


def _saved(fault: Fault, subgraph: FailingSubgraph) -> dict[str, object]:
    def put(tensor: torch.Tensor) -> str:
        fault.plan.store.put(name := digest(tensor), tensor)
        return name

    calls = [[put(tensor) for tensor in inputs] for inputs in (*subgraph.earlier, subgraph.inputs)]
    form = graph_to_json(subgraph.graph, put)
    return {**form, "nodes": [{**node, "source": ["", 0]} for node in form["nodes"]], "calls": calls}


PROBE = Probe(
    reduce,
    QUESTION,
    "Reduce to a script",
    "Shrinks the fault to a few lines, without your weights or inputs.",
    after=("locate",),
)
