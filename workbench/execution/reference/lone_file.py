"""The reference of a file that has no model: the file computed exactly or, failing that, its plainest CPU path."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence

import torch

from workbench.execution.plan.call import StageCall
from workbench.execution.plan.setup import Setup
from workbench.execution.reference.estimated import floors_of_function
from workbench.execution.reference.nodes import Budget, PlainNodes
from workbench.execution.reference.plain_paths import PlainRunner, file_job, plain_runners
from workbench.execution.reference.stretches import borders, follow
from workbench.formats.arrays import FLOATS, to_array, to_tensor, with_floats_as
from workbench.formats.graph import FileNode, Values
from workbench.formats.protocol import ModelFile
from workbench.graph.arithmetic.reference import Floors
from workbench.graph.ir import Tensors
from workbench.numerics.assessment import assess
from workbench.numerics.floor import NEAR, Floor, signed_error
from workbench.numerics.formats import dtype_like, is_inexact, is_narrow, parse_dtype, roundoff
from workbench.results.errors import UnavailableError

EXACT = "the file computed exactly"
# The evaluators' cost for all samples together, which is a second or two. With no other reference it may be more.
_BUDGET, _BUDGET_WITH_NO_PLAIN_PATH = 1 << 27, 1 << 31


class LoneReference:
    """Gives the floors of sample after sample, for our own copy of a file. Each floor's `how` names its reference."""

    def __init__(self, file: ModelFile, setup: Setup) -> None:
        self.file, self.setup = file, setup
        self.references = setup.node_references(file, patient=False) if file.graph else None
        if self.references:
            runners = [path.runner for path in self.references.paths]
        else:
            runners = plain_runners(file, setup.target)
        self.plain = _first_that_loads(runners, file)
        # The backend cannot be its own reference, but it still shows which inputs are valid, and confirms `EXACT`.
        self.stands_alone = self.plain is not None and not self.plain.is_the_backend
        self.disputed: dict[FileNode, str] = {}  # where the plain path and an evaluator differ, with that one's title
        self._budget = Budget(_BUDGET if self.stands_alone else _BUDGET_WITH_NO_PLAIN_PATH)
        self._last_cost: float = 0
        self._unchecked: set[str] | None = None  # operators that it borrows from the backend, and no evaluator has
        declared = [parse_dtype(port.dtype) for port in (*file.inputs, *file.outputs) if port.dtype in FLOATS]
        self._dtype = max(filter(None, [*declared, dtype_like(setup.narrow)]), key=roundoff, default=torch.float32)

    @property
    def dispute(self) -> str:
        """Why runs that agree with the plain path would not clear the backend. Empty if they would."""
        if not self.disputed or self.plain is None or self.references is None:
            return ""
        node, evaluator = next(iter(self.disputed.items()))
        if not self.plain.shares_kernels and node.op not in self.references.borrowed:
            return ""
        theirs = self.plain.title if self.plain.shares_kernels else "the engine"
        return (
            f"One suspect is left: {node}. There, {evaluator} gives another result than {theirs}, and no "
            "third reference can tell which is right."
        )

    def left_out(self, calls: Sequence[StageCall]) -> list[str]:
        """Sentences on what it cannot show of these calls."""
        is_exact = any(floor.how == EXACT for call in calls for floor in call.floors or ())
        if self._unchecked and not is_exact:
            return [
                f"A fault in {', '.join(sorted(self._unchecked))}, for which the reference has no kernel of its own."
            ]
        if is_exact or self.plain is None or not self.plain.shares_kernels:
            return []
        why = "nothing else computes this file"
        if self.references and self.references.graph.evaluators:
            why = "the file could not be computed exactly in good time"
        return [f"A fault that {self.plain.title} have too, since {why}."]

    def floors(self, inputs: Tensors, *, is_further: bool = False) -> Floors:
        """Raises UnavailableError, with a clause that says why, if there is no reference for these inputs."""
        self.setup.progress("computing the reference")
        try:
            floors, outputs = self._on_the_plain_path(inputs)
        except UnavailableError:
            # Only the plain path can show that a size which we chose is valid, since evaluators check little.
            if (is_further and self.plain) or self._exact_within_budget(inputs) is None:
                raise
            return self._by_evaluators(inputs)

        if self._unchecked is None:
            self._unchecked = self._judge_what_it_borrows(inputs)
        exact = self._exact_within_budget(inputs)
        if exact is not None and not _are_near(exact, floors):
            if self._differ_by_jumps_alone(inputs):
                return tuple(dataclasses.replace(floor, how=EXACT) for floor in floors)
            is_wrong = self._judge_the_plain_path(inputs)
            if is_wrong and not self.disputed:
                return self._by_evaluators(inputs)
            exact = None if self.disputed else self._exact(inputs)
        if exact is not None and [each.shape for each in exact] == [each.shape for each in outputs]:
            return tuple(map(_around, exact, floors))
        if not self.stands_alone:
            raise UnavailableError("the backend is itself the plainest way to run it")
        return floors

    def _on_the_plain_path(self, inputs: Tensors) -> tuple[Floors, Tensors]:
        """In fp32, so that a file in half precision is not held against another rounding of itself."""
        plain, path = self.plain, self.file.path
        if plain is None:
            raise UnavailableError("no plain CPU path runs it here")
        wide = self.references.wide_graph if self.references else None
        is_widened = wide is not self.file.graph

        def widened(tensors: Tensors) -> Tensors:
            return tuple(each.float() if is_widened and is_narrow(each.dtype) else each for each in tensors)

        if wide and is_widened:
            path = wide.write(
                wide.nodes, dict(zip(wide.inputs, map(to_array, widened(inputs)), strict=True)), wide.outputs
            )
        try:
            floors, outputs = floors_of_function(lambda each: plain.run(path, widened(each)), inputs, self._dtype)
        except UnavailableError as error:
            raise UnavailableError(f"{plain.title} did not run it ({str(error).rstrip('. ')})") from None
        return tuple(dataclasses.replace(floor, how=plain.title) for floor in floors), outputs

    def _by_evaluators(self, inputs: Tensors) -> Floors:
        floors, _ = floors_of_function(self._exact, inputs, self._dtype)
        return tuple(dataclasses.replace(floor, how=EXACT) for floor in floors)

    def _exact_within_budget(self, inputs: Tensors) -> Tensors | None:
        references = self.references
        if references is None or self.disputed or self.file.random_operator:
            return None
        weights = sum(torch.Size(shape).numel() for shape in references.graph.weights.values())
        before = self._budget.left
        if max(weights, self._last_cost) > before:
            return None
        try:
            return self._exact(inputs, self._budget)
        except UnavailableError:
            self._budget.left = -1  # The next sample would end in the same way.
            return None
        finally:
            self._last_cost = before - self._budget.left

    def _exact(self, inputs: Tensors, budget: Budget | None = None) -> Tensors:
        """By the evaluators alone. Raises UnavailableError."""
        assert self.references
        graph = self.references.graph
        budget = budget or Budget(math.inf)
        values = Values(graph, [with_floats_as(to_array(tensor), "float64") for tensor in inputs])
        for done, node in enumerate(graph.nodes):
            self.setup.progress("computing the file exactly", done, len(graph.nodes))
            values.advance(node, self.references.compute_in_float32(node, values.inputs_of(node), budget))
        return tuple(to_tensor(values[name]) for name in graph.outputs)

    def _differ_by_jumps_alone(self, inputs: Tensors) -> bool:
        """Whether the plain path gives what the evaluators do, once those take its side of each jump."""
        references = self.references
        assert references and self.plain
        if not self.file.jumps:
            return False
        graph, arrays = references.graph, list(map(to_array, inputs))
        names = list(dict.fromkeys([*graph.outputs, *borders(self.file)]))
        try:
            tapped = graph.write(graph.nodes, dict(zip(graph.inputs, arrays, strict=True)), names)
            seen = dict(zip(names, map(to_array, self.plain.run(tapped, inputs)), strict=True))
            return not follow(references, arrays, seen, self.setup.clock.check).strays
        except UnavailableError:
            return False

    def _judge_what_it_borrows(self, inputs: Tensors) -> set[str]:
        """A plain path may leave operators to the backend's own kernels. Returns those that no evaluator can check."""
        plain, references, path = self.plain, self.references, self.file.path
        if plain is None or plain.shares_kernels or (references and references.wide_graph is not references.graph):
            return set()
        if plain.target.spec.name != self.setup.target.spec.name:
            return set()
        placement = plain.load(path).inspect(file_job(path, inputs)).placement
        borrowed = set(placement[1]) if placement else set()
        if not borrowed or references is None:
            return borrowed
        references.borrowed = borrowed
        graph, unchecked = references.graph, set[str]()
        nodes = [node for node in graph.nodes if node.op in borrowed]
        seen = dict(zip(graph.inputs, map(to_array, inputs), strict=True))
        used = dict.fromkeys(name for node in nodes for name in (*node.inputs, *node.outputs))
        names = [name for name in used if name not in seen and name not in graph.weights]
        try:
            seen.update(
                zip(names, map(to_array, plain.run(graph.write(graph.nodes, seen, names), inputs)), strict=True)
            )
        except UnavailableError:
            return borrowed
        for node in nodes:
            given = {name: seen[name] if name in seen else graph.weight(name) for name in node.inputs}
            results = tuple(to_tensor(seen[name]) for name in node.outputs)
            try:
                is_right = functools.partial(references.agrees, node, given, results)
                if not (vote := references.vote(node, given, is_right, graph.evaluators)).is_right:
                    self.disputed[node] = vote.reference.title
            except UnavailableError:
                unchecked.add(node.op)
        return unchecked

    def _judge_the_plain_path(self, inputs: Tensors) -> bool:
        """Whether two evaluators find one of its nodes wrong. Where only one does, that node is `disputed`."""
        references, is_wrong = self.references, False
        assert references and self.plain
        plain = PlainNodes(self.plain, references)
        values = Values(references.graph, list(map(to_array, inputs)))
        for done, node in enumerate(references.graph.nodes):
            self.setup.progress("checking the reference node by node", done, len(references.graph.nodes))
            given = values.inputs_of(node)
            try:
                results = plain.compute(node, given, wide=False)
                is_right = functools.partial(references.agrees, node, given, tuple(map(to_tensor, results)))
                vote = references.vote(node, given, is_right, references.graph.evaluators)
            except UnavailableError:  # It cannot be cut out.
                values.advance(node, references.compute(node, given, wide=False))
                continue
            values.advance(node, results)
            if vote.confirmed_by:
                is_wrong = True
            elif not vote.is_right:
                self.disputed[node] = vote.reference.title
        return is_wrong


def _first_that_loads(runners: Sequence[PlainRunner], file: ModelFile) -> PlainRunner | None:
    """The plainest kernels may lack an operator."""
    if runners[1:]:
        for runner in runners:
            with contextlib.suppress(UnavailableError):
                runner.load(file.path)
                return runner
    return runners[0] if runners else None


def _are_near(exact: Tensors, floors: Floors) -> bool:
    return all(assess(output, floor).ratio <= NEAR for output, floor in zip(exact, floors, strict=True))


def _around(exact: torch.Tensor, plain: Floor) -> Floor:
    """The plain path is sound, so its own distance from the exact output is a measure of the floor."""
    if exact.is_complex():
        return plain
    error = signed_error(plain.expected, exact).abs().nan_to_num(0.0, 0.0, 0.0)
    worst = max(plain.worst, error.max().item() if error.numel() else 0.0)
    expected = exact.double() if is_inexact(exact.dtype) else exact
    return Floor(expected, torch.maximum(plain.spread, error), worst, plain.dtype, how=EXACT)
