"""A `.tflite` as its own nodes, which writes it again with some tapped, pinned or cut out."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from workbench.formats.graph import FileGraph, FileNode, Value
from workbench.formats.operations import Operation, OperatorKinds, lowest_bits, nodes_of, operations_of, save_beside
from workbench.formats.tflite.reading import Tensor, TfliteModel, dtype_of, indices, is_quantized, item_size, text_of
from workbench.formats.tflite.script import make_file_source, options_of
from workbench.results.errors import UnavailableError

KINDS = OperatorKinds(
    reads_only_shapes=("SHAPE", "RANK"),
    moves_values=("CAST", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "BROADCAST_TO"),
    jumps=(
        "FLOOR", "CEIL", "ROUND", "SIGN", "FLOOR_DIV", "FLOOR_MOD", "ARG_MAX", "ARG_MIN", "TOPK_V2", "FAKE_QUANT",
        "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL",
        "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "TFLite_Detection_PostProcess",
    ),
    is_product=(
        "CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", "TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", "FULLY_CONNECTED",
        "BATCH_MATMUL",
    ),
    reads_settings=("PAD", "PADV2", "MIRROR_PAD", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND", "DILATE"),
)  # fmt: skip
_MOST_BYTES = (1 << 31) - (1 << 24)  # of weights in one flatbuffer
_LONGEST_NAME = 80
_ALIGNMENT = 16  # Kernels expect that of a buffer.


class TfliteGraph(FileGraph):
    """A value is named by the index of its tensor, since the file's names need not differ."""

    def __init__(self, path: Path, parsed: TfliteModel) -> None:
        self._parsed = parsed
        tensors = parsed.tensors
        weights = {
            str(index): tuple(indices(tensor.shape))
            for index, tensor in enumerate(tensors)
            if parsed.bytes_of(tensor) is not None
        }
        operations = []
        for number, operator in enumerate(parsed.operators):
            # A recurrent layer's state is no input of its node. It starts from zeros in every call.
            inputs = tuple("" if i < 0 or tensors[i].isVariable else str(i) for i in indices(operator.inputs))
            outputs = indices(operator.outputs)
            module = _module(text_of(tensors[outputs[0]].name)) if outputs else ""
            op = parsed.operator_names[operator.opcodeIndex]
            operations.append(Operation(op, f"#{number}", module, inputs, tuple(map(str, outputs)), operator))
        starts, ends = ([str(index) for index in ports.values()] for ports in (parsed.inputs, parsed.outputs))
        nodes = [self._with_its_roundings(node, weights) for node in nodes_of(operations, weights, ends, KINDS)]
        super().__init__(path, nodes, starts, ends, weights)

    def weight(self, name: str) -> np.ndarray:
        """One that is sparse, or of a type that NumPy lacks, comes as its bytes."""
        tensor = self._tensor(name)
        data = self._parsed.bytes_of(tensor)
        assert data is not None
        if not _is_dense(tensor):
            return data
        shape = self.weights[name]
        return np.frombuffer(data, dtype_of(tensor), int(np.prod(shape))).reshape(shape)

    def write(self, nodes: Sequence[FileNode], fed: Mapping[str, Value], outputs: Sequence[str]) -> Path:
        return self._write(nodes, fed, {}, outputs, copies_taps=True)

    def with_every_value(self) -> Path:
        """The same operators and no others, with the results of each as outputs."""
        made = [name for node in self.nodes for name in node.outputs]
        return self._write(self.nodes, dict.fromkeys(self.inputs), {}, made)

    def write_part(self, nodes: Sequence[FileNode], given: Mapping[str, Value], outputs: Sequence[str]) -> Path:
        fed = {name: value for name, value in given.items() if name in self.varying}
        return self._write(nodes, fed, {name: given[name] for name in given if name not in fed}, outputs)

    def script(self, nodes: Sequence[FileNode], names: Mapping[str, str]) -> str:
        return make_file_source(self._parsed, nodes, names)

    def index_limits(self, node: FileNode) -> Mapping[str, int]:
        operation = node.parsed[-1]
        if node.op not in ("GATHER", "GATHER_ND", "EMBEDDING_LOOKUP") or len(operation.inputs) != 2:
            return {}
        table, chosen = reversed(operation.inputs) if node.op == "EMBEDDING_LOOKUP" else operation.inputs
        shape = indices(self._tensor(table).shape) if table and table not in self.varying else []
        axis = getattr(operation.parsed.builtinOptions, "axis", 0)
        return {chosen: shape[axis]} if -len(shape) <= axis < len(shape) else {}

    def quantized_weights(self) -> Mapping[str, int]:
        tensors = {name: self._tensor(name) for name, shape in self.weights.items() if len(shape) > 1}
        masks = {name: lowest_bits(dtype_of(tensor)) for name, tensor in tensors.items() if is_quantized(tensor)}
        return {name: mask for name, mask in masks.items() if mask}

    def _with_its_roundings(self, node: FileNode, weights: Collection[str]) -> FileNode:
        if not node.outputs or not node.inputs:
            return node
        result = self._tensor(node.outputs[0])
        if is_quantized(result):
            return dataclasses.replace(node, gives_levels=not node.moves_values)
        if node.op == "CAST":
            return dataclasses.replace(node, jumps="float" not in dtype_of(result))
        # Each set of kernels quantizes the floats that meet a quantized weight in a way of its own, or not at all.
        if node.is_product and any(name in weights and is_quantized(self._tensor(name)) for name in node.inputs):
            inputs = sorted(node.inputs, key=lambda name: name in weights or "int" in dtype_of(self._tensor(name)))
            return dataclasses.replace(node, inputs=tuple(inputs), may_quantize_operand=True)
        return node

    def _tensor(self, name: str) -> Tensor:
        return self._parsed.tensors[int(name)]

    def _has_a_fixed_shape(self, name: str) -> bool:
        tensors = [self._tensor(each) for each in (name, *self.inputs)]
        return bool(indices(tensors[0].shape)) and not any(-1 in indices(each.shapeSignature) for each in tensors)

    def _write(
        self,
        nodes: Sequence[FileNode],
        fed: Mapping[str, Value],
        held: Mapping[str, Value],
        outputs: Sequence[str],
        *,
        copies_taps: bool = False,
    ) -> Path:
        """With no signature, so that the engine takes its inputs and outputs in their order.

        An input that is fed None keeps the shape that it has.
        """
        from ai_edge_litert import schema_py_generated as schema

        source = self._parsed.model
        operators = [copy.copy(each.parsed) for each in operations_of(nodes)]
        used = [*map(int, fed), *map(int, outputs)]
        for operator in operators:
            used += [*indices(operator.inputs), *indices(operator.outputs), *indices(operator.intermediates)]
        used += [index for old in used if old >= 0 for index in _block_scales(self._parsed.tensors[old]).values()]
        places = {old: new for new, old in enumerate(dict.fromkeys(index for index in used if index >= 0))}
        buffers = [schema.BufferT()]

        def with_its_buffer(tensor: Tensor, data: np.ndarray | None) -> Tensor:
            tensor = copy.copy(tensor)
            tensor.buffer = 0 if data is None else len(buffers)
            if data is not None:
                buffers.append(_AlignedBuffer(data))
            return tensor

        tensors = []
        for old in places:
            name, own = str(old), self._parsed.tensors[old]
            tensor = with_its_buffer(own, _stored(own, held[name]) if name in held else self._parsed.bytes_of(own))
            tensor.name = name
            value = fed.get(name, held.get(name))
            if value is not None and _is_dense(tensor):
                tensor.shape, tensor.shapeSignature = list(value.shape), None
            if scales := _block_scales(tensor):
                tensor.quantization = copy.deepcopy(tensor.quantization)
                vars(tensor.quantization.details).update({field: places[index] for field, index in scales.items()})
            tensors.append(tensor)
        for operator in operators:
            for field in ("inputs", "outputs", "intermediates"):
                setattr(operator, field, [places.get(index, -1) for index in indices(getattr(operator, field))])
        starts, ends = ([places[int(name)] for name in names] for names in (fed, outputs))
        codes = list(source.operatorCodes or [])
        if copies_taps:
            # The GPU accelerator fuses across an output that one more operator reads, and then never writes it.
            read = {index for operator in operators for index in operator.inputs}
            reshape = schema.BuiltinOperator.RESHAPE
            codes.append(schema.OperatorCodeT(reshape, builtinCode=reshape))
            for position, (name, index) in enumerate(zip(outputs, ends, strict=True)):
                if index in read and name not in self.outputs and self._has_a_fixed_shape(name):
                    shape = np.array(indices(tensors[index].shape), np.int32)
                    sizes = schema.TensorT([len(shape)], schema.TensorType.INT32)
                    tensors += [with_its_buffer(sizes, shape.view(np.uint8)), copy.copy(tensors[index])]
                    tensors[-2].name, tensors[-1].name = f"shape of {name}", f"copy of {name}"
                    ends[position] = len(tensors) - 1
                    operators.append(schema.OperatorT(len(codes) - 1, [index, len(tensors) - 2], [len(tensors) - 1]))
        subgraphs = [schema.SubGraphT(tensors, starts, ends, operators)]

        # Control flow and composite operators call other subgraphs by their index.
        called = self._called_subgraphs(operators)
        for index in range(1, max(called, default=0) + 1):
            subgraph = copy.copy(source.subgraphs[index]) if index in called else schema.SubGraphT([], [], [], [])
            subgraph.tensors = [with_its_buffer(each, self._parsed.bytes_of(each)) for each in subgraph.tensors or []]
            subgraphs.append(subgraph)
        if 0 in called or sum(len(each.data) for each in buffers[1:]) > _MOST_BYTES:
            raise UnavailableError("the file is too large or too tangled to be written again")
        return save_beside(self.path, _packed(schema.ModelT(3, codes, subgraphs, buffers=buffers)))

    def _called_subgraphs(self, operators: Sequence[object]) -> set[int]:
        subgraphs, called = self._parsed.model.subgraphs, set[int]()
        pending = list(operators)
        while pending:
            for field, value in options_of(pending.pop()).items():
                if "subgraph" not in field.lower() or value is None:
                    continue
                for index in {*indices(np.atleast_1d(value))} - called:
                    if 0 <= index < len(subgraphs):
                        called.add(index)
                        pending += subgraphs[index].operators or []
        return called


class _AlignedBuffer:
    """The schema's own class ignores the alignment that the schema asks for."""

    def __init__(self, data: np.ndarray) -> None:
        self.data = data

    def Pack(self, builder: object) -> int:
        from ai_edge_litert import schema_py_generated as schema

        builder.Prep(_ALIGNMENT, len(self.data))  # type: ignore[attr-defined]
        return schema.BufferT(self.data).Pack(builder)


def _packed(model: object) -> bytes:
    from ai_edge_litert.tools.flatbuffer_utils import convert_object_to_bytearray

    return bytes(convert_object_to_bytearray(model))


def _is_dense(tensor: Tensor) -> bool:
    return bool(item_size(tensor)) and not tensor.sparsity


def _stored(tensor: Tensor, value: np.ndarray) -> np.ndarray:
    """Its bytes. A reference hands a weight back in fp32, whatever the file stores."""
    value = value.astype(dtype_of(tensor), copy=False) if _is_dense(tensor) else value
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8)


def _block_scales(tensor: Tensor) -> dict[str, int]:
    """A weight that is quantized in blocks has its scales and zero points in further tensors."""
    details = tensor.quantization.details if tensor.quantization else None
    found = {field: getattr(details, field, -1) for field in ("scales", "zeroPoints")}
    return {field: index for field, index in found.items() if index >= 0}


def _module(name: str) -> str:
    """A tensor is named by all that was fused into it. litert-torch writes model.Net/torch.nn.Linear_fc;1 for fc."""
    first = name.partition(";")[0]
    if not re.fullmatch(r"[\w.<>]+\.\w+(/[\w.<>]+\.\w+)*", first) or ";" not in name:
        return first[-_LONGEST_NAME:]
    return ".".join(scope.rpartition(".")[2].lstrip("_").partition("_")[2] for scope in first.split("/")[1:])
