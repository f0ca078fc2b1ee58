"""A graph as the Python that a person would write."""

from __future__ import annotations

import inspect
import linecache
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from torch.nn import functional

from workbench.graph.ir import Graph, Node, Ref, identifier, resolve_op
from workbench.graph.quantized.qdq import without_detours

_FUNCTIONAL_NAMES = {"log_sigmoid": "logsigmoid"}


def source_line(source: tuple[str, int]) -> str:
    """Where the model makes the call: "model.py:12: x = self.act(x)"."""
    file, line = source
    text = linecache.getline(file, line).strip()[:160]
    # A notebook's cell is compiled under the name of a temporary file, which only its shell can translate.
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell.compile.format_code_name(file) if shell else None
    where = f"{' '.join(cell)}, line {line}" if cell else f"{Path(file).name}:{line}"
    if not file:
        return ""
    return f"{where}: {text}" if text else where


def variable_names(graph: Graph) -> dict[str, str]:
    """Weights are named for the argument that they are, inputs x, and results for their operator."""
    roles: dict[str, str] = {}
    for node in graph.nodes:
        for argument, value in zip(resolve_op(node.site.op)._schema.arguments, node.args, strict=False):
            if isinstance(value, Ref) and argument.name not in ("self", "input", "other"):
                roles.setdefault(value.name, argument.name)
    stems = {name: roles.get(name, "weight") for name in graph.constants}
    stems |= {name: roles.get(name, "x") for name in graph.inputs}
    stems |= {name: identifier(node.site.short_op) + "_out" for node in graph.nodes for name in node.outputs}
    stems |= {name: "y" for name in graph.outputs if name not in (*graph.inputs, *graph.constants)}
    totals = Counter(stems.values())
    seen = Counter[str]()
    names = {}
    for name, stem in stems.items():
        seen[stem] += 1
        names[name] = stem if totals[stem] == 1 else f"{stem}{seen[stem]}"
    return names


def forward_lines(graph: Graph, names: Mapping[str, str], *, plain: bool = False) -> list[str]:
    """The body of a forward method. `plain` calls every operator as torch.ops.aten.NAME, which is always exact."""
    spelled = {name: f"self.{text}" if name in graph.constants else text for name, text in names.items()}
    device = f"{spelled[graph.inputs[0]]}.device" if graph.inputs else '"cpu"'
    written = graph.written()
    lines = [
        f"{names[name]} = {spelled[name]}.clone()" for name in (*graph.inputs, *graph.constants) if name in written
    ]
    spelled |= {name: names[name] for name in written if name in names}
    nodes = without_detours(graph).nodes
    used = {*graph.outputs, *(name for node in nodes for name in node.inputs)}
    for node in nodes:
        function = f"torch.ops.{node.site.op}" if plain else _function(node)
        call = f"{function}({', '.join(_arguments(node, function, spelled, device))})"
        if used.isdisjoint(node.outputs):  # It is called for what it writes.
            lines.append(call)
            continue
        targets = ", ".join(spelled[name] if name in used else "_" for name in node.outputs)
        if len(node.outputs) == 1 and not _returns_one_tensor(node):
            targets += ","
        lines.append(f"{targets} = {call}")
    return [*lines, f"return {python_tuple(spelled[name] for name in graph.outputs)}"]


def _arguments(node: Node, function: str, names: Mapping[str, str], device: str) -> list[str]:
    """Options of torch.nn.functional are passed by name, and only where they are not the default."""
    arguments = []
    by_name = False  # Once one argument is passed by name, the rest must be.
    for parameter, value in zip(resolve_op(node.site.op)._schema.arguments, node.args, strict=False):
        by_name |= parameter.has_default_value() and not isinstance(value, Ref) and function.startswith("F.")
        if not by_name:
            arguments.append(_literal(value, names, device))
        elif value != parameter.default_value:
            arguments.append(f"{parameter.name}={_literal(value, names, device)}")
    return [*arguments, *(f"{key}={_literal(value, names, device)}" for key, value in node.kwargs.items())]


def _returns_one_tensor(node: Node) -> bool:
    returns = resolve_op(node.site.op)._schema.returns
    return len(returns) == 1 and isinstance(returns[0].type, torch.TensorType)


def _function(node: Node) -> str:
    """The public name, where it is the very binding of this operator and so takes the same arguments."""
    name = node.site.short_op
    if node.site.op.startswith("aten.") and not name.startswith("_"):
        public = _FUNCTIONAL_NAMES.get(name, name)
        if inspect.isbuiltin(getattr(functional, public, None)):
            return f"F.{public}"
        if inspect.isbuiltin(getattr(torch, name, None)):
            return f"torch.{name}"
    return f"torch.ops.{node.site.op.removesuffix('.default')}"


def _literal(value: object, names: Mapping[str, str], device: str) -> str:
    def spell(part: object) -> str | None:
        if isinstance(part, Ref):
            return names[part.name]
        return device if isinstance(part, torch.device) else None

    return python_literal(value, spell)


def python_tuple(items: Iterable[str]) -> str:
    """The source of a tuple, from that of its items."""
    listed = list(items)
    return f"({listed[0]},)" if len(listed) == 1 else f"({', '.join(listed)})"


def python_literal(value: object, spell: Callable[[object], str | None]) -> str:
    """An argument as Python. `spell` is asked first about each part, and gives the name of one that is a variable."""
    if name := spell(value):
        return name
    if isinstance(value, list | tuple):
        items = [python_literal(item, spell) for item in value]
        return f"[{', '.join(items)}]" if isinstance(value, list) else python_tuple(items)
    if isinstance(value, slice):
        return f"slice{python_literal((value.start, value.stop, value.step), spell)}"
    if isinstance(value, torch.device):
        return repr(str(value))
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)
