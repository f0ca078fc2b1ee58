"""A `.pte` as a `FileFormat`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from workbench.formats.protocol import ModelFile, PlainPath, Port
from workbench.formats.pte.audit.api import pick_signature
from workbench.formats.pte.audit.container import open_pte
from workbench.formats.pte.audit.declared import VULKAN, XNNPACK, Partition, TensorSpec
from workbench.formats.pte.audit.methods import read_methods

# These delegates hold a shared library, which the runtime loads.
_NATIVE_DELEGATES = ("CudaBackend", "MetalBackend")


class Pte:
    suffix = ".pte"
    runs_on = "an executorch backend"

    def read(self, path: Path) -> ModelFile:
        with open_pte(path) as pte:
            methods = read_methods(pte)
        signature = pick_signature([method.signature for method in methods], path)
        partitions = [partition for method in methods for partition in method.partitions]
        dtypes = sorted({dtype for partition in partitions for dtype in partition.dtypes})
        return ModelFile(
            self,
            path,
            inputs=tuple(map(_port, signature.inputs)),
            outputs=tuple(_port(spec) for spec in signature.outputs if spec.is_tensor),
            parsed=methods,
            delegates=signature.backends,
            native_code=next((f"its {name} delegate" for name in signature.backends if name in _NATIVE_DELEGATES), ""),
            holds_plain_weights=set(signature.backends) <= {XNNPACK, VULKAN},
            is_opaque=any(partition.operators is None for partition in partitions),
            computes_in=next((dtype for dtype in ("bfloat16", "float16") if dtype in dtypes), ""),
            stored_dtypes=_stored_dtypes(partitions),
            quantized_operator=_quantized_operator(partitions, dtypes),
            placed_operators=tuple(dict.fromkeys(_placed_operators(partitions))),
        )

    def graph(self, file: ModelFile) -> None:
        return None

    def plain_paths(self, file: ModelFile) -> Sequence[PlainPath]:
        return [] if file.delegates else [PlainPath("executorch", "ExecuTorch's CPU kernels")]


PTE = Pte()


def _port(spec: TensorSpec) -> Port:
    if not spec.is_tensor:
        return Port("", spec.dtype, (), is_tensor=False)
    return Port("", spec.dtype, spec.shape, spec.dynamic, dim_order=spec.dim_order)


def _stored_dtypes(partitions: Sequence[Partition]) -> frozenset[str]:
    dtypes = {dtype.removeprefix("q").removeprefix("c") for partition in partitions for dtype in partition.dtypes}
    if any(partition.options.get("force_fp16") not in (None, "0", "False") for partition in partitions):
        dtypes.add("float16")
    return frozenset(dtypes)


def _quantized_operator(partitions: Sequence[Partition], dtypes: Sequence[str]) -> str:
    """Vulkan's kernels have the bits in their names, and XNNPACK's quantized types begin with a q."""
    calls = (operator.name for partition in partitions for operator in partition.operators or ())
    quantized = [name for name in calls if any(part in name for part in ("quantize", "q4", "q8"))]
    quantized += [dtype for dtype in dtypes if dtype.startswith("q")]
    return quantized[0] if quantized else ""


def _placed_operators(partitions: Sequence[Partition]) -> Iterator[str]:
    for partition in partitions:
        if partition.operators is None:
            yield f"a graph on {partition.backend}"
        for operator in partition.operators or ():
            yield f"{operator.name} on {partition.backend}"
