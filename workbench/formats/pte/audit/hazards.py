"""Known ways for a `.pte` to give wrong output without an error, recognised from the file alone."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from packaging.version import Version

from workbench.formats.pte.audit.declared import VULKAN, XNNPACK, Method, Operand, Operator, Partition
from workbench.formats.pte.audit.precision import narrows
from workbench.formats.pte.audit.releases import AFFECTED

_UPSTREAM = "https://github.com/pytorch/executorch"
_DYNAMIC_LINEAR = "et_vk.linear_dq8ca_q4gsw.default"
# The operators that share the runtime's `quantized_linear_impl`, and which of their arguments holds the weight scales.
_SCALES_ARGUMENT = {_DYNAMIC_LINEAR: 5, "et_vk.linear_q8ta_q8csw.default": 5, "et_vk.linear_q8csw.default": 2}
_FLOAT_BYTES = {"float16": 2, "float32": 4}


@dataclass(frozen=True)
class Hazard:
    """A risk, not a finding: the file does not say which runtime will load it."""

    kind: str
    method: str
    summary: str  # One sentence, with the figures.
    advice: str
    operator: str | None = None
    link: str | None = None
    count: int = 1  # How many places in the method have this same hazard.
    releases: str = "In every release of ExecuTorch."  # Which runtimes have the fault, as a sentence.
    fixed_in: str | None = None  # The first release that is known not to have it.


def find(methods: Sequence[Method]) -> tuple[Hazard, ...]:
    counts = Counter(hazard for method in methods for hazard in _of_method(method))
    return tuple(_with_releases(replace(hazard, count=count)) for hazard, count in counts.items())


def is_fixed(hazard: Hazard, release: Version) -> bool:
    return hazard.kind in AFFECTED and AFFECTED[hazard.kind].is_fixed_in(release)


def notes(methods: Sequence[Method]) -> tuple[str, ...]:
    """Facts that can explain a difference from eager torch, but are true of too many sound files to warn of."""
    return tuple(dict.fromkeys(note for method in methods for note in _notes(method)))


def _with_releases(hazard: Hazard) -> Hazard:
    affected = AFFECTED.get(hazard.kind)
    return replace(hazard, releases=str(affected), fixed_in=affected.fixed_in) if affected else hazard


def _of_method(method: Method) -> Iterator[Hazard]:
    yield from _permuted_inputs(method)
    for partition in method.partitions:
        if partition.backend != VULKAN:
            continue
        yield from _permuted_boundary(method.name, partition)
        yield from _narrowed_floats(method.name, partition)
        for operator in partition.operators or ():
            yield from _mismatched_scales(method.name, operator)
            yield from _small_scratch(method.name, operator)
            yield from _approximate_gelu(method.name, operator)


def _mismatched_scales(method: str, operator: Operator) -> Iterator[Hazard]:
    if operator.name not in _SCALES_ARGUMENT:
        return
    scales = _argument(operator, _SCALES_ARGUMENT[operator.name])
    output = _argument(operator, -1)
    if scales and output and scales.dtype != output.dtype:
        yield Hazard(
            "scale-dtype",
            method,
            f"{operator.name} has {scales.dtype} weight scales in a {output.dtype} graph, "
            f"and an affected runtime reads their bytes as {output.dtype}.",
            f"Export with {output.dtype} scales, which every runtime reads rightly, or use a runtime with "
            "commit 6747505.",
            operator.name,
            f"{_UPSTREAM}/issues/24023",
        )


def _small_scratch(method: str, operator: Operator) -> Iterator[Hazard]:
    activations = _argument(operator, 0)
    output = _argument(operator, -1)
    if operator.name != _DYNAMIC_LINEAR or not activations or not output or output.dtype not in _FLOAT_BYTES:
        return
    m, k = (1, 1, *activations.shape)[-2:]
    # For each group the runtime allots K elements of the output's dtype, then writes an int32 a row, four at a time.
    rows_that_fit = k * _FLOAT_BYTES[output.dtype] // 16 * 4
    if m > rows_that_fit:
        yield Hazard(
            "scratch-overflow",
            method,
            f"{operator.name} takes up to M={m} rows with K={k} in {output.dtype}, "
            f"but the scratch buffer of an affected runtime holds only {rows_that_fit}.",
            f"Feed at most {rows_that_fit} rows at a time, or upgrade the runtime.",
            operator.name,
            f"{_UPSTREAM}/pull/21444",
        )


def _approximate_gelu(method: str, operator: Operator) -> Iterator[Hazard]:
    output = _argument(operator, -1)
    # In float16 the difference is no more than rounding.
    if operator.name == "aten.gelu.default" and "none" in operator.strings and output and output.dtype == "float32":
        yield Hazard(
            "tanh-gelu",
            method,
            "The model asks for exact GELU in float32, but an affected Vulkan runtime computes the tanh approximation, "
            "which is off by up to 4.7e-4.",
            "If that matters, upgrade the runtime, or put aten.gelu.default on the partitioner's operator block list.",
            operator.name,
        )


def _narrowed_floats(method: str, partition: Partition) -> Iterator[Hazard]:
    if narrows(partition):
        yield Hazard(
            "forced-fp16",
            method,
            "A Vulkan delegate holds float32 tensors as float16, which keeps 11 bits and overflows above 65504.",
            "Export without force_fp16 to see whether the fault goes away.",
        )


def _permuted_boundary(method: str, partition: Partition) -> Iterator[Hazard]:
    if tensor := next((tensor for tensor in partition.boundary if tensor.is_permuted), None):
        yield Hazard(
            "vulkan-dim-order",
            method,
            f"A Vulkan delegate takes or returns {tensor}, but an affected runtime copies its bytes as if contiguous.",
            "Export with a contiguous model and contiguous example inputs.",
        )


def _permuted_inputs(method: Method) -> Iterator[Hazard]:
    for index, tensor in enumerate(method.signature.inputs):
        if tensor.is_permuted:
            yield Hazard(
                "channels-last-input",
                method.name,
                f"Input {index} was exported as {tensor}, so an app's buffer of contiguous data is misread silently.",
                "Export with contiguous example inputs, or make sure that the app feeds this layout.",
                link=f"{_UPSTREAM}/issues/21837",
            )


def _notes(method: Method) -> Iterator[str]:
    for index, tensor in enumerate(method.signature.inputs):
        if len(tensor.shape) == 4 and tensor.shape[1] > 1 and tensor.layout == "contiguous":
            yield (
                f"Input {index} of {method.name} must be contiguous. A channels-last tensor, which an image from PIL "
                "or NumPy often is, is misread by any runtime that takes its bytes as they are: call .contiguous() "
                "first. The Python runtime of ExecuTorch 1.6.0 converts it; that of 1.4.1 does not."
            )
    for partition in method.partitions:
        if partition.backend == XNNPACK and "qbint4" in partition.dtypes:
            yield "XNNPACK keeps 4-bit group scales in bfloat16: round a reference's scales likewise before comparing."
        if partition.backend == VULKAN and partition.operators:
            wide = {tensor.dtype for tensor in partition.boundary} & {"int64", "float64"}
            for dtype in sorted(wide - partition.dtypes):
                yield f"A Vulkan delegate in {method.name} holds {dtype} tensors in 32 bits (downcast_64_bit)."
            yield from _ignored_overrides(method.name, partition)


def _ignored_overrides(method: str, partition: Partition) -> Iterator[str]:
    """ExecuTorch (1.4.1 to 1.6.0) records these options, but its exporter chooses storage and layouts without them."""
    operands = [operand for operator in partition.operators or () for operand in operator.operands]
    for option, used in [
        ("storage_type_override", {operand.storage for operand in operands}),
        ("memory_layout_override", {operand.layout for operand in operands}),
    ]:
        asked = partition.options.get(option)
        if asked and (others := used - {asked, "default", ""}):
            yield f"{method} was exported with {option}={asked}, yet has tensors in {', '.join(sorted(others))}."


def _argument(operator: Operator, index: int) -> Operand | None:
    """Return the tensor at `index`, if any: another release may give the operator other arguments."""
    tensors = operator.args[index] if -len(operator.args) <= index < len(operator.args) else ()
    return tensors[0] if tensors else None
