"""A model's plain twin, which is its reference where the model has fused kernels or ones that need a GPU."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.cases import script
from workbench.cases.case import Case, stages_of
from workbench.cases.torch_settings import TorchSettings
from workbench.results.errors import InputError

Stages = dict[str, nn.Module]

# Independent random weights have a cosine near zero. Folding a scale into a weight leaves it far above this.
_RELATED = 0.5
_SAMPLE = 1 << 12  # elements of a weight


def load_twin(against: Any, settings: Mapping[str, object]) -> Stages:
    """From a module, a dict of stages, a Case, FILE.py:FUNC or a function. That gets the settings which it takes."""
    name = name_of(against)
    if isinstance(against, str | os.PathLike):
        if ".py" not in name:
            raise InputError(f"against={name!r} is not FILE.py:FUNC. To judge against a backend, use reference.")
        against = script.import_function(os.fspath(against))
    if callable(against) and not isinstance(against, nn.Module):
        own = {key: value for key, value in settings.items() if key in script.defaults(against)}
        arguments = script.checked_settings(against, own, name)
        with script.seeded(0), TorchSettings.current().applied(), script.users_code(name):
            against = against(**arguments)
    if isinstance(against, tuple) and len(against) == 2:
        against = against[0]
    model = against.model if isinstance(against, Case) else against
    if not isinstance(model, nn.Module | Mapping):
        raise InputError(f"The twin is a {type(model).__name__}. Pass a module, or FILE.py:FUNC that returns one.")
    return stages_of(model)


def name_of(against: object) -> str:
    if isinstance(against, str | os.PathLike):
        return Path(against).name
    return getattr(against, "__name__", type(against).__name__)


def with_twin(case: Case, twin: Any) -> Case:
    """Raises if the twin cannot be this model's reference."""
    stages, twins = stages_of(case.model), stages_of(twin)
    if len(stages) == len(twins) == 1:
        twins = dict(zip(stages, twins.values(), strict=True))
    if list(twins) != list(stages):
        raise InputError(f"The twin's stages are {', '.join(twins)}. Give it the model's: {', '.join(stages)}.")
    if case.freeze:
        raise InputError("With freeze=True an engine would get the twin's operators, and not the model. Leave it out.")
    for name, stage in stages.items():
        _check_related(stage, twins[name])
    return dataclasses.replace(case, against={name: _in_its_dtypes(twins[name], stages[name]) for name in stages})


def differences(model: nn.Module, twin: nn.Module) -> list[str]:
    """The paths of the weights that only one of the two has, and of the weights and numbers that have other values."""
    ours, theirs = _weights(model), _weights(twin)
    paths = dict.fromkeys([*ours, *theirs])
    found = [path for path in paths if path not in ours or path not in theirs or not _is_same(ours[path], theirs[path])]
    numbers = _numbers(twin)
    return found + [path for path, value in _numbers(model).items() if numbers.get(path, value) != value]


def _numbers(model: nn.Module) -> dict[str, float]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float) and not name.startswith("_") and name != "training"
    }


def _weights(model: nn.Module) -> dict[str, torch.Tensor]:
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {path: tensor.detach() for path, tensor in named if type(tensor) in (torch.Tensor, nn.Parameter)}


def _is_same(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return torch.equal(ours.cpu(), theirs.to("cpu", ours.dtype))


def _check_related(model: nn.Module, twin: nn.Module) -> None:
    """A twin may hold its weights in another form. If most are unrelated, it was simply never given the model's."""
    ours, theirs = _weights(model), _weights(twin)
    shared = [
        path
        for path, weight in ours.items()
        if path in theirs and theirs[path].shape == weight.shape and weight.dim() > 1 and weight.is_floating_point()
    ]
    unrelated = [path for path in shared if _are_unrelated(ours[path], theirs[path])]
    if 2 * len(unrelated) > len(shared):
        raise InputError(
            f"The twin has other weights than the model: {len(unrelated)} of the {len(shared)} matrices that both have "
            f"are unrelated, such as {unrelated[0]}. Give it the model's: twin.load_state_dict(model.state_dict())."
        )


def _are_unrelated(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    first, second = (weight.flatten()[:: weight.numel() // _SAMPLE + 1].cpu().double() for weight in (ours, theirs))
    return bool(first @ second < _RELATED * first.norm() * second.norm())


def _in_its_dtypes(twin: nn.Module, model: nn.Module) -> nn.Module:
    """The twin itself, or a copy whose weights are rounded as the model's are, so that it takes the same inputs."""
    ours = {path: weight.dtype for path, weight in _weights(model).items() if weight.is_floating_point()}
    only = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    usual = only.pop() if len(only) == 1 else None
    copies: dict[int, object] = {}
    for path, weight in (*twin.named_parameters(), *twin.named_buffers()):
        is_parameter = isinstance(weight, nn.Parameter)
        dtype = ours.get(path, usual if is_parameter else None)
        if dtype and weight.is_floating_point() and dtype != weight.dtype:
            cast = weight.detach().to(dtype)
            copies[id(weight)] = nn.Parameter(cast, weight.requires_grad) if is_parameter else cast
    return copy.deepcopy(twin, copies) if copies else twin
