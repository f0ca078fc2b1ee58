"""Run a model on a backend, judge it, and write a bug report.

1. Compute a float64 reference, and how far rounding alone moves it: the noise floor.
2. Run the model again and again, with no warm-up, over several fresh processes.
3. If it is off, check each operator on the inputs that it really got, and prove the culprit.
4. Find whose fault it is, a workaround, a small reproducer and its trigger.
5. Write report.html, issue.md, report.json and repro.py.
"""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from workbench.cli.arguments import EXIT_STATUS, add_case_options, pairs

if TYPE_CHECKING:
    from workbench.results.investigation import Investigation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "case",
        nargs="?",
        metavar="CASE",
        help="sd-vae, smolvlm-vision, qwen3.5-vision, linear-8da4w, soft-mask, a Hugging Face id or folder, "
        "FILE.py:FUNC, a .pt2, a .pte or an .onnx; a recording can go without",
    )
    add("--backend", required=True, action="append", metavar="SPEC", help="name[,key=value...]; may be repeated")
    add("--runs", type=int, metavar="N", help="by default 6 to 30, as many as are quick")
    add("--out", metavar="DIR", help="by default a new folder under ./investigations")
    add_case_options(parser)
    add("--probes", metavar="NAME,...", help="those to follow up a fault (by default not releases), or 'none'")
    add("--budget", type=float, default=600.0, metavar="SECONDS", help="for that follow-up, on each backend (600)")


def run(args: argparse.Namespace) -> int:
    from workbench.cli.summary import summary

    settings = pairs("--set", args.set)

    from workbench.api.investigate import investigate
    from workbench.backends.spec import parse_literal
    from workbench.report.text import printable

    found = investigate(
        args.case,
        args.input or None,
        args.backend,
        runs=args.runs,
        out=args.out,
        settings={name: parse_literal(text) for name, text in settings.items()},
        reference=args.reference,
        against=args.against,
        probes=None if args.probes is None else [name for name in args.probes.split(",") if name not in ("", "none")],
        budget=args.budget,
    )
    print(summary(found))
    from workbench.investigation.by_step import TOKENS

    for asked in found.hypotheses:
        if asked.probe == "releases" and asked.answer in ("undecided", "not tested"):
            print(printable(f"\n{asked.question} {asked.answer.capitalize()}. {asked.evidence}"))
        elif asked.question == TOKENS.text:
            place = f"{asked.backend}: " if len(found.verdicts) > 1 else ""
            print(printable(f"\n{place}{asked.question} {asked.evidence}"))
    for line in _offers(found, args.case, args.backend):
        print(line)
    return EXIT_STATUS[found.verdict]


def _offers(found: Investigation, case: str | None, typed_specs: list[str]) -> Iterator[str]:
    """The commands that try each fault on the newest release."""
    from workbench.backends.spec import is_harmless
    from workbench.results.investigation import opened, untried_on_newest

    specs = dict(zip(opened(found).backends, typed_specs, strict=True))  # The saved ones are redacted.
    for number, finding in enumerate(untried_on_newest(found)):
        if not number:
            yield "\nDoes it still happen on the newest release? This downloads it and tries:"
        words = ["workbench", "probe", str(found.folder), "releases"]
        spec = specs[finding.backend]
        if case:
            words += ["--case", case]
        if len(specs) > 1:
            words += ["--backend", finding.backend]
        if not is_harmless(spec):
            words += ["--spec", spec]
        yield f"  {shlex.join(words)}"
