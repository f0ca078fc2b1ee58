"""Vary a case's settings or a backend's options, and state the rule for where it fails."""

from __future__ import annotations

import argparse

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
    params = pairs("--param", args.param)
    settings = pairs("--set", args.set)

    from workbench.api.sweep import sweep
    from workbench.backends.spec import parse_literal
    from workbench.report.sweeps.text_map import text_map
    from workbench.report.text import printable
    from workbench.results.sweep import random_weights_warning
    from workbench.sweeps.values import parse_values

    result = sweep(
        args.case,
        backend=args.backend[0],
        params={name: parse_values(text) for name, text in params.items()},
        settings={name: parse_literal(text) for name, text in settings.items()},
        inputs=args.input,
        reference=args.reference,
        against=args.against,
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
