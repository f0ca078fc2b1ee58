"""Records a model's calls of torch's functions, and its arithmetic on sizes, as a graph of torch.fx.

torch.export and torch.compile simplify that arithmetic as they capture it, and a fault can lie in just that step.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import fx, nn
from torch.fx.node import Argument, map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from workbench.graph.ir import Tensors, leaves
from workbench.graph.tracing.watch import caller_of, module_paths

CALLER = "workbench_caller"  # the key under which a node holds its module's path and its line of source

# A graph, and the value of each of its placeholders.
Captured = tuple[fx.GraphModule, Sequence[object]]
_Function = Callable[..., Any]


def record(model: nn.Module, inputs: Tensors, *, follow_sizes: bool, buffers: Mapping[str, torch.Tensor]) -> Captured:
    """If the model replaces one of these `buffers`, that is recorded as a write to it, as an export has it."""
    with _Recorder(model, follow_sizes) as recorder:
        outputs = model(*inputs)
        for name, tensor in buffers.items():
            if (new := model.get_buffer(name)) is not tensor:
                tensor.copy_(new)
    recorder.graph.output(map_aggregate(outputs, recorder.node_of))
    return fx.GraphModule(nn.Module(), recorder.graph), recorder.given


class _Followed:
    """A number that was worked out from a tensor's size. Arithmetic on it is recorded too."""

    node: fx.Node


class _FollowedInt(_Followed, int):
    pass


class _FollowedFloat(_Followed, float):
    pass


def _followed(value: float, node: fx.Node) -> _FollowedInt | _FollowedFloat:
    number = _FollowedInt(value) if isinstance(value, int) else _FollowedFloat(value)
    number.node = node
    return number


def _plain(value: Argument) -> Argument:
    if isinstance(value, _FollowedInt):
        return int(value)
    if isinstance(value, _FollowedFloat):
        return float(value)
    return value


def _recording(function: _Function, *, reflected: bool = False) -> _Function:
    def method(self: _FollowedInt | _FollowedFloat, *others: Argument) -> object:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        operands = (*others, self) if reflected else (self, *others)
        node = self.node.graph.call_function(function, tuple(getattr(each, "node", each) for each in operands))
        return _followed(function(*map(_plain, operands)), node)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(_Followed, f"__{_name}__", _recording(getattr(operator, _name)))
    setattr(_Followed, f"__r{_name}__", _recording(getattr(operator, _name), reflected=True))
for _name, _function in (("neg", operator.neg), ("round", round)):
    setattr(_Followed, f"__{_name}__", _recording(_function))


class _Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module, follow_sizes: bool) -> None:
        super().__init__()
        self.paths = module_paths(model)
        self.follow_sizes = follow_sizes
        self.graph = fx.Graph()
        self.nodes = WeakIdKeyDictionary()  # by tensor
        self.given: list[torch.Tensor] = []  # inputs and weights, in the order of their placeholders

    def __torch_function__(
        self,
        function: _Function,
        types: object,
        args: tuple[Argument, ...] = (),
        kwargs: dict[str, Argument] | None = None,
    ) -> object:
        plain_args = map_aggregate(args, _plain)
        plain_kwargs = map_aggregate(kwargs or {}, _plain)
        result = function(*plain_args, **plain_kwargs)
        # Reading an attribute, such as x.T, arrives as a call of its descriptor's __get__.
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__  # type: ignore[attr-defined]
        if name in ("shape", "size") and self.follow_sizes:
            return self._sizes(args[0], result, [*plain_args[1:], *plain_kwargs.values()])
        if name != "__setitem__" and not list(leaves(result, torch.Tensor)):
            return result

        node_args = map_aggregate(args, self.node_of)
        node_kwargs = map_aggregate(kwargs or {}, self.node_of)
        if function.__name__ == "__get__":
            node = self.graph.call_function(getattr, (*node_args, name))
        elif name in ("__getitem__", "__setitem__"):
            node = self.graph.call_function(getattr(operator, name.strip("_")), node_args)
        elif getattr(function, "__qualname__", "").startswith(("Tensor.", "TensorBase.")):
            node = self.graph.call_method(name, node_args, node_kwargs)
        else:
            node = self.graph.call_function(function, node_args, node_kwargs)
        node.meta[CALLER] = caller_of(sys._getframe(1), self.paths)
        if isinstance(result, torch.Tensor):
            self.nodes[result] = node
        else:
            for index, tensor in enumerate(leaves(result, torch.Tensor)):
                self.nodes[tensor] = self.graph.call_function(operator.getitem, (node, index))
        return result

    def node_of(self, value: Argument) -> Argument:
        if not isinstance(value, torch.Tensor):
            return value.node if isinstance(value, _Followed) else value
        if value not in self.nodes:
            self.nodes[value] = self.graph.placeholder(f"given_{len(self.given)}")
            self.given.append(value)
        return self.nodes[value]

    def _sizes(self, tensor: Argument, sizes: torch.Size | int, dims: Sequence[Argument]) -> object:
        def followed(size: int, dim: Argument) -> int:
            return cast(int, _followed(size, self.graph.call_method("size", (self.node_of(tensor), dim))))

        if isinstance(sizes, torch.Size):
            return torch.Size([followed(size, dim) for dim, size in enumerate(sizes)])
        return followed(sizes, dims[0])
