"""Captures a model as a `ModelProgram`."""

from __future__ import annotations

import builtins
import dataclasses
import math
import operator
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import fx, nn
from torch.fx.graph import magic_methods
from torch.fx.node import _get_qualified_name

from workbench.graph.ir import Site, Tensors, identifier, leaves
from workbench.graph.programs.program import ModelProgram, Statement
from workbench.graph.programs.record import CALLER, Captured, record
from workbench.graph.programs.source import python_literal
from workbench.graph.tracing.watch import Call, is_users_file, watching

# Exporters add these to check their own assumptions about sizes and dtypes.
_CHECKS = re.compile(r"_assert_|sym_constrain_range")
# These only wrap or flag a tensor, such as one that torch.tensor has made. They compute nothing.
_LEFT_BY_TRACING = ("lift_fresh", "lift_fresh_copy", "detach", "detach_", "requires_grad_")
_PUBLIC_HOMES = (("F.", nn.functional), ("torch.", torch), ("math.", math), ("operator.", operator), ("", builtins))


def capture(model: nn.Module, calls: Sequence[Tensors], state: Collection[str] = ()) -> ModelProgram:
    """The model's last call. If the `calls` differ in their sizes, the program works those out as the model does.

    `state` names the buffers that calls change. The program starts from the values that they have now.
    """
    buffers = {name: model.get_buffer(name) for name in state}
    initial = {id(tensor): tensor.clone() for tensor in buffers.values()}
    shapes = [[call[index].shape for call in calls if call[index:]] for index in range(len(calls[-1]))]
    inputs, trial_inputs = (tuple(tensor.clone() for tensor in calls[-1]) for _ in range(2))
    with torch.no_grad():
        has_control_flow = _has_control_flow(model, trial_inputs)
        for name, tensor in buffers.items():
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, tensor.copy_(initial[id(tensor)]))
        if has_control_flow:  # Only an export sees the branch that is not taken.
            module, given = _exported(model, inputs, shapes)
        else:
            follow_sizes = any(len(set(own)) > 1 for own in shapes)
            module, given = record(model, inputs, follow_sizes=follow_sizes, buffers=buffers)

    # The names are all new, so that none of the model's own words reaches a reproducer.
    input_names = {id(tensor): f"x_{index}" for index, tensor in enumerate(inputs)}
    values = dict(zip(module.graph.find_nodes(op="placeholder"), given, strict=True))
    names = {node: f"{_stem(node)}_{index}" for index, node in enumerate(module.graph.nodes)}
    names |= {node: input_names[id(value)] for node, value in values.items() if id(value) in input_names}
    constants = {
        names[node]: initial.get(id(value), value).detach()
        for node, value in values.items()
        if isinstance(value, torch.Tensor) and id(value) not in input_names
    }
    placeholders = {node: f"${{{name}}}" for node, name in names.items()}
    statements = {
        node: Statement(names[node], code, tuple(names[other] for other in node.all_input_nodes))
        for node in module.graph.nodes
        if (code := _code(node, module, placeholders))
    }
    outputs = tuple(names[node] for node in module.graph.output_node().all_input_nodes)
    changed = tuple(names[node] for node, value in values.items() if id(value) in initial)
    program = ModelProgram(tuple(input_names.values()), constants, tuple(statements.values()), outputs, changed)
    return dataclasses.replace(program, statements=_with_sites(statements, program.start(calls[-1])))


def _has_control_flow(model: nn.Module, inputs: Tensors) -> bool:
    with watching(model, Call.run) as watcher:
        model(*inputs)
    return watcher.met_control_flow


def _exported(model: nn.Module, inputs: Tensors, shapes: Sequence[Sequence[torch.Size]]) -> Captured:
    """`shapes` holds those of each input in all the calls."""
    dynamic = tuple(
        {dim: torch.export.Dim.AUTO for dim, sizes in enumerate(zip(*own, strict=False)) if len(set(sizes)) > 1} or None
        for own in shapes
    )
    program = torch.export.export(model, inputs, dynamic_shapes=(dynamic,) if any(dynamic) else None)
    held = {**program.state_dict, **program.constants}
    given = iter(inputs)
    return program.graph_module, [
        held[s.target] if s.target else next(given) for s in program.graph_signature.input_specs
    ]


def _stem(node: fx.Node) -> str:
    if node.op in ("placeholder", "get_attr"):
        return "w" if node.op == "placeholder" else "body"
    return identifier(getattr(node.target, "__name__", str(node.target)).partition(".")[0])


def _code(node: fx.Node, module: fx.GraphModule, names: Mapping[fx.Node, str]) -> str:
    """The node as Python; nothing for one that does no work."""

    def spell(value: object) -> str:
        return python_literal(value, lambda item: names[item] if isinstance(item, fx.Node) else None)

    if node.op in ("placeholder", "output") or _CHECKS.search(str(node.target)):
        return ""
    if node.op == "get_attr":
        return _function(names[node], module.get_submodule(str(node.target)))
    args = [*map(spell, node.args)]
    name = getattr(node.target, "__name__", "")
    keywords = [f"{key}={spell(value)}" for key, value in node.kwargs.items()]
    if node.target is operator.setitem:
        return f"{args[0]}[{_subscript(node.args[1], spell)}] = {args[2]}"
    if node.target is operator.getitem:
        return f"{names[node]} = {args[0]}[{_subscript(node.args[1], spell)}]"
    if isinstance(node.target, str):  # It is a method.
        return f"{names[node]} = {args[0]}.{node.target}({', '.join([*args[1:], *keywords])})"
    if name in magic_methods and node.target is getattr(operator, name, None):
        return f"{names[node]} = {magic_methods[name].format(*args)}"
    public = (prefix + name for prefix, home in _PUBLIC_HOMES if getattr(home, name, None) is node.target)
    return f"{names[node]} = {next(public, None) or _get_qualified_name(node.target)}({', '.join([*args, *keywords])})"


def _subscript(index: object, spell: Callable[[object], str]) -> str:
    """What stands between the brackets, as in x[:, 2:5]."""
    if isinstance(index, tuple) and len(index) > 1:
        return ", ".join(_subscript(part, spell) for part in index)
    if isinstance(index, slice):
        parts = ("" if part is None else spell(part) for part in (index.start, index.stop, index.step))
        return ":".join(parts).removesuffix(":")
    return "..." if index is Ellipsis else spell(index)


def _function(name: str, module: nn.Module) -> str:
    """A branch, or the body of a loop."""
    assert isinstance(module, fx.GraphModule)
    names = {
        node: f"{'v' if node.op == 'placeholder' else _stem(node)}{i}" for i, node in enumerate(module.graph.nodes)
    }
    lines = [code for node in module.graph.nodes if (code := _code(node, module, names))]
    result = python_literal(module.graph.output_node().args[0], lambda i: names[i] if isinstance(i, fx.Node) else None)
    parameters = ", ".join(names[node] for node in module.graph.nodes if node.op == "placeholder")
    return f"def {name}({parameters}):\n" + textwrap.indent("\n".join([*lines, f"return {result}"]), "    ")


def _with_sites(statements: Mapping[fx.Node, Statement], values: dict[str, object]) -> tuple[Statement, ...]:
    """Runs the statements once, from these values, to name each by the operator that it calls."""
    counts: Counter[tuple[str, str]] = Counter()
    calls: list[Call] = []

    def note(call: Call) -> object:
        if call.site.short_op not in _LEFT_BY_TRACING:
            calls.append(call)
        return call.run()

    def named(node: fx.Node, statement: Statement) -> Statement:
        calls.clear()
        with watching(nn.Module(), note):
            gives_tensors = bool(list(leaves(statement.run(values), torch.Tensor)))
        beyond_graph = statement.beyond_graph
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            op = f"higher_order.{node.target.name()}"
            beyond_graph = "control flow"
        elif calls and calls[-1].written:
            op = calls[-1].site.op
            beyond_graph = "writes in place"
        elif calls and gives_tensors:
            op = calls[-1].site.op
            beyond_graph = "takes a size" if any(isinstance(values[n], int | float) for n in statement.uses) else ""
        else:
            return statement
        path, source = node.meta.get(CALLER) or _caller_in_export(node)
        counts[op, path] += 1
        site = Site(op, path, counts[op, path] - 1)
        is_composite = len(calls) > 1 and node.target not in (operator.getitem, operator.setitem)
        composite = getattr(node.target, "__name__", str(node.target)) if is_composite else ""
        return dataclasses.replace(statement, site=site, source=source, beyond_graph=beyond_graph, composite=composite)

    return tuple(named(node, statement) for node, statement in statements.items())


def _caller_in_export(node: fx.Node) -> tuple[str, tuple[str, int]]:
    """The module's path, less the wrapper that the model was exported in, and the user's line of source."""
    path = next((path for path, _ in reversed(node.meta.get("nn_module_stack", {}).values())), "")
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    source = next(((file, int(line)) for file, line in reversed(frames) if is_users_file(file)), ("", 0))
    return path.partition(".")[2], source
