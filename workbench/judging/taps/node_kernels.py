"""Judges the integer kernels of a file that spells each as dequantize, a product, and quantize.

A tap inside one would have the engine run another kernel, or return a value that the kernel has not finished. So the
whole is read into torch, and judged as a quantized model's layer is.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from workbench.execution.reference.nodes import NodeReferences
from workbench.formats.arrays import to_tensor
from workbench.formats.graph import FileGraph, FileNode, Value
from workbench.graph import cut
from workbench.graph.quantized import qdq
from workbench.graph.tracing.tap import Observation
from workbench.graph.tracing.trace import trace
from workbench.judging.operators.check import Judgement, judge_operator
from workbench.judging.taps.node_module import NodesAsModule


@dataclass(frozen=True)
class WrongKernel:
    product: FileNode
    nodes: Sequence[FileNode]  # all that an engine needs to see the kernel, from floats to floats
    judgement: Judgement
    is_confirmed: bool  # Two references agree on what the product gives.


def wrong_kernel(references: NodeReferences, name: str, seen: Mapping[str, Value]) -> WrongKernel | None:
    """The kernel that gives the integers of this name, if there is one and it is wrong.

    Args:
        seen: The engine's values at the file's borders.
    """
    graph = references.graph
    stretch = graph.leading_to([name], known=seen)
    products = [node for node in stretch if node.is_product]
    dequantize = next((node for node in graph.nodes if node.inputs[:1] == (name,)), None)
    if len(products) != 1 or dequantize is None or not stretch[-1].gives_levels or stretch[-1].is_product:
        return None
    read = _read_from_outside(stretch) & graph.varying
    if not read <= seen.keys():
        return None

    inputs = {each: to_tensor(seen[each]) for each in read}
    try:
        traced, _ = trace(_as_module(graph, [*stretch, dequantize], list(inputs)), tuple(inputs.values()))
        (output,) = _as_module(graph, [dequantize], [name])(to_tensor(seen[name]))
    except NotImplementedError:
        return None
    readings = [node for node in traced.nodes if qdq.is_reading(node)]
    if not readings:
        return None
    kernel = Observation(cut.up_to(traced, readings[-1].outputs), tuple(inputs.values()), (output,))
    judgement = judge_operator(kernel, references.narrow)
    if judgement.status == "ok":
        return None
    quantizers = [node for node in graph.nodes if node.gives_levels and not read.isdisjoint(node.outputs)]
    nodes = [*quantizers, *stretch, dequantize]
    return WrongKernel(products[0], nodes, judgement, _references_agree(references, stretch, products[0], seen))


def _as_module(graph: FileGraph, nodes: Sequence[FileNode], varying: Sequence[str]) -> NodesAsModule:
    weights = {name: graph.weight(name) for name in _read_from_outside(nodes) - set(varying)}
    return NodesAsModule(graph, nodes, varying, weights)


def _read_from_outside(nodes: Sequence[FileNode]) -> set[str]:
    return {name for node in nodes for name in node.inputs} - {name for node in nodes for name in node.outputs}


def _references_agree(
    references: NodeReferences, stretch: Sequence[FileNode], product: FileNode, seen: Mapping[str, Value]
) -> bool:
    graph = references.graph
    values = {name: seen[name] if name in seen else graph.weight(name) for name in _read_from_outside(stretch)}
    for node in stretch[: stretch.index(product)]:
        values.update(zip(node.outputs, references.compute(node, values), strict=True))
    given = {name: values[name] for name in product.inputs}
    return references.vote(product, given, lambda *_: False).confirmed_by is not None
