"""A harmless change changes no verdict: a faulty model stays faulty, and a sound one healthy."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st
from torch import nn

ROWS, WIDTH = 12, 32


def masked(value, share):
    return lambda y, kept: y.masked_fill(kept.random_field < share, value)


CHANGES = {
    "mask": masked(-1e9, 0.7),
    "mask nearly all": masked(-1e4, 0.97),
    "mask with infinity": masked(-torch.inf, 0.5),
    "add a mask": lambda y, kept: y + torch.where(kept.random_field < 0.6, -1e9, 0.0),
    "gate": lambda y, kept: y * (y > 0),
    "add a sentinel": lambda y, kept: torch.cat([y, torch.full_like(y[:1], 1e12)]).roll(1, 0)[:ROWS],
    "shrink": lambda y, kept: y * 1e-12,
    "grow": lambda y, kept: y * 1e9,
    "scale each row": lambda y, kept: y * kept.row_scales,
    "transpose twice": lambda y, kept: y.T.contiguous().T,
}
WAYS_TO_CALL = ("add an output", "reorder keywords", "keep state", "vary the size")


class Changed(nn.Module):
    def __init__(self, changes, ways, branches):
        super().__init__()
        self.changes, self.ways, self.branches = changes, ways, branches
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
        self.register_buffer("random_field", torch.rand(ROWS, WIDTH))
        self.register_buffer("row_scales", torch.logspace(-6, 3, ROWS)[:, None])
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, shift):
        y = self.body(x + shift.mean(0))
        if self.branches and x.device.type != "cpu":
            y = y * 1.01
        for name in self.changes:
            y = CHANGES[name](y, self)
        if "keep state" in self.ways:
            self.calls.add_(1)
        return (y, x.argmax(-1), x * 1e6) if "add an output" in self.ways else y


@pytest.fixture(scope="module")
def devices(planted_device):
    """The sound one jitters in its last bit, so that it is not simply the CPU again."""
    sound = planted_device(dict(effect="last_bit", op="addmm"))
    return {"none": sound, "branch": sound, "kernel": planted_device(dict(effect="scale", op="tanh", factor=1.01))}


@settings(
    max_examples=16,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    changes=st.lists(st.sampled_from(list(CHANGES)), max_size=3, unique=True),
    ways=st.sets(st.sampled_from(WAYS_TO_CALL), max_size=2),
    fault=st.sampled_from(["none", "kernel", "branch"]),
)
@example(changes=["mask"], ways=set(), fault="kernel")
@example(changes=["gate"], ways=set(), fault="branch")
def test_the_verdict_survives_harmless_changes(changes, ways, fault, devices, investigate):
    torch.manual_seed(0)
    model = Changed(changes, ways, branches=fault == "branch").eval()
    samples = [(torch.randn(ROWS, WIDTH), torch.randn(size, WIDTH)) for size in (3, 5)]
    if "reorder keywords" in ways:
        samples = [{"shift": shift, "x": x} for x, shift in samples]

    inputs = samples if "vary the size" in ways else samples[0]
    found = investigate(model, inputs, backend=devices[fault], runs=1, probes=())

    assert found.verdict == ("healthy" if fault == "none" else "faulty"), found.reason
