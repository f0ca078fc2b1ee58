"""Reads the graph inside an XNNPACK delegate."""

from collections.abc import Mapping

from workbench.formats.pte.audit.container import delegate_graph
from workbench.formats.pte.audit.declared import Operand, Operator
from workbench.formats.pte.audit.flatbuffer import FlatbufferTable, MalformedError, Region
from workbench.formats.pte.audit.schema import load_schema
from workbench.formats.pte.audit.shapes import checked_shape

_SCHEMA = "backends/xnnpack/serialization/schema.fbs"
_NO_VALUE = 0xFFFFFFFF

# Quantized types keep XNNPACK's names, since torch has none for them.
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def graph_in(payload: Region) -> FlatbufferTable | None:
    """None for a format that we do not read."""
    region = delegate_graph(payload, b"XH00", (b"XN00", b"XN01"))
    return region.root(load_schema(_SCHEMA), "XNNGraph") if region else None


def read_operators(payload: Region) -> tuple[Operator, ...] | None:
    graph = graph_in(payload)
    if graph is None:
        return None
    tensors = (_tensor(value["xvalue_union"]) for value in graph["xvalues"])
    operands = {tensor["id_out"]: _operand(tensor) for tensor in tensors}
    return tuple(_operator(node["xnode_union"], operands) for node in graph["xnodes"])


def _tensor(value: FlatbufferTable | None) -> FlatbufferTable:
    if value and value.kind == "XNNQuantizedTensorValue":
        value = value["tensor_value"]
    if value is None:
        raise MalformedError("an XNNPACK value holds no tensor")
    return value


def _operand(tensor: FlatbufferTable) -> Operand:
    dtype = tensor["datatype"].removeprefix("xnn_datatype_")
    return Operand(checked_shape(tensor["dims"]), _DTYPES.get(dtype, dtype))


def _operator(node: FlatbufferTable | None, operands: Mapping[int, Operand]) -> Operator:
    if node is None:
        return Operator("(newer than the installed executorch)", ())
    # Every kind of node has its own table, but all name their tensors `*_id`.
    ids = [node[field] for field in node.fields if field.endswith("_id")]
    if unknown := [id_ for id_ in ids if id_ not in operands and id_ != _NO_VALUE]:
        raise MalformedError(f"an XNNPACK node uses value {unknown[0]:,}, which is not defined")
    return Operator(node.kind, tuple((operands[id_],) if id_ in operands else () for id_ in ids))
