"""List the backends that are usable here, and what the others need."""

from __future__ import annotations

import argparse
import textwrap

from workbench.worker.launch import import_torch_ahead


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--install-software-vulkan",
        action="store_true",
        help="first download Mesa's driver, which needs no GPU (300 MB)",
    )
    parser.add_argument(
        "--install",
        metavar="SPEC",
        help="only build the environment of a backend that needs its own: litert (3 GB), or one with release=",
    )


def run(args: argparse.Namespace) -> int:
    import_torch_ahead()

    from workbench.api.progress import watched
    from workbench.environment import software_vulkan
    from workbench.execution.sessions.survey import install, survey

    if args.install_software_vulkan:
        print(f"{software_vulkan.install()}.")
    if args.install:
        with watched(True) as control:
            print(install(args.install, control))
        return 0
    for backend in survey():
        lead = f"{backend.name:20}{'usable' if backend.usable else 'no':8}"
        print(
            textwrap.fill(
                backend.detail,
                120,
                initial_indent=lead,
                subsequent_indent=" " * 28,
                break_long_words=False,
                break_on_hyphens=False,
            ),
            flush=True,
        )
    print("\nA vendor's device is named with its plugin, as in flagos:0,plugin=torch_fl.")
    return 0
