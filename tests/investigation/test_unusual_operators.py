"""Whole models whose operators have several right answers, return no tensor, or write to more than they return."""

import pytest
import torch
from torch import nn


class Whitens(nn.Module):
    def forward(self, x):
        values, vectors = torch.linalg.eigh(x.T @ x)
        return (x @ vectors / values.sqrt()).tanh()


def eigenvectors_times(tmp_path, planted_device, factor):
    return with_other_results(tmp_path, planted_device, "eigh", f"(result[0], result[1] * {factor})")


def with_other_results(tmp_path, planted_device, op, expression):
    plugin = tmp_path / f"vendor_{len(list(tmp_path.glob('*.py')))}.py"
    sound = planted_device().partition("plugin=")[2]
    plugin.write_text(
        f"exec(open({sound!r}).read())\n"
        "compute = planted._compute\n"
        "def changed(op, args, kwargs):\n"
        "    result = compute(op, args, kwargs)\n"
        f"    return {expression} if {op!r} in str(op) else result\n"
        "planted._compute = changed\n"
    )
    return f"planted:0,plugin={plugin}"


def test_other_signs_are_healthy_though_later_operators_carry_them_on(investigate, planted_device, tmp_path):
    inputs = (torch.randn(40, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([1.0, 2, 4]),)
    flipped = investigate(Whitens(), inputs, eigenvectors_times(tmp_path, planted_device, -1), runs=1, probes=())
    scaled = investigate(
        Whitens(), inputs, eigenvectors_times(tmp_path, planted_device, -1.01), runs=1, probes=["locate"]
    )

    assert (flipped.verdict, flipped.findings) == ("healthy", [])
    assert (scaled.verdict, scaled.culprit.op) == ("faulty", "aten.linalg_eigh.default")
    assert "not orthonormal" in scaled.culprit.evidence


class ReturnsStatistics(nn.Module):
    def forward(self, x):
        return torch.native_layer_norm(x, (8,), None, None, 1e-5)


def test_a_norm_may_keep_its_statistics_in_fp32_as_cuda_does(investigate, planted_device, tmp_path):
    widened = "(result[0], result[1].float(), result[2].float())"
    device = with_other_results(tmp_path, planted_device, "layer_norm", widened)
    inv = investigate(ReturnsStatistics(), (torch.randn(4, 8),), device, dtype="bfloat16", runs=1, probes=())
    assert (inv.verdict, inv.tensor(inv.runs.hash[1]).dtype) == ("healthy", torch.float32)


class Compares(nn.Module):
    def forward(self, x):
        return torch.equal(x.relu(), x), torch.allclose(x.tanh(), x, atol=9)


def test_a_model_that_returns_only_comparisons_is_judged(investigate, planted_device):
    inputs = (torch.tensor([[-1.0, 2.0]]),)
    assert investigate(Compares(), inputs, planted_device(), runs=1).verdict == "healthy"
    wrong = planted_device(dict(effect="scale", op="tanh", factor=100))
    assert investigate(Compares(), inputs, wrong, runs=1, probes=()).verdict == "faulty"


class Splits(nn.Module):
    def forward(self, x, places):
        return x.tensor_split(places)[1].exp()


def test_sizes_that_torch_wants_on_the_cpu_stay_there(investigate, planted_device):
    assert (
        investigate(Splits(), (torch.randn(6, 2), torch.tensor([1, 4])), planted_device(), runs=1).verdict == "healthy"
    )


class Eig(nn.Module):
    def forward(self, x):
        return torch.linalg.eig(x)


class KeepsStatistics(nn.Module):
    def forward(self, x):
        mean, variance = torch.zeros(4), torch.ones(4)
        return torch._native_batch_norm_legit(x, None, None, mean, variance, True, 0.1, 1e-5)[0] + mean


class HoldsAMemoryFormat(nn.Module):
    def __init__(self):
        super().__init__()
        self.layout = torch.channels_last

    def forward(self, x):
        return x[None, None].cdouble(memory_format=self.layout)


@pytest.mark.parametrize("model", [Eig(), KeepsStatistics(), HoldsAMemoryFormat()])
def test_reaches_a_verdict(investigate, model):
    inv = investigate(model, (torch.randn(4, 4, generator=torch.Generator().manual_seed(0)),), runs=1)
    assert inv.verdict == "healthy"
    assert inv.tensor(inv.runs.hash[0]).is_complex() != isinstance(model, KeepsStatistics)
