"""Cuts down the model's own program, for a fault that no part of our graph shows.

Our graph takes one branch of each condition, copies a tensor before writing to it, and fixes every size. A fault of
control flow, aliasing, memory planning or symbolic sizes can be lost that way. The program keeps all of those.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from workbench.execution.plan.call import StageCall
from workbench.execution.planning.programs import capture_program
from workbench.graph.ir import Graph, Tensors, name_sites
from workbench.graph.programs.program import Statement
from workbench.graph.programs.source import source_line
from workbench.judging.replay import Replay
from workbench.numerics.layout import Layout
from workbench.probes.base.experiment import experiment
from workbench.probes.locating.isolation import name_pattern
from workbench.probes.locating.search import minimal_subset
from workbench.probes.locating.subgraph import FailingSubgraph, replay_of
from workbench.results.errors import InputError, UnavailableError
from workbench.results.records import Culprit

_WHY = {
    "control flow": "It is control flow",
    "writes in place": "It writes in place",
    "takes a size": "It takes a size that changes between calls",
    "": "It is needed for the fault",
}


@dataclass(frozen=True)
class ProgramSearch:
    evidence: str
    culprits: tuple[Culprit, ...] = ()
    subgraph: FailingSubgraph | None = None


def search_own_program(replay: Replay) -> ProgramSearch:
    """The fewest operations of the program that still fail, with every other operation's result given as an input."""
    if replay.call.job.state:
        return ProgramSearch("Its own program cannot be searched, since this engine is handed its state.")
    try:
        parts = _Parts(replay)
    except UnavailableError as error:
        return ProgramSearch(f"{error} So its own program could not be searched.")
    operations = parts.program.operations
    if not parts.fails(operations):
        return ProgramSearch("Its captured program does not show the fault either.")
    needed = minimal_subset(operations, parts.fails)
    if not parts.fails(needed):
        return ProgramSearch("Its own program shows the fault, but no small part of it does so reliably.")

    guilty = [operation for operation in needed if operation.beyond_graph] or needed
    healed = parts.heals_without(guilty)
    subgraph = parts.subgraph(needed)
    names = name_sites([operation.site for operation in needed if operation.site])
    outcome = "is right" if healed else "is still wrong"
    pattern = _pattern(needed)
    culprits = []
    for operation in guilty:
        assert operation.site
        others = name_sites([other.site for other in needed if other.site and other is not operation])
        pinned = "it is" if len(guilty) == 1 else "it and the other culprits are"
        evidence = (
            f"{_WHY[operation.beyond_graph]}. It fails {f'with {others}' if others else 'alone'}, away from the model. "
            f"The model's program {outcome} when {pinned} computed on the CPU."
        )
        if pattern and len(needed) > 1:
            evidence = (
                "These operators are wrong only together. They fail away from the model, "
                f"and the model's program {outcome} when they are computed on the CPU."
            )
        inputs = tuple(str(Layout.of(parts.tensors[-1][name])) for name in operation.uses if name in parts.tensors[-1])
        line = source_line(operation.source)
        culprits.append(
            Culprit(operation.site.op, operation.site.module, None, healed, line, inputs, evidence, pattern=pattern)
        )
    return ProgramSearch(f"Its own program still fails when cut down to {names}.", tuple(culprits), subgraph)


def _pattern(needed: Sequence[Statement]) -> str:
    """The name of what fails as a whole. Empty where one operation is the culprit."""
    if any(operation.beyond_graph for operation in needed):
        return ""
    if len(needed) > 1:
        return name_pattern([operation.site.op for operation in needed if operation.site], is_fused=False)
    return f"the composite {needed[0].composite}" if needed[0].composite else ""


def _to_export_on(replay: Replay) -> list[StageCall]:
    """A call to come first, where those of the fault are all of one size and so give a part nothing to vary."""

    def shapes(inputs: Tensors) -> list[torch.Size]:
        return [tensor.shape for tensor in inputs]

    own = shapes(replay.call.job.inputs)
    if any(shapes(call.job.inputs) != own for call in replay.earlier):
        return []
    others = [call for call in replay.calls.values() if shapes(call.job.inputs) != own]
    return sorted(others, key=lambda call: shapes(call.job.inputs) != shapes(call.job.built_on))[:1]


class _Parts:
    def __init__(self, replay: Replay) -> None:
        self.replay = replay
        calls = [*replay.earlier, replay.call]
        self.dynamic = replay.call.static_job is not None
        if self.dynamic and not replay.call.step:
            calls = [*_to_export_on(replay), *calls]
        replay.plan.progress("capturing the model's own program")
        self.program = now = capture_program(replay.plan, calls)
        self.tensors = []  # for each call, by name
        for call in calls:
            with contextlib.suppress(
                RuntimeError, ValueError
            ):  # An earlier call may not fit the failing one's program.
                self.tensors.append(now.tensors(call.job.inputs))
                now = now.after(call.job.inputs)
        self._failed: dict[tuple[Statement, ...], bool] = {}

    def fails(self, operations: Sequence[Statement]) -> bool:
        if tuple(operations) not in self._failed:
            self.replay.plan.progress(
                f"running {len(operations)} of the {len(self.program.operations)} steps of its own program"
            )
            try:
                failure = replay_of(self.subgraph(operations), self.replay).run().failure
            except (UnavailableError, InputError):  # The engine takes the model, but not this part of it.
                failure = None
            self._failed[tuple(operations)] = failure == self.replay.conditions.status
        return self._failed[tuple(operations)]

    def heals_without(self, guilty: Sequence[Statement]) -> bool:
        operations = self.program.operations
        if not (rest := [operation for operation in operations if operation not in guilty]):
            return False
        try:
            pinned, whole = (replay_of(self.subgraph(some), self.replay) for some in (rest, operations))
            return experiment(self.replay, pinned, [whole]).healed
        except (UnavailableError, InputError):
            return False

    def subgraph(self, operations: Sequence[Statement]) -> FailingSubgraph:
        part = self.program.part(operations, self.tensors[-1])
        *earlier, inputs = (tuple(tensors[name] for name in part.inputs) for tensors in self.tensors)
        given = {**part.constants, **dict(zip(part.inputs, inputs, strict=True))}
        signature = Graph(part.inputs, (), (), {name: Layout.of(t) for name, t in given.items()}, part.constants)
        return FailingSubgraph(
            signature, inputs, self.replay.conditions.status, tuple(earlier), program=part, dynamic=self.dynamic
        )
