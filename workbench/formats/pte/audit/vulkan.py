"""Reads the graph inside a Vulkan delegate."""

from collections.abc import Mapping

from workbench.formats.pte.audit.container import delegate_graph
from workbench.formats.pte.audit.declared import Operand, Operator
from workbench.formats.pte.audit.flatbuffer import FlatbufferTable, Region, pick
from workbench.formats.pte.audit.schema import load_schema
from workbench.formats.pte.audit.shapes import checked_shape

_SCHEMA = "backends/vulkan/serialization/schema.fbs"
_ENUM_OPTIONS = {"storage_type_override": "VkStorageType", "memory_layout_override": "VkMemoryLayout"}


def graph_in(payload: Region) -> FlatbufferTable | None:
    """None for a format that we do not read."""
    region = delegate_graph(payload, b"VH00", (b"VK00",))
    return region.root(load_schema(_SCHEMA), "VkGraph") if region else None


def read_operators(payload: Region) -> tuple[Operator, ...] | None:
    graph = graph_in(payload)
    if graph is None:
        return None
    values = graph["values"]
    return tuple(_operator(call, values) for call in graph["chain"])


def name_options(options: Mapping[str, str]) -> dict[str, str]:
    """Replace the numbers of storage types and layouts by their names."""
    named = dict(options)
    for key, enum in _ENUM_OPTIONS.items():
        if named.get(key, "").isdigit():
            named[key] = _name(load_schema(_SCHEMA).enums[enum].names.get(int(named[key]), named[key]))
    return named


def _operator(call: FlatbufferTable, values: list[FlatbufferTable]) -> Operator:
    args = [pick(values, index, "Vulkan value")["value"] for index in call["args"]]
    strings = tuple(arg["string_val"] for arg in args if arg and arg.kind == "String")
    return Operator(call["name"], tuple(_operands(arg, values) for arg in args), strings)


def _operands(value: FlatbufferTable | None, values: list[FlatbufferTable]) -> tuple[Operand, ...]:
    members = [value]
    if value and value.kind == "ValueList":
        members = [pick(values, item, "Vulkan value")["value"] for item in value["items"]]
    return tuple(_operand(member) for member in members if member and member.kind == "VkTensor")


def _operand(tensor: FlatbufferTable) -> Operand:
    shape = checked_shape(tensor["dims"])
    dtype = tensor["datatype"].lower()
    if tensor["constant_id"] >= 0:
        # The operator packs its constants as it likes, whatever the file says of them.
        return Operand(shape, dtype)
    return Operand(shape, dtype, _name(tensor["storage_type"]), _name(tensor["memory_layout"]))


def _name(enum: str) -> str:
    return "default" if enum.startswith("DEFAULT_") else enum.removeprefix("TENSOR_").lower()
