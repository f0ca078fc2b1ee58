"""What state outside the model's attributes does to its outputs is never the backend's fault."""

import os

import pytest
import torch
from torch import nn

import workbench as wb

X = torch.linspace(-2, 2, 32).view(4, 8)


class OnItsFourthCall(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.effect = effect

    def forward(self, x):
        os.environ["CALLS"] = str(calls := int(os.environ.get("CALLS", 0)) + 1)
        y = nn.functional.gelu(x)
        return self.effect(x, y) if calls % 4 == 0 else y


EFFECTS = {
    "halves": lambda x, y: y / 2,
    "raises": lambda x, y: [y][3],
    "dies": lambda x, y: os.abort(),
    "changes its input": lambda x, y: x.zero_() + y,
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_a_later_call_that_goes_wrong_on_the_cpu_too_is_not_judged(investigate, effect):
    inv = wb.load(investigate(OnItsFourthCall(EFFECTS[effect]), (X,), runs=12).folder)

    assert (inv.verdict, inv.findings) == ("inconclusive", [])
    assert "could not follow: on the CPU too, from call 3" in inv.reason
    assert set(inv.runs.status) == {"ok", "unjudged"}


def test_a_fault_in_the_calls_before_is_still_the_backends(investigate, planted_device):
    device = planted_device(dict(effect="scale", op="gelu"))
    inv = investigate(OnItsFourthCall(EFFECTS["raises"]), (X,), device, runs=12, probes=[])
    assert [finding.kind for finding in inv.findings] == ["wrong"]


def test_a_backend_that_fails_on_every_fourth_call_is_faulty(investigate, planted_device):
    device = planted_device(dict(effect="scale", op="gelu", when="call.number % 4 == 3"))
    assert investigate(nn.GELU(), (X,), device, runs=12, probes=[]).verdict == "faulty"
