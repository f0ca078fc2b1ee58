"""Open JupyterLab on the starter notebook."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from workbench.results.bundled import bundled
from workbench.results.errors import InputError, UnavailableError

STARTER = "start.ipynb"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--folder",
        default="workbench-notebooks",
        metavar="DIR",
        help="where the notebooks are copied; those already there are kept",
    )
    parser.add_argument("--port", type=int)
    parser.add_argument("--no-browser", action="store_true")


def run(args: argparse.Namespace) -> int:
    if missing := [name for name in ("jupyterlab", "ipywidgets", "anywidget") if not find_spec(name)]:
        raise UnavailableError(f"The notebook needs more packages. Install them: pip install {' '.join(missing)}")
    folder = Path(args.folder).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in bundled("notebooks").iterdir():
            if file.is_file() and not (folder / file.name).exists():
                shutil.copyfile(file, folder / file.name)
    except OSError as error:
        raise InputError(f"Cannot copy the notebooks to {folder}: {error.strerror}. Pass another --folder.") from None

    command = [
        sys.executable,
        "-m",
        "jupyterlab",
        f"--ServerApp.root_dir={folder}",
        f"--LabApp.default_url=/lab/tree/{STARTER}",
    ]
    command += [f"--port={args.port}"] * bool(args.port) + ["--no-browser"] * args.no_browser
    command += ["--allow-root"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    os.execv(sys.executable, command)
