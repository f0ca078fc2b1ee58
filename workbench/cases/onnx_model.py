"""An ONNX file in the QDQ form as a torch module: the ideal quantized model that the file describes."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from workbench.cases import onnx_operators
from workbench.cases.exported_module import Instruction, Layer, Replay, ValueOf
from workbench.graph.flat import named_tensors
from workbench.graph.onnx_graph import OnnxGraph, OnnxNode, to_tensor
from workbench.readers.onnx_file import load_external_data

if TYPE_CHECKING:
    from onnx import AttributeProto, NodeProto

_FIRST_OPSET = 13  # It brought scales by channel, and changed Softmax.
_MAY_HOLD_A_RELU = ("Conv", "Gemm", "MatMul", "Add")
_NOT_LAYERS = ("QuantizeLinear", "DequantizeLinear")


class OnnxModel(Replay):
    """Takes its tensors in whatever structure a case has them, and returns the file's outputs by name."""

    _order: tuple[int, ...]  # for each input of the file, which of those tensors it is
    _names: tuple[str, ...]

    def forward(self, *args: object, **kwargs: object) -> dict[str, torch.Tensor]:
        tensors = [tensor for _, tensor in named_tensors((args, kwargs))]
        outputs = self._run(self._instructions, *(tensors[index] for index in self._order))
        assert isinstance(outputs, tuple)
        return dict(zip(self._names, outputs, strict=True))


def onnx_model(path: Path, order: Sequence[int]) -> OnnxModel:
    """Raises NotImplementedError, naming what is not covered. So may a call of the model."""
    graph, model = OnnxGraph(path), OnnxModel()
    if min(each.version for each in graph.model.opset_import if each.domain in ("", "ai.onnx")) < _FIRST_OPSET:
        raise NotImplementedError(f"an opset before {_FIRST_OPSET}")
    known = {*onnx_operators.OPERATORS, "Constant"}
    if unknown := [node.proto.op_type for node in graph.nodes if node.proto.op_type not in known or node.proto.domain]:
        raise NotImplementedError(", ".join(dict.fromkeys(unknown)))
    model._order, model._names, model._branches = tuple(order), tuple(graph.outputs), {}
    instructions = [Instruction(name, "placeholder", "", ((), {}), "", ()) for name in graph.inputs]
    for number, name in enumerate(graph.weights):
        model.register_buffer(f"weight_{number}", to_tensor(graph.weight(name)))
        instructions.append(Instruction(name, "get_attr", f"weight_{number}", ((), {}), "", ()))
    made_by = {name: node.proto.op_type for node in graph.nodes for name in node.outputs}
    for node in graph.nodes:
        load_external_data(node.proto, path)
        after_a_sum = made_by.get(next(iter(node.inputs), "")) in _MAY_HOLD_A_RELU
        instructions += _instructions(node, model, with_relu=after_a_sum and _starts_at_zero(node, graph))
    instructions.append(Instruction("", "output", "", ((tuple(map(ValueOf, graph.outputs)),), {}), "", ()))
    model._instructions = tuple(instructions)
    return model.eval()


def _starts_at_zero(node: OnnxNode, graph: OnnxGraph) -> bool:
    """A quantizer drops a ReLU where the range after it starts at zero. Putting it back changes no value."""
    if node.proto.op_type != "QuantizeLinear" or len(node.inputs) < 3 or node.inputs[2] not in graph.weights:
        return False
    zero = to_tensor(graph.weight(node.inputs[2]))
    return zero.dtype in (torch.int8, torch.uint8) and bool((zero == torch.iinfo(zero.dtype).min).all())


def _instructions(node: OnnxNode, model: OnnxModel, *, with_relu: bool) -> Iterator[Instruction]:
    proto, first = node.proto, node.outputs[0]
    attributes = attributes_of(proto)
    if proto.op_type == "Constant":
        (value,) = attributes.values()
        model.register_buffer(held := f"constant_{len(model._buffers)}", torch.as_tensor(value))
        yield Instruction(first, "get_attr", held, ((), {}), "", ())
        return
    inputs = [ValueOf(name) if name else None for name in proto.input]
    if with_relu:
        yield Instruction(f"{first} ReLU", "call_function", torch.relu, (inputs[:1], {}), "", ())
        inputs[0] = ValueOf(f"{first} ReLU")
    options = {"op_type": proto.op_type, "attributes": attributes}
    layer = "" if proto.op_type in _NOT_LAYERS else _layer(node, model)
    if proto.op_type == "Split":
        attributes.setdefault("num_outputs", len(node.outputs))
        yield Instruction(f"{first} parts", "call_function", onnx_operators.run, (inputs, options), layer, ())
        for index, name in enumerate(node.outputs):
            yield Instruction(name, "call_function", operator.getitem, ((ValueOf(f"{first} parts"), index), {}), "", ())
    elif len(node.outputs) == 1:
        yield Instruction(first, "call_function", onnx_operators.run, (inputs, options), layer, ())
    else:
        raise NotImplementedError(f"{proto.op_type} with several outputs")


def _layer(node: OnnxNode, model: OnnxModel) -> str:
    """Adds a module for the node to run in: the one that it came from, or else one with the node's own name."""
    parts, owner = [], model
    for part in filter(None, (node.site.module or str(node.proto.name) or node.outputs[0]).split(".")):
        part = part if part in owner._modules or not hasattr(owner, part) else f"{part}_"
        if part not in owner._modules:
            owner.add_module(part, Layer())
        parts.append(part)
        owner = owner._modules[part]  # type: ignore[assignment]
    return ".".join(parts)


def attributes_of(node: NodeProto) -> dict[str, object]:
    return {each.name: _attribute(each) for each in node.attribute}


def _attribute(attribute: AttributeProto) -> object:
    from onnx import TensorProto, helper, numpy_helper

    value = helper.get_attribute_value(attribute)
    if isinstance(value, TensorProto):
        return to_tensor(numpy_helper.to_array(value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value
