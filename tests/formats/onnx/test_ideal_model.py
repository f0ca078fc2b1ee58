"""An ONNX file read as a torch module computes what ONNX's own evaluator does."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from workbench.formats.onnx.operators.common import OPERATORS
from workbench.formats.registry import read_file

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2, 4, 6, 6)).astype(np.float32)
MASK = X > 0


def floats(*shape):
    return RANDOM.uniform(0.1, 1, shape).astype(np.float32)


def ints(*values):
    return np.array(values, dtype=np.int64)


WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}
UNARY = [
    "GlobalAveragePool",
    "Neg",
    "Exp",
    "Erf",
    "Tanh",
    "Sigmoid",
    "Relu",
    "HardSigmoid",
    "HardSwish",
    "IsNaN",
    "Identity",
    "Shape",
    "Transpose",
]
BINARY = ["Add", "Sub", "Mul", "Div", "MatMul", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"]
NODES = [
    *((op, [X], {}) for op in UNARY),
    *((op, [X, floats(6, 6)], {}) for op in BINARY),
    *((op, [abs(X)], {}) for op in ("Sqrt", "Reciprocal")),
    ("QuantizeLinear", [X, np.float32(0.013), np.int8(-7)], {}),
    ("QuantizeLinear", [X, floats(4) / 50, np.full(4, 128, np.uint8)], {}),
    ("DequantizeLinear", [(X * 30).astype(np.int8), floats(2), np.zeros(2, np.int8)], {"axis": 0}),
    ("DequantizeLinear", [(X * 1e4).astype(np.int32), np.float32(0.01)], {}),
    ("Conv", [X, floats(6, 2, 3, 3), floats(6)], {**WINDOW, "group": 2}),
    ("Gemm", [X[0, 0], floats(5, 6), floats(5)], {"transB": 1}),
    ("Gemm", [X[0, 0], floats(6, 5)], {}),
    ("MaxPool", [X], WINDOW),
    ("AveragePool", [X], WINDOW),
    ("ReduceMean", [X, ints(-1, 2)], {"keepdims": 0}),
    ("ReduceSum", [X, ints(1)], {}),
    ("ReduceMax", [X], {}),
    ("Abs", [X], {}),
    *((op, [X, floats(6)], {}) for op in ("Max", "Min")),
    ("GatherND", [X, ints(1, -1, 0, 2).reshape(2, 2)], {}),
    ("GatherElements", [X[0, 0], RANDOM.integers(-6, 6, (6, 3))], {"axis": 1}),
    ("LayerNormalization", [X, floats(6), floats(6)], {"epsilon": 0.1}),
    ("BatchNormalization", [X, floats(4), floats(4), floats(4), floats(4)], {}),
    ("Softmax", [X], {"axis": 1}),
    ("Pow", [X, np.float32(2)], {}),
    ("Clip", [X, np.float32(0), np.float32(1)], {}),
    ("LeakyRelu", [X], {"alpha": 0.3}),
    ("Gelu", [X], {"approximate": "tanh"}),
    ("And", [MASK, MASK[0]], {}),
    ("Not", [MASK], {}),
    ("Where", [MASK, X, floats(6)], {}),
    ("Cast", [X], {"to": onnx.TensorProto.INT64}),
    ("Reshape", [X, ints(0, -1, 3)], {}),
    ("Flatten", [X], {"axis": 2}),
    ("Squeeze", [X[:1, :1], ints(1)], {}),
    ("Unsqueeze", [X, ints(-1, 1)], {}),
    ("Expand", [X[:1], ints(3, 1, 1, 1)], {}),
    ("Concat", [X, floats(2, 1, 6, 6)], {"axis": 1}),
    ("Slice", [X, ints(1, -5), ints(2**62, -1), ints(1, -1), ints(1, 2)], {}),
    ("Gather", [X, ints(-1, 0, 2, 2).reshape(2, 2)], {"axis": 2}),
    ("Gather", [ints(4, 5), np.int64(1)], {}),
    ("Split", [X, ints(1, 3)], {"axis": 1}),
    ("Range", [np.int64(1), np.int64(9), np.int64(3)], {}),
    ("ConstantOfShape", [ints(2, 3)], {"value": numpy_helper.from_array(ints(7))}),
]


def saved(path, op, inputs, attributes):
    first, *weights = (numpy_helper.from_array(np.asarray(x), f"x{index}") for index, x in enumerate(inputs))
    outputs = ["y", "z"] if op == "Split" else ["y"]
    node = helper.make_node(op, [each.name for each in (first, *weights)], outputs, **attributes)
    takes = helper.make_tensor_value_info("x0", first.data_type, first.dims)
    graph = helper.make_graph([node], "one", [takes], [onnx.ValueInfoProto(name=name) for name in outputs], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)]), path)
    return path


def test_every_operator_is_tried():
    assert {op for op, _, _ in NODES} == OPERATORS.keys()


@pytest.mark.parametrize(("op", "inputs", "attributes"), NODES, ids=[op for op, _, _ in NODES])
def test_an_operator_agrees_with_the_reference_evaluator(tmp_path, op, inputs, attributes):
    path, x = saved(tmp_path / "one.onnx", op, inputs, attributes), np.asarray(inputs[0])
    expected = ReferenceEvaluator(str(path)).run(None, {"x0": x})
    for got, want in zip(read_file(path).graph.as_module([0])(torch.tensor(x)).values(), expected, strict=True):
        torch.testing.assert_close(got, torch.tensor(np.asarray(want)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "what"),
    [
        ("Cos", [X], {}, "Cos"),
        ("Conv", [X, floats(4, 4, 2, 2)], {"pads": [0, 0, 1, 1]}, "uneven padding"),
        ("DequantizeLinear", [X.astype(np.int8), np.float32(1)], {"block_size": 2}, "scales by block"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(tmp_path, op, inputs, attributes, what):
    with pytest.raises(NotImplementedError, match=what):
        read_file(saved(tmp_path / "one.onnx", op, inputs, attributes)).graph.as_module([0])(torch.tensor(inputs[0]))
