"""What several subcommands share."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from workbench.results.control import Control
from workbench.results.errors import InputError

EXIT_STATUS = {"healthy": 0, "faulty": 1, "inconclusive": 3}


def add_case_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--set", action="extend", nargs="+", default=[], metavar="KEY=VALUE", help="a setting of the case")
    add("--input", action="extend", nargs="+", default=[], metavar="PATH", help="inputs in place of the case's own")
    add("--reference", metavar="SPEC", help="judge against this backend, and not float64 on the CPU")
    add("--against", metavar="FILE.py:FUNC", help="the plain twin of a model with fused or GPU-only kernels")


@contextmanager
def getting_ready() -> Iterator[Control]:
    """For a command that runs models, around its imports too, which take seconds. The workers' begin at once."""
    from workbench.api.progress import watched
    from workbench.worker.launch import import_torch_ahead

    import_torch_ahead()
    with watched(True) as control:
        yield control


def pairs(flag: str, texts: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not name or not equals:
            raise InputError(f"{flag} {text} has no name or no value. Write {flag} NAME=VALUE.")
        if name in found:
            raise InputError(f"{flag} {name} is given twice. Keep one.")
        found[name] = value
    return found
