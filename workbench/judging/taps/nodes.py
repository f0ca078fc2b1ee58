"""Taps a file's own nodes, and judges each on the inputs that it really got.

`NodeReferences` say what a node should give. They also compute the whole file, which tells whether the file is the
model at all.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from workbench.execution.plan.call import StageCall
from workbench.execution.reference.nodes import NodeReferences, Reference, limit_for
from workbench.execution.reference.plain_paths import file_job
from workbench.execution.reference.sources import Parts
from workbench.execution.sessions.job import CallResult
from workbench.execution.sessions.session import Session
from workbench.formats.arrays import is_float, to_array, to_tensor
from workbench.formats.graph import FileGraph, FileNode, Value, Values
from workbench.formats.registry import read_file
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
from workbench.numerics.formats import dtype_name, is_narrow
from workbench.numerics.metrics import difference, statistics
from workbench.numerics.patterns import describe_error
from workbench.results.errors import UnavailableError
from workbench.worker.protocol.forms import FileForm
from workbench.worker.wiring import picked_tensors

_MOST_HELD = 8  # suspects whose inputs are kept for a proof
_NARROW_ACCUMULATOR = 30  # times the floor. Only an experiment could tell such an error of a product from a fault.
_NEARLY_BEYOND = 65000  # fp16 ends at 65,504.
_GARBAGE = 1e15  # No sound activation is this large.


@dataclass(frozen=True)
class NodeTaps(TapResult):
    held: Mapping[Site, Mapping[str, Value]] = field(default_factory=dict)  # the inputs that the first suspects got
    # Whether the file, computed exactly, gives what the reference does. A node with no reference is taken as it came.
    is_the_reference: bool = True
    following: Following | None = None  # if the runs were above the floor


def node_references_of(replay: Replay) -> NodeReferences | None:
    """Those of the file which the replay runs, if its nodes can be tapped one by one."""
    if replay.parts is not Parts.FILE:
        return None
    traced = replay.plan.reference.graph_of(replay.call)
    if replay.plan.file_is_the_model or (traced and has_readings(traced)):  # Taps would take integer kernels apart.
        return None
    assert isinstance(replay.call.job.model, FileForm)
    file = read_file(Path(replay.call.job.model.path))
    return replay.plan.node_references(file, patient=replay.call.fresh_job is not None) if file.graph else None


def file_inputs(call: StageCall) -> Tensors:
    """In the file's own order."""
    assert isinstance(call.job.model, FileForm)
    return picked_tensors(call.job.inputs, call.job.model.wiring.inputs)


def judged_outputs(call: StageCall, graph: FileGraph, values: Values | Mapping[str, Value]) -> CallResult:
    """Those of the file's outputs that the call is judged by."""
    assert isinstance(call.job.model, FileForm)
    outputs = [to_tensor(values[name]) for name in graph.outputs]
    return CallResult(picked_tensors(outputs, call.job.model.wiring.outputs))


def read_node_taps(
    replay: Replay, references: NodeReferences, attempts: int | None = None, *, overflows: bool = False
) -> NodeTaps:
    """Tap run after run, until one shows the fault. Raises UnavailableError if the engine does not take that."""
    tapper = _NodeTapper(replay, references, overflows)
    graph = references.graph
    runs = 0
    status = None
    ratio = 0.0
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
        # The user's model is a second reference, if the file gives its outputs when it is computed by the first.
        unconfirmed=() if replay.call.fresh_job and tapper.is_the_reference else tapper.unconfirmed,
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
    if (result := session.run(file_job(path, inputs, call.job.cpu_seconds), keep=True)).failure:
        return result
    own = map(to_array, session.kept_outputs(len(set(graph.outputs))))
    return judged_outputs(call, graph, dict(zip(outputs, own, strict=False)))


class _NodeTapper:
    def __init__(self, replay: Replay, references: NodeReferences, overflows: bool) -> None:
        self.overflows = overflows
        self.sums = NodeSums(replay)
        self.follows = replay.conditions.status != "ok"
        self.excused: dict[Site, str] = {}
        self.unsure: set[Site] = set()
        self.following: Following | None = None
        self.plan = replay.plan
        self.graph = references.graph
        self.narrow = references.narrow
        self.references = references
        self.unconfirmed: set[Site] = set()
        self.suspects: dict[Site, Suspect] = {}
        self.held: dict[Site, Mapping[str, Value]] = {}
        self.unjudged: set[str] = set()
        self.layers: list[Row] = []
        self.is_the_reference = True

    def make_call(self, session: Session, call: StageCall, is_last: bool) -> CallResult:
        graph = self.graph
        inputs = file_inputs(call)
        arrays = list(map(to_array, inputs))
        names = [name for node in graph.nodes if node.can_be_tapped for name in node.outputs]
        self.plan.progress("loading the file with every node tapped")
        path = graph.write(graph.nodes, dict(zip(graph.inputs, arrays, strict=True)), names)
        result = session.run(file_job(path, inputs, call.job.cpu_seconds), keep=True)
        if result.failure or not is_last:
            return result
        real, exact = Values(graph, arrays), Values(graph, arrays)
        follower = NodeFollower(self.references, arrays) if self.follows else None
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
                results = self.references.compute(node, given, wide=False)
                if follower:
                    follower.advance(node, given, results, is_excused=False)
                real.advance(node, results)
                exact.advance(node, self.references.compute(node, exact.inputs_of(node)))
                continue
            outputs = tuple(next(taps) for _ in node.outputs)
            arrays = list(map(to_array, outputs))
            try:
                judgement = self._judge(node, given, outputs)
                ideal = self.references.compute(node, exact.inputs_of(node))
            except UnavailableError:
                judgement = Judgement("unjudged", math.nan)
                ideal = arrays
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
        """Raises UnavailableError if the node has no reference."""
        judgements: dict[Reference, Judgement] = {}

        def is_right(reference: Reference, expected: Tensors) -> bool:
            judgements[reference] = self._against(reference, expected, node, given, outputs)
            return judgements[reference].status in ("ok", "inherited")

        vote = self.references.vote(node, given, is_right)
        if not vote.is_right and not vote.confirmed_by:
            self.unconfirmed.add(node.site)
        return judgements[vote.reference]

    def _against(
        self, reference: Reference, exact: Tensors, node: FileNode, given: Mapping[str, Value], outputs: Tensors
    ) -> Judgement:
        if [tensor.shape for tensor in exact] != [tensor.shape for tensor in outputs]:
            return Judgement("wrong", pattern="its output has the wrong shape")
        outputs = tuple(map(self._within_range, outputs, exact))
        error = max(difference(got, want).error for got, want in zip(outputs, exact, strict=True))
        if self.references.are_close(outputs, exact):
            return Judgement("ok", 1.0 if error else 0.0, error)
        if self._owes_nothing_to(given):
            return Judgement("inherited", math.nan)
        if in_half_precision := self.sums.judge(self.graph, node, given, outputs):
            return in_half_precision
        floors = self.references.floors([node], given, reference)
        judged = [(assess(output, floor), output, floor) for output, floor in zip(outputs, floors, strict=True)]
        worst, output, floor = max(judged, key=lambda each: each[0].ratio)
        if worst.ratio <= limit_for(floors):
            return Judgement("ok", worst.ratio, error)
        if node.is_product and is_narrow(floor.dtype) and worst.ratio <= _NARROW_ACCUMULATOR:
            return Judgement("ok", worst.ratio, error, unsure=True)
        status = "wrong" if worst.status == "elevated" else worst.status
        return Judgement(status, worst.ratio, error, pattern=describe_error(output, floor) or "")

    def _within_range(self, output: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
        """A result that is too large for fp16 may become infinite or saturate. It is taken to be right then."""
        if not output.is_floating_point() or torch.float16 not in (output.dtype, self.narrow):
            return output
        is_beyond = (exact.abs() >= _NEARLY_BEYOND) & (output.double() * exact.sign() >= _NEARLY_BEYOND)
        if not is_beyond.any():
            return output
        self.overflows = True
        return torch.where(is_beyond, exact.double(), output.double())

    def _owes_nothing_to(self, given: Mapping[str, Value]) -> bool:
        """Whether these inputs are spoiled already, by an earlier node or by the model's own overflow."""
        varying = [to_tensor(value) for name, value in given.items() if name in self.graph.varying and is_float(value)]
        if self.suspects and not all((tensor.double() < _GARBAGE).all() for tensor in varying):
            return True
        if not self.overflows:
            return False
        floats = [to_tensor(value) for value in given.values() if is_float(value)]
        largest = torch.finfo(torch.float16).max if self.narrow == torch.float16 else math.inf
        return not all((tensor.abs() < largest).all() for tensor in floats)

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


def _why(judgement: Judgement) -> str:
    if judgement.status == "non-finite":
        return "Given the inputs that it really got, it gives NaN or infinity where the exact result is finite"
    amount = f"off by {judgement.error:.2g} of its RMS" if math.isfinite(judgement.error) else "wrong"
    return f"Given the inputs that it really got, its output is {amount}"
