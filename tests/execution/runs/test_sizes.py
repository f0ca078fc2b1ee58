"""Outputs that are too large to save, and work that is too large to do."""

import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

import workbench as wb
from workbench import plots
from workbench.execution.plan import gathered
from workbench.execution.runs import meter, worst_part
from workbench.results.investigation import opened, select
from workbench.results.records import Expected


class OnItsDevice(nn.Module):
    def forward(self, x):
        return nn.functional.gelu(x)


def test_of_a_huge_output_the_worst_part_is_saved_and_named(investigate, planted_device, monkeypatch):
    for module in (meter, gathered):
        monkeypatch.setattr(module, "HUGE", 1000)
    monkeypatch.setattr(worst_part, "PART_ELEMENTS", 8 * 64)
    x = torch.randn(40, 64)
    x[20, 5] = 100
    found = investigate(OnItsDevice(), (x,), planted_device(dict(effect="scale", op="gelu")), runs=2, probes=[])
    inv = wb.load(found.folder)

    (expected,), run = select(inv, Expected), inv.runs.iloc[0]
    assert (inv.verdict, expected.part) == ("faulty", ((16, 24), (0, 64)))
    assert (inv.tensor(run.hash) - inv.tensor(expected.tensor)).abs().max().item() == pytest.approx(run.worst_error)
    assert max(file.stat().st_size for file in (inv.folder / "tensors").iterdir()) < x.nbytes / 4
    assert "only [16:24, 0:64] of [40, 64]" in (inv.folder / "issue.md").read_text()
    assert "part [16:24, 0:64]" in plots.output_and_error(inv).get_suptitle()
    wb.probe(inv, "locate", case=(OnItsDevice(), (x,)), spec=planted_device(dict(effect="scale", op="gelu")))
    assert inv.culprit.proven


def test_a_reference_that_cannot_fit_is_refused_with_the_figures(investigate, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**27))
    with pytest.raises(wb.UnavailableError, match=r"needs about 0.2 GiB of memory, and 0.1 GiB is free"):
        investigate(nn.Upsample(scale_factor=40), (torch.randn(1, 1, 64, 64),))


def test_weights_that_cannot_be_copied_are_refused_before_any_is(investigate, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(wb.UnavailableError, match=r"need a copy of the weights.*TMPDIR"):
        investigate(nn.Linear(8, 8), (torch.randn(2, 8),))


def test_a_fault_is_told_before_the_probes_begin(investigate, planted_device, mlp, capsys):
    investigate(*mlp, planted_device(dict(effect="roll", op="gelu")), runs=1, probes=["locate"], progress=True)
    said = capsys.readouterr().err
    assert said.index("FAULTY on planted:0: The output is wrong") < said.index("Suspect on planted:0: aten.")
    assert said.index("Suspect on planted:0: aten.") < said.index("pinning")


def test_a_result_of_the_first_release_goes_on_at_the_size_that_was_its_default(investigate, monkeypatch):
    monkeypatch.setattr("workbench.investigation.first_record.__version__", "0.1.0")
    old = investigate("sd-vae", settings={"preset": "small", "size": 64}, runs=1)
    log = old.folder / "investigation.jsonl"
    log.write_text(log.read_text().replace(', "size": 64', "", 1))
    saved = wb.load(old.folder)
    assert "size" not in opened(saved).settings

    again = wb.rerun(saved, "cpu", runs=1, out=old.folder.with_name("again"), progress=False)
    assert opened(again).inputs == ("float32[1, 3, 64, 64]",)
