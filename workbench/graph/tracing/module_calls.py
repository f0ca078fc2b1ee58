"""Sees what each of a model's modules is given and gives. That includes kernels which torch never sees, as Triton's."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import nn

from workbench.graph.flat import named_tensors

Kept = TypeVar("Kept")


@dataclass(frozen=True)
class ModuleCall(Generic[Kept]):
    path: str
    occurrence: int  # how often that module had been called before
    inputs: tuple[Kept, ...]
    outputs: tuple[Kept, ...]
    forward: str  # "LigerRMSNorm.forward"
    source: tuple[str, int]  # the file and line of that function


@contextlib.contextmanager
def module_calls(
    model: nn.Module, keep: Callable[[torch.Tensor], Kept], paths: Collection[str] | None = None
) -> Iterator[list[ModuleCall[Kept]]]:
    """The list fills in the order in which calls end. `keep` gets each tensor before anything can change it."""
    calls: list[ModuleCall[Kept]] = []
    begun: list[tuple[Kept, ...]] = []
    counts: Counter[str] = Counter()

    def kept(tree: object) -> tuple[Kept, ...]:
        return tuple(keep(tensor) for _, tensor in named_tensors(tree))

    def begin(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        begun.append(kept((args, _in_declared_order(module, kwargs))))

    def end(path: str, module: nn.Module, args: object, result: object) -> None:
        calls.append(ModuleCall(path, counts[path], begun.pop(), kept(result), *_forward_of(module)))
        counts[path] += 1

    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            if (paths is None or path in paths) and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(begin, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(functools.partial(end, path)))
        yield calls


def _in_declared_order(module: nn.Module, kwargs: dict[str, object]) -> list[object]:
    declared = [name for name in inspect.signature(module.forward).parameters if name in kwargs]
    return [kwargs[name] for name in dict.fromkeys([*declared, *sorted(kwargs)])]


def _forward_of(module: nn.Module) -> tuple[str, tuple[str, int]]:
    """Its name and place. A library may have bound another class's function to this one module."""
    function = inspect.unwrap(module.forward)
    code = getattr(function, "__code__", None)
    name = getattr(function, "__qualname__", "").rpartition("<locals>.")[2]
    source = (code.co_filename, code.co_firstlineno) if code else ("", 0)
    return name if "." in name else f"{type(module).__name__}.{name or 'forward'}", source
