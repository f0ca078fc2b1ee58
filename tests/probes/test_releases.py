"""The probe on a simulated history: each "release" is the test device, with its planted fault on or off."""

import json
import shlex

import pytest
import torch
from bs4 import BeautifulSoup
from packaging.version import Version

import workbench as wb
from workbench.cli.main import main

HERE = Version(torch.__version__).public
PLANT = dict(effect="zero_last_row", op="gelu", unless_set="FIXED")
CASE = "import torch\n\ndef build():\n    torch.manual_seed(0)\n    return torch.nn.GELU(), (torch.randn(4, 8),)\n"
OWN_CODE = """
import os, torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x * (0 if os.environ.get("BROKEN") and not os.environ.get("FIXED") else 2)

def build():
    return Model(), (torch.linspace(1, 2, 8),)
"""


@pytest.fixture
def publish(monkeypatch):
    """publish({"9.0": "right", ...}) sets the releases besides the installed one, and returns those that get tried."""

    def set_history(history):
        known, tried = sorted(map(Version, [HERE, *history])), []

        def on_release(target, release):
            tried.append(str(release))
            if history[str(release)] == "broken":
                raise wb.UnavailableError(f"torch {release} does not start.")
            return target.switched({}, {"FIXED": "1"} if history[str(release)] == "right" else {})

        monkeypatch.setattr("workbench.environment.releases.index.published", lambda *_: reversed(known))
        monkeypatch.setattr("workbench.environment.releases.index.newest", lambda *_: known[-1])
        monkeypatch.setattr("workbench.probes.releases.on_release", on_release)
        return tried

    return set_history


@pytest.fixture
def case():
    return torch.nn.GELU(), (torch.randn(4, 8, generator=torch.Generator().manual_seed(0)),)


def answer(found):
    [asked] = [one for one in found.hypotheses if one.probe == "releases"]
    return asked


def listed(found):
    return [
        (row["release"], row["verdict"]) for row in json.loads((found.folder / "report.json").read_text())["releases"]
    ]


def offer(found):
    return BeautifulSoup(found._repr_html_(), "html.parser").select("[data-test=offer]")


def test_runs_only_when_asked_and_then_says_which_release_fixed_it(investigate, case, planted_device, publish):
    tried = publish({"9.0": "wrong", "9.1": "right", "9.2": "right"})
    found = investigate(*case, planted_device(PLANT), runs=1, budget=0)
    assert {one.probe for one in found.hypotheses} & {"trigger", "releases"} == {"trigger"}
    assert 'wb.probe(investigation, "releases")' in offer(found)[0].text

    wb.probe(found, "reduce", progress=False)
    wb.probe(found, "releases", progress=False)
    assert found.reason.endswith(" Fixed in 9.2: upgrade.")
    assert (answer(found).answer, set(tried), offer(found)) == ("ruled out", {"9.2"}, [])
    assert answer(found).evidence.startswith("The reproducer was run on these releases of torch.")

    wb.probe(found.folder, "releases", case=case, spec=planted_device(PLANT), bisect=True, progress=False)
    saved = wb.load(found.folder)
    assert (saved.verdict, saved.reason.endswith(" Fixed in 9.1: upgrade.")) == ("faulty", True)
    assert answer(saved).evidence.startswith("The reproducer")
    assert listed(saved) == [(HERE, "faulty"), ("9.0", "faulty"), ("9.1", "healthy"), ("9.2", "healthy")]
    for name in ("issue.md", "report.html"):
        assert "Fixed in 9.1: upgrade." in (found.folder / name).read_text()


def test_a_release_that_cannot_run_is_neither_right_nor_wrong(investigate, case, planted_device, publish):
    publish({"9.0": "broken"})

    found = investigate(*case, planted_device(PLANT), runs=1, probes=["releases"])

    assert found.reason.endswith(f" Wrong in {HERE}. 9.0, the newest, could not run.")
    assert (answer(found).answer, listed(found)[-1]) == ("undecided", ("9.0", "inconclusive"))
    assert "torch 9.0 does not start" in answer(found).evidence


def test_an_upgrade_is_not_advised_while_the_model_has_another_fault_there(investigate, planted_device, publish):
    publish({"9.0": "right"})
    model = torch.nn.Sequential(torch.nn.GELU(), torch.nn.Sigmoid())
    spec = planted_device(PLANT, dict(effect="zero_last_row", op="sigmoid"))

    found = investigate(model, (torch.linspace(1, 2, 32).reshape(4, 8),), spec, runs=1, probes=["locate", "releases"])

    assert found.reason.endswith(" Still wrong in 9.0, the newest.")
    assert "but the whole case is all-zero" in answer(found).evidence


def test_nothing_is_called_fixed_once_the_control_is_right(investigate, case, planted_device, publish, monkeypatch):
    tried = publish({"9.0": "right"})
    found = investigate(*case, planted_device(PLANT), runs=1, probes=())
    monkeypatch.setenv("FIXED", "1")

    wb.probe(found, "releases", progress=False)

    assert (answer(found).answer, tried, listed(found)) == ("not tested", [], [])
    assert "no longer shows" in answer(found).evidence


def test_a_healthy_result_has_no_offer_and_downloads_nothing(investigate, case, publish):
    tried = publish({"9.0": "right"})
    found = wb.probe(investigate(*case, "cpu", runs=1), "releases", progress=False)

    assert (answer(found).answer, tried, offer(found)) == ("not tested", [], [])


def test_the_command_that_the_terminal_offers_works_as_printed(tmp_path, planted_device, publish, capsys, monkeypatch):
    monkeypatch.setattr("workbench.report.files.drawings", lambda *_, **__: [])
    publish({"1.0": "right", "1.1": "wrong", "9.0": "wrong"})
    (tmp_path / "my model.py").write_text(CASE)
    flags = ["--backend", planted_device(PLANT), "--runs", "1", "--probes", "none", "--out", str(tmp_path / "a b")]
    assert main(["investigate", f"{tmp_path / 'my model.py'}:build", *flags]) == 1
    _, *offered = shlex.split(capsys.readouterr().out.splitlines()[-1])

    assert main([*offered, "--option", "bisect=true"]) == 1
    assert "First wrong in 1.1. Still wrong in 9.0, the newest." in " ".join(capsys.readouterr().out.split())
    assert main([*offered, "--option", "spec=cpu"]) == 2


def test_a_fault_that_needs_the_models_own_code_travels_as_its_file(investigate, tmp_path, publish):
    """The model itself goes wrong, but only under a variable of the backend, so its traced operators are right."""
    publish({"9.0": "right"})
    (tmp_path / "model.py").write_text(OWN_CODE)

    found = investigate(f"{tmp_path / 'model.py'}:build", None, "cpu,env.BROKEN=1", runs=1, probes=["releases"])

    assert found.reason.endswith(" Fixed in 9.0: upgrade.")
