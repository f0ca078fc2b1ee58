"""An output above the floor is excused only if the reference gets there too, once it takes the engine's side."""

import pytest
import torch
from torch import nn


class Routed(nn.Module):
    """Two experts' scores tie but for rounding, and Python code then calls the chosen one."""

    def __init__(self, factor_on_device=1.0):
        super().__init__()
        self.factor_on_device = factor_on_device
        self.router, self.experts = nn.Linear(16, 2), nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 16)])
        with torch.no_grad():
            self.router.weight[1], self.router.bias[1] = self.router.weight[0], self.router.bias[0]

    def forward(self, x):
        chosen = self.router(x).argmax(-1)
        y = torch.stack([self.experts[expert](row) for expert, row in zip(chosen.tolist(), x, strict=True)])
        return y if x.device.type == "cpu" else y * self.factor_on_device


class Thresholded(nn.Module):
    def forward(self, x):
        return (x * (1.0 if x.device.type == "cpu" else 3.0) > 0.5).float()


def with_plugin_lines(device, *lines):
    """For an effect that the simulated device does not have by name."""
    with open(device.partition("plugin=")[2], "a") as plugin:
        plugin.write("\n".join(["", "import torch", *lines]))
    return device


@pytest.fixture(scope="module")
def tipping_device(planted_device):
    """It is sound, but the last bit of the router's second score is up."""
    return with_plugin_lines(
        planted_device(),
        "up = torch.tensor([-torch.inf, torch.inf])",
        "planted.plant(lambda output, call: output.nextafter(up), op='addmm', module='router')",
    )


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "healthy"), (1.5, "faulty")])
def test_a_crossed_step_excuses_the_path_after_it_and_nothing_else(factor, verdict, tipping_device, investigate):
    torch.manual_seed(0)

    found = investigate(Routed(factor).eval(), (torch.randn(6, 16),), backend=tipping_device, runs=1, probes=())

    assert found.verdict == verdict
    assert ("over a step in aten.argmax.default" in found.reason) == (verdict == "healthy")


def test_a_step_that_a_wrong_value_crosses_excuses_nothing(planted_device, investigate):
    torch.manual_seed(0)

    found = investigate(Thresholded(), (torch.randn(8, 64),), backend=planted_device(), runs=1, probes=())

    assert found.verdict == "faulty"


@pytest.mark.parametrize(("slope", "verdict"), [(1.0, "healthy"), (1.03, "faulty")])
def test_an_activations_flat_tail_does_not_spoil_the_excuse_of_the_next_layer(
    slope, verdict, planted_device, investigate
):
    """The device rounds the gate of its GELU to fp16, so the smallest results are right only in absolute terms."""
    device = with_plugin_lines(
        planted_device(dict(effect="narrow_accumulator", op="addmm")),
        f"gate = lambda x: 1 + torch.erf(x.float() * {slope} / 2**0.5).half()",
        "planted.plant(lambda output, call: call.args[0] / 2 * gate(call.args[0]), op='gelu')",
    )
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 2048), nn.GELU(), nn.Linear(2048, 16))
    nn.init.constant_(model[0].bias, -3.0)

    found = investigate(model, (torch.randn(16, 16),), device, dtype="float16", runs=1, probes=())

    assert found.verdict == verdict
    assert ("accumulates in its narrow dtype" in found.reason) == (verdict == "healthy")
