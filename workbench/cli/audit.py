"""Show what a .pte file declares, and warn of its hazards. Needs no device."""

from __future__ import annotations

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL.pte")
    parser.add_argument(
        "--release", metavar="VERSION", help="of the runtime that will load it; faults fixed by then are left out"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")


def run(args: argparse.Namespace) -> int:
    from workbench.formats.pte.audit import audit

    found = audit(args.model, release=args.release)
    print(json.dumps(found.to_dict(), indent=2, allow_nan=False) if args.json else found.to_text())
    return 1 if found.hazards else 0
