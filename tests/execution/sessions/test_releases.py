import json
from importlib.metadata import version

import pytest
import torch
from packaging.version import Version
from torch import nn

import workbench as wb
from workbench.results.control import Control
from workbench.results.records import Download

HERE = Version(torch.__version__).public


@pytest.fixture
def no_installer(monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_RELEASES", str(tmp_path / "releases"))
    monkeypatch.setattr("workbench.environment.releases.installer.find_uv_bin", lambda: pytest.fail("uv was run"))


def test_the_installed_release_runs_here_with_no_download(investigate, mlp, no_installer):
    found = investigate(*mlp, f"cpu,release={HERE}", runs=1)

    assert found.verdicts == {f"cpu,release={HERE}": "healthy"}


def test_a_saved_release_is_not_downloaded_unasked(investigate, mlp, no_installer):
    folder = investigate(*mlp, f"cpu,release={HERE}", runs=1).folder
    log = folder / "investigation.jsonl"
    log.write_text(log.read_text().replace(f"release={HERE}", "release=99.0.0"))

    with pytest.raises(wb.InputError, match=r"not run unasked.*spec='cpu,release=99\.0\.0'"):
        wb.probe(folder, "locate", case=mlp)


def test_a_sweep_shows_the_download_of_a_release(mlp, tmp_path, monkeypatch):
    def provide(release, start_engine, control):
        control.emit(Download(f"installing {release}"))
        raise wb.UnavailableError("There is no network.")

    monkeypatch.setattr("workbench.execution.sessions.releases.ensure_environment", provide)
    events = []
    with pytest.raises(wb.UnavailableError, match="no network"):
        wb.sweep(
            lambda n: mlp,
            backend="cpu,release=99.0.0",
            params={"n": [1]},
            out=tmp_path,
            progress=Control(events.append),
        )

    assert Download("installing torch 99.0.0") in events


def test_the_tanh_gelu_of_xnnpack_is_wrong_on_executorch_1_4_1_and_fixed_in_1_6_0(investigate, monkeypatch):
    """The one test that downloads a real release. Later runs find it in the user's cache."""
    inputs = (torch.linspace(-4, 4, 256).reshape(8, 32),)

    found = investigate(nn.GELU("tanh"), inputs, "executorch-xnnpack,release=1.4.1", runs=1, probes=())

    [backend] = json.loads((found.folder / "report.json").read_text())["backends"]
    assert (backend["backend"], backend["verdict"]) == ("executorch-xnnpack,release=1.4.1", "faulty")
    assert backend["engine"]["engine"].startswith("ExecuTorch 1.4.1")
    assert backend["engine"]["facts"]["torch"].startswith("2.13.")

    # The installed release stands for the newest, so that one which is published later is not downloaded.
    installed = Version(Version(version("executorch")).public)
    monkeypatch.setattr("workbench.environment.releases.index.newest", lambda *_: installed)
    wb.probe(found, "releases", progress=False)
    fixed = installed >= Version("1.6.0")
    assert found.reason.endswith(f"Fixed in {installed}: upgrade." if fixed else f"in {installed}, the newest.")
