"""Tensors written as text: one value a line, rows of a table, or a printed array."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

import torch

from workbench.readers.tensors.parsing import (
    MAX_TITLE_LINES,
    NUMBER,
    Lines,
    Rows,
    decimal_mark,
    lines_of,
    number,
    read_text,
    split_table,
)
from workbench.readers.tensors.stored import Digits, StoredTensor
from workbench.results.errors import InputError

_INDEX_COLUMNS = ("", "i", "#", "idx", "index", "row", "unnamed: 0")


def scan_text(path: Path) -> StoredTensor:
    """Text has no header to check, so it is parsed now, and again when its values are wanted."""
    values, digits = _parse(path)
    return StoredTensor("", tuple(values.shape), None, lambda: _parse(path)[0], flat=True, digits=digits)


def _parse(path: Path) -> tuple[torch.Tensor, Digits]:
    text = read_text(path)
    if text.isascii() and not any(mark in text for mark in " \t_") and (column := text.split()):
        with contextlib.suppress(ValueError):  # One plain value a line is the usual form, and the slowest below.
            return torch.tensor(list(map(float, column)), dtype=torch.float64), Digits.of(column)
    lines = [(place, line) for place, line in lines_of(text) if not re.match(r"\s*(#(?![A-Z]+[/!?])|//)", line)]
    printed = any("[" in line and re.match(r"\s*(\w+\()?\[", line) for _, line in lines[:MAX_TITLE_LINES])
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
    start = next((index for index, (_, cells) in enumerate(rows) if _is_data(cells, len(rows[-1][1]))), len(rows))
    header, rows = rows[start - 1][1] if start else [], rows[start:]
    if not rows:
        return []
    width = len(rows[0][1])
    for place, cells in rows:
        # The last row may be short, where values are wrapped at a fixed number a line.
        if len(cells) > width or (len(cells) < width and place != rows[-1][0]):
            raise InputError(
                f"{path.name}, line {place} has {len(cells)} values, but line {rows[0][0]} has {width}. "
                "Write rows of one length, with a point as the decimal mark and nan for a missing value."
            )
    names = [cell.lower() for cell in header] if len(header) == width else []
    index = next((names.index(name) for name in _INDEX_COLUMNS if name in names), None)
    if index is None:
        return rows
    first = int(rows[0][1][index : index + 1] in (["1"], ["1.0"]))
    for count, (place, cells) in enumerate(rows, first):
        if len(cells) < width or cells[index].removesuffix(".0") != str(count):
            raise InputError(f"{path.name}, line {place} is not row {count} of the values. Save all rows, in order.")
    return [(place, cells[:index] + cells[index + 1 :]) for place, cells in rows]


def _is_data(cells: list[str], width: int) -> bool:
    """Titles and headers come before the data. A damaged first row counts as data, so that it is reported."""
    if cells[0] == "" and cells[1:] == [str(index) for index in range(len(cells) - 1)]:
        return False  # pandas numbers its columns
    numeric = [bool(re.fullmatch(NUMBER, cell) or re.match(r"[-+−(]?[.,]?\d", cell)) for cell in cells]
    return numeric[0] or (len(cells) == width > 2 and 2 * sum(numeric) > width) or (cells[0] == "" and any(numeric))


def _printed_array(path: Path, lines: Lines) -> Rows:
    """The values of an array in brackets, as Python, NumPy, torch, JSON or Java print it."""
    text = "\n".join(line for _, line in lines)
    start, end = text.find("["), text.rfind("]")
    if end < start or text.count("[") != text.count("]"):
        raise InputError(f"{path.name} has unmatched brackets. Check that it was copied whole.")
    first = text.count("\n", 0, start)
    return [
        (place, re.findall(r'[^\s,;"\[\]]+', line))
        for (place, _), line in zip(lines[first:], text[start:end].split("\n"), strict=False)
    ]
