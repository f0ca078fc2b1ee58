"""Tensors written as text: one value a line, rows of a table, or a printed array."""

from __future__ import annotations

import re
from pathlib import Path

import torch

from workbench.cases.tensors.spelling import NUMBER, Lines, Rows, decimal_mark, number, read_lines, split_table
from workbench.cases.tensors.stored import Digits, Stored
from workbench.results.errors import InputError

_INDEX_COLUMNS = ("", "i", "#", "idx", "index", "row", "unnamed: 0")


def scan_text(path: Path) -> Stored:
    """Text has no header to check, so it is parsed now, and again when its values are wanted."""
    values, digits = _parse(path)
    return Stored("", tuple(values.shape), None, lambda: _parse(path)[0], flat=True, digits=digits)


def _parse(path: Path) -> tuple[torch.Tensor, Digits]:
    lines = [(place, line) for place, line in read_lines(path) if not re.match(r"\s*(#(?![A-Z]+[/!?])|//)", line)]
    printed = any("[" in line and re.match(r"\s*(\w+\()?\[", line) for _, line in lines[:50])
    rows = _printed_array(path, lines) if printed else _table(path, lines)
    words = [(place, cell) for place, cells in rows for cell in cells]
    if not words:
        raise InputError(f"{path.name} holds no numbers. Write one value a line, or rows of values.")
    for place, word in words:
        if word in ("...", "…"):
            raise InputError(f"{path.name}, line {place}: values are left out at '...'. Print or save all of them.")
    mark = decimal_mark(path, words)
    values = torch.tensor([number(word, path, place, mark) for place, word in words], dtype=torch.float64)
    width = len(rows[0][1])
    if not printed and len(words) == len(rows) * width and 1 not in (width, len(rows)):
        values = values.view(len(rows), width)
    return values, Digits.of([word for _, word in words])


def _table(path: Path, lines: Lines) -> Rows:
    rows = split_table(path, lines)
    start = next((index for index, (_, cells) in enumerate(rows) if _is_data(cells)), len(rows))
    header, rows = rows[start - 1][1] if start else [], rows[start:]
    if not rows:
        return []
    if header and header[0].lower() in _INDEX_COLUMNS and len(header) == len(rows[0][1]) > 1:
        first = int(rows[0][1][0] == "1")
        if [cells[0] for _, cells in rows] != [str(first + index) for index in range(len(rows))]:
            raise InputError(f"{path.name}: the first column does not count the rows. Save the values alone.")
        rows = [(place, cells[1:]) for place, cells in rows]

    width = len(rows[0][1])
    for place, cells in rows:
        # The last row may be short, where values are wrapped at a fixed number a line.
        if len(cells) > width or (len(cells) < width and place != rows[-1][0]):
            raise InputError(
                f"{path.name}, line {place} has {len(cells)} values, but line {rows[0][0]} has {width}. "
                "Write rows of one length, with a point as the decimal mark and nan for a missing value."
            )
    return rows


def _is_data(cells: list[str]) -> bool:
    """A header has a word in it and starts with no number. A damaged first row is data, and so gets its error."""
    if cells[0] == "" and cells[1:] == [str(index) for index in range(len(cells) - 1)]:
        return False  # pandas numbers its columns
    return re.fullmatch(NUMBER, cells[0]) is not None or all(re.match(r"[-+−]?[.,]?\d|$", cell) for cell in cells)


def _printed_array(path: Path, lines: Lines) -> Rows:
    """As Python, NumPy, torch, JSON or Java print one."""
    text = "\n".join(line for _, line in lines)
    start, end = text.find("["), text.rfind("]")
    if end < start or text.count("[") != text.count("]"):
        raise InputError(f"{path.name} has unmatched brackets. Check that it was copied whole.")
    first = text.count("\n", 0, start)
    return [
        (place, re.findall(r'[^\s,;"\[\]]+', line))
        for (place, _), line in zip(lines[first:], text[start:end].split("\n"), strict=False)
    ]
