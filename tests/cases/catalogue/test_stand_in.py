"""Every view of a result starts by saying that random weights stood in for the checkpoint."""

import json

import pytest
from bs4 import BeautifulSoup
from huggingface_hub import constants

import workbench as wb
from tests.ui.conftest import use  # noqa: F401
from workbench.cases.catalogue import autoencoder
from workbench.cli.main import main

WARNING = "The weights are RANDOM, because stabilityai/sd-vae-ft-mse could not be downloaded."
CASE = ["sd-vae", "--backend", "cpu", "--runs", "1"]


@pytest.fixture(autouse=True)
def _offline_and_narrow(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty-cache"))
    monkeypatch.setitem(autoencoder._WIDTHS, "full", (32, 32, 32, 32))


def first_paragraph(html):
    return BeautifulSoup(html, "html.parser").select_one("p:not(.wb-title)").get_text()


@pytest.mark.parametrize(
    "command", [["investigate", *CASE, "--set", "size=16"], ["sweep", *CASE, "--param", "size=16,24"]]
)
def test_every_view_starts_with_the_warning(command, tmp_path, capsys, use):  # noqa: F811
    folder = tmp_path / "out"
    assert main([*command, "--out", str(folder)]) == 0

    title, _heading, first, *_ = (folder / "issue.md").read_text().split("\n\n")
    report, result = json.loads((folder / "report.json").read_text()), wb.load(folder)
    assert capsys.readouterr().out.startswith(f"WARNING: {WARNING}")
    assert "random weights" in title and first.startswith(f"> **{WARNING}")
    assert list(report)[1] == "warnings" and report["warnings"][0].startswith(WARNING)
    assert first_paragraph((folder / "report.html").read_text()).startswith(WARNING)
    assert first_paragraph(result._repr_html_()).startswith(WARNING)
    assert use(folder).texts(".wbp-body p")[0].startswith(WARNING)
    assert "(random weights)" in wb.compare(result, result)._repr_html_()


def test_more_work_on_a_saved_result_never_changes_its_weights(investigate, monkeypatch):
    stand_in = investigate("sd-vae", settings={"size": 16}, runs=1)
    assert "--set checkpoint=random" in json.loads((stand_in.folder / "report.json").read_text())["case"]["command"]

    with monkeypatch.context() as online:
        online.setattr(autoencoder, "_pretrained", lambda _: autoencoder._random_vae("small", seed=1))
        trained = investigate("sd-vae", settings={"size": 16}, runs=1)

    with pytest.raises(wb.UnavailableError, match="random weights would be another model"):
        wb.probe(trained.folder, "precision", progress=False)
