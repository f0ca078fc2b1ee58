"""Answers "does fp32 become fp16?" as far as a file can."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from workbench.formats.pte.audit.declared import VULKAN, Method, Partition

_VULKAN_LIMIT = (
    "The file cannot show what the driver does with a shader, "
    "or whether the runtime was built with EXECUTORCH_VULKAN_USE_MEDIUMP_FOR_FP16."
)


@dataclass(frozen=True)
class Precision:
    fp32_becomes_fp16: Literal["yes", "no", "unknown"]
    summary: str


def narrows(partition: Partition) -> bool:
    """Whether a delegate holds in fp16 what the exported model had in fp32."""
    if partition.backend != VULKAN or "float16" not in partition.dtypes:
        return False
    # A cast that the model asks for leaves a float32 tensor in the graph; force_fp16 leaves none.
    is_given_fp32 = any(tensor.dtype == "float32" for tensor in partition.boundary)
    return is_given_fp32 and "float32" not in partition.dtypes


def judge(methods: Sequence[Method]) -> Precision:
    partitions = [partition for method in methods for partition in method.partitions]
    operators = [operator for partition in partitions for operator in partition.operators or ()]
    limit = f" {_VULKAN_LIMIT}" if any(partition.backend == VULKAN for partition in partitions) else ""

    if narrowed := sum(len(partition.operators or ()) for partition in partitions if narrows(partition)):
        return Precision(
            "yes",
            f"Yes. {narrowed} of {len(operators)} operators are in Vulkan delegates that take or return float32 "
            f"but hold it as float16.{limit}",
        )
    if opaque := sorted({partition.backend for partition in partitions if partition.operators is None}):
        return Precision("unknown", f"Unknown. The audit cannot read the graphs of {', '.join(opaque)}.{limit}")
    if halves := sum(any(operand.dtype == "float16" for operand in operator.operands) for operator in operators):
        return Precision(
            "no",
            f"No, except where the exported model itself uses float16: in {halves} of {len(operators)} "
            f"operators.{limit}",
        )
    return Precision("no", f"No. No operator declares a float16 tensor.{limit}")
