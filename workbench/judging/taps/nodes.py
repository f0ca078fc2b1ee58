"""Taps a file's own nodes, and judges each on the inputs that it really got.

The reference is the format's own evaluator. It also computes the whole file, which tells whether the file is the
model at all.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from workbench.execution.cache import content_key
from workbench.execution.plan.call import StageCall
from workbench.execution.reference.borrowed import floors_of_function
from workbench.execution.reference.sources import Parts
from workbench.execution.sessions.job import CallResult, Job
from workbench.execution.sessions.session import Session
from workbench.formats.arrays import to_array, to_tensor
from workbench.formats.graph import FileGraph, FileNode, Value, Values
from workbench.formats.registry import read_file
from workbench.graph.arithmetic.reference import Floors
from workbench.graph.ir import Site, Tensors
from workbench.graph.quantized.qdq import has_readings
from workbench.judging.operators.check import Judgement
from workbench.judging.replay import Replay, judge_call
from workbench.judging.taps.layers import Row
from workbench.judging.taps.node_following import NodeFollower
from workbench.judging.taps.node_sums import NodeSums
from workbench.judging.taps.operators import Suspect, TapResult
from workbench.judging.verdict.measurements import Following
from workbench.numerics.assessment import assess
from workbench.numerics.floor import NEAR
from workbench.numerics.formats import dtype_like, dtype_name, is_narrow, roundoff
from workbench.numerics.metrics import difference, statistics
from workbench.numerics.patterns import describe_error
from workbench.numerics.scales import ordinary_size
from workbench.results.errors import UnavailableError
from workbench.worker.protocol.forms import FileForm
from workbench.worker.wiring import picked

# A node is wrong above this multiple of its estimated floor. Sound fp32 kernels reach 20 times a measured one.
_LIMIT, _NARROW_LIMIT = 20.0, 4.0
_FEW_ROUNDINGS = 4  # An output whose every element is this close needs no floor.
_MOST_HELD = 8  # suspects whose inputs are kept for a proof
_GARBAGE = 1e15  # No sound activation is this large.


@dataclass(frozen=True)
class NodeTaps(TapResult):
    held: Mapping[Site, Mapping[str, Value]] = field(default_factory=dict)  # the inputs that the first suspects got
    # Whether the file, computed exactly, gives what the reference does. A node with no reference is taken as it came.
    is_the_reference: bool = True
    following: Following | None = None  # if the runs were above the floor


def file_graph_of(replay: Replay) -> FileGraph | None:
    """That of the file which the replay runs, if its nodes can be tapped one by one."""
    if replay.parts is not Parts.FILE:
        return None
    traced = replay.plan.reference.graph_of(replay.call)
    if replay.plan.file_is_the_model or (traced and has_readings(traced)):  # Taps would take integer kernels apart.
        return None
    assert isinstance(replay.call.job.model, FileForm)
    return read_file(Path(replay.call.job.model.path)).graph


def file_inputs(call: StageCall) -> Tensors:
    """In the file's own order."""
    assert isinstance(call.job.model, FileForm)
    return picked(call.job.inputs, call.job.model.wiring.inputs)


def judged_outputs(call: StageCall, graph: FileGraph, values: Values | Mapping[str, Value]) -> CallResult:
    """Those of the file's outputs that the call is judged by."""
    assert isinstance(call.job.model, FileForm)
    outputs = [to_tensor(values[name]) for name in graph.outputs]
    return CallResult(picked(outputs, call.job.model.wiring.outputs))


def file_job(path: Path, inputs: Tensors, like: Job) -> Job:
    return Job(content_key(str(path)), FileForm(str(path)), inputs, like.cpu_seconds, lasting=False)


def limit_for(floors: Floors) -> float:
    return _NARROW_LIMIT if any(is_narrow(floor.dtype) for floor in floors) else _LIMIT


def node_floors(
    graph: FileGraph, nodes: Sequence[FileNode], given: Mapping[str, Value], narrow: torch.dtype | None
) -> Floors:
    """For the last node's outputs. Only what varies is moved by an ulp, since a constant may decide a shape."""
    varying = [name for name in given if name in graph.varying and not isinstance(given[name], list)]
    inputs = tuple(to_tensor(given[name]) for name in varying)

    def run(tensors: Tensors, wide: bool = True) -> Tensors:
        values = {**given, **dict(zip(varying, map(to_array, tensors), strict=True))}
        for node in nodes:
            values.update(zip(node.outputs, graph.compute(node, values, wide=wide), strict=True))
        return tuple(to_tensor(values[name]) for name in nodes[-1].outputs)

    dtypes = [tensor.dtype for tensor in (*inputs, *run(inputs, wide=False)) if tensor.is_floating_point()]
    return floors_of_function(run, inputs, max(filter(None, [*dtypes, narrow]), key=roundoff, default=None))[0]


def read_node_taps(
    replay: Replay, graph: FileGraph, attempts: int | None = None, *, overflows: bool = False
) -> NodeTaps:
    """Tap run after run, until one shows the fault. Raises UnavailableError if the engine does not take that."""
    tapper = _Tapper(replay, graph, overflows)
    runs, status, ratio = 0, None, 0.0
    for result in dataclasses.replace(replay, make_call=tapper.make_call).attempts(attempts):
        if result.failure:
            raise UnavailableError(f"a {result.failure}: {result.detail}")
        runs += 1
        status, ratio = judge_call(result, replay.call.floors, replay.conditions.threshold)
        if status or tapper.suspects:
            break
    return NodeTaps(
        runs=runs,
        shown=status is not None,
        ratio=ratio,
        suspects=tapper.suspects,
        layers=tapper.layers,
        sites=[node.site for node in graph.nodes if node.can_be_tapped],
        unjudged=tapper.unjudged,
        held=tapper.held,
        is_the_reference=tapper.is_the_reference,
        excused=tapper.excused,
        unsure=tapper.unsure,
        out_of_time=tapper.sums.engine.out_of_time,
        following=None if tapper.suspects else tapper.following,
    )


def run_tapped(session: Session, call: StageCall, graph: FileGraph, names: Collection[str]) -> CallResult:
    """The file's own outputs, from a run in which these values are outputs too."""
    outputs = list(dict.fromkeys([*graph.outputs, *names]))
    inputs = file_inputs(call)
    path = graph.write(graph.nodes, dict(zip(graph.inputs, map(to_array, inputs), strict=True)), outputs)
    if (result := session.run(file_job(path, inputs, call.job), keep=True)).failure:
        return result
    own = map(to_array, session.kept_outputs(len(set(graph.outputs))))
    return judged_outputs(call, graph, dict(zip(outputs, own, strict=False)))


class _Tapper:
    def __init__(self, replay: Replay, graph: FileGraph, overflows: bool) -> None:
        self.overflows, self.sums, self.follows = overflows, NodeSums(replay), replay.conditions.status != "ok"
        self.excused: dict[Site, str] = {}
        self.unsure: set[Site] = set()
        self.following: Following | None = None
        self.plan, self.graph, self.narrow = replay.plan, graph, dtype_like(replay.plan.narrow)
        self.suspects: dict[Site, Suspect] = {}
        self.held: dict[Site, Mapping[str, Value]] = {}
        self.unjudged: set[str] = set()
        self.layers: list[Row] = []
        self.is_the_reference = True

    def make_call(self, session: Session, call: StageCall, is_last: bool) -> CallResult:
        graph, inputs = self.graph, file_inputs(call)
        arrays = list(map(to_array, inputs))
        names = [name for node in graph.nodes if node.can_be_tapped for name in node.outputs]
        self.plan.progress("loading the file with every node tapped")
        path = graph.write(graph.nodes, dict(zip(graph.inputs, arrays, strict=True)), names)
        result = session.run(file_job(path, inputs, call.job), keep=True)
        if result.failure or not is_last:
            return result
        real, exact = Values(graph, arrays), Values(graph, arrays)
        follower = NodeFollower(graph, arrays, self.narrow) if self.follows else None
        self._walk(real, exact, follower, session.kept_outputs(len(names)))
        if follower:
            theirs, ours = (judged_outputs(call, graph, values).outputs for values in (real, follower.values))
            self.following = follower.result(theirs, ours, call.floors or ())
        self.is_the_reference = judge_call(judged_outputs(call, graph, exact), call.floors, NEAR)[0] is None
        return judged_outputs(call, graph, real)

    def _walk(self, real: Values, exact: Values, follower: NodeFollower | None, taps: Iterator[torch.Tensor]) -> None:
        graph, self.layers = self.graph, []
        for done, node in enumerate(graph.nodes):
            self.plan.progress("checking each node", done, len(graph.nodes))
            given = real.inputs_of(node)
            if not node.can_be_tapped:
                results = graph.compute(node, given, wide=False)
                if follower:
                    follower.advance(node, given, results, is_excused=False)
                real.advance(node, results)
                exact.advance(node, graph.compute(node, exact.inputs_of(node)))
                continue
            outputs = tuple(next(taps) for _ in node.outputs)
            arrays = list(map(to_array, outputs))
            try:
                judgement, ideal = self._judge(node, given, outputs), graph.compute(node, exact.inputs_of(node))
            except UnavailableError:
                judgement, ideal = Judgement("unjudged", math.nan), arrays
                self.unjudged.add(node.op)
            if is_suspect := judgement.status not in ("ok", "unjudged", "inherited"):
                self.suspects.setdefault(node.site, Suspect(node.site, None, judgement, _why(judgement)))
                if len(self.held) < _MOST_HELD:
                    self.held.setdefault(node.site, given)
            self.layers.append(self._row(node, outputs[0], to_tensor(ideal[0]), judgement, is_suspect))
            if judgement.excuse:
                self.excused[node.site] = judgement.excuse
            if judgement.unsure and not is_suspect:
                self.unsure.add(node.site)
            if follower:
                follower.advance(node, given, arrays, is_excused=bool(judgement.excuse or judgement.unsure))
            real.advance(node, arrays)
            exact.advance(node, ideal)

    def _judge(self, node: FileNode, given: Mapping[str, Value], outputs: Tensors) -> Judgement:
        exact = tuple(map(to_tensor, self.graph.compute(node, given)))
        if [tensor.shape for tensor in exact] != [tensor.shape for tensor in outputs]:
            return Judgement("wrong", pattern="its output has the wrong shape")
        error = max(difference(got, want).error for got, want in zip(outputs, exact, strict=True))
        if all(_is_close(got, want, self.narrow) for got, want in zip(outputs, exact, strict=True)):
            return Judgement("ok", 1.0 if error else 0.0, error)
        varying = [to_tensor(given[name]) for name in given if name in self.graph.varying]
        if self.suspects and not all((tensor.double() < _GARBAGE).all() for tensor in varying):
            return Judgement("inherited", math.nan)  # An engine owes nothing to inputs like these.
        if self.overflows and not all(tensor.isfinite().all() for tensor in varying):
            return Judgement("inherited", math.nan)
        if in_half_precision := self.sums.judge(self.graph, node, given, outputs):
            return in_half_precision
        floors = node_floors(self.graph, [node], given, self.narrow)
        judged = [(assess(output, floor), output, floor) for output, floor in zip(outputs, floors, strict=True)]
        worst, output, floor = max(judged, key=lambda each: each[0].ratio)
        if worst.ratio <= limit_for(floors):
            return Judgement("ok", worst.ratio, error)
        status = "wrong" if worst.status == "elevated" else worst.status
        return Judgement(status, worst.ratio, error, pattern=describe_error(output, floor) or "")

    def _row(self, node: FileNode, output: torch.Tensor, ideal: torch.Tensor, judged: Judgement, suspect: bool) -> Row:
        figures = statistics(output)
        return {
            "index": len(self.layers),
            "op": node.site.op,
            "module": node.site.module,
            "source": str(node).removeprefix("the "),
            "shape": str(list(output.shape)),
            "dtype": dtype_name(output.dtype),
            **{key: getattr(figures, key) for key in ("min", "max", "mean", "std", "absmax", "nan_count")},
            "own_error": judged.error,
            "own_ratio": judged.ratio,
            "error": difference(output, ideal).error if output.shape == ideal.shape else math.nan,
            "floor": math.nan,
            "suspect": suspect,
            "tensor": "",
            "expected": "",
        }


def _is_close(output: torch.Tensor, exact: torch.Tensor, narrow: torch.dtype | None) -> bool:
    if not output.is_floating_point():
        return torch.equal(output, exact.to(output.dtype))
    share = _FEW_ROUNDINGS * max(roundoff(output.dtype), roundoff(narrow or output.dtype))
    slack = share * ordinary_size(exact)
    return torch.allclose(output.double(), exact.double(), rtol=share, atol=slack, equal_nan=True)


def _why(judgement: Judgement) -> str:
    if judgement.status == "non-finite":
        return "Given the inputs that it really got, it gives NaN or infinity where the exact result is finite"
    amount = f"off by {judgement.error:.2g} of its RMS" if math.isfinite(judgement.error) else "wrong"
    return f"Given the inputs that it really got, its output is {amount}"
