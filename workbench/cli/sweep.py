"""Vary a case's settings or a backend's options, and state the rule for where it fails."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence

from workbench.cli.arguments import EXIT_STATUS, add_case_options, pairs
from workbench.results.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("case", metavar="CASE", help="a catalogue name, a Hugging Face id or folder, FILE.py:FUNC or a .pt2")
    add("--backend", required=True, action="append", metavar="SPEC", help="name[,key=value...]")
    add(
        "--param",
        required=True,
        action="append",
        metavar="NAME=VALUES",
        help="what to vary: M=1..512, K=32..512:32 (with a step) or dtype=float16,float32; may be repeated",
    )
    add_case_options(parser)
    add("--runs", type=int, metavar="N", help="runs at each point; raise it for a fault that comes and goes")
    add("--max-points", type=int, metavar="N", help="stop the search after this many points")
    add("--exhaustive", action="store_true", help="try every point")
    add("--include", metavar="DIR", help="also try the points of this earlier sweep, to compare the two")
    add("--scheduler", metavar="ADDRESS", help="run the points on this Dask cluster")
    add("--seed", type=int, default=0, help="for the choice of points")
    add("--out", metavar="DIR", help="where to save it; an unfinished sweep there is resumed")


def run(args: argparse.Namespace) -> int:
    if len(args.backend) > 1:
        raise InputError("A sweep takes one --backend. Sweep each into its own folder, then run workbench compare.")
    params = {name: parse_values(text) for name, text in pairs("--param", args.param).items()}
    settings = pairs("--set", args.set)

    from workbench.api.sweep import sweep
    from workbench.backends.spec import literal
    from workbench.report.sweep_text_map import text_map
    from workbench.report.text import printable
    from workbench.results.sweep import random_weights_warning

    result = sweep(
        args.case,
        backend=args.backend[0],
        params=params,
        settings={name: literal(text) for name, text in settings.items()},
        inputs=args.input,
        reference=args.reference,
        runs=args.runs,
        max_points=args.max_points,
        exhaustive=args.exhaustive,
        include=args.include,
        executor=args.scheduler,
        seed=args.seed,
        out=args.out,
    )
    if warning := random_weights_warning(result):
        print(printable(f"WARNING: {warning}\n"))
    trigger = f"\nTrigger: {result.trigger}" if result.trigger else ""
    print(printable(f"{text_map(result)}\n\n{result.verdict.upper()}: {result.reason}{trigger}"))
    print(f"Report: {result.folder / 'report.html'}")
    return EXIT_STATUS[result.verdict]


def parse_values(text: str) -> Sequence[object]:
    """Items with commas between them. An item is LOW..HIGH[:STEP], a Python literal, or else a string."""
    items = [_item(part.strip()) for part in _split(text)]
    if len(items) == 1:
        return items[0]
    if sum(map(len, items)) > 1 << 20:
        raise InputError(f"--param {text} has over a million values. Give the ranges a step, as in 32..4096:32.")
    return [value for item in items for value in item]


def _item(text: str) -> Sequence[object]:
    if not text:
        raise InputError("--param has an empty value. Write it as M=1..512 or dtype=float16,float32.")
    if not re.match(r"-?[\d.]*\d\.\.|\.\.\d", text):
        from workbench.backends.spec import literal

        return [literal(text)]
    match = re.fullmatch(r"(-?\d{1,15})\.\.(-?\d{1,15})(?::(\d{1,15}))?", text)
    if match is None or int(match[1]) > int(match[2]) or int(match[3] or 1) == 0:
        raise InputError(
            f"{text} is not a range. Write LOW..HIGH or LOW..HIGH:STEP in whole numbers, as in 32..512:32."
        )
    return range(int(match[1]), int(match[2]) + 1, int(match[3] or 1))


def _split(text: str) -> list[str]:
    """Split at commas outside brackets and quotes, so that size=(8,8),(16,16) has two values."""
    parts, depth = [""], 0
    for token in re.findall(r"""'[^']*'|"[^"]*"|.""", text, re.DOTALL):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return parts
