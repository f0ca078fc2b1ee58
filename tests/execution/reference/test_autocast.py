"""A model's autocast is its own declared precision, by the rules of the device that it runs on."""

import contextlib

import pytest
import torch
from torch import nn

from workbench.execution.reference.autocast import mentions_autocast
from workbench.graph.tracing.device_casts import CastRecorder, as_on_the_device
from workbench.graph.tracing.trace import trace
from workbench.graph.tracing.watch import watching
from workbench.results.investigation import select
from workbench.results.records import Engine


def amp(x):
    return contextlib.nullcontext() if x.device.type == "cpu" else torch.autocast("planted", torch.bfloat16)


class OnTheDeviceOnly(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.act, self.down = nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 16)

    def forward(self, x):
        with amp(x):
            y = self.down(self.act(self.up(x)))
            return y, y.softmax(-1), torch.einsum("ab,cb->ac", x, x)  # The device keeps the softmax in fp32.


class Decorated(nn.Module):
    @torch.autocast("cpu")
    def forward(self, x):
        return torch.einsum("ab,cb->ac", x, x), nn.functional.pad((x @ x.T)[None], (1, 1), mode="reflect")


def test_a_sound_model_is_healthy_in_the_dtype_that_it_asks_for(investigate, planted_device):
    inv = investigate(OnTheDeviceOnly(), (torch.randn(8, 32),), planted_device(), runs=1)

    assert (inv.verdict, select(inv, Engine)[-1].dtype) == ("healthy", "bfloat16")


def test_a_small_fault_inside_the_region_is_found(investigate, planted_device):
    device = planted_device(dict(effect="scale", op="gelu", factor=1.03))

    inv = investigate(OnTheDeviceOnly(), (torch.randn(8, 32),), device, runs=1, probes=["locate"])

    assert (inv.verdict, inv.culprit.op, inv.culprit.module) == ("faulty", "aten.gelu.default", "act")


def test_a_trace_has_the_casts_that_autocast_makes_inside_a_composite_operator():
    x = torch.randn(4, 8)

    _, outputs = trace(Decorated(), (x,))

    assert [tensor.dtype for tensor in outputs] == [tensor.dtype for tensor in Decorated()(x)]
    assert outputs[0].dtype == torch.bfloat16


def test_recorded_casts_give_the_same_bits_also_where_autocast_reuses_a_weight():
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    model = nn.Sequential(layer, nn.LayerNorm(8), layer)
    with watching(model, recorder := CastRecorder()), torch.autocast("cpu"):
        expected = model(x)

    with as_on_the_device(model, recorder.casts):
        torch.testing.assert_close(model(x), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "expected"), [(OnTheDeviceOnly, True), (Decorated, True), (nn.GELU, False)])
def test_the_device_is_asked_only_about_a_model_that_names_autocast(kind, expected):
    assert mentions_autocast({"model": nn.Sequential(kind())}) == expected
