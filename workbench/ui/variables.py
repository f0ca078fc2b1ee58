"""The models and inputs among the notebook's own variables."""

from __future__ import annotations

import sys
from collections import UserDict
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import nn

from workbench.cases.case import Case
from workbench.ui.calls import Variable

T = TypeVar("T")


def notebook_variables() -> dict[str, object]:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return {}
    return {
        name: value
        for name, value in list(shell.user_ns.items())
        if isinstance(name, str) and name.isidentifier() and name[0] != "_" and name not in shell.user_ns_hidden
    }


def named(value: T, otherwise: str) -> Variable[T]:
    """The value under the notebook's own name for it, if it has one."""
    return Variable(next((name for name, held in notebook_variables().items() if held is value), otherwise), value)


def is_model(value: object) -> bool:
    if type(value) is dict:
        return bool(value) and all(issubclass(type(stage), nn.Module) for stage in list(value.values()))
    return issubclass(type(value), nn.Module | Case)


def is_inputs(value: object) -> bool:
    return bool(_tensors(value))


def describe(value: object) -> str:
    tensors = _tensors(value)
    shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors[:3] if not tensor.is_nested)
    return f"{shapes}{', …' * (len(tensors) > 3)}" or type(value).__name__


def _tensors(value: Any, depth: int = 3) -> list[torch.Tensor]:
    """Looks at the first few items only, and runs no code of the value's own: a notebook can hold anything."""
    if issubclass(type(value), torch.Tensor):
        return [value]
    if issubclass(type(value), UserDict):  # what a tokenizer or an image processor returns
        value = value.data
    if not depth or type(value) not in (tuple, list, dict):
        return []
    items = list(islice(value.values() if type(value) is dict else value, 8))
    return [tensor for item in items for tensor in _tensors(item, depth - 1)]
