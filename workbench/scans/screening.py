"""A first look at one case's outputs. It can clear a case, but only an investigation of its own can condemn one."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from workbench.graph import ops
from workbench.graph.arithmetic.reference import measure_floors, working_dtype
from workbench.graph.ir import Tensors, replace
from workbench.graph.tracing.tap import Observation
from workbench.graph.whole_graph_taps import as_traced
from workbench.judging.operators.check import judge_operator
from workbench.numerics.assessment import assess
from workbench.numerics.floor import NEAR
from workbench.numerics.formats import TF32, Narrow, dtype_like, is_narrow
from workbench.numerics.layout import as_real, digest, have_same_bits
from workbench.scans.batches import CaseRun
from workbench.scans.cases.case import OperatorCase, Unfit, decomposed
from workbench.scans.cases.fitness import ReferencedCase

_DEEPEST_COMPOSITE = 3  # operators within each other


@dataclass(frozen=True, eq=False)
class Suspicion:
    case: ReferencedCase
    symptom: str  # alike for cases that seem to fail for one reason
    ratio: float = math.inf  # its error as a multiple of the floor
    hashes: frozenset[str] = frozenset()  # of the outputs that raised it


def suspicion_of(case: ReferencedCase, run: CaseRun, narrow: Narrow | None) -> Suspicion | None:
    if run.defect:
        return Suspicion(case, run.defect)
    first, *later = run.calls
    different = [first, *(outputs for outputs in later if not all(map(have_same_bits, outputs, first)))]
    return next(filter(None, (suspicion_of_outputs(case, outputs, narrow) for outputs in different)), None)


def is_within_tf32(case: ReferencedCase, run: CaseRun) -> bool:
    """Whether products with ten bits of mantissa, as a documented setting may choose, would be this far off."""
    if run.defect or not any(ops.holds_products(node.site) for node in case.graph.nodes):
        return False
    floors, _ = measure_floors(case.graph, case.inputs, TF32)
    pairs = (pair for outputs in run.calls for pair in zip(outputs, floors, strict=True))
    return all(assess(output, floor).ratio <= 2 * NEAR for output, floor in pairs)


def suspicion_of_outputs(case: ReferencedCase, outputs: Tensors, narrow: Narrow | None) -> Suspicion | None:
    assessments = [assess(output, floor) for output, floor in zip(outputs, case.floors, strict=True)]
    worst = max(assessments, key=lambda assessment: (assessment.status != "ok", assessment.ratio))
    is_near = worst.status == "ok"
    symptom = "non-finite" if worst.status == "non-finite" else "wrong"
    if any(as_real(output).shape != floor.expected.shape for output, floor in zip(outputs, case.floors, strict=True)):
        return Suspicion(case, "shape")

    # As in an investigation, the check of one operator is the judge, and also looks under a coarse floor.
    graph = case.graph
    could_hide = is_narrow(working_dtype(graph, dtype_like(narrow))) or case.rounding_decides
    if len(graph.nodes) == 1 and graph.outputs == graph.nodes[0].outputs and (could_hide or not is_near):
        results = tuple(map(as_traced, outputs, (graph.layouts[name] for name in graph.outputs)))
        judgement = judge_operator(Observation(graph, case.inputs, results), narrow)
        is_near = judgement.status == "ok" and (is_near or not judgement.unsure)
        symptom = re.sub(r"[-\d.]+", "", judgement.relative) or symptom
    if is_near or (worst.status != "ok" and _is_right_in_another_reading(case, outputs, narrow)):
        return None
    return Suspicion(case, symptom, worst.ratio, frozenset(map(digest, outputs)))


def _is_right_in_another_reading(case: OperatorCase, outputs: Tensors, narrow: Narrow | None) -> bool:
    """Whether the outputs are near the floor of the same call as PyTorch itself may make it."""
    for reading in _other_readings(case, narrow):
        floors, _ = measure_floors(reading.graph, reading.inputs, narrow)
        found = [assess(output, floor) for output, floor in zip(outputs, floors, strict=False)]
        if len(floors) == len(outputs) and all(each.status == "ok" and not each.overflowed for each in found):
            return True
    return False


def _other_readings(case: OperatorCase, narrow: Narrow | None) -> Iterator[OperatorCase]:
    # It may round a number among the arguments to the dtype of its tensors.
    if is_narrow(dtype := working_dtype(case.graph, dtype_like(narrow))):
        nodes = []
        for node in case.graph.nodes:
            args, kwargs = replace((node.args, dict(node.kwargs)), float, lambda x: torch.tensor(x).to(dtype).item())
            nodes.append(dataclasses.replace(node, args=args, kwargs=kwargs))
        if any(
            (new.args, new.kwargs) != (old.args, old.kwargs) for new, old in zip(nodes, case.graph.nodes, strict=True)
        ):
            yield OperatorCase(case.label, dataclasses.replace(case.graph, nodes=tuple(nodes)), case.inputs)

    # It rounds after each step of a composite operator.
    steps = case
    with contextlib.suppress(Unfit, RuntimeError):
        for _ in range(_DEEPEST_COMPOSITE):
            steps = decomposed(steps)
    if len(steps.graph.nodes) > len(case.graph.nodes):
        yield steps
