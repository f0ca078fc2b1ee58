"""A `.tflite` as a `FileFormat`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from workbench.formats.protocol import ModelFile, PlainPath, Port
from workbench.formats.tflite.graph import KINDS, TfliteGraph
from workbench.formats.tflite.reading import Tensor, TfliteModel, dtype_of, indices, is_quantized, load_tflite

_RANDOM = ("RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "MULTINOMIAL")
_NOT_ARRAYS = ("resource", "variant", "string")
_QUICK_ON_REFERENCE_KERNELS = 5e8  # multiplications, which take them about a second


class Tflite:
    suffix = ".tflite"
    runs_on = "litert"

    def read(self, path: Path) -> ModelFile:
        parsed = load_tflite(path)
        tensors = parsed.tensors
        weights = [each for each in tensors if parsed.bytes_of(each) is not None and len(indices(each.shape)) > 1]
        stored = frozenset(map(dtype_of, weights))
        computed = {dtype_of(each) for each in tensors if parsed.bytes_of(each) is None}
        return ModelFile(
            self,
            path,
            inputs=tuple(_port(name, tensors[index]) for name, index in parsed.inputs.items()),
            outputs=tuple(_port(name, tensors[index]) for name, index in parsed.outputs.items()),
            parsed=parsed,
            computes_in=next((name for name in ("bfloat16", "float16") if name in computed), ""),
            weights_in=next((name for name in ("bfloat16", "float16") if name in stored), ""),
            stored_dtypes=stored,
            quantized_operator=next((dtype_of(each) for each in tensors if is_quantized(each)), ""),
            random_operator=next((name for name in parsed.operator_names if name in _RANDOM), ""),
        )

    def graph(self, file: ModelFile) -> TfliteGraph | None:
        if any(dtype_of(tensor) in _NOT_ARRAYS for tensor in file.parsed.tensors):
            return None
        return TfliteGraph(file.path, file.parsed)

    def plain_paths(self, file: ModelFile) -> Sequence[PlainPath]:
        reference = PlainPath("litert,device=cpu,kernels=reference", "LiteRT's reference kernels")
        builtin = PlainPath("litert,device=cpu,kernels=builtin", "LiteRT's built-in CPU kernels")
        xnnpack = PlainPath("litert,device=cpu,kernels=xnnpack", "LiteRT's XNNPACK kernels")
        if _multiplications(file.parsed) > _QUICK_ON_REFERENCE_KERNELS:  # Then they only confirm single nodes.
            return [builtin, reference, xnnpack]
        return [reference, builtin, xnnpack]


TFLITE = Tflite()


def _port(name: str, tensor: Tensor) -> Port:
    sizes = indices(tensor.shapeSignature) or indices(tensor.shape)
    return Port(name, dtype_of(tensor), tuple("?" if size < 0 else size for size in sizes))


def _multiplications(parsed: TfliteModel) -> float:
    """Roughly: in a product, each element of the result meets one row of the second operand."""
    total = 0.0
    for operator in parsed.operators:
        inputs, outputs = indices(operator.inputs), indices(operator.outputs)
        if parsed.operator_names[operator.opcodeIndex] in KINDS.is_product and inputs[1:] and outputs:
            result, operand = (indices(parsed.tensors[index].shape) for index in (outputs[0], inputs[1]))
            total += math.prod(result[:-1]) * math.prod(operand)
    return total
