"""A quantized stage, and the float model behind it on the same calls."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from workbench.backends.protocol import Quantizer
from workbench.cases.calibration import calibration_warnings
from workbench.cases.case import stages_of
from workbench.execution.packing.model import PackedModel
from workbench.execution.plan.call import StageCall, are_steps, by_stage
from workbench.execution.plan.setup import Setup
from workbench.execution.planning.quantizing import quantizer_for
from workbench.graph import ops
from workbench.graph.flat import named_tensors
from workbench.graph.ir import Graph, Tensors
from workbench.graph.quantized.partly_rounded import run_in_float32
from workbench.graph.quantized.qdq import has_readings


class Unquantized:
    """One stage of the float model. It is traced and run only when asked, and once."""

    def __init__(self, quantized: PackedModel, calls: Sequence[StageCall], setup: Setup) -> None:
        self.quantized = quantized
        self.calls = calls
        self.setup = setup

    @functools.cached_property
    def graphs(self) -> list[Graph]:
        plain = self.quantized.with_case(self.quantized.float_case())
        self.setup.progress("running the float model")
        with plain.on_cpu() as worker:
            return [plain.returning_graph(worker, call.stage, call.sample, call.job.inputs) for call in self.calls]

    @functools.cached_property
    def outputs(self) -> list[Tensors]:
        found = []
        for graph, call in zip(self.graphs, self.calls, strict=True):
            self.setup.clock.check()
            found.append(run_in_float32(graph, call.job.inputs)[: call.returned])  # A file may give fewer.
        return found


@dataclass(frozen=True, eq=False)
class Quantized:
    """What it takes to measure the loss of one quantized stage.

    Attributes:
        calls: Those of the user's samples. Of a model that keeps state, only the first, which needs none before it.
        plain: The float model on those calls, if the case has it.
        quantizer: The one that the SPEC names, unless that is the user's own function.
        warnings: Sentences on the samples, if `quantize=` has calibrated ranges on them.
    """

    calls: Sequence[StageCall]
    plain: Unquantized | None
    quantizer: Quantizer | None
    warnings: tuple[str, ...]


def quantized_stages(packed: PackedModel, calls: Sequence[StageCall], setup: Setup) -> dict[str, Quantized]:
    """Those that are, as far as their operators, their weights or the case itself tell. The calls have their graphs."""
    float_model, spec = packed.case.unquantized, setup.target.spec
    float_stages = {} if float_model is None else stages_of(float_model)
    found = {}
    for stage, own in by_stage(calls).items():
        if not float_stages and not _shows_quantization(packed, own[0]):
            continue
        own = own[:1] if are_steps(own) else own[: len(packed.samples)]
        plain = Unquantized(packed, own, setup) if stage in float_stages else None
        warnings: list[str] = []
        if stage == calls[0].stage and spec.get("quantize") and any(has_readings(call.graph) for call in calls):
            warnings = calibration_warnings([[tensor for _, tensor in named_tensors(each)] for each in packed.samples])
        found[stage] = Quantized(own, plain, quantizer_for(spec, setup.target.backend), tuple(warnings))
    return found


def _shows_quantization(packed: PackedModel, call: StageCall) -> bool:
    if any(ops.is_quantization(node.site) for node in call.graph.nodes):
        return True
    return any(type(weight).__module__.startswith("torchao") for weight in packed.stages[call.stage].parameters())
