"""Spells nodes of a `.tflite` as source, for a reproducer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workbench.formats.graph import FileNode
from workbench.formats.operations import Operation, operations_of
from workbench.formats.tflite.reading import (
    Operator,
    Tensor,
    TfliteModel,
    dtype_of,
    indices,
    is_quantized,
    item_size,
    names_in,
)
from workbench.results.errors import UnavailableError

_MAKE_FILE = """from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

def make_file(inputs, constants):
    tensors = {{{tensors},}}
    codes = [{codes},]
    operators = [{operators},]
    buffers = [schema.BufferT()]
    for name, x in {{**inputs, **constants}}.items():
        if tensors[name].shape is None:
            tensors[name].shape = x.shape
        if name in constants:
            tensors[name].buffer = len(buffers)
            buffers.append(schema.BufferT(x.reshape(-1).view("uint8")))
    graph_inputs = [list(tensors).index(name) for name in inputs]
    graph = schema.SubGraphT(list(tensors.values()), graph_inputs, operators[-1].outputs, operators)
    return bytes(flatbuffer_utils.convert_object_to_bytearray(schema.ModelT(3, codes, [graph], buffers=buffers)))
"""


def make_file_source(parsed: TfliteModel, nodes: Sequence[FileNode], names: Mapping[str, str]) -> str:
    operations = operations_of(nodes)
    made = {int(name) for each in operations for name in each.outputs}
    used = [index for each in operations for index in (*indices(each.parsed.inputs), *indices(each.parsed.outputs))]
    places = {old: new for new, old in enumerate(dict.fromkeys(index for index in used if index >= 0))}
    tensors = []
    for index, place in places.items():
        tensor = parsed.tensors[index]
        name = names.get(str(index), f"t{place}")
        is_given = str(index) in names and index not in made and item_size(tensor) > 0
        tensors.append(f"{name!r}: {_tensor(tensor, name, has_shape=not is_given)}")
    return _MAKE_FILE.format(
        tensors=", ".join(tensors),
        codes=", ".join(_code(parsed.model.operatorCodes[each.parsed.opcodeIndex]) for each in operations),
        operators=", ".join(_operator(each, number, places) for number, each in enumerate(operations)),
    )


def options_of(operator: Operator) -> dict[str, Any]:
    options = operator.builtinOptions or operator.builtinOptions2
    return vars(options) if options else {}


def _tensor(tensor: Tensor, name: str, *, has_shape: bool) -> str:
    if tensor.sparsity or (tensor.quantization and tensor.quantization.details):
        raise UnavailableError("A script cannot hold a weight that is sparse, or quantized in blocks.")
    if dtype_of(tensor) == "unknown":
        raise UnavailableError("This LiteRT does not know the type of one of these tensors.")
    arguments = [f"name={name!r}", f"type=schema.TensorType.{dtype_of(tensor).upper()}"]
    if has_shape:
        arguments.append(f"shape={indices(tensor.shape)}")
    if tensor.isVariable:
        arguments.append("isVariable=True")
    if is_quantized(tensor):
        arguments.append(f"quantization={_quantization(tensor.quantization)}")
    return f"schema.TensorT({', '.join(arguments)})"


def _quantization(own: Any) -> str:
    """Each channel's scale tells of its weights, so all get the mean. A bias's then still is the product of two."""
    scale = float(np.nan_to_num(own.scale).mean(dtype=np.float64))
    zero_point = next(iter(indices(own.zeroPoint)), 0)
    if len(own.scale) == 1:
        return f"schema.QuantizationParametersT(scale=[{scale:.9g}], zeroPoint=[{zero_point}])"
    each = f"scale=[{scale:.9g}] * {len(own.scale)}, zeroPoint=[{zero_point}] * {len(own.scale)}"
    return f"schema.QuantizationParametersT({each}, quantizedDimension={own.quantizedDimension})"


def _code(code: Any) -> str:
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    name = names_in("BuiltinOperator").get(number)
    arguments = [f"builtinCode={f'schema.BuiltinOperator.{name}' if name else number}", f"version={code.version}"]
    if code.customCode:
        arguments.append(f"customCode={code.customCode!r}")
    return f"schema.OperatorCodeT({', '.join(arguments)})"


def _operator(operation: Operation, number: int, places: Mapping[int, int]) -> str:
    operator = operation.parsed
    if indices(operator.intermediates) or any("subgraph" in field.lower() for field in options_of(operator)):
        raise UnavailableError(f"A script cannot hold the inner parts of {operation.op}, which may be private.")
    arguments = [f"opcodeIndex={number}"]
    for field in ("inputs", "outputs"):
        arguments.append(f"{field}={[places.get(index, -1) for index in indices(getattr(operator, field))]}")
    for field in ("builtinOptions", "builtinOptions2"):
        if options := getattr(operator, field):
            kind = type(options).__name__
            values = ", ".join(f"{name}={_literal(value)}" for name, value in vars(options).items())
            arguments.append(f"{field}Type=schema.B{field[1:]}.{kind.removesuffix('T')}")
            arguments.append(f"{field}=schema.{kind}({values})")
    if operator.customOptions is not None:
        arguments.append(f"customOptions={_literal(operator.customOptions)}")
    return f"schema.OperatorT({', '.join(arguments)})"


def _literal(value: object) -> str:
    if isinstance(value, float) and not np.isfinite(value):
        return f"float({str(value)!r})"
    return repr(value.tolist() if isinstance(value, np.ndarray) else value)
