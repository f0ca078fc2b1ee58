"""What a format of model files must do, and what it says of one file.

A format's module imports its libraries inside functions, since every engine's environment loads the registry.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from workbench.formats.graph import FileGraph, FileNode
from workbench.results.errors import InputError

_BLOCK = 1 << 20  # bytes hashed at a time


class MissingData(InputError):
    """A file of the model's weights is not there. Its `name` is relative to the model's folder, and within it."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class FileFormat(Protocol):
    suffix: str  # in lower case, with its dot
    runs_on: str  # the backends that run it, to complete "Use ..."

    def read(self, path: Path) -> ModelFile:
        """Parses a file that may come from a stranger. It runs none of its code, and reads nothing outside its folder.

        Raises InputError for one that is damaged or of another format. Callers use `registry.read_file`.
        """

    def graph(self, file: ModelFile) -> FileGraph | None:
        """The nodes of a file that `read` gave. None if they cannot be tapped."""

    def plain_paths(self, file: ModelFile) -> Sequence[PlainPath]:
        """The ways to run it on a CPU that are least likely to be wrong, the plainest first.

        Each further one must have kernels of its own, since it is asked to confirm the first.
        """


@dataclass(frozen=True)
class PlainPath:
    spec: str  # It sets each option that chooses kernels, since a backend that has the same values is this very path.
    title: str  # for the verdict: "ONNX Runtime's CPU kernels with no optimizations"


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str  # empty in a format that has no names
    dtype: str  # torch's name for it, or else the format's own
    shape: tuple[int | str, ...] | None  # Text stands for a size that may vary. None if not even the rank is declared.
    bounded: bool = False  # The sizes are upper bounds.
    is_tensor: bool = True  # False for a plain number or the like
    dim_order: tuple[int, ...] | None = None  # from outermost to innermost in memory, if the file fixes that
    is_guess: bool = False  # The file does not bind it to this shape, but for the first size. Inputs are made by it.

    @property
    def is_dynamic(self) -> bool:
        return self.bounded or self.is_guess or self.shape is None or any(isinstance(size, str) for size in self.shape)

    def takes(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        if self.is_guess:
            return shape[:1] == self.shape[:1]
        return len(shape) == len(self.shape) and all(
            isinstance(own, str) or size == own or (self.bounded and size < own)
            for size, own in zip(shape, self.shape, strict=True)
        )

    def __str__(self) -> str:
        if not self.is_tensor:
            return f"Python {self.dtype}"
        if self.shape is None:
            return f"{self.dtype} of any shape"
        text = f"{self.dtype}[{', '.join(map(str, self.shape))}]"
        return f"{text} at most" if self.bounded else text


@dataclass(frozen=True, eq=False)
class ModelFile:
    format: FileFormat
    path: Path
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    parsed: Any = field(default=None, repr=False)  # whatever its format needs for `graph`; nothing changes it
    data: Mapping[str, Path] = field(default_factory=dict)  # the files that hold its weights, by the name that it uses
    data_shares_stem: bool = False  # Those are found by the file's own name, as m.bin is beside m.xml.
    delegates: tuple[str, ...] = ()  # the ids of the runtime's backends that it needs
    native_code: str = ""  # names a part that is a compiled program, which loading the file would run
    holds_plain_weights: bool = True  # False if a delegate may store them in a way of its own

    is_opaque: bool = False  # It holds a vendor's compiled part, of which the fields below know nothing.
    computes_in: str = ""  # float16 or bfloat16, if some of its own operators work in that
    weights_in: str = ""  # the same, if its converter usually rounds weights to that, whatever they are computed in
    stored_dtypes: frozenset[str] = frozenset()  # of its large tensors, by torch's names, or such as "int4"
    quantized_operator: str = ""  # one that works on quantized tensors, or such a tensor's type
    random_operator: str = ""  # one that draws random numbers
    placed_operators: tuple[str, ...] = ()  # such as "aten.add on CPU", in a format that fixes where each one runs

    @property
    def is_dynamic(self) -> bool:
        return any(port.is_dynamic for port in self.inputs)

    @functools.cached_property
    def graph(self) -> FileGraph | None:
        """It writes its parts beside the file, so only our own copy of a file may be cut."""
        return self.format.graph(self)

    @functools.cached_property
    def jumps(self) -> Sequence[FileNode]:
        """The nodes at which a value that rounding has moved can jump: comparisons, quantizers and the like."""
        graph = self.graph
        if graph is None:
            return ()
        rounded = {name for name, port in zip(graph.inputs, self.inputs, strict=True) if "float" in port.dtype}
        found = []
        for node in graph.nodes:
            reads_one = not rounded.isdisjoint(node.inputs) and not node.reads_only_shapes
            is_varying = not graph.varying.isdisjoint(node.outputs)
            if (reads_one and node.jumps) or (is_varying and (node.quantizes or node.hides_jumps)):
                found.append(node)
            # Token ids become floats in a table.
            reads_a_matrix = any(sum(size > 1 for size in graph.weights.get(name, ())) > 1 for name in node.inputs)
            if reads_one or node.is_product or (is_varying and reads_a_matrix):
                rounded.update(node.outputs)
        return found

    def digest(self) -> str:
        """The SHA-256 of the file followed by its data files."""
        hasher = hashlib.sha256()
        for path in (self.path, *self.data.values()):
            with path.open("rb") as stream:
                while block := stream.read(_BLOCK):
                    hasher.update(block)
        return hasher.hexdigest()
