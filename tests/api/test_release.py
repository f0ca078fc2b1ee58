import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_wheel_runs_the_main_job_from_an_empty_folder(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("numerics_workbench-*.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    (empty := tmp_path / "empty").mkdir()
    code = (
        "import sys; sys.modules.update(executorch=None, ipywidgets=None, anywidget=None)\n"
        "import workbench; from workbench.cli.main import script\n"
        f"assert workbench.__file__.startswith({str(site)!r})\n"
        "sys.argv[1:] = 'investigate sd-vae --set preset=small size=32 --backend cpu --runs 1'.split()\n"
        "sys.exit(script())"
    )
    result = subprocess.run(
        [sys.executable, "-c", code],
        cwd=empty,
        env={**os.environ, "PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )

    assert result.returncode == 0, result.stderr
    assert [line for line in result.stderr.splitlines() if not line.startswith("[")] == []  # progress, and no noise
    (folder,) = (empty / "investigations").iterdir()
    assert {"report.html", "report.json", "issue.md"} <= {path.name for path in folder.iterdir()}
    for part in ("_bundled/notebooks/start.ipynb", "_bundled/data/astronaut.jpg", "ui/static/panel.js"):
        assert (site / "workbench" / part).is_file()
