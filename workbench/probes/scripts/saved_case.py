"""Reads the reduced case that an investigation saved."""

from __future__ import annotations

import re

from workbench.graph.ir import Graph, Tensors
from workbench.graph.serialization import graph_from_json
from workbench.numerics.layout import restride
from workbench.results.errors import InputError
from workbench.results.investigation import Investigation
from workbench.results.records import Reproducer

# A folder may come from a stranger, so only these operators are taken from it.
_HARMLESS_OP = re.compile(r"(aten|torchao|quantized_decomposed)\.(?!.*(file|save|load|print|set_|warn|assert))\w+\.\w+")
DAMAGE = (ValueError, KeyError, TypeError, IndexError, AttributeError, RuntimeError)


def read_reduced(found: Investigation, saved: Reproducer) -> tuple[Graph, list[Tensors]]:
    """Its graph, and the inputs of each call. The last call is the one that fails."""
    assert saved.graph is not None
    try:
        graph = graph_from_json(saved.graph, found.tensor)
        if refused := [node.site.op for node in graph.nodes if not _HARMLESS_OP.fullmatch(node.site.op)]:
            raise ValueError(f"it calls {refused[0][:60]}, which is no plain arithmetic")
        strides = [graph.layouts[name].stride for name in graph.inputs]
        *earlier, last = ([found.tensor(name) for name in call] for call in saved.graph["calls"])
        return graph, [*map(tuple, earlier), tuple(map(restride, last, strides))]
    except DAMAGE as error:
        raise unusable(found, error) from None


def unusable(found: Investigation, error: Exception) -> InputError:
    return InputError(f"The reduced case in {found.folder} cannot be used: {error}.")
