"""A method's instructions as calls on named values, where it is a straight line of calls on static shapes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from workbench.formats.pte.audit.container import PteContainer
from workbench.formats.pte.audit.declared import TensorSpec
from workbench.formats.pte.audit.flatbuffer import FlatbufferTable, MalformedError, Region, pick
from workbench.formats.pte.audit.methods import external_key, graph_of, named_weights, spec_of
from workbench.formats.pte.data_files import Stored

VIEW = "aten::view_copy.out"
_SHARES_MEMORY = "executorch_prim::et_view.default"
SCALAR_FIELDS = {"Int": "int_val", "Bool": "bool_val", "Double": "double_val", "String": "string_val"}
_TENSOR_LISTS = ("TensorList", "OptionalTensorList")


class NotAGraph(Exception):
    """The method has a vendor's delegate, a branch, a size that varies or state."""


@dataclass(frozen=True)
class Argument:
    kind: str  # as the schema's KernelTypes names it
    value: Any  # For a tensor it is its name, and for a list of tensors a tuple of names and None.

    @property
    def names(self) -> tuple[str, ...]:
        if self.kind == "Tensor":
            return (self.value,)
        return tuple(filter(None, self.value)) if self.kind in _TENSOR_LISTS else ()


@dataclass(frozen=True, eq=False)
class Delegate:
    payload: Stored
    weights: Mapping[str, Stored]  # by the keys that the payload has for them
    options: Mapping[str, bytes]
    results: int


@dataclass(frozen=True, eq=False)
class Step:
    operator: str  # "aten::add.out", or a delegate's id
    instruction: int  # its number in the method, as the runtime's messages and ETDump give it
    arguments: tuple[Argument, ...]  # The tensors that it fills follow its operands, and the last is what it returns.
    delegate: Delegate | None = None  # Its arguments are only its operands, and then its results.

    @property
    def results(self) -> tuple[str, ...]:
        if self.delegate:
            return tuple(each.value for each in self.arguments[-self.delegate.results :])
        return self.arguments[-1].names

    @property
    def operands(self) -> tuple[Argument, ...]:
        return tuple(each for each in self.arguments if not set(each.names) & set(self.results))


class Steps:
    """Raises NotAGraph, or MalformedError."""

    def __init__(self, pte: PteContainer, path: Path, plan: FlatbufferTable, external: Mapping[str, Stored]) -> None:
        self.specs: dict[str, TensorSpec] = {}
        self.weights: dict[str, Stored] = {}
        self.steps: list[Step] = []
        self._pte, self._path, self._named = pte, path, dict(external)
        for entry in pte.program["named_data"]:
            self._named[entry["key"]] = self._lying_in(pick(pte.segments, entry["segment_index"], "segment"))
        self._values = plan["values"]
        self._offsets = pte.program["constant_segment"]["offsets"] if pte.program["constant_segment"] else []
        self._holders: dict[tuple[int, int], str] = {}  # the tensor that was last written at each place in memory
        self.inputs = [self._written(index) for index in plan["inputs"]]
        operators, delegates = plan["operators"], plan["delegates"]
        calls = [each["instr_args"] for chain in plan["chains"] for each in chain["instructions"]]
        for number, call in enumerate(calls):
            if call and call.kind == "DelegateCall":
                self._add_delegate(pick(delegates, call["delegate_index"], "delegate"), number, call)
                continue
            if call is None or call.kind != "KernelCall" or not call["args"]:
                raise NotAGraph
            operator = pick(operators, call["op_index"], "operator")
            self._add(f"{operator['name']}.{operator['overload']}", number, call["args"])
        outputs = [self._argument(index, len(calls)) for index in plan["outputs"]]
        self.outputs = [each.value for each in outputs if each.kind == "Tensor"]

    def _add(self, operator: str, number: int, indices: list[int]) -> None:
        filled = list(self._tensors_in(indices[-1]))
        operands = [index for index in indices if not set(self._tensors_in(index)) & set(filled)]
        if not filled or indices[: len(operands)] != operands:  # It gives a number, or works in place.
            raise NotAGraph
        arguments = [self._argument(index, number) for index in operands]
        for index in filled:
            self._written(index)
        arguments += [self._argument(index, number) for index in indices[len(operands) :]]
        if operator == _SHARES_MEMORY:
            operator = VIEW
            arguments.append(arguments[-1])
        self.steps.append(Step(operator, number, tuple(arguments)))

    def _add_delegate(self, table: FlatbufferTable, number: int, call: FlatbufferTable) -> None:
        graph, indices = graph_of(self._pte, table), call["args"]
        results = len(graph["output_ids"]) if graph else 0
        if graph is None or not 0 < results <= len(indices) or ("scratch" in call.fields and call["scratch"]):
            raise NotAGraph
        arguments = [self._argument(index, number) for index in indices[:-results]]
        arguments += [Argument("Tensor", self._written(index)) for index in indices[-results:]]
        weights = {key: self._named[key] for key in named_weights(graph)}
        options = {spec["key"]: spec["value"].head(spec["value"].size) for spec in table["compile_specs"]}
        delegate = Delegate(self._lying_in(self._pte.payload(table)), weights, options, results)
        self.steps.append(Step(table["id"], number, tuple(arguments), delegate))

    def _lying_in(self, region: Region) -> Stored:
        return Stored(self._path, region.start, region.size)

    def _argument(self, index: int, number: int) -> Argument:
        value = self._value(index)
        if value.kind == "Tensor":
            return Argument("Tensor", self._read(index, number))
        if value.kind in _TENSOR_LISTS:
            items = (self._read(item, number) if self._is_tensor(item) else None for item in value["items"])
            return Argument(value.kind, tuple(items))
        if value.kind == "IntList":
            return Argument("IntList", tuple(self._int(item) for item in value["items"]))
        if value.kind in ("DoubleList", "BoolList"):
            return Argument(value.kind, tuple(value["items"]))
        if value.kind == "Null":
            return Argument("Null", None)
        # A field at its default is left out of the file, and is read as the integer 0.
        convert = {"Bool": bool, "Double": float}.get(value.kind, lambda given: given)
        return Argument(value.kind, convert(value[SCALAR_FIELDS[value.kind]]))

    def _read(self, index: int, number: int) -> str:
        name = f"t{index}"
        if name in self.specs:
            return name
        tensor = self._value(index)
        spec = self.specs[name] = self._spec(index)
        if tensor["allocation_info"] is None:
            self.weights[name] = self._stored(tensor, math.prod(spec.shape) * getattr(torch, spec.dtype).itemsize)
            return name
        # The exporter leaves out a view's instruction, and gives the view the place of its base. Nothing else is read
        # before it is written, except state.
        base = self._holders.get(_place(tensor))
        if base is None or _contents(self.specs[base]) != _contents(spec):
            raise NotAGraph
        view = Argument("Tensor", name)
        self.steps.append(Step(VIEW, number, (Argument("Tensor", base), Argument("IntList", spec.shape), view, view)))
        return name

    def _written(self, index: int) -> str:
        name = f"t{index}"
        if name in self.specs or not self._is_tensor(index):
            raise NotAGraph
        spec = self.specs[name] = self._spec(index)
        tensor = self._value(index)
        if tensor["allocation_info"] is not None and 0 not in spec.shape:
            self._holders[_place(tensor)] = name
        return name

    def _stored(self, tensor: FlatbufferTable, size: int) -> Stored:
        if key := external_key(tensor):
            stored = self._named[key]
            if stored.size < size:
                raise MalformedError(f"its weight {key} is larger than in {stored.path.name}")
            return Stored(stored.path, stored.offset, size)
        if size == 0:
            return Stored(self._path, 0, 0)
        if not tensor["data_buffer_idx"] or not self._offsets:
            raise NotAGraph
        segment = pick(self._pte.segments, self._pte.program["constant_segment"]["segment_index"], "segment")
        return self._lying_in(segment.part(pick(self._offsets, tensor["data_buffer_idx"], "constant"), size))

    def _spec(self, index: int) -> TensorSpec:
        spec = spec_of(self._value(index))
        dtype = getattr(torch, spec.dtype, None)
        if spec.dynamic or not isinstance(dtype, torch.dtype) or spec.dtype.startswith(("q", "bits", "float8")):
            raise NotAGraph
        return spec

    def _tensors_in(self, index: int) -> Iterator[int]:
        value = self._value(index)
        yield from filter(self._is_tensor, value["items"] if value.kind in _TENSOR_LISTS else [index])

    def _is_tensor(self, index: int) -> bool:
        return index != -1 and self._value(index).kind == "Tensor"

    def _int(self, index: int) -> int:
        value = self._value(index)
        if value.kind != "Int":
            raise MalformedError("a list of integers holds something else")
        return int(value["int_val"])

    def _value(self, index: int) -> FlatbufferTable:
        value: FlatbufferTable | None = pick(self._values, index, "value")["val"]
        if value is None:
            raise MalformedError("a value is of an unknown kind")
        return value


def _place(tensor: FlatbufferTable) -> tuple[int, int]:
    place = tensor["allocation_info"]
    return place["memory_id"], place["memory_offset_high"] << 32 | place["memory_offset_low"]


def _contents(spec: TensorSpec) -> tuple[str, int, bool]:
    return spec.dtype, math.prod(spec.shape), spec.is_permuted
