"""Reads an ONNX file that may come from a stranger. Its external data must lie in its own folder."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING, TypeVar

from workbench.formats.protocol import MissingData
from workbench.readers.checks import require
from workbench.results.errors import InputError

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from onnx import ModelProto, TensorProto

_ADVICE = "Copy or export it again, and compare checksums."
_EXPORT = "Pass the file that torch.onnx.export wrote."
_FOREIGN = (
    (0, b"version https://git-lfs", "a Git LFS pointer. Run `git lfs pull` to fetch the model itself."),
    (0, b"PK\x03\x04", f"a zip archive, such as a .pt2 or a torch checkpoint. {_EXPORT}"),
    (4, b"ET12", "an ExecuTorch program. Name it .pte, and run it on an executorch backend."),
    (4, b"ORTM", "in ONNX Runtime's own .ort format. Pass the .onnx that it was converted from."),
)
_MOST_BYTES = 1 << 31  # protobuf's limit, beyond which weights must be external data
_Part = TypeVar("_Part", bound="Message")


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


def data_files(parts: Iterable[Message], path: Path) -> dict[str, Path]:
    """Where each file of external data really lies, by the name that the model in `path` uses for it."""
    return dict(sorted(_data_file(tensor, path) for tensor in _external(parts)))


def with_external_data(part: _Part, path: Path) -> _Part:
    """This part of the model in `path`. If it has external tensors, a copy with those filled in."""
    if not _external(parts_of(part)):
        return part
    part = copy.deepcopy(part)
    for tensor in _external(parts_of(part)):
        offset, length = _span(tensor, path)
        with _data_file(tensor, path)[1].open("rb") as stream:
            stream.seek(offset)
            tensor.raw_data = stream.read(length or -1)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return part


def parts_of(message: Message) -> Iterator[Message]:
    """Every message at any depth, so that no subgraph, function, attribute or sparse tensor is missed."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None:
            continue
        value = getattr(message, field.name)
        if not hasattr(value, "DESCRIPTOR"):  # It is a list of messages.
            for child in value:
                yield from parts_of(child)
        elif message.HasField(field.name):
            yield from parts_of(value)


def _external(parts: Iterable[Message]) -> list[TensorProto]:
    from onnx import TensorProto

    tensors = (part for part in parts if isinstance(part, TensorProto))
    return [tensor for tensor in tensors if tensor.external_data or tensor.data_location == TensorProto.EXTERNAL]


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
        message = f"{path.name} keeps weights in {location!r}, which is not beside it. Copy that file too."
        raise MissingData(message, str(PurePosixPath(location)))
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
