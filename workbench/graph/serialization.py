"""Graphs as JSON. Unlike a pickle or a .pt2, that crosses between torch releases, and reading it runs nothing."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from workbench.graph.ir import Graph, Node, Ref, Site
from workbench.numerics.layout import Layout, restride

GraphJson = dict[str, Any]  # as `graph_to_json` lays it out
Key = TypeVar("Key")

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def graph_to_json(graph: Graph, put: Callable[[torch.Tensor], object]) -> GraphJson:
    """`put` keeps a constant somewhere and returns what `graph_from_json` will hand to `get`."""
    used = [*graph.inputs, *graph.constants, *(name for node in graph.nodes for name in node.outputs)]
    state = {"state_before": dict(graph.state_before), "state_after": dict(graph.state_after)}
    return {
        **{key: value for key, value in state.items() if value},
        "inputs": list(graph.inputs),
        "outputs": list(graph.outputs),
        "layouts": {name: graph.layouts[name].to_json() for name in used},
        "constants": {name: put(tensor) for name, tensor in graph.constants.items()},
        "nodes": [
            {
                "site": [node.site.op, node.site.module, node.site.occurrence],
                "args": _encode(node.args),
                "kwargs": {key: _encode(value) for key, value in node.kwargs.items()},
                "outputs": list(node.outputs),
                "source": list(node.source),
                "is_view": node.is_view,
                "writes": list(node.writes),
                "after": list(node.after),
            }
            for node in graph.nodes
        ],
    }


def graph_from_json(data: GraphJson, get: Callable[[Key], torch.Tensor]) -> Graph:
    # Names end up in the source that torch.fx generates.
    layouts = {_name(name): Layout.from_json(layout) for name, layout in data["layouts"].items()}
    nodes = tuple(
        Node(
            Site(*node["site"]),
            tuple(map(_decode, node["args"])),
            {_name(key): _decode(value) for key, value in node["kwargs"].items()},
            tuple(node["outputs"]),
            tuple(node["source"]),
            node["is_view"],
            tuple(node["writes"]),
            tuple(node["after"]),
        )
        for node in data["nodes"]
    )
    constants = {name: restride(get(key), layouts[name].stride) for name, key in data["constants"].items()}
    state = data.get("state_before", {}), data.get("state_after", {})
    return Graph(tuple(map(_name, data["inputs"])), nodes, tuple(data["outputs"]), layouts, constants, *state)


def _name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise ValueError(f"{text[:40]!r} is not a name")
    return text


def _encode(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if isinstance(value, Ref):
        return {"ref": value.name}
    if isinstance(value, _TORCH_CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": None}  # always the one that runs the graph
    if isinstance(value, complex):
        return {"complex": [repr(value.real), repr(value.imag)]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    return value if isinstance(value, bool | int | float | str) else None


def _decode(value: object) -> object:
    match value:
        case list():
            return [_decode(item) for item in value]
        case {"ref": name}:
            return Ref(name)
        case {"torch": name} if isinstance(vars(torch).get(name), _TORCH_CONSTANTS):
            return vars(torch)[name]
        case {"device": _}:
            return torch.device("cpu")
        case {"complex": [real, imag]}:
            return complex(float(real), float(imag))
        case {"float": text}:
            return float(text)
        case dict():
            raise ValueError("an argument is of no known kind")
    return value
