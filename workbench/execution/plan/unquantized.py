"""The float model behind a quantized one, on the same calls."""

from __future__ import annotations

import dataclasses
import functools

from workbench.cases.case import stages_of
from workbench.execution.packing.model import PackedModel
from workbench.execution.plan.call import StageCall
from workbench.execution.plan.prepared import PreparedCase
from workbench.graph import ops
from workbench.graph.ir import Graph, Tensors
from workbench.graph.quantized.partly_rounded import run_in_float32


def is_quantized(prepared: PreparedCase, stage: str) -> bool:
    """Whether the case's model is, as far as its operators, its weights or the case itself tell."""
    if prepared.packed is None or not prepared.measured_floor:
        return False
    if prepared.packed.case.unquantized is not None:
        return True
    weights = prepared.packed.stages[stage].parameters()
    has_calls = any(ops.is_quantization(node.site) for node in prepared.of_stage(stage)[0].graph.nodes)
    return has_calls or any(type(weight).__module__.startswith("torchao") for weight in weights)


def own_calls(prepared: PreparedCase, stage: str) -> list[StageCall]:
    """Those of the user's samples. Of a model that keeps state, only the first, which needs no others before it."""
    assert prepared.packed is not None
    calls = prepared.of_stage(stage)[: len(prepared.packed.samples)]
    return calls[:1] if any(call.step for call in calls) else calls


class Unquantized:
    """Traces and runs it only when asked, and once."""

    def __init__(self, prepared: PreparedCase, stage: str) -> None:
        self.prepared, self.stage, self.calls = prepared, stage, own_calls(prepared, stage)

    @classmethod
    def of(cls, prepared: PreparedCase, stage: str) -> Unquantized | None:
        """None if the case does not have it."""
        model = prepared.packed.case.unquantized if prepared.packed else None
        return cls(prepared, stage) if model is not None and stage in stages_of(model) else None

    @functools.cached_property
    def graphs(self) -> list[Graph]:
        quantized = self.prepared.packed
        assert quantized is not None and quantized.case.unquantized is not None
        case = dataclasses.replace(quantized.case, model=quantized.case.unquantized, unquantized=None)
        plain = PackedModel(case, quantized.blobs, self.prepared.clock, next(iter(quantized.casts), None))
        self.prepared.progress("running the float model")
        with plain.on_cpu() as worker:
            return [plain.returning_graph(worker, self.stage, call.sample, call.job.inputs) for call in self.calls]

    @functools.cached_property
    def outputs(self) -> list[Tensors]:
        found = []
        for graph, call in zip(self.graphs, self.calls, strict=True):
            self.prepared.clock.check()
            found.append(run_in_float32(graph, call.job.inputs)[: call.returned])  # A file may give fewer.
        return found
