"""What is run: a model, or its stages, and the samples to feed it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import nn

from workbench.cases.made_inputs import Guess
from workbench.cases.torch_settings import TorchSettings
from workbench.formats.protocol import ModelFile
from workbench.numerics.tasks import Metric, TaskName
from workbench.results.errors import InputError

Sample = tuple[tuple[object, ...], dict[str, object]]  # one call's arguments and keyword arguments
Samples = Sequence[tuple[object, ...] | dict[str, object]]  # the arguments of each call, or its keyword arguments
FEEDS = ("auto", "reference", "chained")


@dataclass(frozen=True, eq=False)
class Case:
    """A model and its inputs.

    Attributes:
        model: A module, or a dict of named stages. Each later stage takes the tensors that the one before gave.
        inputs: A tuple of arguments, a dict of keyword arguments, or a list of those: samples, run in that order.
        name: What reports call it.
        notes: What a reader of the report must know, such as "the weights are random".
        image_range: Set when the model gives back its input image, as an autoencoder does: the range of its values.
        feed: What later stages get. "chained": the backend's own output. "reference": the reference's, which judges
            each stage alone. "auto": chained, until a stage goes wrong.
        freeze: Give engines that export the operators which ran on each sample, with sizes and positions worked out
            beforehand. For models whose shapes depend on their inputs' values, which torch.export refuses.
        unquantized: The model before quantization, so that quantization's own loss can be reported apart.
        task: What the model's first output is for, so that a fault's effect is told in those terms: "classification"
            (class scores), "language" (token logits), "embedding" or "image".
        metric: Your own measure of that effect. `metric(output, expected)` gets one sample's output and the
            reference's, each a tensor or a tuple of them, and returns a number or a dict of numbers.
        dynamic_shapes: What `torch.export.export` takes, for the first stage. One program then runs every sample.
        against: The model's plain twin, which gives the reference in its place. For a model with fused kernels, or with
            ones that run only on a GPU.
        torch_settings: Leave it out. It is filled in with the default dtype, the precision flags and the autocast that
            hold when the case is investigated, or that its function has set.
    """

    model: nn.Module | Mapping[str, nn.Module] = field(repr=False)
    inputs: Any = field(repr=False)
    _: KW_ONLY
    name: str = ""
    notes: Sequence[str] = ()
    image_range: tuple[float, float] | None = None
    feed: Literal["auto", "reference", "chained"] = "auto"
    freeze: bool = False
    unquantized: nn.Module | Mapping[str, nn.Module] | None = field(default=None, repr=False)
    task: TaskName | None = None
    metric: Metric | None = field(default=None, repr=False)
    dynamic_shapes: Any = field(default=None, repr=False)
    against: nn.Module | Mapping[str, nn.Module] | None = field(default=None, repr=False)
    torch_settings: TorchSettings | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.task not in (None, *get_args(TaskName)):
            raise InputError(f"task={self.task!r} is unknown. Use one of {', '.join(get_args(TaskName))}; or metric=.")
        if self.metric is not None and not callable(self.metric):
            raise InputError(f"metric={self.metric!r} is not a function. Pass one of (output, expected), or use task=.")
        if self.feed not in FEEDS:
            raise InputError(f"feed={self.feed!r} is unknown. Use one of: {', '.join(FEEDS)}.")
        stages_of(self.model)
        samples_of(self.inputs)


@dataclass(frozen=True, eq=False)
class Prebuilt:
    """An exported file and its inputs, with no torch model behind it."""

    file: ModelFile
    inputs: list[tuple[torch.Tensor, ...]]
    notes: Sequence[str] = ()
    made_with: Guess | None = None  # set if we made the inputs
    decode: int = 0  # steps that follow the first sample. The planner makes their inputs, since that takes an engine.
    spell: Callable[[Sequence[int]], str] | None = None  # token ids as text

    @property
    def path(self) -> Path:
        return self.file.path


def stages_of(model: object) -> dict[str, nn.Module]:
    given = dict(model) if isinstance(model, Mapping) else {"model": model}
    stages = {name: stage for name, stage in given.items() if isinstance(name, str) and isinstance(stage, nn.Module)}
    if not stages or len(stages) != len(given):
        raise InputError(
            f"The model is a {type(model).__name__}. Pass a torch.nn.Module, or a dict of them with a name for each "
            "stage; wrap a function in a module's forward."
        )
    return stages


def samples_of(inputs: object) -> list[Sample]:
    samples: list[Sample] = []
    if isinstance(inputs, list) and len(inputs) > 1 and all(isinstance(item, torch.Tensor) for item in inputs):
        raise InputError(
            "inputs is a list of tensors, which could be one call's arguments or several samples. "
            "Pass (a, b) for arguments, or [(a,), (b,)] for samples."
        )
    if not isinstance(inputs, list):
        inputs = [inputs]
    for item in inputs:
        if isinstance(item, torch.Tensor):
            samples.append(((item,), {}))
        elif isinstance(item, tuple):
            samples.append((item, {}))
        elif isinstance(item, Mapping):
            samples.append(((), dict(item)))
        else:
            raise InputError(
                f"inputs holds a {type(item).__name__}. Pass a tuple of arguments, a dict of keyword arguments, or a "
                "list of those."
            )
    if not samples:
        raise InputError("inputs is an empty list. Pass at least one sample, such as (torch.randn(1, 3, 64, 64),).")
    return samples
