"""The unit of work: one stage of a model, called on one sample."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from workbench.execution.sessions.job import Job
from workbench.graph.arithmetic.reference import Floors
from workbench.graph.ir import Graph
from workbench.worker.steps import Step


@dataclass(eq=False)
class StageCall:
    """One stage on one sample. A later stage is fed the reference's output of the stage before."""

    stage: str
    sample: int
    job: Job
    floors: Floors | None = None  # None when there is no reference
    names: Sequence[str] = ()  # of its outputs
    trace: Callable[[], Graph] | None = None  # None when there is no model to look into
    random: bool = False  # the model draws random numbers
    traced_outputs: Sequence[str] = ()  # their hashes
    on_cpu: Job | None = None  # with the user's own model, where `job` may have its graph or its file
    returned: int | None = None  # how many of its outputs are tensors that it returns, which feed the next stage
    not_checked: Sequence[str] = ()  # sentences
    hides_numbers: bool = False  # It returns numbers that Python code computes from its tensors, with no reference.
    step: Step | None = None  # For a model that keeps state, the call is right only after those before it, in order.
    static_job: Job | None = None  # built for this call's sizes alone, where `job` has dynamic shapes
    made_at: str = ""  # its dynamic sizes, if we made the sample
    fresh_job: Job | None = None  # exports the model anew, where `job` runs a file of the user's

    @property
    def graph(self) -> Graph:
        assert self.trace is not None
        return self.trace()

    def output_dtype(self, index: int) -> torch.dtype:
        """The dtype that the model gives. The floor's dtype is narrower when the engine is told to compute in less."""
        assert self.floors
        return self.graph.layouts[self.graph.outputs[index]].dtype if self.names else self.floors[index].dtype
