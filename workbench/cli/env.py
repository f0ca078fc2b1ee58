"""Print this machine's environment as reports give it, with private details redacted."""

from __future__ import annotations

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    from workbench.environment.collect import collect

    environment = collect()
    print(environment.collect_env)
    for title, rows in environment.sections.items():
        print(f"\n{title}:", *(f"{key}: {value}" for key, value in rows.items()), sep="\n")
    return 0
