"""Turns any model into one from tensors to a tuple of tensors, which is all that engines and probes see."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from workbench.graph.ir import Leaf, Tensors, Tree
from workbench.graph.state import SharedBuffers
from workbench.numerics.layout import Layout

ResultPath = tuple[str | int, ...]  # keys, positions and names of attributes
_Context = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class ResultPart:
    """A tensor inside a plain object that a model returns, or Python or NumPy numbers that it returns."""

    path: ResultPath
    layout: Layout | None = None  # of the tensor that numbers are read as

    def read(self, result: Any) -> torch.Tensor:
        for key in self.path:
            result = (
                dict(children(result))[key] if isinstance(result, Mapping | list | tuple) else getattr(result, str(key))
            )
        if self.layout is None:
            return result
        tensor = numbers_as_tensor(result, self.layout.dtype)
        return tensor.reshape(self.layout.shape) if tensor.numel() == self.layout.numel else tensor


class Flat(nn.Module):
    """Calls `model` as `sample` does, with other tensors in the places of the sample's.

    It gives the tensors in the result's tuples, lists, dicts and dataclasses, and then its `parts`.
    """

    def __init__(self, model: nn.Module, sample: object = None, parts: Sequence[ResultPart] = ()) -> None:
        super().__init__()
        self.model, self.parts = model, parts
        self.template: Any = None if sample is None else without_tensors(sample)
        self.results: list[object] | None = None  # Set it to a list, to keep what the model returns.
        self.dynamic_shapes: object = None  # what torch.export takes for this module
        self.sizes_are_ours = False  # as `StageForm` has it
        self.contexts: Sequence[_Context] = ()  # that the model is called in, such as an autocast
        self.shared_buffers = SharedBuffers(model)

    def forward(self, *tensors: torch.Tensor) -> Tensors:
        remaining = iter(tensors)
        args, kwargs = (tensors, {}) if self.template is None else _map(self.template, _Slot, lambda _: next(remaining))
        result = self._call(args, kwargs, self.contexts)
        if self.results is not None:
            self.results.append(result)
        return (*[tensor for _, tensor in named_tensors(result)], *[part.read(result) for part in self.parts])

    def _call(self, args: Sequence[object], kwargs: Mapping[str, object], contexts: Sequence[_Context]) -> object:
        if contexts:
            with contexts[0]():
                return self._call(args, kwargs, contexts[1:])
        if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
            return self._call_for_export(args, kwargs)
        return self.model(*args, **kwargs)

    def _call_for_export(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """An export that is not strict must keep the state that it would keep of the model by itself.

        It notices a buffer being replaced only in the outermost module, which the model no longer is. And it takes the
        other places that hold a buffer for constants, where the strict export that transformers uses does not.
        """
        own = self.model._buffers
        before = {name: old for name, old in own.items() if old is not None}
        with self.shared_buffers.following(self.model):
            result = self.model(*args, **kwargs)
        replaced = {
            name: new.clone()
            for name, old in before.items()
            if (new := own[name]) is not None and new is not old and new.shape == old.shape
        }
        result = with_tensors(result, torch.clone) if replaced else result  # It may hold a buffer's old value.
        for name, new in replaced.items():
            own[name] = before[name].copy_(new)
        return result


class _Slot:
    """Marks the place of a tensor among a sample's arguments."""


def named_tensors(tree: object, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(tree, torch.Tensor):
        yield path, tree
    for key, item in children(tree):
        yield from named_tensors(item, f"{path}.{key}" if path else str(key))


def numbers_as_tensor(numbers: object, dtype: torch.dtype | None = None) -> torch.Tensor:
    return torch.tensor(copy.copy(numbers), dtype=dtype, device="cpu")  # Torch refuses NumPy's reversed views.


def with_tensors(tree: Tree, change: Callable[[torch.Tensor], object]) -> Tree:
    return _map(tree, torch.Tensor, change)


def without_tensors(tree: Tree) -> Tree:
    """All that `Flat` needs of a sample."""
    return with_tensors(tree, lambda _: _Slot())


def input_structure(sample: object) -> str:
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


def children(tree: object) -> list[tuple[object, object]]:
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
    changed = {key: _map(item, kind, change) for key, item in children(tree)}
    if not changed:
        return tree
    if type(tree) is dict:
        return changed
    if isinstance(tree, list | tuple):
        return type(tree)(*changed.values()) if hasattr(tree, "_fields") else type(tree)(changed.values())
    result = copy.copy(tree)
    for key, item in changed.items():
        if isinstance(tree, Mapping):
            result[key] = item
        else:
            object.__setattr__(result, str(key), item)
    return result
