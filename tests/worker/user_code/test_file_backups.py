import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from workbench.worker.user_code.dependency_walk import DependencyWalk
from workbench.worker.user_code.file_backups import KeptFiles


def replaces():
    Path("new").write_text("ours")
    os.replace("new", "dist/model.onnx")


def cleans():
    shutil.rmtree("dist")
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "export",
    [
        lambda: next(Path().glob("*/*")).write_text("ours"),
        replaces,
        cleans,
        lambda: torch.save(torch.ones(1), Path("dist") / "model.onnx"),
        lambda: subprocess.run(f"echo ours >{next(Path().glob('*/*'))}", shell=True, check=True),
    ],
)
def test_a_file_that_an_export_overwrites_is_put_back(tmp_path, tmp_path_factory, monkeypatch, export):
    monkeypatch.chdir(tmp_path)
    (shipped := tmp_path / "dist" / "model.onnx").parent.mkdir()
    kept, reach = KeptFiles(tmp_path_factory.mktemp("scratch")), DependencyWalk()
    reach.describe(export)

    for text in ("shipped", "shipped again"):
        shipped.write_text(text)
        with contextlib.suppress(KeyboardInterrupt), kept.restoring(), kept.watching(reach.named_files()):
            export()
            assert shipped.read_bytes() != text.encode()
        assert shipped.read_text() == text
