"""Which of a graph's values would give the model's weights away, and so are never saved."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection

from workbench.graph import ops
from workbench.graph.ir import Graph, Node

# These take only a shape or a dtype from their other tensors.
_LIKE_ANOTHER = re.compile(r"\w+_as|to")
_NO_VALUES = re.compile(r"\w+_like|new_\w+")
_PLACES = re.compile(r"index_(put|copy|fill)_?|(\w+_)?scatter_?|take(_along_dim)?|masked_select|concat\w*|\wstack|tile")


@functools.lru_cache(maxsize=1)
def revealing_values(graph: Graph) -> frozenset[str]:
    """The weights, what is computed from them alone, and whatever holds copies of those, as embedded tokens do.

    A constant of one element is no more than a statistic, and state that the inputs flow into is an activation.
    """
    fed = _fed_by(graph, graph.inputs)
    activations = [name for name, path in graph.state_before.items() if graph.state_after.get(path) in fed]
    fed = _fed_by(graph, [*graph.inputs, *activations])
    found = {name for name, tensor in graph.constants.items() if tensor.numel() > 1 and name not in fed}
    for node in graph.nodes:
        if not found.isdisjoint(_read_by(node)) and (fed.isdisjoint(node.outputs) or _copies(node, graph, found)):
            found.update(node.outputs)
    return frozenset(found)


def _fed_by(graph: Graph, start: Collection[str]) -> set[str]:
    fed = set(start)
    for node in graph.nodes:
        if not fed.isdisjoint((*_read_by(node), *node.after)):
            fed.update(node.outputs)
    return fed


def _read_by(node: Node) -> tuple[str, ...]:
    if _NO_VALUES.fullmatch(node.site.short_op):
        return ()
    return node.inputs[:1] if _LIKE_ANOTHER.fullmatch(node.site.short_op) else node.inputs


def _copies(node: Node, graph: Graph, revealing: Collection[str]) -> bool:
    """Indices and masks only choose what is copied, so a constant counts only if it is of the result's kind."""
    if not (node.is_view or ops.only_moves(node.site) or _PLACES.fullmatch(node.site.short_op)):
        return False
    is_float = graph.layouts[node.outputs[0]].dtype.is_floating_point
    return any(graph.layouts[name].dtype.is_floating_point == is_float for name in _read_by(node) if name in revealing)
