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
_PACKAGES = {name: name for name in ("jupyterlab", "ipywidgets", "anywidget")} | {"markdown_it": "markdown-it-py"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--folder",
        default="workbench-notebooks",
        metavar="DIR",
        help="where the notebooks are copied; those already there are kept",
    )
    parser.add_argument("--port", type=int, help="by default, the first free one from 8888")
    parser.add_argument("--no-browser", action="store_true", help="print the address, and open no browser")


def run(args: argparse.Namespace) -> int:
    if args.port is not None and not 0 < args.port < 65536:
        raise InputError(f"--port {args.port} is not a port. Pass a number from 1 to 65535, or leave it out.")
    if missing := [package for module, package in _PACKAGES.items() if not find_spec(module)]:
        raise UnavailableError(f"The notebook needs more packages. Install them: pip install {' '.join(missing)}")
    folder = Path(args.folder).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in bundled("notebooks").iterdir():
            if file.is_file() and not os.path.lexists(folder / file.name):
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
    if args.port:
        command.append(f"--port={args.port}")
    if args.no_browser:
        command.append("--no-browser")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--allow-root")
    os.execv(sys.executable, command)
