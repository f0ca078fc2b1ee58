"""Small faults in fp16 and bfloat16, beside the sound ways of computing that err by as much."""

import math

import pytest
import torch
from torch.nn import functional as F

from tests.judging.one_operator import judged, randn, settled
from workbench.judging.operators.check import TOWARDS_ZERO
from workbench.judging.operators.experiments import NARROW_ACCUMULATOR

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def in_float32(function):
    return lambda *inputs: function(*(x.float() for x in inputs)).to(inputs[0].dtype)


def narrow_linear(x, w, *bias):
    total = torch.zeros(len(x), len(w), dtype=x.dtype)
    for column, row in zip(x.float().unbind(1), w.float().unbind(1), strict=True):
        total = (total + column[:, None] * row).to(x.dtype)
    return sum(bias, total)


def operands(dtype, rows=24, terms=1024, columns=32):
    return randn(rows, terms).to(dtype), (randn(columns, terms, seed=1) / terms**0.5).to(dtype)


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


def stepwise_gelu(x):
    return 0.5 * x * (1 + torch.erf(x * torch.tensor(0.5**0.5, dtype=x.dtype)))


def stepwise_tanh_gelu(x):
    constant = torch.tensor(math.sqrt(2 / math.pi), dtype=x.dtype)
    return 0.5 * x * (1 + torch.tanh(constant * (x + 0.044715 * x * x * x)))


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def stepwise_layer_norm(x, weight, bias):
    centred = x - x.mean(-1, keepdim=True)
    return centred / ((centred * centred).mean(-1, keepdim=True) + 1e-5).sqrt() * weight + bias


def stepwise_softmax(x):
    powers = (x - x.amax(-1, keepdim=True)).exp()
    return powers * powers.sum(-1, keepdim=True).reciprocal()


def stepwise_attention(q, k, v):
    return stepwise_softmax((q * q.shape[-1] ** -0.25) @ (k * q.shape[-1] ** -0.25).mT) @ v


@pytest.mark.parametrize(("terms", "lost"), [(8192, 4), (65536, 1)])
def test_a_product_that_loses_terms_is_wrong(dtype, terms, lost):
    x, w = operands(dtype, terms=terms)
    found = settled(F.linear, in_float32(lambda x, w: F.linear(x[:, :-lost], w[:, :-lost])), x, w)
    assert (found.status, found.excuse) == ("wrong", "")
    assert "sums of -1, 0 and 1 are wrong" in found.pattern
    assert settled(F.linear, in_float32(F.linear), x, w).status == "ok"


@pytest.mark.parametrize("bias", [False, True])
def test_a_narrow_accumulator_is_shown_by_its_own_experiment(dtype, bias):
    inputs = (*operands(dtype), *[randn(32, seed=2).to(dtype)] * bias)
    found = settled(F.linear, narrow_linear, *inputs)
    assert (found.status, found.excuse) == ("ok", NARROW_ACCUMULATOR)


def test_a_narrow_accumulator_does_not_hide_a_lost_term(dtype):
    found = settled(F.linear, lambda x, w: narrow_linear(x[:, :-1], w[:, :-1]), *operands(dtype))
    assert (found.status, found.excuse) == ("wrong", "")


def test_inputs_that_lose_bits_are_no_narrow_accumulator(dtype):
    def coarse(x, w):
        mantissa, exponent = x.float().frexp()
        return F.linear(torch.ldexp((mantissa * 16).round() / 16, exponent), w.float()).to(dtype)

    assert settled(F.linear, coarse, *operands(dtype, terms=8192)).status == "wrong"


def test_a_last_bit_that_jitters_is_neither_a_fault_nor_a_narrow_accumulator(dtype):
    def jittering(x, w):
        y = in_float32(F.linear)(x, w)
        return torch.where(randn(*y.shape, seed=3) > 0.6, y.nextafter(2 * y), y)

    found = settled(F.linear, jittering, *operands(dtype))
    assert (found.status, found.excuse) == ("ok", "")
    assert found.excess > 1.6  # so the experiments did run


def test_a_running_sum_in_the_narrow_dtype_is_excused(dtype):
    def kernel(x):
        total, sums = torch.zeros_like(x[:, 0]), []
        for term in x.unbind(1):
            sums.append(total := total + term)
        return torch.stack(sums, 1)

    found = settled(lambda x: x.cumsum(1), kernel, randn(8, 512).to(dtype))
    assert (found.status, found.excuse) == ("ok", NARROW_ACCUMULATOR)


def test_rounding_towards_zero_is_told_from_a_scale_of_the_same_size(dtype):
    def cut_off(x, w):
        wide = F.linear(x.float(), w.float())
        rounded = wide.to(dtype)
        return torch.where(rounded.abs() > wide.abs(), rounded.nextafter(torch.zeros_like(rounded)), rounded)

    found = settled(F.linear, cut_off, *operands(dtype))
    assert (found.status, found.excuse) == ("ok", TOWARDS_ZERO)
    scaled = settled(F.linear, in_float32(lambda x, w: F.linear(x, w) * 0.996), *operands(dtype))
    assert (scaled.status, scaled.excuse) == ("wrong", "")


@pytest.mark.parametrize("spread", [0.1, 1.0])
@pytest.mark.parametrize(
    ("function", "faulty"),
    [
        (F.silu, lambda x: x * torch.sigmoid(1.03 * x)),
        (F.gelu, lambda x: F.gelu(0.97 * x) / 0.97),
        (torch.sigmoid, lambda x: torch.sigmoid(1.03 * x)),
        (torch.tanh, lambda x: torch.tanh(1.03 * x)),
        (F.softplus, lambda x: F.softplus(x, beta=1.03)),
        (F.hardswish, lambda x: x * (x * 1.03 / 6 + 0.5).clamp(0, 1)),
        (F.leaky_relu, lambda x: F.leaky_relu(x, 0.0103)),
        (lambda x: x.softmax(-1), lambda x: (1.03 * x).softmax(-1)),
    ],
)
def test_a_constant_that_is_three_percent_off_is_wrong(dtype, function, faulty, spread):
    assert settled(function, in_float32(faulty), (randn(10, 48) * spread).to(dtype)).status == "wrong"


@pytest.mark.parametrize("spread", [0.3, 1.0])
def test_an_attention_whose_scale_is_three_percent_off_is_wrong(dtype, spread):
    q, k, v = ((randn(1, 2, 40, 24, seed=seed) * spread).to(dtype) for seed in range(3))
    faulty = in_float32(lambda q, k, v: F.scaled_dot_product_attention(q * 1.03, k, v))
    assert settled(F.scaled_dot_product_attention, faulty, q, k, v).status == "wrong"


@pytest.mark.parametrize("spread", [0.3, 1.5])
def test_the_other_approximation_is_wrong_and_is_named(dtype, spread):
    x = (randn(10, 48) * spread).to(dtype)
    assert settled(tanh_gelu, F.gelu, x).relative == "as if `approximate` were not given"
    assert settled(F.gelu, tanh_gelu, x).relative == "as if `approximate` were 'tanh'"
    assert "quick approximation" in settled(F.gelu, in_float32(lambda x: x * torch.sigmoid(1.702 * x)), x).relative


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("function", "stepwise", "shapes"),
    [
        (F.gelu, stepwise_gelu, [(32, 256)]),
        (tanh_gelu, stepwise_tanh_gelu, [(32, 256)]),
        (F.silu, lambda x: x / (1 + (-x).exp()), [(32, 256)]),
        (F.silu, lambda x: x * (0.5 + 0.5 * (x / 2).tanh()), [(4, 24)]),
        (torch.sigmoid, lambda x: 0.5 + 0.5 * (x / 2).tanh(), [(32, 256)]),
        (torch.exp, lambda x: (x * torch.tensor(math.log2(math.e), dtype=x.dtype)).exp2(), [(32, 256)]),
        (layer_norm, stepwise_layer_norm, [(32, 96), (96,), (96,)]),
        (layer_norm, stepwise_layer_norm, [(1, 768), (768,), (768,)]),
        (lambda x: x.softmax(-1), stepwise_softmax, [(32, 200)]),
        (lambda x: x.softmax(-1), stepwise_softmax, [(1, 1000)]),
        (F.scaled_dot_product_attention, stepwise_attention, [(1, 2, 40, 24)] * 3),
        (F.linear, lambda x, w, b: in_float32(F.linear)(x, w) + b, [(16, 64), (32, 64), (32,)]),
    ],
)
def test_an_engine_may_round_after_every_step(dtype, function, stepwise, shapes, seed):
    inputs = [(randn(*shape, seed=10 * seed + index) * (1 + seed / 2)).to(dtype) for index, shape in enumerate(shapes)]
    found = settled(function, stepwise, *inputs)
    assert (found.status, found.excuse, found.unsure) == ("ok", "", False)


@pytest.mark.parametrize("error", [lambda y: y * 0.011, lambda y: randn(*y.shape, seed=5) * y.std() * 0.011])
def test_about_one_percent_of_a_norm_is_wrong(dtype, error):
    inputs = [tensor.to(dtype) for tensor in (randn(32, 96), torch.ones(96), torch.zeros(96))]
    assert judged(layer_norm, in_float32(lambda *a: layer_norm(*a) + error(layer_norm(*a))), *inputs).status == "wrong"


def test_an_offset_does_not_pass_for_a_narrow_accumulator(dtype):
    inputs = [tensor.to(dtype) for tensor in (randn(8, 1024), torch.ones(1024), torch.zeros(1024))]
    found = judged(layer_norm, in_float32(lambda *a: layer_norm(*a) + 0.009), *inputs)
    assert (found.status, found.unsure) == ("wrong", False)


def test_an_engine_that_narrows_behind_fp32_tensors_is_checked_in_that_dtype(dtype):
    def behind_float32(kernel):
        return lambda *inputs: kernel(*(x.to(dtype) for x in inputs)).float()

    x, w = operands(torch.float32)
    losing = behind_float32(lambda x, w: narrow_linear(x[:, 1:], w[:, 1:]))
    assert settled(F.linear, behind_float32(narrow_linear), x, w, narrow=dtype).excuse == NARROW_ACCUMULATOR
    assert settled(F.linear, losing, x, w, narrow=dtype).status == "wrong"
