"""A broadcast product that is summed at once, as Mamba's scan writes its matrix products: `(a * b).sum(-1)`.

The product in between can hold billions of elements, which no float64 copy or tap has room for. So the two calls are
computed as the one einsum that they amount to.
"""

from __future__ import annotations

import dataclasses
import math
import string
from collections import Counter
from collections.abc import Sequence

from workbench.graph.ir import Graph, Node, Ref, named_arguments

PRODUCT, SUM = "aten.mul.Tensor", "aten.sum.dim_IntList"
_HUGE = 1 << 26  # elements, which are half a gigabyte in float64
_LEAST_GROWTH = 8  # of the product over its larger operand


def is_huge_product(operands: Sequence[Sequence[int]], result: Sequence[int]) -> bool:
    """By the shapes of a multiplication."""
    size = math.prod(result)
    return len(operands) == 2 and size > _HUGE and size >= _LEAST_GROWTH * max(map(math.prod, operands))


def contracted(graph: Graph) -> Graph:
    """With an einsum in the place of each such pair."""
    layouts = graph.layouts
    products = {
        node.outputs[0]: node
        for node in graph.nodes
        if node.site.op == PRODUCT
        and is_huge_product([layouts[name].shape for name in node.inputs], layouts[node.outputs[0]].shape)
    }
    if not products:
        return graph
    uses = Counter([*graph.outputs, *(name for node in graph.nodes for name in node.inputs)])
    nodes: list[Node] = []
    for node in graph.nodes:
        product = products.get(node.inputs[0]) if node.site.op == SUM else None
        if product and nodes[-1] is product and uses[node.inputs[0]] == 1 and _is_plain(product, node, graph):
            nodes[-1] = _as_einsum(product, node, graph)
        else:
            nodes.append(node)
    return dataclasses.replace(graph, nodes=tuple(nodes))


def _is_plain(product: Node, total: Node, graph: Graph) -> bool:
    given = named_arguments(total)
    names = (*product.inputs, *total.outputs)
    are_floats = all(graph.layouts[name].dtype.is_floating_point for name in names)
    return are_floats and bool(given.get("dim")) and not given.get("keepdim")


def _as_einsum(product: Node, total: Node, graph: Graph) -> Node:
    rank = len(graph.layouts[product.outputs[0]].shape)
    letters = string.ascii_letters[:rank]
    summed = {dim % rank for dim in named_arguments(total)["dim"]}
    operands = [letters[rank - len(graph.layouts[name].shape) :] for name in product.inputs]
    kept = "".join(letter for dim, letter in enumerate(letters) if dim not in summed)
    return dataclasses.replace(
        total,
        site=dataclasses.replace(total.site, op="aten.einsum.default"),
        args=(f"{','.join(operands)}->{kept}", [Ref(name) for name in product.inputs]),
        kwargs={},
        after=product.after,
    )
