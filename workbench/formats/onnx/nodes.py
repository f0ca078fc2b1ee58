"""An ONNX graph's nodes as `FileNode`s."""

from __future__ import annotations

import ast
import contextlib
import graphlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from workbench.formats.graph import FileNode
from workbench.graph.ir import Site
from workbench.results.errors import UnavailableError

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto

_NOT_TAPPED = re.compile("Constant|Sequence(Construct|Empty|Erase|Insert|Map)|SplitToSequence|Optional")
_READ_ONLY_THE_SHAPE = ("Shape", "Size")
_JUMPS = ("Floor", "Ceil", "Round", "Sign", "Mod", "Hardmax", "ThresholdedRelu", "Shrink")
_PRODUCTS = ("MatMul", "Gemm", "Conv")
_READ_SETTINGS = ("Resize", "Upsample", "OneHot")


def nodes_of(graph: GraphProto) -> list[FileNode]:
    """In an order in which they can be computed. Some converters add theirs at the end."""
    seen = Counter[tuple[str, str]]()
    nodes = []
    for proto in graph.node:
        place = _operator_and_module(proto)
        nodes.append(_node(proto, Site(*place, seen[place])))
        seen[place] += 1
    made_by = {name: index for index, node in enumerate(nodes) for name in node.outputs}
    needs = {index: [made_by[name] for name in node.inputs if name in made_by] for index, node in enumerate(nodes)}
    if all(earlier < index for index in needs for earlier in needs[index]):
        return nodes
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError:
        raise UnavailableError("the file's nodes depend on each other in a circle") from None


def subgraphs_of(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from attribute.graphs
        if attribute.HasField("g"):
            yield attribute.g


def _node(proto: NodeProto, site: Site) -> FileNode:
    op = str(proto.op_type)
    return FileNode(
        op,
        str(proto.name),
        site,
        inputs=_reads(proto),
        outputs=tuple(filter(None, proto.output)),
        parsed=proto,
        can_be_tapped=not _NOT_TAPPED.fullmatch(op),
        reads_only_shapes=op in _READ_ONLY_THE_SHAPE,
        jumps=op in _JUMPS,
        is_product=op in _PRODUCTS and not proto.domain,
        reads_settings=op in _READ_SETTINGS,
    )


def _reads(node: NodeProto) -> tuple[str, ...]:
    """With what its subgraphs read from outside."""
    names = list(node.input)
    for graph in subgraphs_of(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [*(name for inner in graph.node for name in _reads(inner)), *(value.name for value in graph.output)]
        names += [name for name in read if name not in own]
    return tuple(dict.fromkeys(filter(None, names)))


def _operator_and_module(node: NodeProto) -> tuple[str, str]:
    """torch's exporter notes both on each node. Its older exporter names a node such as /layer.0/dense/MatMul."""
    notes = {entry.key: str(entry.value) for entry in node.metadata_props}
    operator = re.search(r"target=torch\.ops\.(\w+\.\w+\.\w+)", notes.get("pkg.torch.onnx.fx_node", ""))
    module = _module_path(str(node.name).split("/")[1:-1]) if str(node.name).startswith("/") else ""
    with contextlib.suppress(ValueError, SyntaxError, IndexError, TypeError, KeyError, MemoryError, RecursionError):
        module = str(ast.literal_eval(notes["pkg.torch.onnx.name_scopes"])[-2])
    return operator[1] if operator else f"onnx.{node.op_type}", module


def _module_path(scopes: Sequence[str]) -> str:
    """A numbered module's scope repeats its parent's name, so /layer1/layer1.0/conv1 is layer1.0.conv1."""
    kept: list[str] = []
    for scope in scopes:
        if kept and re.fullmatch(rf"{re.escape(kept[-1])}(\.\d+)+", scope):
            kept.pop()
        kept.append(scope)
    return ".".join(kept)
