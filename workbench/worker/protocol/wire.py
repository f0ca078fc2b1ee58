"""Messages between processes: a length, JSON, and then the raw bytes of the tensors in it.

Tuples, dtypes and the workbench's own dataclasses arrive as what they were. Any other object arrives as its text.
"""

from __future__ import annotations

import dataclasses
import json
import struct
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from workbench.numerics.formats import dtype_name, parse_dtype
from workbench.numerics.layout import Layout, packed, raw_bytes, restride

_LENGTH = struct.Struct("<Q")


def write(message: object, send: Callable[[bytes | memoryview], object]) -> None:
    tensors: list[torch.Tensor] = []
    header = json.dumps(_encode(message, tensors), default=str).encode()
    send(_LENGTH.pack(len(header)) + header)
    for tensor in tensors:
        dense = packed(tensor)
        if dense.numel():
            send(raw_bytes(dense))


def read(receive_into: Callable[[memoryview], int]) -> object:
    """Raises EOFError if the other side has gone."""

    def fill(view: memoryview) -> None:
        while len(view):
            count = receive_into(view)
            if not count:
                raise EOFError
            view = view[count:]

    def take(size: int) -> bytearray:
        buffer = bytearray(size)
        fill(memoryview(buffer))
        return buffer

    def decode(data: dict[str, Any]) -> object:
        match data:
            case {"$tensor": described}:
                layout = Layout.from_json(described)
                tensor = layout.packed.empty()
                fill(raw_bytes(tensor))
                return restride(tensor, layout.stride)
            case {"$tuple": items}:
                return tuple(items)
            case {"$dtype": name}:
                return parse_dtype(name)
            case {"$class": [module, name], **fields} if _is_ours(kind := getattr(sys.modules[module], name)):
                return kind(**fields)
        return data

    return json.loads(take(*_LENGTH.unpack(take(_LENGTH.size))), object_hook=decode)


def _encode(value: object, tensors: list[torch.Tensor]) -> object:
    """Plain data for JSON. Each tensor is added to `tensors`, in the order in which a reader will meet it."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return {"$tensor": Layout.of(value).to_json()}
    if isinstance(value, list | tuple):
        items = [_encode(item, tensors) for item in value]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping):
        return {key: _encode(item, tensors) for key, item in value.items()}
    if isinstance(value, torch.dtype):
        return {"$dtype": dtype_name(value)}
    if dataclasses.is_dataclass(value) and _is_ours(type(value)):
        fields = {field.name: _encode(getattr(value, field.name), tensors) for field in dataclasses.fields(value)}
        return {"$class": [type(value).__module__, type(value).__name__], **fields}
    return value


def _is_ours(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) and kind.__module__.startswith("workbench.")
