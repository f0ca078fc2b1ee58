"""A model that is already exported, whatever its format: what it takes and gives, and which files it is made of."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from workbench.results.errors import InputError

_BLOCK = 1 << 20  # bytes hashed at a time


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str  # empty in a format that has no names
    dtype: str  # torch's name for it, or else the format's own
    shape: tuple[int | str, ...] | None  # Text stands for a size that may vary. None if not even the rank is declared.
    bounded: bool = False  # The sizes are upper bounds.

    @property
    def is_dynamic(self) -> bool:
        return self.bounded or self.shape is None or any(isinstance(size, str) for size in self.shape)

    def takes(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            isinstance(own, str) or size == own or (self.bounded and size < own)
            for size, own in zip(shape, self.shape, strict=True)
        )

    def __str__(self) -> str:
        shape = " of any shape" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return f"{self.dtype}{shape}{' at most' * self.bounded}"


@dataclass(frozen=True)
class ModelFile:
    path: Path
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    delegates: tuple[str, ...] = ()  # the ids of the runtime's backends that it needs
    data: Mapping[str, Path] = field(default_factory=dict)  # the files that hold its weights, by the name that it uses
    native_code: str = ""  # names a part that is a compiled program, which loading the file would run
    computes_in: str = ""  # float16 or bfloat16, if some of its own operators work in that
    quantized_operator: str = ""  # one that works on quantized tensors, or such a tensor's type
    random_operator: str = ""  # one that draws random numbers
    is_opaque: bool = False  # It holds a vendor's compiled part, of which the three fields above know nothing.

    @property
    def is_dynamic(self) -> bool:
        return any(port.is_dynamic for port in self.inputs)

    def digest(self) -> str:
        """The SHA-256 of the file followed by its data files."""
        hasher = hashlib.sha256()
        for path in (self.path, *self.data.values()):
            with path.open("rb") as stream:
                while block := stream.read(_BLOCK):
                    hasher.update(block)
        return hasher.hexdigest()

    def copy_to(self, path: Path, *, link: bool = False) -> None:
        """Its data files go beside it, unless they are there. `link` is for files that never change."""
        if path.name in self.data:
            raise InputError(f"{self.path.name} keeps weights in a file called {path.name}. Save it with another name.")
        for name, source in {path.name: self.path, **self.data}.items():
            (copy := path.parent / name).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(OSError):  # Some file systems have no links.
                if link:
                    os.link(source, copy)
            if not copy.exists():
                Path(shutil.copyfile(source, f"{copy}.partial")).replace(copy)
