"""An exported program as an ordinary module, which takes its inputs in order and gives a tuple.

The program's own module refuses `.eval()`, and pickling it traces its code again, which loses the names of its layers.
Here the graph is plain data, and each operator runs inside a module that has the name of the layer it came from.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

_GUARDS = "_guards_fn"  # Checks that inputs have the example's shapes, which the loader has done.


@dataclass(frozen=True)
class ValueOf:
    """Stands for the result of an earlier instruction."""

    name: str


@dataclass(frozen=True)
class Instruction:
    name: str
    kind: str  # fx's `op`
    target: str | Callable[..., object]
    arguments: object
    layer: str
    frees: tuple[str, ...]  # Results that no later instruction needs.


class Layer(nn.Module):
    """Holds a layer's weights, and runs an operator in its name."""

    def forward(self, *args: object, operator: Callable[..., object], options: dict[str, object]) -> object:
        return operator(*args, **options)


class ExportedModule(nn.Module):
    _instructions: tuple[Instruction, ...]
    _branches: dict[str, tuple[Instruction, ...]]  # The subgraphs of control flow, by their dotted names.

    def forward(self, *inputs: object) -> object:
        return self._run(self._instructions, *inputs)

    def _run(self, instructions: tuple[Instruction, ...], *inputs: object) -> object:
        values: dict[str, object] = {}
        pending = iter(inputs)
        for instruction in instructions:
            args, kwargs = _resolve(instruction.arguments, values)
            if instruction.kind == "output":
                return tuple(args[0]) if isinstance(args[0], list | tuple) else args[0]
            values[instruction.name] = (
                next(pending) if instruction.kind == "placeholder" else self._evaluate(instruction, args, kwargs)
            )
            for name in instruction.frees:
                del values[name]
        raise AssertionError("Every graph ends with its output.")

    def _evaluate(self, instruction: Instruction, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        if instruction.kind == "get_attr":
            name = str(instruction.target)
            return functools.partial(self._run, self._branches[name]) if name in self._branches else _follow(self, name)
        operator = _follow(torch.ops, instruction.target) if isinstance(instruction.target, str) else instruction.target
        if not instruction.layer:
            return operator(*args, **kwargs)
        return self.get_submodule(instruction.layer)(*args, operator=operator, options=kwargs)


def as_module(module: fx.GraphModule) -> ExportedModule:
    replay = ExportedModule()
    replay._branches = {}
    replay._instructions = tuple(_instructions(module, "", replay))
    return replay.eval()


def _instructions(module: fx.GraphModule, prefix: str, replay: ExportedModule) -> Iterator[Instruction]:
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
            target = str(target)
            layer, _ = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
            layer = layer if all(part.isidentifier() or part.isdigit() for part in layer.split(".")) else ""
            _layer_at(layer, replay)
        frees = tuple(used.name for used in node.all_input_nodes if last_user[used] is node)
        yield Instruction(node.name, node.op, target, _resolve((node.args, node.kwargs), {}), layer, frees)


def _adopt(value: object, name: str, replay: ExportedModule) -> None:
    if isinstance(value, fx.GraphModule):
        replay._branches[name] = tuple(_instructions(value, f"{name}.", replay))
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


def _resolve(argument: object, values: dict[str, object]) -> Any:
    """Replace each fx node by a ValueOf when recording, and each ValueOf by its value when running."""
    if isinstance(argument, fx.Node):
        return ValueOf(argument.name)
    if isinstance(argument, ValueOf):
        return values[argument.name]
    if isinstance(argument, dict):
        return {key: _resolve(item, values) for key, item in argument.items()}
    if isinstance(argument, list | tuple):
        return (list if isinstance(argument, list) else tuple)(_resolve(item, values) for item in argument)
    return argument


def _follow(root: object, dotted: str) -> Any:
    return functools.reduce(getattr, dotted.split("."), root)
