"""Spells nodes of an ONNX file as source, for a reproducer."""

from __future__ import annotations

import keyword
from collections.abc import Iterator, Mapping, Sequence

from workbench.formats.graph import FileNode
from workbench.results.errors import UnavailableError

_MAKE_FILE = """from onnx import ValueInfoProto, helper, numpy_helper

def make_file(inputs, constants):
    nodes = [{nodes},]
    graph_inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    graph_outputs = [ValueInfoProto(name=name) for name in nodes[-1].output]
    weights = [numpy_helper.from_array(x, name) for name, x in constants.items()]
    graph = helper.make_graph(nodes, "repro", graph_inputs, graph_outputs, weights)
    opsets = [{opsets}]
    return helper.make_model(graph, opset_imports=opsets, ir_version={ir_version}).SerializeToString()
"""


def make_file_source(
    nodes: Sequence[FileNode], names: Mapping[str, str], opsets: Sequence[tuple[str, int]], ir_version: int
) -> str:
    names = {"": "", **names}  # An optional input that is left out has no name.
    return _MAKE_FILE.format(
        nodes=", ".join(_made(node, names) for node in nodes),
        opsets=", ".join(f"helper.make_opsetid({domain!r}, {version})" for domain, version in opsets),
        ir_version=ir_version,
    )


def _made(node: FileNode, names: Mapping[str, str]) -> str:
    proto = node.parsed
    attributes = list(_attributes(node))
    arguments = [repr(node.op), repr([names[n] for n in proto.input]), repr([names[n] for n in proto.output])]
    if proto.domain:
        arguments.append(f"domain={proto.domain!r}")
    for name, value in attributes:
        if name.isidentifier() and not keyword.iskeyword(name):
            arguments.append(f"{name}={value!r}")
        else:  # The name comes from the file, so it must stay a string.
            arguments.append(f"**{ {name: value}!r}")
    return f"helper.make_node({', '.join(arguments)})"


def _attributes(node: FileNode) -> Iterator[tuple[str, object]]:
    from onnx import helper

    for attribute in node.parsed.attribute:
        value = helper.get_attribute_value(attribute)
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, int | float | bytes) for item in items):
            raise UnavailableError(f"A script cannot hold the {attribute.name} of {node}, which may be private.")
        yield attribute.name, value.decode(errors="replace") if isinstance(value, bytes) else value
