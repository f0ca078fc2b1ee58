"""What a worker is asked to run, what comes of it, and how long it may take."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from workbench.graph.ir import Tensors
from workbench.results.errors import Crashed, Hung, UnavailableError
from workbench.worker.aftermath import Aftermath
from workbench.worker.process import RaisedInWorker
from workbench.worker.protocol.forms import FileForm, ModelForm, StageForm

UNTIMED_CPU_SECONDS = 2.0  # stands in for the time of a model that never ran on the CPU

# A call that outlasts its timeout is reported as a hang, so these are generous. Software drivers are about 100 times
# slower than the CPU, and the factor allows three times that.
_TIMES_THE_CPU = 300
_TIMES_THE_SLOWEST_CALL = 20
_LEAST_SECONDS_AT_FIRST, _LEAST_SECONDS_LATER = 60.0, 20.0
# A software driver also compiles each shader as it first runs it. For ncnn in fp16 that takes minutes.
_LEAST_SECONDS_AT_FIRST_IN_SOFTWARE = 1800.0


class MayOnlyBeSlow(UnavailableError):
    """A call ran out of time where nothing says how long it should take."""


@dataclass(frozen=True, eq=False)
class Job:
    """A model and the layout of the inputs that it will get."""

    key: str  # equal for jobs that one loaded program can serve
    model: ModelForm | FileForm
    inputs: Tensors
    cpu_seconds: float = 0.0
    lasting: bool = True  # a build may be kept for later investigations
    size: int = 0  # operators
    aftermath: Aftermath = field(default_factory=Aftermath)
    dtypes: tuple[torch.dtype, ...] = ()  # that its outputs must have; empty if any will do
    statistics: frozenset[int] = frozenset()  # outputs that are a norm's mean or spread, which may be fp32 regardless
    example: Tensors | None = None  # to build it on, where calls of several sizes share the program
    # For a graph with its state passed in and out. What it is given follows its inputs: these values, unless an earlier
    # call in the session has left one of that name. What it leaves follows its outputs.
    state: Mapping[str, torch.Tensor] = field(default_factory=dict)
    leaves: tuple[str, ...] = ()

    @property
    def built_on(self) -> Tensors:
        return self.example or (*self.inputs, *self.state.values())

    def with_form(self, **changes: Any) -> Job:
        """A job of the user's own module, with these fields of its `StageForm` changed."""
        assert isinstance(self.model, StageForm)
        return dataclasses.replace(self, model=dataclasses.replace(self.model, **changes))


@dataclass(frozen=True, eq=False)
class CallResult:
    outputs: Tensors = ()
    seconds: float = math.nan
    failure: Literal["crash", "hang", "refused"] | None = None
    detail: str = ""
    overwritten: tuple[str, ...] = ()  # the inputs and buffers that the call changed, and the model does not
    # A clause on each output that has a wrong dtype, or shares memory that it should not.
    defects: Mapping[int, str] = field(default_factory=dict)

    @property
    def is_defective(self) -> bool:
        """The call is wrong, whatever values it gave."""
        return bool(self.overwritten or self.defects)


@dataclass
class History:
    """What a backend has done so far. A target shares it with its variants."""

    slowest: float = 0.0  # seconds of one call
    succeeded: set[str] = field(default_factory=set)  # keys of jobs
    operators_built: int = 0
    # Whether it has been seen to do these. Only then are parts of a model, and phases on the way, checked for them:
    # an engine may do either inside a model where no user would see it, and that must not pass for another fault.
    retypes: bool = False
    overwrites: bool = False
    shares_memory: bool = False  # It gave an output that shares an input's memory, so a reproducer must look for that.
    in_software: bool = False  # Its device is an emulator or a software driver.
    spins: bool = False  # A call was given longer and only kept the CPU busy, so no other need be.
    plugin_first: bool = False  # Its plugin is imported before torch.
    fingerprints: dict[str, str | None] = field(default_factory=dict)  # of what each job's model exports to

    def timeout(self, job: Job) -> float:
        usual = _TIMES_THE_SLOWEST_CALL * self.slowest
        if job.key in self.succeeded:
            return max(_LEAST_SECONDS_LATER, usual)
        least = _LEAST_SECONDS_AT_FIRST_IN_SOFTWARE if self.in_software else _LEAST_SECONDS_AT_FIRST
        return max(least, _TIMES_THE_CPU * job.cpu_seconds, usual)


@contextmanager
def not_a_finding(what: str, advice: str = "") -> Iterator[None]:
    """A death or an exception before the model runs means that we could not test it."""
    try:
        yield
    except (RaisedInWorker, Crashed, Hung) as error:
        raise UnavailableError(f"{what} ({error}). {advice}".strip()) from None
