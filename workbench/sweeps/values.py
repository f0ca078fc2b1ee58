"""The values of a parameter, as typed on the command line or in the panel."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from workbench.backends.spec import parse_literal
from workbench.results.errors import InputError

_NAMED = re.compile(r"(?:^|[\s;])([A-Za-z_][\w.]*)\s*=")


def parse_values(text: str) -> Sequence[object]:
    """Items with commas between them. An item is LOW..HIGH[:STEP], a Python literal, or else a string."""
    parts = [part.strip() for part in _split(text)]
    _check_one_parameter(parts)
    items = [_item(part) for part in parts]
    if len(items) == 1:
        return items[0]
    if sum(map(len, items)) > 1 << 20:
        raise InputError(f"{text} has over a million values. Give the ranges a step, as in 32..4096:32.")
    return [value for item in items for value in item]


def _check_one_parameter(parts: Sequence[str]) -> None:
    """In H=2..4, W=2..4 the second name must not become a value. Where the first value has a name too, all may."""
    if _NAMED.search(parts[0]) and not re.search(r"[\s;]", parts[0].partition("=")[0]):
        return
    for part in parts:
        if part[:1] not in "'\"([{" and (named := _NAMED.search(part)) and not os.path.exists(part):
            raise InputError(
                f"{part} looks like a second parameter, {named[1]}. Give each its own --param, or its own line; or put "
                "the value in quotes."
            )


def _item(text: str) -> Sequence[object]:
    if not text:
        raise InputError("A parameter to vary has an empty value. Write it as M=1..512 or dtype=float16,float32.")
    if not re.match(r"-?[\d.]*\d\.\.|\.\.\d", text):
        return [parse_literal(text)]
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
