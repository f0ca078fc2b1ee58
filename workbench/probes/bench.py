"""One case set up on one backend: what every probe works with."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from workbench.backends.target import Job, Target
from workbench.graph.ir import Graph
from workbench.graph.reference import Floors
from workbench.results.control import Control
from workbench.results.records import Answer, Hypothesis, Table
from workbench.results.store import Store


class OutOfTime(Exception):
    """The time budget is spent."""


class Clock:
    """Lets long work be cut short, by the user or by the budget."""

    def __init__(self, control: Control) -> None:
        self.control, self.deadline = control, math.inf

    def check(self) -> None:
        self.control.check()
        if time.monotonic() > self.deadline:
            raise OutOfTime

    @contextmanager
    def until(self, deadline: float) -> Iterator[None]:
        """Whoever sets a deadline must catch OutOfTime."""
        before, self.deadline = self.deadline, deadline
        try:
            yield
        finally:
            self.deadline = before


@dataclass(eq=False)
class Subject:
    """One stage on one sample, fed the reference's input."""

    stage: str
    sample: int
    job: Job
    floors: Floors | None = None  # None when there is no reference
    names: Sequence[str] = ()  # of its outputs
    trace: Callable[[], Graph] | None = None  # None when there is no model to look into
    random: bool = False  # the model draws random numbers
    traced_outputs: Sequence[str] = ()  # their hashes
    on_cpu: Mapping[str, Any] = field(default_factory=dict)  # the model's own form, where the job has its graph

    @property
    def graph(self) -> Graph:
        assert self.trace is not None
        return self.trace()

    def output_dtype(self, index: int) -> torch.dtype:
        """The model's own, which for an engine that is told to narrow is not its floor's."""
        assert self.floors
        return self.graph.layouts[self.graph.outputs[index]].dtype if self.names else self.floors[index].dtype


@dataclass(eq=False)
class Bench:
    label: str
    target: Target
    subjects: Sequence[Subject]  # sample by sample, and within one stage by stage
    clock: Clock
    store: Store
    narrow: torch.dtype | None = None
    feed: str = "auto"
    image_range: tuple[float, float] | None = None
    measured_floor: bool = True  # False against another backend, where the floor is an estimate
    executes: bool = True  # False for a recording

    @property
    def folder(self) -> Path:
        return self.store.folder

    def keep(self, name: str, tensor: torch.Tensor) -> None:
        self.store.put(name, tensor)

    def fetch(self, name: str) -> torch.Tensor | None:
        return self.store.get(name) if self.store.has(name) else None

    @property
    def stages(self) -> list[str]:
        return list(dict.fromkeys(subject.stage for subject in self.subjects))

    def of_stage(self, stage: str) -> list[Subject]:
        return [subject for subject in self.subjects if subject.stage == stage]

    def progress(self, message: str, done: int = 0, total: int = 0) -> None:
        self.clock.check()
        self.clock.control.progress(f"{self.label}: {message}", done, total)


@dataclass(frozen=True)
class Question:
    probe: str
    text: str

    def answer(self, bench: Bench, stage: str, answer: Answer, evidence: str) -> Hypothesis:
        return Hypothesis(bench.label, stage, self.probe, self.text, answer, evidence)


def table(bench: Bench, stage: str, name: str, rows: Sequence[dict[str, Any]]) -> Table:
    return Table(name, bench.label, stage, tuple(rows))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"
