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
import textwrap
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
    settings = pairs("--set", args.set)

    from workbench.api.investigate import investigate
    from workbench.backends.spec import literal
    from workbench.report.text import printable

    found = investigate(
        args.case,
        args.input or None,
        args.backend,
        runs=args.runs,
        out=args.out,
        settings={name: literal(text) for name, text in settings.items()},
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
            place = f"{asked.backend}: " * (len(found.verdicts) > 1)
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
        words, spec = ["workbench", "probe", str(found.folder), "releases"], specs[finding.backend]
        words += ["--case", case] if case else []
        words += ["--backend", finding.backend] if len(specs) > 1 else []
        words += [] if is_harmless(spec) else ["--spec", spec]
        yield f"  {shlex.join(words)}"


def summary(found: Investigation) -> str:
    from workbench.report.summary import distinct_culprits
    from workbench.report.text import printable
    from workbench.results import records
    from workbench.results.investigation import conclusions, effects, opened, scripts, select

    case = opened(found)
    lines = [f"WARNING: {case.random_weights}"] * bool(case.random_weights) + [f"Note: {note}" for note in case.notes]
    for conclusion in conclusions(found):
        name = conclusion.backend
        lines += ["", f"{conclusion.verdict.upper()} on {name}"]
        details = [
            f"{engine.engine} on {engine.device}{' (simulated)' * engine.simulated}. {engine.placement}"
            for engine in select(found, records.Engine, backend=name)
        ]
        details += [
            f"The reference is {engine.facts[records.REFERENCE]}."
            for engine in select(found, records.Engine, backend=name)
            if records.REFERENCE in engine.facts
        ]
        own = [finding for finding in found.findings if finding.backend == name]
        details += [conclusion.reason, *(f"{f.kind}: {f.summary}" for f in own if f.summary not in conclusion.reason)]
        details += [f"Does it matter? {text}" for text in effects(found, name)]
        culprits = [each.culprit for each in distinct_culprits(own)]
        for culprit in culprits[:4]:
            place = f" in module {culprit.module}" if culprit.module else ""
            details.append(f"{'Culprit' if culprit.proven else 'Suspect'}: {culprit.pattern or culprit.op}{place}")
        details += [f"The report lists {len(culprits) - 4} more."] * (len(culprits) > 4)
        asked = select(found, records.Hypothesis, backend=name)
        origins = [
            f"Whose fault{origin.culprit and f' ({origin.culprit})'}: {origin.statement}"
            for origin in select(found, records.Origin, backend=name)
        ]
        exports = [each.evidence for each in asked if each.probe == "export" and each.answer != "not tested"]
        details += [evidence for evidence in exports if not any(evidence in origin for origin in origins)] + origins
        details += [
            f"Trigger{t.culprit and ' of ' + t.culprit}: {t.summary}"
            for t in select(found, records.Trigger, backend=name)
        ]
        for loss in select(found, records.Quantization, backend=name):
            details.append(f"Quantization{f' in {loss.stage}' * (len(case.stages) > 1)}: {loss.summary}")
            details += [f"Warning: {warning}" for warning in loss.warnings]
        details += [each.evidence for each in asked if each.probe == "quantization" and each.answer != "not tested"]
        details += [f"Workaround: {w.title}" for w in select(found, records.Workaround, backend=name)]
        lines += [
            textwrap.fill(text, 110, initial_indent="  ", subsequent_indent="    ") for text in dict.fromkeys(details)
        ]
    files = [found.folder / name for name in ("report.html", "issue.md", "report.json", *scripts(found))]
    return printable("\n".join([*lines, "", *(str(file) for file in files if file.exists())]))
