"""Small pieces of the sentences that results are told in."""

import difflib
from collections.abc import Iterable


def near(word: str, options: Iterable[str]) -> str:
    """A sentence, with a space before it, that suggests the closest option; or nothing."""
    by_lower_case = {option.lower(): option for option in options}
    matches = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[matches[0]]}?" if matches else ""


def count(number: int, noun: str) -> str:
    """As in "1 run" and "3 processes"."""
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"
