from types import SimpleNamespace

import pytest
import torch
from torch import nn

from workbench import plots
from workbench.results.control import Control
from workbench.results.records import Conclusion

LOCATE = ["locate"]


def blamed(inv):
    return [(culprit.op, culprit.module, culprit.proven) for culprit in inv.findings[0].culprits]


def test_blames_the_operator_that_errs_and_not_those_that_inherit(investigate, planted_device, mlp):
    inv = investigate(*mlp, planted_device(dict(effect="zero_last_row", op="gelu", width=64)), probes=LOCATE)

    assert blamed(inv) == [("aten.gelu.default", "blocks.1.act", True)]
    assert inv.culprit.inputs == ("float32[10, 64]",)
    assert "simulated" in inv.findings[0]._repr_html_()
    assert inv.culprit.source.endswith("return x + self.down(self.act(self.up(self.norm(x))))")
    assert "row 9 of 10" in inv.culprit.evidence
    x, error = plots.error_by_input(inv).axes[0].lines[1].get_data()
    zeroed = abs(error) > 1e-5
    assert error[zeroed] == pytest.approx(-nn.functional.gelu(torch.tensor(x[zeroed])).numpy())
    assert len(set(x[zeroed])) >= 60
    layers = inv.table("layers")
    assert layers[layers.suspect].module.tolist() == ["blocks.1.act"]
    first = layers.index[layers.suspect][0]
    assert (layers.error[:first] < 2 * layers.floor[:first]).all()
    assert (layers.error[first:] > 100 * layers.floor[first:]).all()


def test_the_same_device_without_a_fault_is_healthy_and_called_simulated(investigate, planted_device, mlp):
    inv = investigate(*mlp, planted_device(), runs=3)

    assert (inv.verdict, inv.findings, inv.culprit) == ("healthy", [], None)
    assert "imulated" in (inv.folder / "issue.md").read_text()


def test_names_the_operator_as_torch_export_does_and_not_the_kernel_under_it(investigate, planted_device, mlp):
    inv = investigate(
        *mlp, planted_device(dict(effect="scale", op="addmm", when="len(call.args[0]) == 80")), runs=6, probes=LOCATE
    )

    assert blamed(inv) == [("aten.linear.default", "blocks.2.up", True)]
    assert "constant factor of 1.5" in inv.culprit.evidence


def test_an_operator_that_is_right_alone_stays_a_suspect(investigate, planted_device, mlp):
    inv = investigate(
        *mlp, planted_device(dict(effect="roll", op="gelu", module="blocks.1.act")), runs=6, probes=LOCATE
    )

    assert blamed(inv) == [("aten.gelu.default", "blocks.1.act", False)]
    assert "It does not fail alone. The model is right when" in inv.culprit.evidence


def test_bisects_to_a_fault_that_needs_two_operators_in_a_row(investigate, planted_device, mlp):
    fused = dict(effect="roll", op="gelu", width=64, when="call.previous_op == 'addmm'")
    inv = investigate(*mlp, planted_device(fused), runs=6, probes=LOCATE)

    assert blamed(inv) == [("aten.gelu.default", "blocks.1.act", True), ("aten.linear.default", "blocks.1.up", True)]
    assert len(inv.table("bisection")) <= 5  # the whole, then log2 of 15 operators


def test_finds_a_fault_that_shows_on_one_run_in_five(investigate, planted_device, mlp):
    device = planted_device(dict(effect="spike", op="native_layer_norm", module="blocks.0.norm", rate=0.2))
    inv = investigate(*mlp, device, runs=90, probes=LOCATE)

    assert {finding.kind for finding in inv.findings} == {"wrong", "unstable"}
    assert (inv.culprit.op, inv.culprit.module) == ("aten.layer_norm.default", "blocks.0.norm")


def test_finds_a_second_fault_behind_the_nan_of_the_first(investigate, planted_device, mlp):
    device = planted_device(
        dict(effect="nan_row", op="gelu", width=48), dict(effect="roll", op="addmm", when="len(call.args[2]) == 80")
    )
    inv = investigate(*mlp, device, runs=6, probes=LOCATE)

    assert blamed(inv) == [("aten.gelu.default", "blocks.0.act", True), ("aten.linear.default", "blocks.2.down", True)]


def test_finds_a_race_that_vanishes_when_tapped(investigate, planted_device, mlp):
    device = planted_device(dict(effect="late", op="gelu", module="blocks.1.act"))
    inv = investigate(*mlp, device, runs=6, probes=["locate", "races", "workaround"])

    assert (inv.culprit.op, inv.culprit.module) == ("aten.gelu.default", "blocks.1.act")
    races = inv.table("races").set_index("change").healed.to_dict()
    assert races == {"synchronising after every operator": True, "using one thread": False}


def test_reproduces_a_race_with_the_operator_that_reads_too_early(investigate, planted_device, mlp):
    inv = investigate(*mlp, planted_device(dict(effect="late", op="gelu", width=64)), runs=6, probes=["reduce"])

    assert blamed(inv) == [("aten.gelu.default", "blocks.1.act", True)]
    assert "fails with aten.linear.default in blocks.1.down" in inv.culprit.evidence
    assert "F.gelu" in (inv.folder / "repro.py").read_text()


def test_finds_the_operator_in_which_the_engine_crashes(investigate, planted_device, mlp):
    inv = investigate(*mlp, planted_device(dict(effect="crash", op="gelu", width=80)), runs=6, probes=LOCATE)

    assert [finding.kind for finding in inv.findings] == ["crash"]
    assert "SIGABRT" in inv.reason
    assert blamed(inv) == [("aten.gelu.default", "blocks.2.act", True)]


def test_blames_the_operator_that_overwrites_and_not_the_one_that_reads(investigate, planted_device, mlp):
    device = planted_device(dict(effect="overwrite_input", op="native_layer_norm", module="blocks.1.norm"))
    inv = investigate(*mlp, device, runs=6, probes=LOCATE)

    assert inv.verdict == "faulty"
    assert (inv.culprit.op, inv.culprit.module) == ("aten.layer_norm.default", "blocks.1.norm")
    assert "It changed the output of aten.add.Tensor in blocks.0" in inv.culprit.evidence


class Ragged(nn.Module):
    """Its shapes depend on its input's values, so it does not export."""

    def __init__(self):
        super().__init__()
        self.mix, self.act = nn.Linear(8, 8), nn.SiLU()

    def forward(self, x, lengths):
        out = torch.zeros_like(x)
        start = 0
        for length in lengths.tolist():
            out[start : start + length] = self.act(self.mix(x[start : start + length]))
            start += length
        return out


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_locates_in_a_model_that_does_not_export(investigate, planted_device, dtype):
    torch.manual_seed(0)
    device = planted_device(dict(effect="roll", op="silu", when="len(call.args[0]) == 5"))
    inv = investigate(Ragged(), (torch.randn(12, 8), torch.tensor([7, 5])), device, dtype=dtype, runs=6, probes=LOCATE)

    assert blamed(inv) == [("aten.silu.default", "act", True)]
    assert inv.culprit.inputs == (f"{dtype}[5, 8]",)


def test_a_spent_budget_keeps_the_verdict_and_says_what_was_skipped(investigate, planted_device, mlp):
    inv = investigate(*mlp, planted_device(dict(effect="zero_band", op="gelu")), runs=3, budget=0)

    assert (inv.verdict, inv.culprit) == ("faulty", None)
    skipped = {h.probe for h in inv.hypotheses if h.answer == "not tested" and "time budget" in h.evidence}
    assert {"locate", "sequence", "stale-memory", "reduce"} <= skipped


def test_a_budget_that_ends_with_the_verdict_still_names_its_suspect(investigate, planted_device, mlp, monkeypatch):
    def spend_the_budget(event):
        if isinstance(event, Conclusion):
            monkeypatch.setattr("workbench.execution.clock.time", SimpleNamespace(monotonic=lambda: 1e18))

    device = planted_device(dict(effect="scale", op="gelu", module="blocks.1.act", factor=1.03))
    inv = investigate(*mlp, device, dtype="bfloat16", runs=1, progress=Control(spend_the_budget))

    assert blamed(inv) == [("aten.gelu.default", "blocks.1.act", False)]


def test_each_of_two_culprits_gets_its_own_script_and_trigger(investigate, planted_device):
    device = planted_device(dict(effect="scale", op="gelu"), dict(effect="scale", op="tanh"))
    model = nn.Sequential(nn.GELU(), nn.Tanh())
    inv = investigate(model, (torch.linspace(-2, 2, 6),), device, runs=1, probes=["locate", "reduce", "trigger"])

    first, second = ((inv.folder / name).read_text() for name in ("repro.py", "repro_2.py"))
    assert ("gelu(" in first, "tanh(" in first, "gelu(" in second, "tanh(" in second) == (True, False, False, True)
    issue = (inv.folder / "issue.md").read_text()
    assert "Trigger (aten.gelu.default)" in issue
    assert "Trigger (aten.tanh.default)" in issue
    assert "sizes tried" in issue
    assert inv.culprit.source == ""  # The user wrote no line that makes the call, and torch's own would tell nothing.
