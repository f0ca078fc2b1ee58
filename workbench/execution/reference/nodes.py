"""What a file's nodes should give. No one reference is trusted: a node is wrong only if two of them agree on that.

The references are the format's evaluators, which compute in float64 in this process, and its plain CPU paths.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from workbench.execution.reference.estimated import as_if_in_8_bits, floors_of_function
from workbench.execution.reference.plain_paths import PlainRunner, file_job, plain_runners
from workbench.execution.sessions.target import Target
from workbench.formats.arrays import is_float, to_array, to_tensor, with_floats_as
from workbench.formats.graph import Computer, Evaluator, FileGraph, FileNode, NotComputable, Value
from workbench.formats.protocol import ModelFile
from workbench.graph.arithmetic.reference import Floors
from workbench.graph.ir import Tensors
from workbench.numerics.assessment import assess
from workbench.numerics.formats import is_narrow, roundoff
from workbench.numerics.scales import ordinary_size
from workbench.results.errors import UnavailableError

# A node is wrong above this multiple of its estimated floor. Sound fp32 kernels reach 20 times a measured one.
_LIMIT, _NARROW_LIMIT = 20.0, 4.0
_FEW_ROUNDINGS = 4  # An output whose every element is this close needs no floor.
_OPERANDS_OF_A_QUANTIZER = 3  # the values, a scale and a zero point
# Rounding tips at most this share of a tensor, or these few of its elements, to the next level.
_MOST_TIPPED, _FEW_ELEMENTS = 0.25, 2
_QUICK = 1 << 25  # An evaluator's cost for one node, up to which it is asked before a plain path. That is about 1 s.


class PlainNodes:
    """Cuts a node out of the file, and runs it on a plain path."""

    def __init__(self, runner: PlainRunner, references: NodeReferences) -> None:
        self.runner = runner
        self.title = runner.title
        self._references = references

    def compute(self, node: FileNode, given: Mapping[str, Value], *, wide: bool = True) -> list[Value]:
        graph, part = self._references.graph, node
        values = {name: given[name] for name in node.inputs}
        if wide:
            graph, part = self._references.in_float32(node)
            values = {name: self._references.as_the_file_widens(value) for name, value in values.items()}
        try:
            inputs = tuple(to_tensor(value) for name, value in values.items() if name in graph.varying)
            if any(isinstance(value, list) for value in values.values()):
                raise UnavailableError("a file cannot hold a sequence")
            return [
                to_array(output) for output in self.runner.run(graph.write_part([part], values, part.outputs), inputs)
            ]
        except UnavailableError as error:
            raise NotComputable(self.title, node, error) from None


Reference = Evaluator | PlainNodes


@dataclass(frozen=True)
class Vote:
    """What the references make of the results that a node gave."""

    reference: Reference  # the one to go by
    expected: Tensors  # what that one gives
    is_right: bool = True
    confirmed_by: Reference | None = None  # a second one, which finds it wrong in the same way


@dataclass
class Budget:
    """What evaluators may still spend, in the unit of their `cost`."""

    left: float

    def allows(self, cost: float) -> bool:
        return math.isfinite(cost) and cost <= self.left


class NodeReferences:
    """Those of one file, which must be our own copy, for one backend.

    Args:
        narrow: What the backend computes in, if that is less than the file's tensors say.
        patient: Ask the evaluators first, however slow. They alone can show that the file is not its model.
    """

    def __init__(self, file: ModelFile, backend: Target, narrow: torch.dtype | None, *, patient: bool) -> None:
        assert file.graph is not None
        self.file = file
        self.graph = file.graph
        self.narrow = narrow
        self._backend, self._patient = backend, patient
        self.borrowed: Collection[str] = ()  # operators that even the plainest path leaves to the backend's kernels
        self._outvoted: dict[FileNode, set[Reference]] = defaultdict(set)

    @functools.cached_property
    def paths(self) -> list[PlainNodes]:
        """With the backend itself, if it is one of them."""
        return [PlainNodes(runner, self) for runner in plain_runners(self.file, self._backend)]

    @functools.cached_property
    def wide_graph(self) -> FileGraph:
        return self.graph.in_float32()

    def in_float32(self, node: FileNode) -> tuple[FileGraph, FileNode]:
        return self.wide_graph, self._wide_nodes[node]

    def as_the_file_widens(self, value: Value) -> Value:
        """An evaluator's results are in float64, which an engine takes only where the file itself has that."""
        has_float64 = any(port.dtype == "float64" for port in (*self.file.inputs, *self.file.outputs))
        if is_float(value) and value.dtype.name == "float64" and has_float64:
            return value
        return with_floats_as(value, "float32")

    def trusts(self, reference: Reference, nodes: Sequence[FileNode]) -> bool:
        """False once others have outvoted it on one of these nodes."""
        return not any(reference in self._outvoted[node] for node in nodes)

    def trusted(self, node: FileNode, given: Mapping[str, Value]) -> Iterator[Reference]:
        """In the order in which to ask them. A plain path is started only when it is reached."""
        evaluators = [each for each in self.graph.evaluators if each not in self._outvoted[node]]
        slow = [each for each in evaluators if not self._patient and each.cost(node, given) > _QUICK]
        yield from (each for each in evaluators if each not in slow)
        yield from (path for path in self.paths if path not in self._outvoted[node] and not path.runner.is_the_backend)
        yield from slow

    def compute(self, node: FileNode, given: Mapping[str, Value], *, wide: bool = True) -> list[Value]:
        """By the first trusted reference that can, or for a delegate by the backend. Raises NotComputable."""
        if self.is_delegate(node):
            return self._as_it_comes(node, given)
        failure = NotComputable("the workbench", node, NotImplementedError())
        for reference in self.trusted(node, given):
            try:
                return reference.compute(node, given, wide=wide and not self.graph.is_constant(node))
            except NotComputable as error:
                failure = error
        raise failure

    def is_delegate(self, node: FileNode) -> bool:
        return node.op in self.file.delegates

    def on_the_backend(self, path: Path, inputs: Tensors) -> Tensors:
        """Raises UnavailableError if it gives no outputs."""
        with self._backend.session() as session:
            result = session.run(file_job(path, inputs))
        if result.failure:
            raise UnavailableError(result.detail)
        return result.outputs

    def _as_it_comes(self, node: FileNode, given: Mapping[str, Value]) -> list[Value]:
        # A file with a delegate has nodes only if it computes in fp32.
        values = {name: with_floats_as(given[name], "float32") for name in node.inputs}
        inputs = tuple(to_tensor(value) for name, value in values.items() if name in self.graph.varying)
        try:
            return list(map(to_array, self.on_the_backend(self.graph.write_part([node], values, node.outputs), inputs)))
        except UnavailableError as error:
            raise NotComputable("the backend", node, error) from None

    def compute_in_float32(
        self, node: FileNode, given: Mapping[str, Value], budget: Budget | None = None
    ) -> list[Value]:
        """Like `compute`, in the file with no half precision. With a `budget`, only evaluators that fit it do."""
        graph, wide = self.in_float32(node)
        references: Iterable[Reference] = self.trusted(node, given)
        if budget:
            references = (each for each in self.graph.evaluators if each not in self._outvoted[node])
        for reference in references:
            with contextlib.suppress(NotComputable):
                if isinstance(reference, PlainNodes):
                    return reference.compute(node, given)
                evaluator = graph.evaluators[self.graph.evaluators.index(reference)]
                cost = evaluator.cost(wide, given)
                if budget is None or budget.allows(cost):
                    results = evaluator.compute(wide, given, wide=not graph.is_constant(wide))
                    if budget:
                        budget.left -= cost
                    return results
        raise UnavailableError(f"there is no reference for {node}")

    def vote(
        self,
        node: FileNode,
        given: Mapping[str, Value],
        is_right: Callable[[Reference, Tensors], bool],
        voters: Sequence[Reference] | None = None,
    ) -> Vote:
        """Asks the references in turn, until one sides with the node or two agree against it.

        Args:
            is_right: Whether the node's results are right, by a reference and what that gives.
            voters: By default, all that are trusted.

        Raises:
            UnavailableError: No reference can compute the node.
        """
        against: list[tuple[Reference, Tensors]] = []
        disputed_by = None
        for reference in voters or self.trusted(node, given):
            try:
                expected = tuple(map(to_tensor, reference.compute(node, given)))
            except UnavailableError:
                continue
            if not is_right(reference, expected):
                for earlier, theirs in against:
                    if self.agrees(node, given, expected, earlier, theirs):
                        self._outvoted[node].update(other for other, _ in against if other is not earlier)
                        self._outvoted[node].update(filter(None, [disputed_by]))
                        return Vote(earlier, theirs, is_right=False, confirmed_by=reference)
                against.append((reference, expected))
            elif not against or self._has_kernels_of_its_own(reference, node):
                self._outvoted[node].update(other for other, _ in against)
                return Vote(reference, expected)
            else:  # It has the backend's own kernels, so its word for the node settles nothing.
                disputed_by = reference
        if not against:
            raise UnavailableError(f"there is no reference for {node}")
        return Vote(*against[0], is_right=False)

    def agrees(
        self, node: FileNode, given: Mapping[str, Value], outputs: Tensors, reference: Computer, expected: Tensors
    ) -> bool:
        """Whether these outputs are, to within rounding, what the reference has given as `expected`."""
        if [tensor.shape for tensor in outputs] != [tensor.shape for tensor in expected]:
            return False
        outputs = self.less_what_is_open(node, given, outputs, expected)
        if self.are_close(node, outputs, expected):
            return True
        floors = self.floors([node], given, reference)
        return all(assess(*pair).ratio <= limit_for(floors) for pair in zip(outputs, floors, strict=True))

    def less_what_is_open(
        self, node: FileNode, given: Mapping[str, Value], outputs: Tensors, expected: Tensors
    ) -> Tensors:
        """These outputs, with the expected value wherever a sound engine can give theirs though no floor covers it."""
        # An engine may hand the node a wider value than its tap shows, where that has left the range of fp16.
        halves = [x for name, x in given.items() if name in self.graph.varying and is_float(x) and x.dtype == "float16"]
        may_have_got_more = any((x == 0).any() or np.isinf(x).any() for x in halves)
        settled = []
        for output, exact in zip(outputs, expected, strict=True):
            is_open = torch.zeros((), dtype=torch.bool)
            if may_have_got_more and output.is_floating_point():
                is_open = is_open | (output.isfinite() & ~exact.isfinite())
            if node.cancels_ones and output.is_floating_point():
                most = _FEW_ROUNDINGS * min(roundoff(output.dtype), roundoff(torch.float32))
                is_open = is_open | ((output.double() - exact.double()).abs() <= most)
            settled.append(torch.where(is_open, exact.to(output.dtype), output) if is_open.any() else output)
        return tuple(settled)

    def are_close(self, node: FileNode, outputs: Tensors, expected: Tensors) -> bool:
        """Whether they are so near that no floor is needed."""
        outputs, expected = self.in_one_order(node, outputs), self.in_one_order(node, expected)
        # Integer kernels scale their sums in many ways. A plain quantizer can only differ where a value is near a tie.
        is_plain_quantizer = len(node.inputs) <= _OPERANDS_OF_A_QUANTIZER and not self.narrow
        for output, exact in zip(outputs, expected, strict=True):
            if node.gives_levels and not output.is_floating_point():
                if not is_within_a_level(output, exact, mostly_equal=is_plain_quantizer):
                    return False
            elif not _is_close(output, exact, self.narrow):
                return False
        return True

    def in_one_order(self, node: FileNode, results: Tensors) -> Tensors:
        if not node.jumps:
            return results
        return tuple(map(to_tensor, self.graph.in_one_order(node, list(map(to_array, results)))))

    def floors(self, nodes: Sequence[FileNode], given: Mapping[str, Value], by: Computer | None = None) -> Floors:
        """For the last node's outputs. Only what varies is moved by an ulp, since a constant may decide a shape."""
        settings = {name for node in nodes if node.reads_settings for name in node.inputs[1:]}
        varying = [name for name in given if name in self.graph.varying and name not in settings]
        varying = [name for name in varying if not isinstance(given[name], list)]
        inputs = tuple(to_tensor(given[name]) for name in varying)

        random = torch.Generator().manual_seed(0)

        def run(tensors: Tensors, wide: bool = True) -> Tensors:
            values = {**given, **dict(zip(varying, map(to_array, tensors), strict=True))}
            for node in nodes:
                operands = values
                if node.may_quantize_operand and tensors is not inputs:  # It is a trial.
                    operands = values | {node.inputs[0]: in_8_bits(values[node.inputs[0]], random)}
                values.update(zip(node.outputs, (by or self).compute(node, operands, wide=wide), strict=True))
            return tuple(to_tensor(values[name]) for name in nodes[-1].outputs)

        dtypes = [tensor.dtype for tensor in (*inputs, *run(inputs, wide=False)) if tensor.is_floating_point()]
        least_precise = max(filter(None, [*dtypes, self.narrow]), key=roundoff, default=None)
        floors, _ = floors_of_function(run, inputs, least_precise, are_taps=not any(node.jumps for node in nodes))
        if any(node.may_quantize_operand for node in nodes):
            return tuple(dataclasses.replace(floor, quantized=True) for floor in floors)
        return floors

    def _has_kernels_of_its_own(self, reference: Reference, node: FileNode) -> bool:
        return not (isinstance(reference, PlainNodes) and (reference.runner.shares_kernels or node.op in self.borrowed))

    @functools.cached_property
    def _wide_nodes(self) -> dict[FileNode, FileNode]:
        return dict(zip(self.graph.nodes, self.wide_graph.nodes, strict=True))


def limit_for(floors: Floors) -> float:
    return _NARROW_LIMIT if any(is_narrow(floor.dtype) or floor.quantized for floor in floors) else _LIMIT


def in_8_bits(value: Value, random: torch.Generator) -> Value:
    if not is_float(value) or not value.ndim or not value.size:
        return value
    return to_array(as_if_in_8_bits(to_tensor(value), random))


def is_within_a_level(output: torch.Tensor, exact: torch.Tensor, *, mostly_equal: bool) -> bool:
    off = (output.long() - exact.long()).abs()
    if mostly_equal and off.count_nonzero() > max(_FEW_ELEMENTS, _MOST_TIPPED * off.numel()):
        return False
    return bool((off <= 1).all())


def _is_close(output: torch.Tensor, exact: torch.Tensor, narrow: torch.dtype | None) -> bool:
    if not output.is_floating_point():
        return torch.equal(output, exact.to(output.dtype))
    dtypes = [dtype for dtype in (output.dtype, exact.dtype, narrow) if dtype and dtype.is_floating_point]
    share = _FEW_ROUNDINGS * max(map(roundoff, dtypes))
    slack = share * ordinary_size(exact)
    return torch.allclose(output.double(), exact.double(), rtol=share, atol=slack, equal_nan=True)
