"""Hands a model's state from each step to the next: for the reference and its floor, and for an engine with none."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence

import torch

from workbench.execution.sessions.job import Job
from workbench.execution.sessions.target import Target
from workbench.graph.arithmetic.reference import Floors
from workbench.graph.ir import Graph, Tensors
from workbench.graph.state import with_state, with_state_passed
from workbench.numerics.layout import restride

# Measures a graph's floors on its inputs and on each trial's, as `measure_floors` does.
Measure = Callable[[Graph, Tensors, Sequence[Tensors]], tuple[Floors, list[Tensors]]]


class CarriedState:
    """The reference's state, in float64, and that of each trial of the floor, so that rounding builds up in it."""

    def __init__(self) -> None:
        self.exact: dict[str, torch.Tensor] = {}
        self.trials: list[dict[str, torch.Tensor]] = []

    def step(
        self,
        graph: Graph,
        inherited: Collection[str],
        inputs: Tensors,
        trial_inputs: Sequence[Tensors],
        measure: Measure,
    ) -> tuple[Floors, list[Tensors]]:
        """The floors and the trials of the graph's own outputs. `inherited` names the state that earlier steps left."""

        def state(values: dict[str, torch.Tensor]) -> Tensors:
            return tuple(
                values.get(path, self.exact[path]) if path in inherited else graph.constants[name]
                for name, path in graph.state_before.items()
            )

        trials, given = self.trials or [{}], trial_inputs or [inputs]
        fed = [(*given[i % len(given)], *state(trials[i % len(trials)])) for i in range(max(len(trials), len(given)))]
        floors, outputs = measure(with_state_passed(graph), (*inputs, *state(self.exact)), fed)

        own = len(graph.outputs)
        for (path, name), floor in zip(graph.state_after.items(), floors[own:], strict=True):
            is_complex = graph.layouts[name].dtype.is_complex
            self.exact[path] = torch.view_as_complex(floor.expected) if is_complex else floor.expected
        self.trials = [
            trials[i % len(trials)] | dict(zip(graph.state_after, each[own:], strict=True))
            for i, each in enumerate(outputs)
        ]
        return floors[:own], [each[:own] for each in outputs]

    def placed_in(self, graph: Graph, inherited: Collection[str]) -> Graph:
        """The graph with the reference's state as it is now, so that the step can be run by itself."""
        layouts = {path: graph.layouts[name] for name, path in graph.state_before.items() if path in inherited}
        return with_state(graph, {p: restride(self.exact[p].to(lay.dtype), lay.stride) for p, lay in layouts.items()})


def step_job(target: Target, stage: str, graph: Graph, inputs: Tensors, cpu_seconds: float) -> Job:
    """A job for the graph with its state passed in and out. A session hands that on from one such job to the next."""
    state = state_of(stage, graph)
    job = target.graph_job(with_state_passed(graph), (*inputs, *state.values()), cpu_seconds)
    return dataclasses.replace(job, inputs=inputs, state=state, leaves=tuple(names_left(stage, graph)))


def state_of(stage: str, graph: Graph) -> dict[str, torch.Tensor]:
    """What the graph starts from, by the names under which a session holds it."""
    return {f"{stage}: {path}": graph.constants[name] for name, path in graph.state_before.items()}


def names_left(stage: str, graph: Graph) -> dict[str, str]:
    """The values that the graph leaves as state, by the same names."""
    return {f"{stage}: {path}": name for path, name in graph.state_after.items()}
