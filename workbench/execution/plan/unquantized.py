"""The float model behind a quantized one, on the same calls."""

from __future__ import annotations

import dataclasses
import functools

from workbench.cases.case import stages_of
from workbench.execution.packing.model import PackedModel
from workbench.execution.plan.call import StageCall
from workbench.execution.plan.run_plan import RunPlan
from workbench.graph import ops
from workbench.graph.ir import Graph, Tensors
from workbench.graph.quantized.partly_rounded import run_in_float32


def is_quantized(plan: RunPlan, stage: str) -> bool:
    """Whether the case's model is, as far as its operators, its weights or the case itself tell."""
    if plan.packed is None or not plan.measured_floor:
        return False
    if plan.packed.case.unquantized is not None:
        return True
    weights = plan.packed.stages[stage].parameters()
    has_calls = any(ops.is_quantization(node.site) for node in plan.of_stage(stage)[0].graph.nodes)
    return has_calls or any(type(weight).__module__.startswith("torchao") for weight in weights)


def own_calls(plan: RunPlan, stage: str) -> list[StageCall]:
    """Those of the user's samples. Of a model that keeps state, only the first, which needs no others before it."""
    assert plan.packed is not None
    calls = plan.of_stage(stage)[: len(plan.packed.samples)]
    return calls[:1] if any(call.step for call in calls) else calls


class Unquantized:
    """Traces and runs it only when asked, and once."""

    def __init__(self, plan: RunPlan, stage: str) -> None:
        self.plan, self.stage, self.calls = plan, stage, own_calls(plan, stage)

    @classmethod
    def of(cls, plan: RunPlan, stage: str) -> Unquantized | None:
        """None if the case does not have it."""
        model = plan.packed.case.unquantized if plan.packed else None
        return cls(plan, stage) if model is not None and stage in stages_of(model) else None

    @functools.cached_property
    def graphs(self) -> list[Graph]:
        quantized = self.plan.packed
        assert quantized is not None and quantized.case.unquantized is not None
        case = dataclasses.replace(quantized.case, model=quantized.case.unquantized, unquantized=None)
        plain = PackedModel(case, quantized.blobs, self.plan.clock, next(iter(quantized.casts), None))
        self.plan.progress("running the float model")
        with plain.on_cpu() as worker:
            return [plain.returning_graph(worker, self.stage, call.sample, call.job.inputs) for call in self.calls]

    @functools.cached_property
    def outputs(self) -> list[Tensors]:
        found = []
        for graph, call in zip(self.graphs, self.calls, strict=True):
            self.plan.clock.check()
            found.append(run_in_float32(graph, call.job.inputs)[: call.returned])  # A file may give fewer.
        return found
