"""Replaces the random nodes of an ONNX model with plain ones that read fixed noise."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.formats.onnx.reading import parts_of
from workbench.numerics.noise import LENGTH, Distribution, noise_table

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")
_FIRST_OPSET = 11  # It brought Range and CumSum.
_CAST_LIKE = 15  # Before this opset, noise that names no type is taken to be fp32.
_FLOAT, _INT32 = 1, 6  # ONNX's numbers for them


def random_nodes(nodes: Sequence[NodeProto], model: ModelProto) -> Iterator[NodeProto]:
    """Those of `nodes`, which are all that the model has, that draw random numbers."""
    for node in nodes:
        mode = node.input[2] if node.op_type == "Dropout" and len(node.input) > 2 else ""
        if node.op_type in _RANDOM or (mode and not _is_false(mode, nodes, model)):
            yield node


def with_fixed_noise(model: ModelProto, opset: int) -> ModelProto | None:
    """None if its opset is too old, or it has a Dropout that trains."""
    from onnx import FunctionProto, GraphProto, ModelProto, NodeProto

    nodes = [part for part in parts_of(model) if isinstance(part, NodeProto)]
    if opset < _FIRST_OPSET or any(node.op_type not in _RANDOM for node in random_nodes(nodes, model)):
        return None
    fixed = ModelProto()
    fixed.CopyFrom(model)
    graphs = [part for part in parts_of(fixed) if isinstance(part, GraphProto | FunctionProto)]
    for graph in graphs:
        for index in reversed([index for index, node in enumerate(graph.node) if node.op_type in _RANDOM]):
            for new in reversed(_Replacement(graph.node.pop(index), opset).nodes):
                graph.node.insert(index, new)
    return fixed


def _is_false(name: str, nodes: Sequence[NodeProto], model: ModelProto) -> bool:
    tensors = [tensor for tensor in model.graph.initializer if tensor.name == name]
    tensors += [
        each.t for node in nodes if node.op_type == "Constant" and name in node.output for each in node.attribute
    ]
    return bool(tensors) and not any(tensors[0].raw_data) and not any(tensors[0].int32_data)


class _Replacement:
    """`nodes` give what one random node would, if it drew our noise."""

    def __init__(self, node: NodeProto, opset: int) -> None:
        from onnx import helper

        self.nodes: list[NodeProto] = []
        self._node, self._opset = node, opset
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type == "Multinomial":
            result = self._classes(attributes.get("sample_size", 1))
            attributes.setdefault("dtype", _INT32)
        else:
            result = self._values(attributes)

        if "dtype" in attributes or not node.input:
            self._add("Cast", result, to=attributes.get("dtype", _FLOAT))
        elif opset >= _CAST_LIKE:
            self._add("CastLike", result, node.input[0])
        self.nodes[-1].output[0] = node.output[0]

    def _values(self, attributes: dict[str, Any]) -> str:
        node = self._node
        shape = self._add("Shape", node.input[0]) if node.input else self._constant(attributes["shape"], "int64")
        if node.op_type == "Bernoulli":
            is_one = self._add("Less", self._noise("uniform", shape), self._add("Cast", node.input[0], to=_FLOAT))
            return self._add("Cast", is_one, to=_FLOAT)
        if "Normal" in node.op_type:
            return self._noise("normal", shape, attributes.get("mean", 0), attributes.get("scale", 1))
        low = attributes.get("low", 0)
        return self._noise("uniform", shape, low, attributes.get("high", 1) - low)

    def _classes(self, samples: int) -> str:
        """Each is the first at which the sum of the probabilities passes a uniform number."""
        scores = self._add("Cast", self._node.input[0], to=_FLOAT)
        batch = self._add("Gather", self._add("Shape", scores), self._constant([0], "int64"))
        sums = self._add("CumSum", self._add("Softmax", scores, axis=1), self._constant(1, "int64"))
        sums = self._add("Reshape", sums, self._constant([0, 1, -1], "int64"))
        drawn = self._noise("uniform", self._add("Concat", batch, self._constant([samples, 1], "int64"), axis=0))
        return self._add("ArgMax", self._add("Cast", self._add("Less", drawn, sums), to=_FLOAT), axis=2, keepdims=0)

    def _noise(self, distribution: Distribution, shape: str, shift: float = 0, scale: float = 1) -> str:
        table = self._constant(noise_table(distribution).numpy() * scale + shift, "float32")
        zero, one, length = (self._constant(number, "int64") for number in (0, 1, LENGTH))
        places = self._add("Range", zero, self._add("ReduceProd", shape, keepdims=0), one)
        return self._add("Reshape", self._add("Gather", table, self._add("Mod", places, length)), shape)

    def _constant(self, values: object, dtype: str) -> str:
        from onnx import numpy_helper

        return self._add("Constant", value=numpy_helper.from_array(np.array(values, dtype)))

    def _add(self, op: str, *inputs: str, **attributes: Any) -> str:
        from onnx import helper

        name = f"{self._node.output[0]}:noise{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name
