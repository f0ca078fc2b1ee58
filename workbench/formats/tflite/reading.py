"""Reads a `.tflite` that may come from a stranger, with the schema in LiteRT's own wheel."""

from __future__ import annotations

import functools
import struct
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from workbench.formats.checks import MOST_OPERATORS, damaged, needs_foreign_code, read_start, read_whole
from workbench.readers.checks import require
from workbench.results.errors import InputError

DEFAULT_SIGNATURE = "serving_default"
_MOST_BYTES = 8 << 30
_MOST_RANK = 16
# The custom operators that LiteRT and its delegates have kernels for. Any other is looked for in other libraries.
_OWN_CUSTOM_OPERATORS = (
    "AudioSpectrogram", "Mfcc", "NumericVerify", "TFLite_Detection_PostProcess",
    "Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D",
)  # fmt: skip
# These are objects of the schema, which has no type annotations.
Tensor = Any
Operator = Any


@dataclass(frozen=True, eq=False)
class TfliteModel:
    """A parsed file, and the part of it that runs: its default signature, or else its first one."""

    model: Any  # the schema's ModelT
    operator_names: tuple[str, ...]  # by the index of their code
    main: int  # the index of the subgraph
    inputs: dict[str, int]  # each tensor's index, by its name and in the order in which the engine takes them
    outputs: dict[str, int]
    other_signatures: tuple[str, ...]

    @property
    def tensors(self) -> list[Tensor]:
        return self.model.subgraphs[self.main].tensors

    @property
    def operators(self) -> list[Operator]:
        return self.model.subgraphs[self.main].operators or []

    @property
    def keeps_state(self) -> bool:
        return any(tensor.isVariable or dtype_of(tensor) == "resource" for tensor in self.tensors)

    def operator_counts(self) -> Counter[str]:
        return Counter(self.operator_names[operator.opcodeIndex] for operator in self.operators)

    def bytes_of(self, tensor: Tensor) -> np.ndarray | None:
        """None unless it is a constant."""
        data = self.model.buffers[tensor.buffer].data
        return data if data is not None and len(data) else None


def load_tflite(path: Path) -> TfliteModel:
    if not read_start(path).startswith(b"TFL3", 4):
        raise InputError(f"{path.name} is no .tflite file: it lacks the mark TFL3. Pass the file that LiteRT loads.")
    require("ai_edge_litert.schema_py_generated", path.name)
    content = read_whole(path, _MOST_BYTES)
    try:
        model = _unpack(content)
        _check_references(model)
        parsed = _with_its_signature(model)
    except (struct.error, ValueError, IndexError, TypeError, OverflowError) as error:
        why = str(error) if isinstance(error, _Invalid) else "a table in it points outside the file"
        raise damaged(path, why) from None
    if getattr(model, "externalBuffers", None):  # An older schema has no such field.
        raise InputError(f"{path.name} keeps weights in other files, which are not read. Convert it into one file.")
    for code, name in zip(model.operatorCodes or [], parsed.operator_names, strict=True):
        if _builtin_name(code) == "CUSTOM" and name not in _OWN_CUSTOM_OPERATORS:
            raise needs_foreign_code(path, name, "LiteRT")
    return parsed


def in_natural_order(names: Iterable[str]) -> list[str]:
    """The order of a signature's inputs and outputs, which has args_2 before args_10."""
    return sorted(names, key=lambda name: (name.rstrip("0123456789"), len(name), name))


def indices(vector: np.ndarray | None) -> list[int]:
    return [] if vector is None else [int(index) for index in vector]


def text_of(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


def dtype_of(tensor: Tensor) -> str:
    """By NumPy's name, or such as "int4" and "string"."""
    return names_in("TensorType").get(tensor.type, "unknown").lower()


def is_quantized(tensor: Tensor) -> bool:
    quantization = tensor.quantization
    if quantization is None or "int" not in dtype_of(tensor):
        return False
    return bool(quantization.details) or (quantization.scale is not None and len(quantization.scale) > 0)


@functools.cache
def names_in(enumeration: str) -> dict[int, str]:
    from ai_edge_litert import schema_py_generated as schema

    return {number: name for name, number in vars(getattr(schema, enumeration)).items() if isinstance(number, int)}


class _Invalid(ValueError):
    pass


class _Metered(bytes):
    """Tables may share their contents, so a small file can stand for endless ones. This ends the reading of those."""

    budget = 0

    def __getitem__(self, part: Any) -> Any:
        text = super().__getitem__(part)
        self.budget -= len(text) if isinstance(part, slice) else 0
        if self.budget < 0:
            raise _Invalid("its names are longer than the file")
        return text


def _unpack(content: bytes) -> Any:
    from ai_edge_litert import schema_py_generated as schema

    metered = _Metered(content)
    metered.budget = 4 * len(content) + (1 << 20)
    root = schema.Model.GetRootAs(metered)
    tables = root.SubgraphsLength() + root.BuffersLength() + root.OperatorCodesLength() + root.MetadataLength()
    most = min(5 * MOST_OPERATORS, len(content))
    for index in range(min(most, root.SubgraphsLength())):
        tables += root.Subgraphs(index).TensorsLength() + root.Subgraphs(index).OperatorsLength()
    for index in range(min(most, root.SignatureDefsLength())):
        tables += 1 + root.SignatureDefs(index).InputsLength() + root.SignatureDefs(index).OutputsLength()
    if tables > most:
        raise _Invalid(f"it claims {tables:,} tensors, operators and buffers")
    model = schema.ModelT.InitFromObj(root)
    for buffer in model.buffers or []:
        if buffer.offset > 1:  # A large model has its weights behind the tables.
            buffer.data = np.frombuffer(metered, np.uint8, buffer.size, buffer.offset)
        buffer.offset = buffer.size = 0
    return model


def _check_references(model: Any) -> None:
    """LiteRT checks only some of these, and reads beyond its memory for the rest."""
    if not model.subgraphs or not model.buffers:
        raise _Invalid("it has no graph")
    for subgraph in model.subgraphs:
        tensors = subgraph.tensors or []
        for number, tensor in enumerate(tensors):
            _check_tensor(model, tensor, number)
        used = [subgraph.inputs, subgraph.outputs]
        for operator in subgraph.operators or []:
            if operator.opcodeIndex >= len(model.operatorCodes or []) or not _indices_fit(operator, len(tensors)):
                raise _Invalid("an operator names a code or a tensor that is not there")
        if not all(each is None or ((each >= 0) & (each < len(tensors))).all() for each in used):
            raise _Invalid("an input or an output is not among its tensors")


def _indices_fit(operator: Operator, tensors: int) -> bool:
    """An optional input that is left out is -1."""
    vectors = [each for each in (operator.inputs, operator.outputs, operator.intermediates) if each is not None]
    return all(len(each) <= tensors + _MOST_RANK**2 and ((each >= -1) & (each < tensors)).all() for each in vectors)


def _check_tensor(model: Any, tensor: Tensor, number: int) -> None:
    shapes = [each for each in (tensor.shape, tensor.shapeSignature) if each is not None]
    if tensor.buffer >= len(model.buffers) or any(len(shape) > _MOST_RANK for shape in shapes):
        raise _Invalid(f"its tensor {number} has no valid buffer and shape")
    shape, data = indices(tensor.shape), model.buffers[tensor.buffer].data
    if min(shape, default=0) < 0:
        raise _Invalid(f"its tensor {number} has a negative size")
    if data is None or not len(data) or tensor.sparsity or not (size := item_size(tensor)):
        return
    if len(data) < (needed := size * int(np.prod(shape, dtype=object))):
        raise _Invalid(f"its tensor {number} needs {needed:,} bytes, and has {len(data):,}")


def item_size(tensor: Tensor) -> int:
    """0 for a type that NumPy lacks."""
    name = dtype_of(tensor)
    if name in ("int4", "uint4", "int2") or not hasattr(np, name):
        return 0
    return np.dtype(name).itemsize


def _builtin_name(code: Any) -> str:
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    return names_in("BuiltinOperator").get(number, f"OPERATOR_{number}")


def _with_its_signature(model: Any) -> TfliteModel:
    names = tuple(
        text_of(code.customCode) if _builtin_name(code) == "CUSTOM" else _builtin_name(code)
        for code in model.operatorCodes or []
    )
    signatures = {text_of(each.signatureKey): each for each in model.signatureDefs or []}
    if signatures:
        chosen = signatures.pop(DEFAULT_SIGNATURE if DEFAULT_SIGNATURE in signatures else min(signatures))
        main = chosen.subgraphIndex
        inputs, outputs = (_by_name(maps or []) for maps in (chosen.inputs, chosen.outputs))
    else:
        main, subgraph = 0, model.subgraphs[0]
        inputs, outputs = (_in_turn(subgraph.tensors, indices(each)) for each in (subgraph.inputs, subgraph.outputs))
    if main >= len(model.subgraphs) or not outputs:
        raise _Invalid("it has no outputs")
    if max(*inputs.values(), *outputs.values(), 0) >= len(model.subgraphs[main].tensors):
        raise _Invalid("its signature names a tensor that is not there")
    return TfliteModel(model, names, main, inputs, outputs, tuple(signatures))


def _by_name(maps: list[Any]) -> dict[str, int]:
    tensors = {text_of(each.name): each.tensorIndex for each in maps}
    return {name: tensors[name] for name in in_natural_order(tensors)}


def _in_turn(tensors: list[Tensor], chosen: list[int]) -> dict[str, int]:
    names = [text_of(tensors[index].name) for index in chosen]
    if len(set(names)) < len(names):  # Names may have been stripped.
        names = [f"{name}#{position}" for position, name in enumerate(names)]
    return dict(zip(names, chosen, strict=True))
