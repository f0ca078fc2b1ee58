"""The unit of work: one stage of a model, called on one sample."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from workbench.execution.sessions.job import Job
from workbench.graph.arithmetic.reference import Floors
from workbench.graph.ir import Graph
from workbench.worker.steps import Step


@dataclass(frozen=True, eq=False)
class StageCall:
    """One stage on one sample. A later stage is fed the reference's output of the stage before.

    Attributes:
        stage: The stage's name.
        sample: The sample's number. Those that we made at further sizes follow the user's.
        job: What the backend loads, and the inputs that it gets.
        floors: Each output's reference and noise floor. None when there is no reference.
        names: Those of the outputs. Empty if the model was not traced for its reference.
        returned: How many outputs are tensors that the model returns, which feed the next stage. None for all.
        trace: Gives `graph`. None when there is no model to look into.
        step: Set when the model keeps state. The call is then right only after those before it, in order.
        random: The model draws random numbers.
        hides_numbers: It returns numbers that Python code computes from its tensors, which have no reference.
        traced_outputs: The hashes of what it gave when it was traced.
        not_checked: Sentences on what the model does in this call, and nothing judges.
        remark: A sentence for a finding that begins with this call, such as that we made its sample.
        on_cpu: The same call of the reference's module, where `job` may have a graph or a file.
        static_job: The same call built for its own sizes alone, where `job` has dynamic shapes.
        fresh_job: The same call on a new export of the model, where `job` runs a file of the user's.
    """

    stage: str
    sample: int
    job: Job
    floors: Floors | None = None
    names: Sequence[str] = ()
    returned: int | None = None
    trace: Callable[[], Graph] | None = None
    step: Step | None = None
    random: bool = False
    hides_numbers: bool = False
    traced_outputs: Sequence[str] = ()
    not_checked: Sequence[str] = ()
    remark: str = ""
    on_cpu: Job | None = None
    static_job: Job | None = None
    fresh_job: Job | None = None

    @property
    def graph(self) -> Graph:
        assert self.trace is not None
        return self.trace()

    @property
    def state(self) -> Step:
        """What earlier calls have left for this one. For a model that keeps no state, that is nothing."""
        return self.step or Step(inherited=())

    def with_job(self, job: Job) -> StageCall:
        return dataclasses.replace(self, job=job)

    def output_dtype(self, index: int) -> torch.dtype:
        """The dtype that the model gives. The floor's dtype is narrower when the engine is told to compute in less."""
        assert self.floors
        if not self.names:
            return self.floors[index].dtype
        return self.graph.layouts[self.graph.outputs[index]].dtype


def by_stage(calls: Sequence[StageCall]) -> dict[str, list[StageCall]]:
    stages: dict[str, list[StageCall]] = {}
    for call in calls:
        stages.setdefault(call.stage, []).append(call)
    return stages


def are_steps(calls: Sequence[StageCall]) -> bool:
    """Whether the model keeps state between these calls, so that they are right in one order only."""
    return any(call.step for call in calls)
