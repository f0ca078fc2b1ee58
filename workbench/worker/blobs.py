"""Weights as files named by their content. Every process maps them, so a model is written once and never copied."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from workbench.numerics.layout import Layout, digest, packed, raw_bytes, restride


class Blobs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._names = WeakIdKeyDictionary()

    def put(self, tensor: torch.Tensor) -> list[Any]:
        layout = Layout.of(tensor)
        name = self._names.get(tensor) or "-".join([digest(tensor), *map(str, layout.order)])
        path = self.folder / name
        if not path.exists():
            dense, partial = packed(tensor), path.with_suffix(f".{os.getpid()}")
            partial.write_bytes(raw_bytes(dense))
            partial.replace(path)
        return [name, layout.to_json()]

    def get(self, key: list[Any]) -> torch.Tensor:
        """A private mapping: writing to the tensor leaves the file alone."""
        name, layout = key[0], Layout.from_json(key[1])
        if layout.numel == 0:
            return layout.empty()
        flat = torch.from_file(str(self.folder / name), shared=False, size=layout.numel, dtype=layout.dtype)
        return restride(flat.as_strided(layout.shape, layout.packed.stride).detach(), layout.stride)

    def get_constant(self, key: list[Any]) -> torch.Tensor:
        """For a tensor that nobody will change, so that `put` need not hash it again."""
        tensor = self.get(key)
        self._names[tensor] = key[0]
        return tensor
