"""Reads the methods of a `.pte`: their signatures, CPU kernels and calls to delegates."""

from collections.abc import Iterator
from itertools import groupby

from workbench.formats.pte.audit import vulkan, xnnpack
from workbench.formats.pte.audit.container import PteContainer
from workbench.formats.pte.audit.declared import (
    CPU,
    VULKAN,
    XNNPACK,
    Method,
    Operand,
    Operator,
    Partition,
    Signature,
    TensorSpec,
)
from workbench.formats.pte.audit.flatbuffer import FlatbufferTable, MalformedError, Region, pick
from workbench.formats.pte.audit.shapes import MAX_RANK, checked_shape

_DELEGATE_READERS = {VULKAN: vulkan.read_operators, XNNPACK: xnnpack.read_operators}
_DELEGATE_GRAPHS = {VULKAN: vulkan.graph_in, XNNPACK: xnnpack.graph_in}

# The schema's other names are torch's, in upper case.
_DTYPES = {
    "BYTE": "uint8",
    "CHAR": "int8",
    "SHORT": "int16",
    "INT": "int32",
    "LONG": "int64",
    "HALF": "float16",
    "FLOAT": "float32",
    "DOUBLE": "float64",
}


def read_signatures(pte: PteContainer) -> tuple[Signature, ...]:
    return tuple(_Plan(pte, table).signature() for table in plans_of(pte))


def read_methods(pte: PteContainer) -> tuple[Method, ...]:
    plans = (_Plan(pte, table) for table in plans_of(pte))
    return tuple(Method(plan.signature(), tuple(plan.partitions())) for plan in plans)


def external_weights(pte: PteContainer, plan: FlatbufferTable) -> set[str]:
    """The keys of those that one method looks for in a .ptd. A vendor's delegate does not show its own."""
    tensors = (value["val"] for value in plan["values"])
    keys = {external_key(tensor) for tensor in tensors if tensor and tensor.kind == "Tensor"}
    for delegate in plan["delegates"]:
        if graph := graph_of(pte, delegate):
            keys.update(named_weights(graph))
    return keys - {"", *(entry["key"] for entry in pte.program["named_data"])}


def graph_of(pte: PteContainer, delegate: FlatbufferTable) -> FlatbufferTable | None:
    reader = _DELEGATE_GRAPHS.get(delegate["id"])
    return reader(pte.payload(delegate)) if reader else None


def named_weights(graph: FlatbufferTable) -> list[str]:
    """The keys of those that lie outside a delegate's graph."""
    constants = graph["constants" if "constants" in graph.fields else "constant_data"]
    return [key for constant in constants if (key := constant["named_key"])]


def external_key(tensor: FlatbufferTable) -> str:
    info = tensor["extra_tensor_info"]
    return info["fully_qualified_name"] if info and info["location"] == "EXTERNAL" else ""


def scalar_type_of(dtype: str) -> str:
    return next((name for name, own in _DTYPES.items() if own == dtype), dtype.upper())


def plans_of(pte: PteContainer) -> list[FlatbufferTable]:
    plans: list[FlatbufferTable] = pte.program["execution_plan"]
    if not plans:
        raise MalformedError("it holds no method")
    return plans


class _Plan:
    """One method's tables, which refer to each other by index."""

    def __init__(self, pte: PteContainer, table: FlatbufferTable) -> None:
        self._pte, self._table = pte, table
        self._values: list[FlatbufferTable] = table["values"]
        self._kernels: list[FlatbufferTable] = table["operators"]
        self._delegates: list[FlatbufferTable] = table["delegates"]

    def signature(self) -> Signature:
        return Signature(
            method=self._table["name"],
            inputs=tuple(spec_of(self._value(index)) for index in self._table["inputs"]),
            outputs=tuple(spec_of(self._value(index)) for index in self._table["outputs"]),
            backends=tuple(dict.fromkeys(delegate["id"] for delegate in self._delegates)),
        )

    def partitions(self) -> Iterator[Partition]:
        steps = (step["instr_args"] for chain in self._table["chains"] for step in chain["instructions"])
        # Moves, jumps and frees compute nothing.
        calls = (step for step in steps if step and step.kind in ("KernelCall", "DelegateCall"))
        for kind, run in groupby(calls, key=lambda call: call.kind):
            if kind == "KernelCall":
                yield Partition(CPU, tuple(map(self._kernel, run)), options={})
            else:
                yield from map(self._delegate, run)

    def _kernel(self, call: FlatbufferTable) -> Operator:
        kernel = pick(self._kernels, call["op_index"], "operator")
        name = ".".join(filter(None, [kernel["name"].replace("::", "."), kernel["overload"]]))
        args = (self._tensors(index) for index in call["args"])
        return Operator(name, tuple(tuple(Operand(t.shape, t.dtype, layout=t.layout) for t in arg) for arg in args))

    def _delegate(self, call: FlatbufferTable) -> Partition:
        delegate = pick(self._delegates, call["delegate_index"], "delegate")
        backend = delegate["id"]
        payload = self._pte.payload(delegate)
        reader = _DELEGATE_READERS.get(backend)
        operators = reader(payload) if reader else None
        options = {spec["key"]: _option(spec["value"]) for spec in delegate["compile_specs"]}
        boundary = tuple(tensor for index in call["args"] for tensor in self._tensors(index))
        return Partition(backend, operators, vulkan.name_options(options) if backend == VULKAN else options, boundary)

    def _value(self, index: int) -> FlatbufferTable | None:
        value: FlatbufferTable | None = pick(self._values, index, "value")["val"]
        return value

    def _tensors(self, index: int) -> list[TensorSpec]:
        value = self._value(index)
        values = [value]
        if value and value.kind in ("TensorList", "OptionalTensorList"):
            values = [self._value(item) for item in value["items"] if item != -1]  # -1 stands for None.
        return [spec_of(value) for value in values if value and value.kind == "Tensor"]


def spec_of(value: FlatbufferTable | None) -> TensorSpec:
    if value is None or value.kind != "Tensor":
        return TensorSpec((), value.kind.lower() if value else "unknown", (), is_tensor=False)
    shape = checked_shape(value["sizes"])
    dim_order = tuple(value["dim_order"].head(MAX_RANK + 1))
    if sorted(dim_order) != list(range(len(shape))):
        raise MalformedError(f"a tensor of shape {shape} has the dim order {dim_order}")
    scalar_type = value["scalar_type"]
    dtype = _DTYPES.get(scalar_type, scalar_type.lower().replace("float8e", "float8_e"))
    return TensorSpec(shape, dtype, dim_order, dynamic=value["shape_dynamism"] != "STATIC")


def _option(value: Region) -> str:
    """Show a compile spec, whose bytes have no declared type: text if they read as text, else a small integer."""
    raw = value.head(64)
    if raw.isascii() and raw.decode().isprintable() and value.size <= 64:
        return raw.decode()
    return str(int.from_bytes(raw, "little")) if value.size <= 8 else f"({value.size:,} bytes)"
