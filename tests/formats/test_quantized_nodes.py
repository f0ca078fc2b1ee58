"""Sound kernels differ in how they round a quantized node, so each format must say which nodes those are."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.formats.planted import save_tflite
from workbench.formats.registry import read_file


def test_a_tflite_tells_integer_kernels_from_floats_that_meet_a_quantized_weight(tmp_path):
    def int8(*shape):
        grid = schema.QuantizationParametersT(scale=[0.1], zeroPoint=[0])
        return {"shape": shape, "type": schema.TensorType.INT8, "quantization": grid}

    tensors = {"x": (1, 4), "w": int8(4, 4), "h": (1, 4), "q": int8(1, 4), "y": int8(1, 4)}
    operators = [("FULLY_CONNECTED", "x w", "h"), ("QUANTIZE", "h", "q"), ("FULLY_CONNECTED", "q w", "y")]
    file = read_file(save_tflite(tmp_path / "m.tflite", tensors, operators, {"w": np.ones((4, 4), np.int8)}))

    kinds = [(node.may_quantize_operand, node.gives_levels) for node in file.graph.nodes]
    assert kinds == [(True, False), (False, True), (False, True)]
    assert file.quantized_operator == "int8"
    assert file.graph.quantized_weights() == {"1": 1}


def test_our_fake_quantize_gives_openvinos_levels_with_an_exact_zero(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENVINO_TELEMETRY_OPTOUT", "1")
    import openvino
    from openvino import opset13 as ops

    x = ops.parameter([1000], np.float32)
    bounds = [np.float32(-3.7 * 128 / 127), np.float32(3.7)] * 2
    model = openvino.Model([ops.fake_quantize(x, *bounds, 256)], [x])
    openvino.save_model(model, tmp_path / "m.xml", compress_to_fp16=False)
    graph = read_file(tmp_path / "m.xml").graph
    (node,), values = graph.nodes, np.random.default_rng(0).normal(0, 2, 1000).astype(np.float32)

    (ours,) = graph.compute(node, {name: graph.weight(name) for name in graph.weights} | {graph.inputs[0]: values})

    theirs = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(values)[0]
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert np.abs(ours).min() == 0
    assert node.may_quantize_operand
