"""Turns any model into one from tensors to a tuple of tensors, which is all that engines and probes see."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from workbench.graph.ir import Leaf, Tensors


class Flat(nn.Module):
    """Calls `model` as `sample` does, with other tensors in the places of the sample's."""

    def __init__(self, model: nn.Module, sample: object = None, *, note_names: bool = False) -> None:
        super().__init__()
        self.model, self.note_names = model, note_names
        self.template = None if sample is None else _map(sample, torch.Tensor, lambda _: _Slot())
        self.output_names: list[str] = []

    def forward(self, *tensors: torch.Tensor) -> Tensors:
        remaining = iter(tensors)
        args, kwargs = (tensors, {}) if self.template is None else _map(self.template, _Slot, lambda _: next(remaining))
        found = list(named_tensors(self.model(*args, **kwargs)))
        if self.note_names:
            self.output_names = [name or "output" for name, _ in found]
        return tuple(tensor for _, tensor in found)


class _Slot:
    """Marks the place of a tensor among a sample's arguments."""


def named_tensors(tree: object, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(tree, torch.Tensor):
        yield path, tree
    for key, item in _children(tree):
        yield from named_tensors(item, f"{path}.{key}" if path else str(key))


def structure(sample: object) -> str:
    """Equal for two samples that differ only in their tensors."""
    return repr(_map(sample, torch.Tensor, lambda _: ...))


def cast(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """In place. Rotary frequencies stay in fp32, as they do when transformers loads a model in half precision."""
    kept = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if "freq" in name and buffer.dtype == torch.float32 and dtype.itemsize < 4
    ]
    model._apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
    for module, name, buffer in kept:
        setattr(module, name, buffer)
    return model


def _children(tree: object) -> list[tuple[object, object]]:
    if isinstance(tree, Mapping):
        return list(tree.items())
    if isinstance(tree, list | tuple):
        return list(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    return []


def _map(tree: Any, kind: type[Leaf], change: Callable[[Leaf], object]) -> Any:
    if isinstance(tree, kind):
        return change(tree)
    children = {key: _map(item, kind, change) for key, item in _children(tree)}
    if not children:
        return tree
    if type(tree) is dict:
        return children
    if isinstance(tree, list | tuple):
        return type(tree)(*children.values()) if hasattr(tree, "_fields") else type(tree)(children.values())
    result = copy.copy(tree)
    for key, item in children.items():
        if isinstance(tree, Mapping):
            result[key] = item
        else:
            object.__setattr__(result, str(key), item)
    return result
