"""Print this machine's environment as reports give it, with private details redacted."""

from __future__ import annotations

import argparse
import os


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    from unittest import mock

    # The engines' modules import torch, which would load every vendor's plugin, and a broken one would stop us.
    with mock.patch.dict(os.environ, TORCH_DEVICE_BACKEND_AUTOLOAD="0"):
        from workbench.backends.registry import backend_names, default_info
    from workbench.environment.collect import collect

    environment = collect([default_info(name) for name in backend_names()])
    print(environment.collect_env)
    for title, rows in environment.sections.items():
        print(f"\n{title}:", *(f"{key}: {value}" for key, value in rows.items()), sep="\n")
    return 0
