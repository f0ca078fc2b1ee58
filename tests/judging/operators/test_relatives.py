import pytest
import torch
from torch.nn import functional as F

from tests.judging.one_operator import judged, randn, settled
from workbench.graph.flat import Flat
from workbench.graph.tracing.trace import trace
from workbench.judging.operators.relatives import relatives
from workbench.numerics.formats import keep_bits


def resize(**options):
    return lambda x: F.interpolate(x, **{"mode": "bilinear", **options})


@pytest.mark.parametrize(
    ("asked", "computed", "clause"),
    [
        (
            lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False, divisor_override=9),
            lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
            "as if `divisor_override` were not given",
        ),
        (
            resize(scale_factor=1.55),
            resize(size=15),
            "as if the output's size were given in place of `scale_factor`",
        ),
        (resize(size=17), resize(size=17, align_corners=True), "as if `align_corners` were True"),
        (resize(size=17, mode="nearest"), resize(size=17, mode="nearest-exact"), "like `upsample_nearest_exact2d`"),
        (lambda x: x.var(-1), lambda x: x.var(-1, unbiased=False), "as if `unbiased` were False"),
        (lambda x: x.std(-1, correction=1), lambda x: x.std(-1, correction=0), "as if `correction` were 0"),
        (
            lambda x: x.div(0.3, rounding_mode="trunc"),
            lambda x: x.div(0.3, rounding_mode="floor"),
            "as if `rounding_mode` were 'floor'",
        ),
        (torch.trunc, torch.floor, "like `floor`"),
        (lambda x: x % 0.7, lambda x: x.fmod(0.7), "like `fmod`"),
        (lambda x: x // 0.7, lambda x: (x / 0.7).trunc(), "as if it used trunc for floor"),
        (lambda x: x.softmax(1), lambda x: x.softmax(-1), "as if `dim` were 3"),
        (lambda x: F.leaky_relu(x, 0.2), F.leaky_relu, "as if `negative_slope` were not given"),
        (
            lambda x: F.pad(x, (2,) * 4, "reflect"),
            lambda x: F.pad(x, (2,) * 4, "replicate"),
            "as if `mode` were 'replicate'",
        ),
    ],
)
def test_names_the_relative_that_the_engine_computes(asked, computed, clause):
    found = judged(asked, computed, randn(1, 3, 10, 10))
    assert (found.status, found.relative) == ("wrong", clause)


def test_a_tensor_that_is_left_out_is_named():
    found = judged(F.linear, lambda x, w, b: F.linear(x, w), randn(4, 8), randn(6, 8, seed=1), randn(6, seed=2))
    assert found.relative == "as if `bias` were not given"


def test_a_relative_that_is_only_nearer_is_no_diagnosis():
    found = judged(lambda x: F.leaky_relu(x, 0.2), lambda x: F.leaky_relu(x, 0.02), randn(16, 16))
    assert (found.status, found.relative) == ("wrong", "")


def test_a_narrower_format_is_named_by_an_experiment_and_not_by_the_size_of_the_error():
    q, k, v = (randn(1, 2, 40, 24, seed=seed) for seed in range(3))

    def in_tf32(q, k, v):
        scores = keep_bits(q, 10) @ keep_bits(k, 10).mT / 24**0.5
        return keep_bits(scores.softmax(-1), 10) @ keep_bits(v, 10)

    def noisy(q, k, v):
        return F.scaled_dot_product_attention(q, k, v) * (1 + 4e-4 * randn(*q.shape, seed=7))

    found = [settled(F.scaled_dot_product_attention, kernel, q, k, v) for kernel in (in_tf32, noisy)]
    assert [(each.status, each.as_large_as, each.behaves_like) for each in found] == [
        ("wrong", "TF32", "TF32"),
        ("wrong", "TF32", ""),
    ]


def test_a_recurrent_layer_has_no_relatives_since_its_kernel_trusts_its_flags():
    graph, _ = trace(Flat(torch.nn.LSTM(4, 4).eval()), (torch.randn(3, 1, 4),))

    assert graph.nodes[-1].site.op == "aten.lstm.input"
    assert not list(relatives(graph))
