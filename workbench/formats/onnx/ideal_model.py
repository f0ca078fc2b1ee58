"""An ONNX file in the QDQ form as a torch module: the ideal quantized model that the file describes."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from workbench.formats.arrays import to_tensor
from workbench.formats.graph import FileGraph, FileNode
from workbench.formats.onnx.operators import common as operators
from workbench.formats.onnx.reading import with_external_data
from workbench.graph.exported_module import ExportedModule, Instruction, Layer, ValueOf
from workbench.graph.flat import named_tensors

_MAY_HOLD_A_RELU = ("Conv", "Gemm", "MatMul", "Add")
_NOT_LAYERS = ("QuantizeLinear", "DequantizeLinear")


class OnnxModel(ExportedModule):
    """Takes its tensors in whatever structure a case has them, and returns the file's outputs by name."""

    _order: tuple[int, ...]  # for each input of the file, which of those tensors it is
    _names: tuple[str, ...]

    def forward(self, *args: object, **kwargs: object) -> dict[str, torch.Tensor]:
        tensors = [tensor for _, tensor in named_tensors((args, kwargs))]
        outputs = self._run(self._instructions, *(tensors[index] for index in self._order))
        assert isinstance(outputs, tuple)
        return dict(zip(self._names, outputs, strict=True))


def ideal_model(graph: FileGraph, opset: int, order: Sequence[int]) -> OnnxModel:
    """Raises NotImplementedError, naming what is not covered. So may a call of the model."""
    model = OnnxModel()
    if opset < operators.FIRST_OPSET:
        raise NotImplementedError(f"an opset before {operators.FIRST_OPSET}")
    known = {*operators.OPERATORS, "Constant"}
    if unknown := [node.op for node in graph.nodes if node.op not in known or node.parsed.domain]:
        raise NotImplementedError(", ".join(dict.fromkeys(unknown)))
    model._order = tuple(order)
    model._names = tuple(graph.outputs)
    model._branches = {}
    instructions = [Instruction(name, "placeholder", "", ((), {}), "", ()) for name in graph.inputs]
    for number, name in enumerate(graph.weights):
        model.register_buffer(f"weight_{number}", to_tensor(graph.weight(name)))
        instructions.append(Instruction(name, "get_attr", f"weight_{number}", ((), {}), "", ()))
    made_by = {name: node.op for node in graph.nodes for name in node.outputs}
    for node in graph.nodes:
        after_a_sum = made_by.get(next(iter(node.inputs), "")) in _MAY_HOLD_A_RELU
        instructions += _instructions(node, graph.path, model, with_relu=after_a_sum and _starts_at_zero(node, graph))
    instructions.append(Instruction("", "output", "", ((tuple(map(ValueOf, graph.outputs)),), {}), "", ()))
    model._instructions = tuple(instructions)
    return model.eval()


def _starts_at_zero(node: FileNode, graph: FileGraph) -> bool:
    """A quantizer drops a ReLU where the range after it starts at zero. Putting it back changes no value."""
    if node.op != "QuantizeLinear" or len(node.inputs) < 3 or node.inputs[2] not in graph.weights:
        return False
    zero = to_tensor(graph.weight(node.inputs[2]))
    return zero.dtype in (torch.int8, torch.uint8) and bool((zero == torch.iinfo(zero.dtype).min).all())


def _instructions(node: FileNode, path: Path, model: OnnxModel, *, with_relu: bool) -> Iterator[Instruction]:
    proto, first = node.parsed, node.outputs[0]
    attributes = operators.attributes_of(with_external_data(proto, path))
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
        yield Instruction(f"{first} parts", "call_function", operators.run, (inputs, options), layer, ())
        for index, name in enumerate(node.outputs):
            yield Instruction(name, "call_function", operator.getitem, ((ValueOf(f"{first} parts"), index), {}), "", ())
    elif len(node.outputs) == 1:
        yield Instruction(first, "call_function", operators.run, (inputs, options), layer, ())
    else:
        raise NotImplementedError(f"{proto.op_type} with several outputs")


def _layer(node: FileNode, model: OnnxModel) -> str:
    """Adds a module for the node to run in: the one that it came from, or else one with the node's own name."""
    parts, owner = [], model
    for part in filter(None, (node.site.module or node.name or node.outputs[0]).split(".")):
        part = part if part in owner._modules or not hasattr(owner, part) else f"{part}_"
        if part not in owner._modules:
            owner.add_module(part, Layer())
        parts.append(part)
        owner = owner._modules[part]  # type: ignore[assignment]
    return ".".join(parts)
