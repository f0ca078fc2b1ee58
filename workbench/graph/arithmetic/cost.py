"""What it costs to run a graph, which decides how its reference is computed."""

from __future__ import annotations

import math

import torch

from workbench.graph import ops
from workbench.graph.arithmetic.contractions import contracted
from workbench.graph.ir import Graph, Node
from workbench.numerics import gpu

# A pass over fewer elements than this takes about a quarter of a second.
_SMALL_GRAPH = 1 << 23
# From this many multiplications, float64 and the floor's trials take over ten seconds of two cores.
_LARGE_GRAPH = 5e10
# An operator on its way to a rounded result holds about this many float64 copies of its operands and its output.
_WORKING_COPIES = 3


def elements_of(graph: Graph) -> int:
    """How many it makes and holds, which the cost of a pass follows."""
    made = sum(graph.layouts[node.outputs[0]].numel for node in graph.nodes if not node.is_view)
    return made + sum(tensor.numel() for tensor in graph.constants.values())


def is_small(graph: Graph) -> bool:
    """Whether one more pass over it costs little."""
    return elements_of(graph) < _SMALL_GRAPH


def is_large(graph: Graph) -> bool:
    return sum(_multiplications(node, graph) for node in graph.nodes) >= _LARGE_GRAPH


def gpu_for(graph: Graph) -> torch.device | None:
    """The GPU that should do our arithmetic on this graph, if any. Quantized operators stay on the CPU."""
    if gpu.current() is None or not graph.inputs or any(ops.is_quantization(node.site) for node in graph.nodes):
        return None
    names = (name for node in graph.nodes for name in (*node.inputs, *node.outputs))
    return gpu.device_for(max((graph.layouts[name].numel for name in names), default=0))


def peak_bytes(graph: Graph) -> int:
    """About the most that a float64 pass holds at once, beside the weights, which are mapped from their files."""
    graph = contracted(graph)
    dropped = graph.last_uses()
    held: dict[str, int] = {}
    peak = 0
    for node in graph.nodes:
        if not node.is_view:
            held |= {name: graph.layouts[name].numel for name in node.outputs}
            largest = max(graph.layouts[name].numel for name in (*node.inputs[:1], *node.outputs))
            peak = max(peak, sum(held.values()) + _WORKING_COPIES * largest)
        for name in dropped[node]:
            held.pop(name, None)
    return peak * torch.float64.itemsize


def _multiplications(node: Node, graph: Graph) -> int:
    if not ops.holds_products(node.site) or len(node.inputs) < 2:
        return 0
    first, second = (graph.layouts[name].shape or (1,) for name in node.inputs[:2])
    if "conv" in node.site.short_op:
        terms = math.prod(second[1:])
    elif "attention" in node.site.op:
        terms = 2 * math.prod(second[-2:-1])
    else:  # The first operand of addmm is its bias.
        terms = (second if "add" in node.site.short_op else first)[-1]
    return graph.layouts[node.outputs[0]].numel * terms
