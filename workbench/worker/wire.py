"""Messages between processes: a length, JSON, and then the raw bytes of the tensors in it."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable
from typing import Any

import torch

from workbench.graph.ir import replace
from workbench.numerics.layout import Layout, packed, raw_bytes, restride

_LENGTH = struct.Struct("<Q")


def write(message: Any, send: Callable[[Any], object]) -> None:
    tensors: list[torch.Tensor] = []

    def describe(tensor: torch.Tensor) -> dict[str, Any]:
        tensors.append(tensor)
        return {"$tensor": Layout.of(tensor).to_json()}

    header = json.dumps(replace(message, torch.Tensor, describe), default=str).encode()
    send(_LENGTH.pack(len(header)) + header)
    for tensor in tensors:
        dense = packed(tensor)
        if dense.numel():
            send(raw_bytes(dense))


def read(receive_into: Callable[[memoryview], int]) -> Any:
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

    def tensor_or_dict(data: dict[str, Any]) -> Any:
        if "$tensor" not in data:
            return data
        layout = Layout.from_json(data["$tensor"])
        tensor = layout.packed.empty()
        fill(raw_bytes(tensor))
        return restride(tensor, layout.stride)

    return json.loads(take(*_LENGTH.unpack(take(_LENGTH.size))), object_hook=tensor_or_dict)
