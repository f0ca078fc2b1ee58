"""Reads an ONNX file that may come from a stranger. Its external data must lie in its own folder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING

from workbench.readers.checks import require
from workbench.readers.model_file import ModelFile, Port
from workbench.results.errors import InputError

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from onnx import ModelProto, TensorProto, ValueInfoProto

_ADVICE = "Copy or export it again, and compare checksums."
_EXPORT = "Pass the file that torch.onnx.export wrote."
_FOREIGN = (
    (0, b"version https://git-lfs", "a Git LFS pointer. Run `git lfs pull` to fetch the model itself."),
    (0, b"PK\x03\x04", f"a zip archive, such as a .pt2 or a torch checkpoint. {_EXPORT}"),
    (4, b"ET12", "an ExecuTorch program. Name it .pte, and run it on an executorch backend."),
    (4, b"ORTM", "in ONNX Runtime's own .ort format. Pass the .onnx that it was converted from."),
)
# The first holds a provider's compiled engine, or the path of one. The second calls a Python function by name.
_RUN_CODE = ("EPContext", "PythonOp")
_QUANTIZED = ("Quantize", "Dequantize", "QLinear", "QGemm", "QAttention", "Integer", "NBits")
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_MOST_BYTES = 1 << 31  # protobuf's limit, beyond which weights must be external data
_TORCH_NAMES = {"float": "float32", "double": "float64"}  # ONNX's other names are torch's, in upper case


def read_onnx(path: Path) -> ModelFile:
    model = load_onnx(path)
    onnx = require("onnx", path.name)
    data: dict[str, Path] = {}
    native_code = ""
    operators: dict[str, None] = {}
    dtypes: set[int] = set()
    for part in _parts(model):
        if isinstance(part, onnx.NodeProto):
            operators[part.op_type] = None
            dtypes.update(each.i for each in part.attribute if part.op_type == "Cast" and each.name == "to")
        if isinstance(part, onnx.TensorProto) and (part.external_data or part.data_location == part.EXTERNAL):
            name, file = _data_file(part, path)
            data[name] = file
        elif isinstance(part, onnx.NodeProto) and part.op_type in _RUN_CODE:
            native_code = f"its {part.op_type} node"
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = tuple(_port(value) for value in model.graph.input if value.name not in weights)
    # A value gets into half precision through a cast or from a weight, unless it is an input.
    half = {onnx.TensorProto.BFLOAT16: "bfloat16", onnx.TensorProto.FLOAT16: "float16"}
    dtypes.update(tensor.data_type for tensor in model.graph.initializer)
    return ModelFile(
        path,
        inputs,
        tuple(map(_port, model.graph.output)),
        data=dict(sorted(data.items())),
        native_code=native_code,
        is_opaque=bool(native_code),
        computes_in=next((name for number, name in half.items() if number in dtypes), ""),
        quantized_operator=next((name for name in operators if any(part in name for part in _QUANTIZED)), ""),
        random_operator=next((name for name in operators if name.startswith(_RANDOM)), ""),
    )


def load_onnx(path: Path) -> ModelProto:
    """Without its external data."""
    onnx = require("onnx", path.name)
    from google.protobuf.message import DecodeError

    if not path.is_file():  # Opening a pipe would wait for ever.
        raise InputError(f"There is no file {path}. Check the path.")
    if path.stat().st_size >= _MOST_BYTES:
        raise InputError(f"{path.name} is over 2 GB, which no ONNX file can be. Save its weights as external data.")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    for offset, magic, what in _FOREIGN:
        if content.startswith(magic, offset):
            raise InputError(f"{path.name} is {what}")
    try:
        model: ModelProto = onnx.load_model_from_string(content)
    except DecodeError:
        raise InputError(f"{path.name} is no ONNX file, or is damaged or cut short. {_ADVICE}") from None
    if not model.graph.output or not model.opset_import:
        raise InputError(f"{path.name} is {'no whole ONNX model' if content else 'empty'}. {_ADVICE}")
    return model


def load_external_data(message: Message, path: Path) -> None:
    """Fill in the external tensors of this part of the model in `path`."""
    onnx = require("onnx", path.name)
    for tensor in [part for part in _parts(message) if isinstance(part, onnx.TensorProto) and part.external_data]:
        offset, length = _span(tensor, path)
        with _data_file(tensor, path)[1].open("rb") as stream:
            stream.seek(offset)
            tensor.raw_data = stream.read(length or -1)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def _parts(message: Message) -> Iterator[Message]:
    """Every message at any depth, so that no subgraph, function, attribute or sparse tensor is missed."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is not None:
            value = getattr(message, field.name)
            is_one = hasattr(value, "DESCRIPTOR")
            for child in ([value] if message.HasField(field.name) else []) if is_one else value:
                yield from _parts(child)


def _data_file(tensor: TensorProto, path: Path) -> tuple[str, Path]:
    """The name that the model uses for this tensor's file, and where that really lies."""
    locations = [entry.value for entry in tensor.external_data if entry.key == "location"]
    # ONNX Runtime reads a location with a star as an address in its own memory.
    if len(locations) != 1 or not isinstance(locations[0], str) or not locations[0] or {*"*\0"} & {*locations[0]}:
        raise InputError(f"{path.name} does not name one file for the tensor {tensor.name!r}. {_ADVICE}")
    (location,) = locations
    outside = InputError(
        f"{path.name} keeps the tensor {tensor.name!r} in {location!r}, which leads out of its folder. It was not "
        "read. Put the data beside the model, or save the model again with onnx.save."
    )
    if PureWindowsPath(location).anchor or ".." in PureWindowsPath(location).parts:  # This knows both kinds of slash.
        raise outside
    file = Path(os.path.realpath(path.parent / location))
    # In a Hugging Face cache, the model and its data are both links into one other folder.
    if not file.is_relative_to(path.parent.resolve()) and file.parent != path.resolve().parent:
        raise outside
    if not os.path.isfile(file):
        raise InputError(f"{path.name} keeps weights in {location!r}, which is not beside it. Copy that file too.")
    if (needed := sum(_span(tensor, path))) > (size := file.stat().st_size):
        raise InputError(f"{location!r} holds {size:,} bytes, but {path.name} needs at least {needed:,}. {_ADVICE}")
    return str(PurePosixPath(location)), file


def _span(tensor: TensorProto, path: Path) -> tuple[int, int]:
    """The offset and the length, which is 0 for the rest of the file."""
    given = {entry.key: entry.value for entry in tensor.external_data}
    offset, length = given.get("offset", "0"), given.get("length", "0")
    if not all(isinstance(number, str) and number.isdecimal() and len(number) < 20 for number in (offset, length)):
        raise InputError(f"{path.name} gives no valid offset and length for the tensor {tensor.name!r}. {_ADVICE}")
    return int(offset), int(length)


def _port(value: ValueInfoProto) -> Port:
    from onnx import TensorProto

    name = str(value.name)
    if not value.type.HasField("tensor_type"):
        return Port(name, (value.type.WhichOneof("value") or "").removesuffix("_type"), None)
    declared = value.type.tensor_type
    dtype = {number: text.lower() for text, number in TensorProto.DataType.items()}.get(declared.elem_type, "unknown")
    sizes = (
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else str(dim.dim_param or "?")
        for dim in declared.shape.dim
    )
    return Port(name, _TORCH_NAMES.get(dtype, dtype), tuple(sizes) if declared.HasField("shape") else None)
