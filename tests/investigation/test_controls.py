"""No cure without a control, and a saved result replays what its fault needed on its own case and backend."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import workbench as wb
from workbench.backends.protocol import Switch
from workbench.results.investigation import select
from workbench.results.records import Conditions

CASE = """
import torch
from torch import nn

def build():
    torch.manual_seed({seed})
    return nn.Sequential(nn.Linear(8, 8), nn.{act}(), nn.Linear(8, 4)).eval(), (torch.randn(6, 8),)
"""


@pytest.fixture
def saved(investigate, planted_device, tmp_path):
    """A folder with a proven GELU, the case's file, and the SPEC."""
    (case := tmp_path / "case.py").write_text(CASE.format(seed=0, act="GELU"))
    device = planted_device(dict(effect="roll", op="gelu"))
    inv = investigate(f"{case}:build", backend=device, runs=6, probes=["locate"])
    assert inv.culprit.proven
    return inv.folder, case, device


def probe(folder, name, case, spec, **options):
    return wb.probe(folder, name, case=f"{case}:build", spec=spec, progress=False, **options)


def test_nothing_heals_a_fault_that_is_gone(saved, planted_device):
    folder, case, device = saved
    before = wb.load(folder)
    assert probe(folder, "pin", case, device, modules=["0"]).hypotheses[-1].answer == "ruled out"

    for name, options in [("pin", {"modules": ["2"]}), ("workaround", {}), ("races", {}), ("locate", {})]:
        after = probe(folder, name, case, planted_device(), **options)
        assert (after.hypotheses[-1].probe, after.hypotheses[-1].answer) == (name, "not tested")
        assert after.hypotheses[-1].evidence.startswith("The fault no longer shows")
    assert (after.findings, after.workarounds) == (before.findings, [])
    assert [h for h in after.hypotheses if h.answer == "confirmed"] == before.hypotheses


def test_a_changed_case_or_another_backend_is_refused_and_replaces_nothing(saved):
    folder, case, device = saved
    log = (folder / "investigation.jsonl").read_text()

    with pytest.raises(wb.InputError, match="These findings are of planted:0, and cpu is another backend"):
        probe(folder, "pin", case, "cpu", ops=["gelu"])
    with pytest.raises(wb.InputError, match="is another backend"):
        probe(folder, "pin", case, f"{device},dtype=float16", ops=["gelu"])
    for seed, act, difference in [(0, "ReLU", "other operators"), (1, "GELU", "weights or inputs differ")]:
        case.write_text(CASE.format(seed=seed, act=act))
        with pytest.raises(wb.InputError, match=f"The case has changed.*{difference}"):
            probe(folder, "locate", case, device)
    assert (folder / "investigation.jsonl").read_text() == log


def test_an_answer_says_so_when_it_comes_from_another_release_of_the_engine(saved):
    folder, case, device = saved
    log = folder / "investigation.jsonl"
    log.write_text(log.read_text().replace(f"torch {torch.__version__}, eager", "torch 2.9.0, eager"))

    answer = probe(folder, "pin", case, device, ops=["gelu"]).hypotheses[-1]

    assert answer.answer == "confirmed"
    assert answer.evidence.endswith(f"this ran on torch {torch.__version__}, eager in place of torch 2.9.0, eager.")


def test_a_nan_that_a_stricter_setting_heals_is_no_race(investigate, planted_device, mlp, monkeypatch):
    strict = Switch("precision", "being strict", env={"STRICT": "1"}, code="strict()")
    one_thread = Switch("race", "using one thread", {"threads": 1}, code="one_thread()")
    monkeypatch.setattr("workbench.backends.pytorch.eager.TorchDevice.switches", lambda *_: [strict, one_thread])
    device = planted_device(dict(effect="nan_row", op="gelu", width=64, unless_set="STRICT"))

    inv = investigate(*mlp, device, runs=6, probes=["precision", "reduce", "races"])

    assert [workaround.code for workaround in inv.workarounds] == ["strict()"]
    assert [h.answer for h in inv.hypotheses if h.probe in ("reduce", "races")] == ["confirmed", "ruled out"]


def without_conditions(folder):
    """As the first release saved it."""
    log = Path(folder, "investigation.jsonl")
    events = [json.loads(line) for line in log.read_text().splitlines()]
    kept = [
        {k: v for k, v in event.items() if k != "conditions"} for event in events if event.get("event") != "Conditions"
    ]
    log.write_text("".join(json.dumps(event) + "\n" for event in kept))


@pytest.mark.parametrize("probes", [(), ["reduce"]])
def test_assert_fixed_replays_the_calls_that_a_fault_needs(investigate, planted_device, probes):
    model, inputs = nn.Sequential(nn.Linear(8, 8), nn.GELU()).eval(), (torch.randn(4, 8),)
    device = planted_device(dict(effect="scale", op="gelu", when="call.number % 8 == 7"))
    inv = investigate(model, inputs, device, runs=60, probes=probes)
    options = {} if probes else {"case": (model, inputs)}

    assert select(wb.load(inv.folder), Conditions)[0].earlier == (0,) * 7
    with pytest.raises(AssertionError, match="is faulty"):
        wb.assert_fixed(inv.folder, device, runs=3, **options)
    wb.assert_fixed(inv.folder, planted_device(), runs=3, **options)
    without_conditions(inv.folder)
    with pytest.raises(AssertionError, match="is faulty"):
        wb.assert_fixed(inv.folder, device, runs=3, **options)


def test_assert_fixed_poisons_memory_for_a_fault_that_needs_it(investigate, planted_device):
    """The rows that are never written should be zeros, and in a fresh process they are."""
    x = torch.randn(8, 8)
    x[6:] = -1
    device = planted_device(dict(effect="unwritten", op="relu"))
    inv = wb.probe(investigate(nn.ReLU(), (x,), device, runs=3), "stale-memory", progress=False)

    assert [finding.kind for finding in inv.findings] == ["stale-memory"]
    with pytest.raises(AssertionError, match="replayed on poisoned memory"):
        wb.assert_fixed(inv, device, runs=3)
    wb.assert_fixed(inv, planted_device(), runs=3)


def test_assert_fixed_does_not_pass_when_only_the_first_of_two_culprits_is_fixed(investigate, planted_device):
    first, second = dict(effect="roll", op="gelu"), dict(effect="scale", op="tanh")
    model = nn.Sequential(nn.GELU(), nn.Tanh())
    inv = investigate(model, (torch.randn(4, 8),), planted_device(first, second), runs=6, probes=["reduce"])

    with pytest.raises(AssertionError, match="is faulty"):
        wb.assert_fixed(inv, planted_device(second), runs=3)
    with pytest.warns(UserWarning, match="does not cover aten.tanh.default"):
        wb.assert_fixed(inv.folder, planted_device(second), runs=3)
