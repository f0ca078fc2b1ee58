"""Judges a file's products in half precision, where an experiment tells a narrow accumulator from a fault."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping

import torch
from torch import nn

from workbench.formats.arrays import to_tensor
from workbench.formats.graph import FileGraph, FileNode, Value
from workbench.graph.ir import Tensors
from workbench.graph.tracing.tap import Observation
from workbench.graph.tracing.trace import trace
from workbench.judging.operators import experiments
from workbench.judging.operators.check import Judgement, judge_operator
from workbench.judging.replay import Replay
from workbench.judging.taps.operators import ExperimentRunner
from workbench.numerics.formats import is_narrow


class NodeSums:
    """Each such node is judged as the torch operator that it stands for. One experiment serves all of a kind."""

    def __init__(self, replay: Replay) -> None:
        self.narrow = replay.plan.narrow
        self.engine = ExperimentRunner(replay)
        self._outcomes: dict[Hashable, experiments.Outcome] = {}

    def judge(self, graph: FileGraph, node: FileNode, given: Mapping[str, Value], outputs: Tensors) -> Judgement | None:
        """None for any other node."""
        is_half = is_narrow(outputs[0].dtype) or isinstance(self.narrow, torch.dtype)
        if not node.is_product or not is_half:
            return None
        varying = {name: to_tensor(given[name]) for name in node.inputs if name in graph.varying}
        try:
            traced, _ = trace(_AsModule(graph, node, given, list(varying)), tuple(varying.values()))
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
    def __init__(self, graph: FileGraph, node: FileNode, given: Mapping[str, Value], varying: list[str]) -> None:
        super().__init__()
        self.run = graph.as_torch(node)
        self.varying = varying
        self.held = {name: to_tensor(given[name]) for name in node.inputs if name not in varying}

    def forward(self, *inputs: torch.Tensor) -> tuple[object, ...]:
        return self.run(self.held | dict(zip(self.varying, inputs, strict=True)))
