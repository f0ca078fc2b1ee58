"""Numbers as text, and anyone's text as Markdown that stays text."""

from __future__ import annotations

import math
import re

from markupsafe import Markup

# Control characters, the marks that reverse the direction of text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# An underscore between two letters or digits is never emphasis, and operators' names are full of those.
# A bare URL must not become a link, which would swallow the backslash of the escape after it.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_BLOCK_START = re.compile(r"^(?:(?=[-+=:](?:[-=:\s]|$))|\d+(?=[.)](?:\s|$)))")
# GitHub finds @mentions and #123 after it has undone backslash escapes. A zero-width space stops it.
_NOTIFIES = re.compile(r"@(?=\w)|#(?=\d)")
# As in "behaves as if `bias` were not given". Any other backtick may be a user's, and stays as it is.
NAMED_ARGUMENT = re.compile(r"(?:(?<=as if)|(?<=in place of)) `(\w+)`")


class Markdown(str):
    """Text that is Markdown already. Templates escape every other value."""


def printable(value: object) -> str:
    return _UNPRINTABLE.sub("\ufffd", str(value).replace("\r\n", "\n"))


def one_line(value: object) -> str:
    return " ".join(printable(value).split())


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def escape(value: object) -> Markdown:
    """One line that reads the same in a paragraph, a list item, a heading or a table cell."""
    if isinstance(value, Markdown | Markup):  # the second is what a template's `safe` filter gives
        return Markdown(value)
    text = _MARKUP.sub(r"\\\g<0>", one_line(value))
    return Markdown(_NOTIFIES.sub(r"\g<0>&#8203;", _BLOCK_START.sub(r"\g<0>\\", text)))


def prose(value: object) -> Markdown:
    """Like `escape`, but the argument that a diagnosis names stays code."""
    parts = NAMED_ARGUMENT.split(one_line(value))
    return Markdown("".join(_piece(position, part) for position, part in enumerate(parts)))


def _piece(position: int, part: str) -> str:
    if position % 2:
        return f" {code(part)}"
    return f" {escape(part)}" if part.startswith(" ") else escape(part)


def paragraphs(value: object) -> Markdown:
    """Like `escape`, but keeps line breaks and blank lines."""
    return Markdown("\n".join(map(escape, printable(value).strip().splitlines())))


def code(value: object) -> Markdown:
    """Inline code. Not for table cells, where a pipe ends the cell even inside code."""
    text = one_line(value)
    ticks = "`" * (_longest_backticks(text) + 1)
    space = " " if "`" in text else ""
    return Markdown(f"{ticks}{space}{text}{space}{ticks}" if text else "")


def fenced(value: object, language: str = "") -> Markdown:
    """A code block that its content cannot close. It must start at the left margin."""
    text = printable(value).strip("\n")
    fence = "`" * max(3, _longest_backticks(text) + 1)
    return Markdown(f"{fence}{language if re.fullmatch('[a-z+]{1,20}', language) else ''}\n{text}\n{fence}")


def number(value: object) -> str:
    """A table cell: three significant digits, and nothing for what was not measured."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        if math.isnan(value):
            return ""
        if math.isinf(value):
            return "∞" if value > 0 else "-∞"
        return f"{value:.0f}" if 999 < abs(value) < 1e6 else re.sub(r"e\+?(-?)0*", r"e\1", f"{value + 0.0:.3g}")
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(number, value))}]"
    return "" if value is None else str(value)


def _longest_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
