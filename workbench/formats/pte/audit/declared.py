"""What a `.pte` declares, as plain values that outlive the open file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

CPU = "CPU"
VULKAN = "VulkanBackend"
XNNPACK = "XnnpackBackend"


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a method."""

    shape: tuple[int, ...]  # The upper bound, when `dynamic`.
    dtype: str  # torch's name, such as `float32`. For a value that is no tensor: `int`, `double`, `bool`, `null`...
    dim_order: tuple[int, ...]  # Dimensions from outermost to innermost in memory.
    dynamic: bool = False
    is_tensor: bool = True

    @property
    def layout(self) -> str:
        if self.dim_order == tuple(range(len(self.shape))):
            return "contiguous"
        if self.dim_order == (0, *range(2, len(self.shape)), 1):
            return "channels_last"
        return f"dim_order {self.dim_order}"

    @property
    def is_permuted(self) -> bool:
        """Whether its bytes lie in another order than a contiguous tensor's. Dimensions of size 1 do not count."""
        order = [dim for dim in self.dim_order if self.shape[dim] > 1]
        return order != sorted(order)

    def __str__(self) -> str:
        if not self.is_tensor:
            return self.dtype
        text = f"{self.dtype}{list(self.shape)}" + (" at most" if self.dynamic else "")
        return text if self.layout == "contiguous" else f"{text} {self.layout}"


@dataclass(frozen=True)
class Signature:
    """How to call one method."""

    method: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    backends: tuple[str, ...]  # Ids that the runtime must have registered, such as `VulkanBackend`; each once.

    @property
    def computes(self) -> bool:
        """A language model also has methods that only give a setting, such as get_max_seq_len."""
        return bool(self.inputs) and any(spec.is_tensor for spec in self.outputs)


@dataclass(frozen=True)
class Operand:
    """A tensor as one operator sees it. What the file does not declare is empty."""

    shape: tuple[int, ...]
    dtype: str
    storage: str = ""
    layout: str = ""


@dataclass(frozen=True)
class Operator:
    name: str
    args: tuple[tuple[Operand, ...], ...]  # The tensors in each argument, outputs last: none for a scalar.
    strings: tuple[str, ...] = ()  # Its string arguments, such as a mode. Read for Vulkan only.

    @property
    def operands(self) -> Iterator[Operand]:
        return (operand for arg in self.args for operand in arg)


@dataclass(frozen=True)
class Partition:
    """One call of a delegate, or a run of consecutive CPU kernels."""

    backend: str
    operators: tuple[Operator, ...] | None  # None when the delegate's format is not one that we read.
    options: Mapping[str, str]  # The compile specs.
    boundary: tuple[TensorSpec, ...] = ()  # The tensors passed into and out of a delegate.

    @property
    def dtypes(self) -> set[str]:
        return {operand.dtype for operator in self.operators or () for operand in operator.operands}


@dataclass(frozen=True)
class Method:
    signature: Signature
    partitions: tuple[Partition, ...]  # In the order of the method's instructions.

    @property
    def name(self) -> str:
        return self.signature.method
