"""The per-operator judge, on sound and unsound ways to compute the same thing."""

import pytest
import torch
from torch.nn import functional as F

from tests.judging.one_operator import judged, observed, randn
from workbench.graph.arithmetic.reference import measure_floors
from workbench.graph.flat import Flat
from workbench.graph.tracing.trace import trace
from workbench.judging.operators.check import ABSOLUTE_NEAR_ZERO
from workbench.numerics.assessment import assess


class LogOfSoftmax(torch.nn.Module):
    def forward(self, x):
        return x.softmax(-1).log()


def one_pass_norm(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) / ((x * x).mean(-1, keepdim=True) - mean * mean + 1e-5).sqrt()


def running_sum(x):
    total, sums = torch.zeros_like(x[..., 0]), []
    for term in x.unbind(-1):
        sums.append(total := total + term)
    return torch.stack(sums, -1)


def test_a_large_mean_excuses_a_sound_layer_norm_but_not_a_one_pass_variance():
    def norm(x):
        return F.layer_norm(x, (256,))

    x = randn(16, 256) + 1000
    assert judged(norm, norm, x).status == "ok"
    assert judged(norm, one_pass_norm, x).status == "wrong"


def test_the_other_gelu_is_wrong_and_not_lower_precision():
    found = judged(lambda x: F.gelu(x, approximate="tanh"), F.gelu, randn(48, 64) * 2)
    assert (found.status, found.behaves_like) == ("wrong", "")


@pytest.mark.parametrize("terms", [randn(2, 4096).abs(), torch.full((2, 16384), 0.1)])
def test_a_plain_running_sum_is_sound(terms):
    assert judged(lambda x: x.cumsum(-1), running_sum, terms).status == "ok"


def test_a_sum_that_drops_its_last_terms_is_not():
    assert judged(lambda x: x.sum(-1), lambda x: x[:, :-3].sum(-1), randn(4, 4099).abs()).status == "wrong"


def test_the_size_of_an_error_does_not_excuse_it_as_a_narrow_accumulators():
    x, w = randn(32, 2048).bfloat16(), randn(24, 2048, seed=1).bfloat16()
    narrow = judged(F.linear, lambda x, w: running_sum(x[:, None] * w)[..., -1], x, w)
    scaled = judged(F.linear, lambda x, w: F.linear(x, w) * (1 + narrow.error), x, w)
    assert (narrow.status, narrow.excuse, narrow.unsure) == ("wrong", "", True)
    assert (scaled.status, scaled.unsure) == ("wrong", False)


@pytest.mark.parametrize(
    ("function", "sound"),
    [
        (F.gelu, F.gelu),
        (lambda x: F.gelu(x, approximate="tanh"), lambda x: F.gelu(x, approximate="tanh")),
        (torch.sigmoid, lambda x: (x / 2).tanh() / 2 + 0.5),
        (F.softplus, lambda x: (1 + x.exp()).log()),
        (F.glu, lambda x: x[:, :256] * ((x[:, 256:] / 2).tanh() / 2 + 0.5)),
    ],
)
def test_an_activation_may_cancel_in_its_flat_tail_but_not_be_off_elsewhere(function, sound):
    x = randn(16, 512) * 4 - 9  # as in the last blocks of a trained vision tower
    assert judged(function, sound, x).status == "ok"
    assert judged(function, lambda x: sound(x) * 1.0005, x).status == "wrong"
    assert judged(function, lambda x: sound(x) + 1e-4, x).status == "wrong"


def test_a_weight_norm_is_allowed_the_length_of_the_dimensions_that_it_sums():
    def norm(v, g):
        return torch._weight_norm(v, g, 2)

    v, g = randn(768, 192, 4), randn(1, 1, 4, seed=1)
    assert judged(norm, lambda v, g: norm(v, g) * (1 + 1e-5), v, g).status == "ok"
    assert judged(norm, lambda v, g: norm(v, g) * 1.001, v, g).status == "wrong"


def test_subnormal_numbers_may_be_flushed_beside_large_ones_but_not_when_they_are_the_signal():
    def flushed(y):
        return y.masked_fill(y.abs() < torch.finfo(y.dtype).tiny, 0)

    x = (randn(32, 64) * 35).half()
    floors, _ = measure_floors(observed(lambda x: x.softmax(-1), lambda x: x, x).graph, (x,))
    assert assess(flushed(x.softmax(-1)), floors[0]).status == "ok"
    assert judged(lambda x: x * 1e-6, lambda x: flushed(x * 1e-6), x).status == "all-zero"


def test_any_of_tied_maxima_will_do_but_not_the_runner_up():
    x = torch.tensor([[1.0, 5.5, 5.5, 5.4]])
    assert judged(lambda x: x.argmax(-1), lambda x: torch.tensor([2]), x).status == "ok"
    assert judged(lambda x: x.argmax(-1), lambda x: torch.tensor([3]), x).status == "wrong"
    assert judged(lambda x: x.argmax(), lambda x: torch.tensor(9), x).status == "wrong"


def test_noise_on_a_long_norm_does_not_pass_for_a_narrow_accumulator():
    def norm(x):
        return F.group_norm(x, 2)

    x = randn(1, 8, 64, 64).bfloat16()
    assert judged(norm, lambda x: norm(x) + 0.1 * randn(*x.shape, seed=1).bfloat16(), x).status == "wrong"


def test_a_norm_of_large_half_precision_values_is_ill_conditioned_though_they_are_whole_numbers():
    def norm(x):
        return F.layer_norm(x, (256,))

    x = (randn(16, 256) * 0.6 + 1000).bfloat16()
    assert judged(norm, norm, x).status == "ok"


def test_a_function_that_cancels_near_zero_is_excused_unless_small_values_are_its_job_or_are_lost():
    def tanh_from_exp(x):
        return ((2 * x).exp() - 1) / ((2 * x).exp() + 1)

    small = randn(20, 20) * 1e-3

    found = judged(torch.tanh, tanh_from_exp, small)
    assert (found.status, found.excuse) == ("ok", ABSOLUTE_NEAR_ZERO)
    assert judged(torch.tanh, tanh_from_exp, small * 1e-4).status != "ok"
    assert judged(torch.tanh, lambda x: x.tanh() * 1.0005, small * 1000).status == "wrong"
    assert judged(torch.expm1, lambda x: x.exp() - 1, small).status == "wrong"


def test_the_log_of_a_share_that_was_flushed_to_zero_is_not_held_against_an_engine():
    x = torch.tensor([[0.0, -95.0, -3.0]])
    floor = measure_floors(trace(Flat(LogOfSoftmax()), (x,))[0], (x,))[0][0]
    exact = x.double().log_softmax(-1).float()

    assert assess(exact.where(x != -95, -torch.inf), floor).status == "ok"
    assert assess(exact.where(x != -3, -torch.inf), floor).status == "non-finite"
