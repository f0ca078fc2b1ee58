"""Refuses an ONNX file that parses, but makes no sense. ONNX's own checker also refuses many that engines run."""

from __future__ import annotations

import graphlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.formats.onnx.nodes import reads_of
from workbench.formats.onnx.reading import parts_of
from workbench.results.errors import InputError

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from onnx import GraphProto, ModelProto, TensorProto

# By ONNX's number for each type. Strings and the types of under 8 bits are left to the engine.
_BYTES = {1: 4, 2: 1, 3: 1, 4: 2, 5: 2, 6: 4, 7: 8, 9: 1, 10: 2, 11: 8, 12: 4, 13: 8, 16: 2}


def check_model(model: ModelProto, parts: Sequence[Message], path: Path) -> None:
    """`parts` are all of the model's messages, whose external data has been checked."""
    if damage := next(_damage(model, parts), ""):
        raise InputError(f"{path.name} is damaged: {damage}. Copy or export it again, and compare checksums.")


def _damage(model: ModelProto, parts: Sequence[Message]) -> Iterator[str]:
    from onnx import NodeProto, TensorProto

    for part in parts:
        if isinstance(part, NodeProto) and not isinstance(part.op_type, str):  # Protobuf gives bytes for bad UTF-8.
            yield "the name of an operator is no text"
        elif isinstance(part, NodeProto) and not any(part.output):
            yield f"a {part.op_type[:80]} node has no output"
        elif isinstance(part, TensorProto) and not _fills_its_shape(part):
            yield f"the data of the tensor {part.name[:80]!r} does not fit its shape {list(part.dims[:8])}"
    yield from _loose_ends(model.graph)
    calls = {
        (function.domain, function.name, function.overload): [
            (part.domain, part.op_type, part.overload) for part in parts_of(function) if isinstance(part, NodeProto)
        ]
        for function in model.functions
    }
    if _has_a_circle(calls):
        yield "its functions call each other in a circle"


def _loose_ends(graph: GraphProto) -> Iterator[str]:
    needs = {name: reads_of(node) for node in graph.node for name in node.output if name}
    known = {*needs, *(each.name for each in (*graph.input, *graph.initializer))}
    known.update(tensor.values.name for tensor in graph.sparse_initializer)
    read = [*(name for names in needs.values() for name in names), *(value.name for value in graph.output)]
    yield from (f"nothing gives the value {name[:80]!r}" for name in read if name not in known)
    if _has_a_circle(needs):
        yield "its nodes depend on each other in a circle"


def _fills_its_shape(tensor: TensorProto) -> bool:
    if any(size < 0 for size in tensor.dims):
        return False
    if tensor.data_type not in _BYTES:
        return True
    count = math.prod(tensor.dims)
    if tensor.external_data:
        length = {entry.key: entry.value for entry in tensor.external_data}.get("length", "0")
        return int(length) in (0, count * _BYTES[tensor.data_type])
    if tensor.HasField("raw_data"):
        return len(tensor.raw_data) == count * _BYTES[tensor.data_type]
    fields = tensor.float_data, tensor.int32_data, tensor.int64_data, tensor.double_data, tensor.uint64_data
    return sum(map(len, fields)) == count


def _has_a_circle(needs: Mapping[Any, Iterable[Any]]) -> bool:
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError:
        return True
    return False
