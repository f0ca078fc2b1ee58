"""What a model carries from one call to the next: finding it in the model, and passing it through a graph."""

from __future__ import annotations

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from workbench.graph.ir import Graph

# transformers keeps its keys at `cache.layers[0].keys`, four steps from the module. These bounds spare us walking
# through a tokenizer or a data set that a model happens to hold.
_DEEPEST, _MOST_ITEMS = 5, 1000
_OWN_TO_EVERY_MODULE = frozenset(vars(nn.Module()))


class _Place(NamedTuple):
    path: str
    holder: Any  # a dict or a sequence
    key: Any
    value: object


def tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Each tensor that the model holds, by its path. One that is held twice goes by its name as a buffer."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    others = ((place.path, place.value) for place in _places(model))
    for path, value in itertools.chain(model.named_buffers(), model.named_parameters(), others):
        if isinstance(value, torch.Tensor):
            found.setdefault(id(value), (path, value))
    return dict(found.values())


def python_values_of(model: nn.Module) -> dict[str, str]:
    """The numbers, flags and lengths in the model's attributes, such as a count of its calls."""
    return {
        path: str(len(value)) if isinstance(value, list | deque | dict | set) else repr(value)
        for path, _, _, value in _places(model)
        if isinstance(value, int | float | str | list | deque | dict | set)
    }


class SharedBuffers:
    """The other places that hold a model's buffers, as transformers' cache objects do.

    Moving, casting and exporting a model all replace its buffers, and leave those places with the old tensors.
    """

    def __init__(self, model: nn.Module) -> None:
        names = {id(tensor): name for name, tensor in model.named_buffers()}
        places = [place for place in _places(model) if isinstance(place.holder, dict | list)] if names else []
        self.places = [
            (place.holder, place.key, names[id(place.value)]) for place in places if id(place.value) in names
        ]

    def follow(self, model: nn.Module) -> list[object]:
        """Puts the model's buffers, as they are now, in those places. Returns what was there."""
        buffers = dict(model.named_buffers(remove_duplicate=False)) if self.places else {}
        return self._put([buffers[name] for _, _, name in self.places])

    @contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        before = self.follow(model)
        try:
            yield
        finally:
            self._put(before)

    def _put(self, values: Sequence[object]) -> list[object]:
        before = [holder[key] for holder, key, _ in self.places]
        for (holder, key, _), value in zip(self.places, values, strict=True):
            holder[key] = value
        return before


@contextmanager
def buffers_stay_shared(model: nn.Module) -> Iterator[None]:
    """Around a move or a cast."""
    shared = SharedBuffers(model)
    yield
    shared.follow(model)


def cast_attributes(model: nn.Module, dtype: torch.dtype) -> None:
    """Casts the tensors that `to` does not reach, such as a table that an earlier call has cached."""
    made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # Places that share a tensor go on sharing one.
    for path, holder, key, value in list(_places(model)):
        if type(value) is not torch.Tensor or not isinstance(holder, dict | list) or not value.is_floating_point():
            continue
        if "freq" not in path.rpartition(".")[2]:  # Rotary frequencies stay in fp32, as they do among the buffers.
            holder[key] = made.setdefault(id(value), (value, value.to(dtype)))[1]


def with_state_passed(graph: Graph) -> Graph:
    """The state that it finds follows its inputs, and the state that it leaves follows its outputs.

    Steps that differ only in their state are then the same graph, and one build serves them all.
    """
    return Graph(
        (*graph.inputs, *graph.state_before),
        graph.nodes,
        (*graph.outputs, *graph.state_after.values()),
        graph.layouts,
        {name: tensor for name, tensor in graph.constants.items() if name not in graph.state_before},
    )


def with_state(graph: Graph, values: dict[str, torch.Tensor]) -> Graph:
    """With these values, by path, in place of the state that it was traced with."""
    given = {name: values[path] for name, path in graph.state_before.items() if path in values}
    return dataclasses.replace(graph, constants={**graph.constants, **given})


def _places(model: nn.Module) -> Iterator[_Place]:
    """Everything that can be reached from the modules' plain attributes."""
    seen: set[int] = set()

    def within(holder: object, items: list[tuple[object, object]], prefix: str, depth: int) -> Iterator[_Place]:
        for key, value in items:
            yield (place := _Place(f"{prefix}{key}", holder, key, value))
            if depth < _DEEPEST and id(value) not in seen and (inner := _contents(value)):
                seen.add(id(value))
                pairs = inner.items() if isinstance(inner, dict) else enumerate(inner)
                yield from within(inner, list(itertools.islice(pairs, _MOST_ITEMS)), f"{place.path}.", depth + 1)

    for path, module in model.named_modules():
        own = [(name, value) for name, value in vars(module).items() if name not in _OWN_TO_EVERY_MODULE]
        yield from within(vars(module), list(own), f"{path}." if path else "", 1)


def _contents(value: object) -> dict[str, object] | list[object] | tuple[object, ...] | deque[object] | None:
    if isinstance(value, dict | list | tuple | deque):
        return value
    return None if isinstance(value, torch.Tensor | ModuleType) or callable(value) else getattr(value, "__dict__", None)
