"""ONNX files as they are published: quantized, with a cache, or with random nodes. The fault is planted by a plugin."""

import numpy as np
import pytest
import torch

from tests.formats.planted import onnx_plugin
from tests.investigation.test_lone_files import save, with_plugin
from workbench.results.investigation import select
from workbench.results.records import Engine, Quantization

DECODER = """(int64[1, n] input_ids, float[1, past, 32] past_key)
=> (float[1, n, 20] logits, float[1, all, 32] present_key) {
    x = Gather(table, input_ids)
    levels, scale, zero = DynamicQuantizeLinear(x)
    sums = MatMulInteger(levels, weight, zero)
    floats = Cast<to=1>(sums)
    both = Mul(scale, weight_scale)
    scaled = Mul(floats, both)
    [act] key = Tanh(scaled)
    present_key = Concat<axis=1>(past_key, key)
    context = ReduceMean(present_key, axes)
    hidden = com.microsoft.SkipLayerNormalization(key, x, gain)
    mixed = Add(hidden, context)
    logits = com.microsoft.MatMulNBits<K=32, N=20, bits=4, block_size=32, accuracy_level=4>(mixed, packed, scales)
}"""


def test_a_quantized_decoder_is_fed_its_cache_and_a_fault_between_its_quantizers_is_located(investigate, tmp_path):
    random = np.random.default_rng(0)
    weights = {
        "table": random.normal(size=(20, 32)).astype("float32"),
        "weight": random.integers(-60, 60, (32, 32), dtype="int8"),
        "weight_scale": np.float32(0.005),
        "axes": [1],
        "gain": np.ones(32, "float32"),
        "packed": random.integers(256, size=(20, 1, 16), dtype="uint8"),
        "scales": np.full(20, 0.1, "float32"),
    }
    backends = ["onnxruntime", with_plugin(tmp_path, onnx_plugin("Tanh", "Softsign"))]
    path = save(tmp_path, DECODER, **weights)
    inv = investigate(path, backend=backends, settings={"decode": 2}, runs=1, probes=["locate"])

    assert list(inv.verdicts.values()) == ["healthy", "faulty"]
    assert [(each.op, each.module, each.proven) for each in inv.findings[0].culprits] == [("Tanh", "act", True)]
    assert set(inv.runs["sample"]) == {0, 1, 2}
    assert any("both pick the same 3 tokens" in each.evidence for each in inv.hypotheses)


def test_a_random_node_gets_fixed_noise_and_a_cancellation_within_a_node_is_no_fault(investigate, tmp_path):
    """The likelier class has a log probability of about -2e-9, which ONNX Runtime rounds to 0."""
    nodes = "noise = RandomNormalLike(x) y = Add(x, noise) scores = Add(x, gap) z = LogSoftmax(scores)"
    path = save(tmp_path, f"(float[4, 2] x) => (float[4, 2] y, float[4, 2] z) {{ {nodes} }}", gap=np.float32([20, 0]))
    inv = investigate(path, backend="onnxruntime", runs=2)

    assert inv.verdict == "healthy"
    assert "The engine's own RandomNormalLike, which fixed noise replaced." in select(inv, Engine)[0].not_checked


def test_a_dynamic_int8_file_beside_its_model_is_healthy_with_its_loss_apart_unless_it_is_stale(investigate, tmp_path):
    nodes = "y = com.microsoft.DynamicQuantizeMatMul(x, levels, scale)"
    random = torch.Generator().manual_seed(0)
    model, x = torch.nn.Linear(32, 16, bias=False).requires_grad_(False), torch.randn(8, 32, generator=random)
    model.weight.copy_(torch.randn(16, 32, generator=random))
    backends = []
    for name, weight in {"own": model.weight.T, "stale": model.weight.T.roll(1, 0)}.items():
        (tmp_path / name).mkdir()
        weights = {"levels": (weight / 0.2).round().to(torch.int8).numpy(), "scale": np.float32(0.2)}
        path = save(tmp_path / name, f"(float[8, 32] x) => (float[8, 16] y) {{ {nodes} }}", **weights)
        backends.append(f"onnxruntime,file={path}")
    inv = investigate(model, (x,), backends, runs=1, probes=[])

    assert list(inv.verdicts.values()) == ["healthy", "faulty"]
    assert select(inv, Quantization)[0].error == pytest.approx(0.2 / 12**0.5, rel=0.2)
    assert "no quantization of this model explains it" in inv.findings[0].summary
