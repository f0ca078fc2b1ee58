"""A `.pte` as a `FileFormat`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from workbench.formats.choices import NO_CHOICES, Choices
from workbench.formats.protocol import ModelFile, PlainPath, Port
from workbench.formats.pte.audit.api import pick_signature
from workbench.formats.pte.audit.container import open_pte
from workbench.formats.pte.audit.declared import CPU, VULKAN, XNNPACK, Method, Partition, TensorSpec
from workbench.formats.pte.audit.methods import external_weights, plans_of, read_methods
from workbench.formats.pte.data_files import SUFFIX, find_data, stored_in
from workbench.formats.pte.graph import PteGraph
from workbench.formats.pte.steps import NotAGraph, Steps
from workbench.results.errors import InputError

# These delegates hold a shared library, which the runtime loads.
_NATIVE_DELEGATES = ("CudaBackend", "MetalBackend")
_RANDOM = ("aten.rand.", "aten.randn.")
_NOT_FLOAT32 = {"float16", "bfloat16", "float64"}
_MOST_MEMORY = 1 << 36  # bytes for one method's tensors
_STATE = (
    "Any call but the first. The file writes in place, as one with a cache does, and only its model could tell what "
    "later calls should give. So it is loaded anew for each."
)


@dataclass(frozen=True)
class ChosenMethod:
    method: Method
    is_alone: bool
    keeps_state: bool  # False if it must be loaded anew for each call
    left_out: tuple[str, ...]  # sentences on what that leaves unchecked


class Pte:
    suffix = ".pte"
    runs_on = "an executorch backend"

    def read(self, path: Path) -> ModelFile:
        return self.read_with(path, NO_CHOICES)

    def read_with(self, path: Path, choices: Choices) -> ModelFile:
        with open_pte(path) as pte:
            methods = read_methods(pte)
            signature = pick_signature([method.signature for method in methods], path, choices.method)
            index = [method.signature for method in methods].index(signature)
            plan = plans_of(pte)[index]
            needed = external_weights(pte, plan)
            memory = sum(map(abs, plan["non_const_buffer_sizes"]))
        if memory > _MOST_MEMORY:
            raise InputError(
                f"{path.name} asks for {memory >> 30:,} GiB of memory, which is too large. Check the file."
            )
        partitions = methods[index].partitions
        is_opaque = any(partition.operators is None for partition in partitions)
        # A vendor's delegate does not say which weights it needs.
        data = [choices.data] if choices.data and is_opaque else find_data(path, needed, choices.data)
        names = [path.stem + SUFFIX] if len(data) == 1 else [each.name for each in data]
        kernels = [each.name for part in partitions if part.backend == CPU for each in part.operators or ()]
        keeps_state = not choices.is_alone or not any(name.endswith("_") or "cache" in name for name in kernels)
        left_out = [] if keeps_state else [_STATE]
        if others := _other_methods(methods, signature.method):
            left_out.append(f"The file's other methods: {others}. Only {signature.method} ran; method= names another.")
        dtypes = sorted({dtype for partition in partitions for dtype in partition.dtypes})
        return ModelFile(
            self,
            path,
            inputs=tuple(map(_port, signature.inputs)),
            outputs=tuple(_port(spec) for spec in signature.outputs if spec.is_tensor),
            parsed=ChosenMethod(methods[index], choices.is_alone, keeps_state, tuple(left_out)),
            data=dict(zip(names, data, strict=True)),
            data_shares_stem=len(data) == 1,
            delegates=signature.backends,
            native_code=next((f"its {name} delegate" for name in signature.backends if name in _NATIVE_DELEGATES), ""),
            holds_plain_weights=set(signature.backends) <= {XNNPACK, VULKAN},
            is_opaque=is_opaque,
            computes_in=next((dtype for dtype in ("bfloat16", "float16") if dtype in dtypes), ""),
            stored_dtypes=_stored_dtypes(partitions),
            quantized_operator=_quantized_operator(partitions, dtypes),
            random_operator=next((name for name in kernels if name.startswith(_RANDOM)), ""),
            placed_operators=tuple(dict.fromkeys(_placed_operators(partitions))),
        )

    def graph(self, file: ModelFile) -> PteGraph | None:
        method = file.parsed.method.name
        # Beside a model, its export reaches further. And no node's floor allows for what a narrow delegate rounds.
        if file.delegates and (
            not file.parsed.is_alone or file.quantized_operator or file.stored_dtypes & _NOT_FLOAT32
        ):
            return None
        with open_pte(file.path) as pte:
            plan = next(each for each in plans_of(pte) if each["name"] == method)
            try:
                return PteGraph(file.path, method, Steps(pte, file.path, plan, stored_in(file.data.values())))
            except NotAGraph:
                return None

    def plain_paths(self, file: ModelFile) -> Sequence[PlainPath]:
        return [] if file.delegates else [PlainPath("executorch", "ExecuTorch's CPU kernels")]


PTE = Pte()


def _other_methods(methods: Sequence[Method], own: str) -> str:
    return ", ".join(method.name for method in methods if method.name != own and method.signature.computes)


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
