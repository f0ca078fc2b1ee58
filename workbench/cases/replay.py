"""An exported program as an ordinary module, which takes its inputs in order and gives a tuple.

The program's own module refuses `.eval()`, and pickling it traces its code again, which loses the names of its layers.
Here the graph is plain data, and each operator runs inside a module that has the name of the layer it came from.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

_GUARDS = "_guards_fn"  # Checks that inputs have the example's shapes, which the loader has done.


@dataclass(frozen=True)
class Result:
    """Stands for the result of an earlier step."""

    name: str


@dataclass(frozen=True)
class Step:
    name: str
    kind: str  # fx's `op`
    target: Any
    arguments: Any
    layer: str
    frees: tuple[str, ...]  # Results that no later step needs.


class Layer(nn.Module):
    """Holds a layer's weights, and runs an operator in its name."""

    def forward(self, *args: Any, operator: Any, options: dict[str, Any]) -> Any:
        return operator(*args, **options)


class Replay(nn.Module):
    _steps: tuple[Step, ...]
    _branches: dict[str, tuple[Step, ...]]  # The subgraphs of control flow, by their dotted names.

    def forward(self, *inputs: Any) -> Any:
        return self._run(self._steps, *inputs)

    def _run(self, steps: tuple[Step, ...], *inputs: Any) -> Any:
        values: dict[str, Any] = {}
        pending = iter(inputs)
        for step in steps:
            args, kwargs = _resolve(step.arguments, values)
            if step.kind == "output":
                return tuple(args[0]) if isinstance(args[0], list | tuple) else args[0]
            values[step.name] = next(pending) if step.kind == "placeholder" else self._evaluate(step, args, kwargs)
            for name in step.frees:
                del values[name]
        raise AssertionError("Every graph ends with its output.")

    def _evaluate(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if step.kind == "get_attr":
            if step.target in self._branches:
                return functools.partial(self._run, self._branches[step.target])
            return _follow(self, step.target)
        operator = _follow(torch.ops, step.target) if isinstance(step.target, str) else step.target
        if not step.layer:
            return operator(*args, **kwargs)
        return self.get_submodule(step.layer)(*args, operator=operator, options=kwargs)


def replayed(module: fx.GraphModule) -> Replay:
    replay = Replay()
    replay._branches = {}
    replay._steps = tuple(_steps(module, "", replay))
    return replay.eval()


def _steps(module: fx.GraphModule, prefix: str, replay: Replay) -> Iterator[Step]:
    nodes = [node for node in module.graph.nodes if node.target != _GUARDS]
    last_user = {used: node for node in nodes for used in node.all_input_nodes}
    for node in nodes:
        target, layer = node.target, ""
        if node.op == "get_attr":
            target = f"{prefix}{target}"
            _adopt(_follow(module, str(node.target)), target, replay)
        elif isinstance(target, torch._ops.HigherOrderOperator):  # Operators do not pickle, so they go by name.
            target = f"higher_order.{target.name()}"
        elif isinstance(target, torch._ops.OpOverload):
            target, (layer, _) = str(target), [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
            layer = layer if all(part.isidentifier() or part.isdigit() for part in layer.split(".")) else ""
            _layer_at(layer, replay)
        frees = tuple(used.name for used in node.all_input_nodes if last_user[used] is node)
        yield Step(node.name, node.op, target, _resolve((node.args, node.kwargs), {}), layer, frees)


def _adopt(value: Any, name: str, replay: Replay) -> None:
    if isinstance(value, fx.GraphModule):
        replay._branches[name] = tuple(_steps(value, f"{name}.", replay))
        return
    path, _, leaf = name.rpartition(".")
    owner = _layer_at(path, replay)
    if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
        owner.register_buffer(leaf, value)  # Constants too, so that they move to a device with the weights.
    else:
        setattr(owner, leaf, value)


def _layer_at(path: str, root: nn.Module) -> nn.Module:
    for name in filter(None, path.split(".")):
        if not hasattr(root, name):
            root.add_module(name, Layer())
        root = getattr(root, name)
    return root


def _resolve(argument: Any, values: dict[str, Any]) -> Any:
    """Nodes become Results, and Results their values."""
    if isinstance(argument, fx.Node):
        return Result(argument.name)
    if isinstance(argument, Result):
        return values[argument.name]
    if isinstance(argument, dict):
        return {key: _resolve(item, values) for key, item in argument.items()}
    if isinstance(argument, list | tuple):
        return (list if isinstance(argument, list) else tuple)(_resolve(item, values) for item in argument)
    return argument


def _follow(root: Any, dotted: str) -> Any:
    return functools.reduce(getattr, dotted.split("."), root)
