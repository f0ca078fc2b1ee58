"""List or remove the environments that release= has built."""

from __future__ import annotations

import argparse
import sys

from workbench.results.errors import InputError, UnavailableError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--remove",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME",
        help="an environment as it is listed, the start of its name (executorch-1.4.1, or torch), or 'all'",
    )


def run(args: argparse.Namespace) -> int:
    return _remove(args.remove) if args.remove else _list()


def _list() -> int:
    from tqdm import tqdm

    from workbench.environment.releases import cache

    found = cache.environments()
    if not found:
        print(f"There is no environment in {cache.root()}. A SPEC such as executorch,release=1.4.1 builds one.")
        return 0
    print(f"{'NAME':36}{'TORCH':14}{'SIZE':9}LAST USED")
    for environment in found:
        torch = environment.contents.packages["torch"]
        size = tqdm.format_sizeof(environment.size(), "B")
        print(f"{environment.folder.name:35} {torch:13} {size:8} {environment.last_used:%Y-%m-%d}")
    print(f"\nThey are in {cache.root()}. Remove one with: workbench releases --remove NAME")
    return 0


def _remove(names: list[str]) -> int:
    from workbench.environment.releases import cache

    found, chosen = cache.environments(), []
    for name in names:
        matching = [one for one in found if name == "all" or f"{one.folder.name}-".startswith(f"{name}-")]
        if not matching and name != "all":
            known = ", ".join(one.folder.name for one in found) or "none"
            raise InputError(f"There is no environment {name!r}, so nothing was removed. Those that exist: {known}.")
        chosen += matching
    status = 0
    for environment in dict.fromkeys(chosen):
        try:
            environment.remove()
            print(f"Removed {environment.folder.name}.")
        except UnavailableError as error:
            print(f"workbench: {error}", file=sys.stderr)
            status = error.exit_status
        except OSError as error:
            raise UnavailableError(f"Cannot remove {environment.folder}: {error.strerror}.") from None
    cache.remove_unfinished()
    print("uv keeps the wheels in its own cache. To free that space too: python -m uv cache clean")
    return status
