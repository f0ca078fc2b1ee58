"""Each evaluator gives what ONNX Runtime's plain kernels do, or else declines. None may give another result."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper, parser

from workbench.formats.graph import NotComputable, Values
from workbench.formats.registry import read_file

RANDOM = np.random.default_rng(0)


def f(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def u8(*shape):
    return RANDOM.integers(256, size=shape, dtype=np.uint8)


def f32(*values):
    return np.array(values, np.float32).squeeze()


def i32(*values):
    return np.array(values, np.int32)


X = f(2, 4, 10, 10)
LOOP = """y, z = Loop(n, "", x) <body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t, float[2] u) {
    d = Identity(c) t = Add(s, s) u = Identity(t) }>"""
RECURRENT = {"x": f(5, 2, 3), "n": i32(5, 3)}
# The opset, the nodes, their inputs and weights, and how many evaluators at least must compute each node.
FILES = {
    "batch norm 13": (13, "y = BatchNormalization(x, a, a, a, v)", {"x": X, "a": f(4), "v": f(4) ** 2}, 2),
    "softmax 11": (11, "y = Softmax<axis=1>(x)", {"x": X}, 1),
    "log softmax 11": (11, "y = LogSoftmax(x)", {"x": X}, 1),
    "hardmax 11": (11, "y = Hardmax<axis=2>(x)", {"x": X}, 1),
    "roi align 10": (
        10, "y = RoiAlign<output_height=2, output_width=2>(x, r, b)",
        {"x": X, "r": f32(1, 1, 6, 7)[None], "b": np.array([0])}, 0,
    ),
    "grouped transpose": (17, "y = ConvTranspose<group=2>(x, w, b)", {"x": X, "w": f(4, 3, 2, 2), "b": f(6)}, 1),
    "lstm": (
        17, 'y, z = LSTM<hidden_size=2, clip=0.5, direction="bidirectional">(x, w, r, "", n)',
        {**RECURRENT, "w": f(2, 8, 3), "r": f(2, 8, 2)}, 1,
    ),
    "gru": (
        17, 'y, z = GRU<hidden_size=2, clip=0.5>(x, w, r, "", n)', {**RECURRENT, "w": f(1, 6, 3), "r": f(1, 6, 2)}, 1,
    ),
    "loop": (17, LOOP, {"x": f(2), "n": np.array(3)}, 0),
    "uneven pool": (17, "y = MaxPool<kernel_shape=[3, 3], pads=[0, 1, 2, 0]>(x)", {"x": X}, 1),
    "unsorted top": (17, "y, z = TopK<sorted=0>(x, k)", {"x": X, "k": np.array([4])}, 1),
    "resize by 0.7": (17, 'y = Resize<mode="linear">(x, "", s)', {"x": f(1, 1, 9, 9), "s": f32(1, 1, 0.7, 1.3)}, 2),
    "resize 10": (10, 'y = Resize<mode="linear">(x, s)', {"x": X, "s": f32(1, 1, 2, 1.5)}, 1),
    "upsample": (9, 'y = Upsample<mode="linear">(x, s)', {"x": X, "s": f32(1, 1, 2, 2)}, 1),
    "large quantizer": (17, "y = QuantizeLinear(x, s)", {"x": np.arange(999, dtype="f") * f32(0.05), "s": f32(0.1)}, 2),
    "dequantizer 13": (13, "y = DequantizeLinear(x, s, z)", {"x": u8(2, 4), "s": f(4), "z": u8(4)}, 2),
    "16 bits": (
        21, "q = QuantizeLinear(x, s, z) y = DequantizeLinear<block_size=0>(q, s, z)",
        {"x": X, "s": f32(1e-4), "z": np.uint16(30000)}, 2,
    ),
    "4 bits": (21, "q = QuantizeLinear<output_dtype=22>(x, s) y = DequantizeLinear(q, s)", {"x": X, "s": f32(0.3)}, 1),
    "group norm 21": (21, "y = GroupNormalization<num_groups=2>(x, a, b)", {"x": X, "a": f(4), "b": f(4)}, 1),
    "dynamic int8": (
        17, "q, s, z = DynamicQuantizeLinear(x) y = MatMulInteger(q, w, z)", {"x": X, "w": u8(10, 3) // 2}, 2,
    ),
    "4-bit product": (
        17, "y = com.microsoft.MatMulNBits<K=32, N=3, bits=4, block_size=16>(x, w, s, z)",
        {"x": f(2, 32), "w": u8(3, 2, 8), "s": f(3, 2), "z": u8(3, 1)}, 1,
    ),
    "skip layer norm": (
        17, "h = com.microsoft.BiasGelu(x, b) y = com.microsoft.SkipLayerNormalization(h, x, b, b)",
        {"x": f(2, 3, 8), "b": f(8)}, 1,
    ),
    "attention": (
        17, "y = com.microsoft.Attention<num_heads=2>(x, w, b, m)",
        {"x": f(2, 3, 8), "w": f(8, 24) / 3, "b": f(24), "m": i32(3, 2)}, 1,
    ),
    "grouped attention": (
        17, "y, z, u = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1>"
        "(x, k, k, p, p, l, t, c, c)",
        {"x": f(1, 1, 32), "k": f(1, 1, 16), "p": f(1, 1, 3, 16), "l": i32(3), "t": np.int32(4), "c": f(9, 8)}, 1,
    ),
    "rotary": (
        17, "y = com.microsoft.RotaryEmbedding(x, p, c, s)",
        {"x": f(1, 3, 16), "p": np.array([[2, 3, 4]]), "c": f(9, 4), "s": f(9, 4)}, 1,
    ),
}  # fmt: skip


def write(folder, opset, nodes, values):
    """`x` is the input, and `y` the output."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = parser.parse_model(f"{header} g (float x) => (float y) {{ {nodes} }}")
    x = values["x"]
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape))
    model.graph.output[0].ClearField("type")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), n) for n, v in values.items() if n != "x")
    onnx.save(model, folder / "m.onnx")
    return read_file(folder / "m.onnx")


def run(path, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, {"x": x})


@pytest.mark.parametrize(("opset", "nodes", "values", "least"), FILES.values(), ids=FILES)
def test_an_evaluator_agrees_with_the_engine_or_declines(tmp_path, opset, nodes, values, least):
    graph, x = write(tmp_path, opset, nodes, values).graph, values["x"]
    names = [name for node in graph.nodes if node.can_be_tapped for name in node.outputs]
    seen = dict(zip(names, run(graph.write(graph.nodes, {"x": x}, names), x), strict=True))

    held = Values(graph, [x])
    for node in graph.nodes:
        results = []
        for evaluator in graph.evaluators:
            try:
                results.append(evaluator.compute(node, held.inputs_of(node)))
            except NotComputable as error:
                assert not error.is_invalid
        assert len(results) >= least
        theirs = [seen[name] for name in node.outputs] if node.can_be_tapped else results[0]
        for ours in results:
            for got, want in zip(graph.in_one_order(node, ours), graph.in_one_order(node, theirs), strict=True):
                assert got.shape == want.shape
                np.testing.assert_allclose(got.astype("float64"), want.astype("float64"), rtol=1e-4, atol=1e-5)
        held.advance(node, theirs)


@pytest.mark.parametrize(
    ("nodes", "mean", "std"),
    [
        ("y = RandomNormalLike<mean=2.0, scale=3.0>(x)", 2, 3),
        ("y = RandomNormal<shape=[50, 100]>()", 0, 1),
        ("y = RandomUniformLike<low=1.0, high=3.0>(x)", 2, 3**-0.5),
        (f"y = RandomUniform<shape=[5000], dtype={TensorProto.DOUBLE}>()", 0.5, 12**-0.5),
        ("y = Bernoulli(x)", 0.2, 0.4),
        ("y = Multinomial<sample_size=2>(x)", 0.5, 0.5),
    ],
)
def test_fixed_noise_has_the_distribution_and_is_the_same_on_both_sides(tmp_path, nodes, mean, std):
    x = np.full((2500, 2), 0.2, np.float32)
    file = write(tmp_path, 17, nodes, {"x": x})
    fixed = read_file(file.graph.with_fixed_noise())
    (drawn,), (y,) = run(file.path, x), run(fixed.path, x)

    assert file.random_operator in nodes and not fixed.random_operator
    assert (y.dtype, y.shape) == (drawn.dtype, drawn.shape)
    assert (y.mean(), y.std()) == pytest.approx((mean, std), abs=0.05 * std)
    np.testing.assert_allclose(Values(fixed.graph, [x]).computed(fixed.graph, ["y"], lambda: None)["y"], y)
