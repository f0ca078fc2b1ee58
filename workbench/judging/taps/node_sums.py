"""Judges a file's products in half precision, where an experiment tells a narrow accumulator from a fault."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence

import torch

from workbench.execution.clock import OutOfTime
from workbench.execution.reference.plain_paths import file_job
from workbench.formats.arrays import to_array, to_tensor
from workbench.formats.graph import FileGraph, FileNode, Value
from workbench.graph.ir import Graph, Tensors
from workbench.graph.tracing.tap import Observation
from workbench.graph.tracing.trace import trace
from workbench.judging.operators import experiments
from workbench.judging.operators.check import Judgement, judge_operator
from workbench.judging.replay import Replay
from workbench.judging.taps.node_module import NodesAsModule
from workbench.numerics.formats import is_narrow
from workbench.results.errors import UnavailableError


class NodeSums:
    """Each such node is judged as the torch operator that it stands for. One experiment serves all of a kind."""

    def __init__(self, replay: Replay) -> None:
        self.replay = replay
        self.narrow = replay.plan.narrow
        self.out_of_time = False
        self._outcomes: dict[Hashable, experiments.Outcome] = {}

    def judge(self, graph: FileGraph, node: FileNode, given: Mapping[str, Value], outputs: Tensors) -> Judgement | None:
        """None for any other node."""
        is_half = is_narrow(outputs[0].dtype) or isinstance(self.narrow, torch.dtype)
        if not node.is_product or not is_half:
            return None
        varying = {name: to_tensor(given[name]) for name in node.inputs if name in graph.varying}
        constants = {name: given[name] for name in node.inputs if name not in varying}
        try:
            traced, _ = trace(NodesAsModule(graph, [node], list(varying), constants), tuple(varying.values()))
        except NotImplementedError:
            return None
        seen = Observation(traced, tuple(varying.values()), outputs)
        judgement = judge_operator(seen, self.narrow)
        if not experiments.is_open(seen, judgement):
            return judgement
        kind = experiments.signature(seen)
        if kind not in self._outcomes:
            engine = functools.partial(self._run, graph, node, given)
            self._outcomes |= experiments.run_experiments({kind: seen}, self.narrow, engine)
        # A failure on values of ours excuses nothing, and condemns nothing either: the file's own runs do that.
        return experiments.settle(judgement, dataclasses.replace(self._outcomes[kind], failure=None))

    def _run(
        self, graph: FileGraph, node: FileNode, given: Mapping[str, Value], operator: Graph, feeds: Sequence[Tensors]
    ) -> list[Tensors]:
        """An `experiments.Engine` that cuts the node out of the file, and gives it the operands of `operator`."""
        (call,) = operator.nodes
        outputs = []
        try:
            self.replay.plan.progress("running some nodes on inputs that tell a fault from rounding")
            with self.replay.session() as session:
                for feed in feeds:
                    values = {**operator.constants, **dict(zip(operator.inputs, feed, strict=True))}
                    operands = _as_the_node_has_them([values[name] for name in call.inputs], node, given)
                    inputs = tuple(to_tensor(value) for name, value in operands.items() if name in graph.varying)
                    result = session.run(file_job(graph.write_part([node], operands, node.outputs), inputs))
                    if result.failure:
                        raise UnavailableError(result.detail)
                    outputs.append(result.outputs)
        except OutOfTime:  # What the taps found by themselves still stands.
            self.out_of_time = True
            raise UnavailableError("the time budget ran out") from None
        return outputs


def _as_the_node_has_them(
    operands: Sequence[torch.Tensor], node: FileNode, given: Mapping[str, Value]
) -> dict[str, Value]:
    """The operator may read a transposed view of the node's input. Its elements lie in memory in the node's order."""
    if [tensor.numel() for tensor in operands] != [given[name].size for name in node.inputs]:
        raise UnavailableError(f"{node} has other operands than the operator that it stands for")
    return {
        name: to_array(tensor.as_strided([tensor.numel()], [1])).reshape(given[name].shape)
        for name, tensor in zip(node.inputs, operands, strict=True)
    }
