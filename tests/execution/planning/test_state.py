"""A model that keeps state runs its samples as steps on one program, against a reference that keeps it too."""

import pytest
import torch
from torch import nn

import workbench as wb
from workbench.graph.flat import Flat
from workbench.investigation.follow_up import FollowUp
from workbench.results.investigation import not_checked


class CachedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)
        self.keys, self.values = (nn.Buffer(torch.zeros(8, 16)) for _ in range(2))

    def forward(self, x, position):
        query, key, value = self.qkv(x).chunk(3, -1)
        self.keys.index_copy_(0, position, key)
        self.values.index_copy_(0, position, value)
        future = torch.arange(8, device=x.device) > position[:, None]
        return (query @ self.keys.T).masked_fill(future, -1e9).softmax(-1) @ self.values


@pytest.fixture
def attention():
    """A prefill of four tokens, and three steps of one."""
    torch.manual_seed(0)
    steps = [(torch.randn(1, 16), torch.tensor([position])) for position in range(4, 7)]
    return CachedAttention().eval(), [(torch.randn(4, 16), torch.arange(4)), *steps]


class Decaying(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.level = nn.Buffer(torch.full((4, 8), start))

    def forward(self, x):
        return x - self.level.mul_(0.5)


class Delays(nn.Module):
    """Its state is a plain list, which no engine shows, and a value takes two calls to reach the output."""

    def __init__(self):
        super().__init__()
        self.queue = [torch.zeros(4, 8), torch.zeros(4, 8)]

    def forward(self, x):
        self.queue = [*self.queue, nn.functional.gelu(x)]
        return x + self.queue.pop(0).to(x.device)


class KeepsATable(nn.Module):
    table = last = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(8.0).cos()
        self.last = x * self.table
        return self.last + 1


def steps_of(count):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(4, 8, generator=generator),) for _ in range(count)]


def wrong_steps(inv):
    return sorted(set(inv.runs["sample"][inv.runs.status != "ok"]))


def test_every_run_starts_from_the_users_state_and_leaves_it_alone(investigate):
    model, steps = Decaying(8.0), [(torch.zeros(4, 8),)] * 3
    inv = investigate(model, steps, runs=2)

    means = inv.runs.groupby("output")["mean"].apply(list).to_dict()
    assert means == {"output": [-4, -2, -1] * 2, "buffer level after the call": [4, 2, 1] * 2}
    assert (inv.verdict, model.level.unique().item()) == ("healthy", 8.0)


def test_names_the_first_wrong_step_and_its_operator(investigate, planted_device, attention):
    device = planted_device(dict(effect="scale", op="addmm", when="call.number == 2"))
    inv = investigate(*attention, device, runs=2, probes=["sequence", "locate"])

    assert [(finding.kind, finding.sample) for finding in inv.findings] == [("wrong", 2)]
    assert wrong_steps(inv) == [2, 3]
    assert (inv.culprit.op, inv.culprit.module) == ("aten.linear.default", "qkv")
    assert inv.table("by-step").status.tolist() == ["ok", "ok", "wrong", "wrong"]


def test_a_late_steps_fault_is_located_first_and_memory_is_poisoned_last(
    investigate, planted_device, attention, monkeypatch
):
    asked = []
    monkeypatch.setattr(FollowUp, "run", lambda _, name, deadline: asked.append(name))

    investigate(*attention, planted_device(dict(effect="scale", op="addmm", when="call.number == 2")), runs=1)

    assert (asked[0], asked[-1]) == ("locate", "stale-memory")


def test_finds_an_operator_that_spoiled_hidden_state_some_steps_before(investigate, planted_device):
    device = planted_device(dict(effect="scale", op="gelu", when="call.number == 1"))
    inv = investigate(Delays(), steps_of(5), device, runs=1, probes=["locate"])

    assert (wrong_steps(inv), inv.findings[0].sample, inv.culprit.op) == ([3], 3, "aten.gelu.default")
    assert "first goes wrong at step 1" in inv.culprit.evidence


def test_a_table_that_is_built_once_and_a_log_are_no_state(investigate):
    inv = investigate(KeepsATable(), steps_of(2), runs=6)
    assert (inv.verdict, inv.runs.process.nunique()) == ("healthy", 3)


def test_steps_of_two_sizes_share_one_executorch_program(investigate, attention):
    inv = investigate(*attention, "executorch", runs=1)

    assert (inv.verdict, len(inv.runs)) == ("healthy", 4)
    assert "buffer keys and buffer values, which this backend does not show" in not_checked(inv)[0]


def test_executorch_1_6_drops_the_value_that_a_buffer_starts_with(investigate):
    inv = investigate(Decaying(1.0), steps_of(2), "executorch", runs=1, probes=["reduce"])

    assert (inv.findings[0].sample, inv.culprit.op, inv.culprit.proven) == (0, "aten.mul_.Tensor", True)
    assert "torch.nn.Buffer" in (inv.folder / "repro.py").read_text()


def test_an_engine_with_no_state_is_handed_it_and_is_not_cleared(investigate):
    inv = wb.load(investigate(Decaying(1.0), steps_of(3), "onnxruntime", runs=1).folder)

    assert (inv.verdict, inv.runs.status.tolist()) == ("inconclusive", ["ok"] * 3)
    assert "onnxruntime keeps no state" in inv.reason


class Previous(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = nn.Buffer(torch.zeros(4, 8))

    def forward(self, x):
        before, self.last = self.last, x + 1
        return before


def test_our_export_keeps_a_buffer_that_the_model_replaces():
    with torch.no_grad():
        program = torch.export.export(Flat(Previous()), (torch.ones(4, 8),)).run_decompositions({}).module()
        assert [program(torch.full((4, 8), x))[0].mean().item() for x in (1.0, 5.0, 0.0)] == [0, 2, 6]
