"""Traces a model, and finds what its user can observe besides the tensors that it returns.

Each such thing that the graph computes can become one more of its outputs, and is then judged like any other.
"""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Literal, TypeGuard

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from workbench.graph.flat import Flat, ResultPath, children, named_tensors, numbers_as_tensor
from workbench.graph.ir import Graph, Tensors
from workbench.graph.state import tensors_of
from workbench.graph.tracing.trace import Tracer, memory_of
from workbench.numerics.layout import digest

# The functions through which a tensor's values reach Python code.
_TO_PYTHON = {"tolist", "numpy", "array", "item", "float", "int", "bool", "index", "complex", "equal", "allclose"}
_ELEMENTWISE_FORMS: dict[str, Callable[..., torch.Tensor]] = {"equal": torch.eq, "allclose": torch.isclose}
# Each part of a result gets rows of its own, and a long list of single numbers would bury the others.
_MOST_PARTS = 256


@dataclass(frozen=True)
class Observable:
    """A tensor inside an object that was returned, returned numbers, or an input or buffer that the call changed."""

    kind: Literal["tensor", "numbers", "input", "buffer"]
    path: ResultPath  # into the result; or only the input's position, or the buffer's name

    @property
    def name(self) -> str:
        path = ".".join(map(str, self.path))
        return f"{self.kind} {path} after the call" if self.kind in ("input", "buffer") else path or "output"


@dataclass(frozen=True)
class Effects:
    """What one traced call showed of the model, beyond its operators."""

    parameters: list[str]  # those of the graph's constants that are the model's parameters
    names: list[str]  # of the tensors that it returns, which are the graph's first outputs
    observables: list[Observable]  # the graph's further outputs
    kept_inputs: tuple[int, ...]  # those that the call leaves alone
    kept_buffers: tuple[str, ...]
    opaque: list[str]  # parts of the result that hold no numbers
    computed_in_python: list[str]  # parts that hold numbers which no value of the graph equals
    changed_unseen: list[str]  # inputs and buffers that an operator changed without declaring it, as batch_norm does
    own_memory: tuple[int, ...] = ()  # the returned tensors that share no memory with an input, a weight or a buffer
    changes_buffers: bool = False  # or writes to any other tensor that the model holds
    reads_values: bool = True  # Python code read a tensor's values, and may branch on them. True unless watched for.


def trace_observables(
    model: Flat, inputs: Tensors, new_model: Callable[[], Flat], *, watch_reads: bool = False
) -> tuple[Graph, Tensors, Effects]:
    """The graph, its outputs in the run that was recorded, and what they are.

    The graph's state is all that it reads from the model's tensors, and all that it leaves among them.
    """
    call = _TracedCall(model, inputs, _Escapes() if watch_reads else None)
    first_numbers = {path: value for path, value in call.parts if _as_numbers(value) is not None}
    if first_numbers:  # Only then is a second call worth it, to see which tensors they were read from.
        call = _TracedCall(new_model(), inputs, _Escapes())

    found: dict[Observable, torch.Tensor] = {}
    opaque = []
    in_python = []
    pending = list(call.parts)
    while pending:
        path, value = pending.pop(0)
        name = Observable("tensor", path).name
        values = _as_numbers(value)
        has_room = len(found) < _MOST_PARTS
        if is_plain(value) and has_room:
            found[Observable("tensor", path)] = value
        elif values is None and not isinstance(value, torch.Tensor):
            opaque.append(name)
        elif (
            values is not None and has_room and (source := call.source_of(values, first_numbers.get(path))) is not None
        ):
            found[Observable("numbers", path)] = source
        elif isinstance(value, list | tuple) and len(value) <= _MOST_PARTS and call.has_smaller_source(values):
            pending[:0] = [((*path, index), item) for index, item in enumerate(value)]
        else:
            in_python.append(name)

    kept = []
    unseen = []
    buffers = dict(call.model.model.named_buffers(remove_duplicate=False))
    for observable, (before, known) in call.state_before.items():
        after = before if observable.kind == "input" else buffers.get(str(observable.path[0]))
        if is_plain(after) and (after is not before or call.tracer.wrote_to(before)):
            found[observable] = after
        elif after is before and digest(before) == known:
            kept.append(observable)
        else:
            unseen.append(f"{observable.kind} {observable.path[0]}")
    outputs = (*call.returned, *found.values())
    graph = call.finish(outputs)
    held = [each for each in call.state_before if each.kind == "buffer"]
    parameters = {p.data_ptr() for p in call.model.parameters() if type(p) is nn.Parameter}
    effects = Effects(
        parameters=[name for name, tensor in graph.constants.items() if tensor.data_ptr() in parameters],
        names=[name or "output" for name, _ in named_tensors(call.result)],
        observables=list(found),
        kept_inputs=tuple(int(each.path[0]) for each in kept if each.kind == "input"),
        kept_buffers=tuple(str(each.path[0]) for each in kept if each.kind == "buffer"),
        opaque=opaque,
        computed_in_python=in_python,
        changed_unseen=unseen,
        own_memory=call.with_own_memory(),
        reads_values=bool(call.escaped) or not watch_reads,
        changes_buffers=not set(held) <= set(kept) or any(map(call.tracer.wrote_to, call.held.values())),
    )
    return graph, outputs, effects


def is_plain(value: object) -> TypeGuard[torch.Tensor]:
    """Whether it is a tensor whose values can be read and sent as they are."""
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, nn.Parameter):
        return False
    return value.layout == torch.strided and not (value.is_quantized or value.is_nested or value.is_meta)


class _Escapes(TorchFunctionMode):
    """Notes the tensors whose values are handed to Python code."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[torch.Tensor] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        if name in _TO_PYTHON and not isinstance(result, torch.Tensor):
            self.tensors += [tensor for tensor in args[:1] if isinstance(tensor, torch.Tensor)]
        if name in _ELEMENTWISE_FORMS:  # Its answer is no tensor, so the graph gets one that holds the same.
            with contextlib.suppress(RuntimeError):  # Tensors of other shapes are simply not equal.
                self.tensors.append(_ELEMENTWISE_FORMS[name](*args, **(kwargs or {})).all())
        return result


class _TracedCall:
    def __init__(self, model: Flat, inputs: Tensors, escapes: _Escapes | None = None) -> None:
        inputs = tuple(tensor.clone() for tensor in inputs)
        self.model = model
        self.tracer = Tracer(inputs)
        self.escaped = escapes.tensors if escapes else []
        state = {Observable("input", (index,)): tensor for index, tensor in enumerate(inputs)}
        state |= {Observable("buffer", (name,)): tensor for name, tensor in model.model.named_buffers()}
        self.state_before = {key: (tensor, digest(tensor)) for key, tensor in state.items() if is_plain(tensor)}
        self.held = _plain_tensors(model)
        model.results = []
        with escapes or contextlib.nullcontext():
            self.returned = self.tracer.run(model)
        (self.result,) = model.results
        self.parts = list(_other_parts(self.result, (), {id(tensor) for tensor in self.returned}))

    def finish(self, outputs: Tensors) -> Graph:
        tracer, held = self.tracer, self.held
        left = {
            path: t for path, t in _plain_tensors(self.model).items() if t is not held.get(path) or tracer.wrote_to(t)
        }
        graph = tracer.finish((*outputs, *left.values()))
        # A tensor takes a new name with each write to it, and the first is that of its constant.
        was = {new: old for node in graph.nodes for new, old in zip(node.outputs, node.results_in_place, strict=False)}
        read = {}
        for path, tensor in held.items():
            name = tracer.names.get(tensor)
            while name in was:
                name = was[name]
            if name in graph.constants:
                read[name] = path
        own = graph.outputs[: len(outputs)]
        after = dict(zip(left, graph.outputs[len(outputs) :], strict=True))
        return dataclasses.replace(graph, outputs=own, state_before=read, state_after=after)

    def with_own_memory(self) -> tuple[int, ...]:
        others = (*self.tracer.given, *self.held.values(), *_plain_tensors(self.model).values())
        taken = {memory_of(tensor) for tensor in others if is_plain(tensor)}
        returned = enumerate(self.returned)
        return tuple(index for index, tensor in returned if is_plain(tensor) and memory_of(tensor) not in taken)

    def source_of(self, values: torch.Tensor, in_first_call: object) -> torch.Tensor | None:
        """The tensor that these numbers were read from, or the numbers themselves if they are a constant."""
        if not self.escaped:
            again = _as_numbers(in_first_call)  # A time of day, for one, is no constant.
            return values if again is not None and _are_equal(values, again) else None
        return next((tensor for tensor in reversed(self.escaped) if _are_equal(tensor, values)), None)

    def has_smaller_source(self, values: torch.Tensor | None) -> bool:
        """Whether a list of numbers could have been put together from several tensors."""
        return values is not None and any(tensor.numel() <= values[0].numel() for tensor in self.escaped)


def _plain_tensors(model: Flat) -> dict[str, torch.Tensor]:
    return {path: tensor for path, tensor in tensors_of(model.model).items() if is_plain(tensor)}


def _other_parts(tree: object, path: ResultPath, seen: set[int]) -> Iterator[tuple[ResultPath, object]]:
    """The leaves of a result that are not among the tensors `seen`. A list of numbers is one leaf."""
    if tree is None or id(tree) in seen:
        return
    if _as_numbers(tree) is not None:
        yield path, tree
        return
    inner = [] if isinstance(tree, torch.Tensor) else children(tree) or _attributes(tree)
    if inner or isinstance(tree, torch.Tensor):
        seen.add(id(tree))
    if not inner and not (isinstance(tree, list | tuple | Mapping) and not tree):
        yield path, tree
    for key, item in inner:
        if isinstance(key, str | int):
            yield from _other_parts(item, (*path, key), seen)
        elif id(item) not in seen:  # No worker could be told this key.
            yield (*path, str(key)), key.__class__


def _attributes(item: object) -> list[tuple[object, object]]:
    """Those of a plain object. A private one counts only if it is a tensor, as a distribution's parameter can be."""
    if isinstance(item, nn.Module | ModuleType | type) or callable(item):
        return []
    slots = [name for kind in type(item).__mro__ for name in vars(kind).get("__slots__", ()) if hasattr(item, name)]
    found = {**getattr(item, "__dict__", {}), **{name: getattr(item, name) for name in slots}}
    return [(name, value) for name, value in found.items() if not name.startswith("_") or torch.is_tensor(value)]


def _as_numbers(value: object) -> torch.Tensor | None:
    """A Python number, a NumPy array or a regular list of them, as a tensor that loses no digit."""

    def holds_only_numbers(item: object) -> bool:
        if isinstance(item, list | tuple):
            return bool(item) and all(map(holds_only_numbers, item))
        return isinstance(item, numbers.Number) or getattr(getattr(item, "dtype", None), "kind", "-") in "biufc"

    if not holds_only_numbers(value):
        return None
    try:
        values = numbers_as_tensor(value)
        if values.is_complex():
            return numbers_as_tensor(value, torch.complex128)
        if values.is_floating_point():
            return numbers_as_tensor(value, torch.float64)
        return values
    except (TypeError, ValueError, RuntimeError, OverflowError):  # A ragged list, or a number too large for torch.
        return None


def _are_equal(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    def kind(of: torch.Tensor) -> tuple[bool, ...]:
        return of.is_complex(), of.is_floating_point(), of.dtype == torch.bool

    if not is_plain(tensor) or tensor.numel() != values.numel() or kind(tensor) != kind(values):
        return False
    ours = tensor.flatten().to(values.dtype)
    theirs = values.flatten()
    return bool(((ours == theirs) | (ours.isnan() & theirs.isnan())).all())
