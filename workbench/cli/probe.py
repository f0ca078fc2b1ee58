"""Run more probes on a saved investigation, and write its reports again.

  workbench probe DIR releases                       Does it still happen on the newest release?
  workbench probe DIR releases --option bisect=true  Which release fixed it, or first had it?

A folder may come from a stranger, so a case outside the catalogue, or a SPEC that names a program or a release, is run
only if you pass it again.
"""

from __future__ import annotations

import argparse

from workbench.cli.arguments import EXIT_STATUS, getting_ready, pairs
from workbench.results.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR")
    add("name", metavar="PROBE,...", help="such as releases, locate or reduce")
    add("--option", action="append", default=[], metavar="KEY=VALUE", help="one of the probe's own; may be repeated")
    add("--case", metavar="CASE", help="the one that was investigated")
    add("--spec", metavar="SPEC", help="the backend that was investigated")
    add("--backend", metavar="NAME", help="which of the investigation's; by default that of the worst finding")
    add("--stage", metavar="NAME", help="by default that of the worst finding")
    add("--budget", type=float, default=600.0, metavar="SECONDS", help="for each probe, without downloads (600)")


def run(args: argparse.Namespace) -> int:
    texts = pairs("--option", args.option)
    names = args.name.split(",")

    with getting_ready() as control:
        from workbench.api.probe import probe
        from workbench.backends.spec import parse_literal
        from workbench.probes.registry import options_of

        for name in names:
            if unknown := sorted(texts.keys() - set(options_of(name))):
                valid = ", ".join(options_of(name)) or "none"
                raise InputError(f"The probe {name} has no option {unknown[0]!r}. It takes: {valid}.")
        options = {name: parse_literal(text) for name, text in texts.items()}
        options |= {"backend": args.backend, "stage": args.stage, "budget": args.budget, "progress": control}
        found = probe(args.folder, names[0], case=args.case, spec=args.spec, **options)
        for name in names[1:]:  # The open investigation carries what one probe learns to the next.
            probe(found, name, **options)

    from workbench.cli.summary import summary
    from workbench.report.text import printable

    for asked in found.hypotheses:
        if asked.probe in names:
            print(printable(f"{asked.question} {asked.answer.capitalize()}. {asked.evidence}"))
    print(summary(found))
    return EXIT_STATUS[found.verdict]
