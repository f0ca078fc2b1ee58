"""Judges an ONNX file's products in half precision, where an experiment tells a narrow accumulator from a fault."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping

import torch
from torch import nn

from workbench.cases import onnx_operators
from workbench.cases.onnx_model import attributes_of
from workbench.graph.ir import Tensors
from workbench.graph.onnx_graph import OnnxGraph, OnnxNode, Value, to_tensor
from workbench.graph.tracing.tap import Observation
from workbench.graph.tracing.trace import trace
from workbench.judging.operators import experiments
from workbench.judging.operators.check import Judgement, judge_operator
from workbench.judging.replay import Replay
from workbench.judging.taps.operators import ExperimentRunner
from workbench.numerics.formats import is_narrow

_PRODUCTS = ("MatMul", "Gemm", "Conv")


class NodeSums:
    """Each such node is judged as the torch operator that it stands for. One experiment serves all of a kind."""

    def __init__(self, replay: Replay) -> None:
        self.narrow, self.engine = replay.plan.narrow, ExperimentRunner(replay)
        self._outcomes: dict[Hashable, experiments.Outcome] = {}

    def judge(self, graph: OnnxGraph, node: OnnxNode, given: Mapping[str, Value], outputs: Tensors) -> Judgement | None:
        """None for any other node."""
        is_half = is_narrow(outputs[0].dtype) or isinstance(self.narrow, torch.dtype)
        if node.proto.op_type not in _PRODUCTS or node.proto.domain or not is_half:
            return None
        varying = {name: to_tensor(given[name]) for name in node.inputs if name in graph.varying}
        try:
            traced, _ = trace(_AsModule(node, given, list(varying)), tuple(varying.values()))
        except NotImplementedError:
            return None
        seen = Observation(traced, tuple(varying.values()), outputs)
        judgement = judge_operator(seen, self.narrow)
        if not experiments.is_open(seen, judgement):
            return judgement
        kind = experiments.signature(seen)
        if kind not in self._outcomes:
            self._outcomes |= experiments.run_experiments({kind: seen}, self.narrow, self.engine)
        # The experiment runs our export of the operator. Its failure is not this file's, so it excuses nothing.
        return experiments.settle(judgement, dataclasses.replace(self._outcomes[kind], failure=None))


class _AsModule(nn.Module):
    def __init__(self, node: OnnxNode, given: Mapping[str, Value], varying: list[str]) -> None:
        super().__init__()
        self.node, self.varying = node, varying
        self.held = {name: to_tensor(given[name]) for name in node.inputs if name not in varying}

    def forward(self, *inputs: torch.Tensor) -> tuple[object]:
        values, proto = self.held | dict(zip(self.varying, inputs, strict=True)), self.node.proto
        operands = [values.get(name) for name in proto.input]
        return (onnx_operators.run(*operands, op_type=proto.op_type, attributes=attributes_of(proto)),)
