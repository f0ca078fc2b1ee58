"""What several subcommands share."""

from __future__ import annotations

from workbench.results.errors import InputError

EXIT_STATUS = {"healthy": 0, "faulty": 1, "inconclusive": 3}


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
