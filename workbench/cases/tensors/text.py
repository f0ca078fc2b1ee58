"""Tensors written as text: one value a line, rows of a table, or a printed array."""

from __future__ import annotations

import re
from pathlib import Path

import torch

from workbench.cases.tensors.spelling import NUMBER, number, read_lines, split_table
from workbench.cases.tensors.stored import Stored
from workbench.results.errors import InputError

_INDEX_COLUMNS = ("", "i", "#", "idx", "index", "row", "unnamed: 0")


def scan_text(path: Path) -> Stored:
    """Text has no header to check, so it is parsed now, and again when its values are wanted."""
    return Stored("", tuple(_parse(path).shape), None, lambda: _parse(path), flat=True)


def _parse(path: Path) -> torch.Tensor:
    lines = [(place, line) for place, line in read_lines(path) if not line.lstrip().startswith(("#", "//"))]
    for place, line in lines:
        if "..." in line or "…" in line:
            raise InputError(f"{path.name}, line {place}: values are left out at '...'. Print or save all of them.")
    if any(re.match(r"\s*(\w+\()?\[", line) for _, line in lines):
        return _printed_array(path, lines)

    rows, mark = split_table(path, lines)
    header: list[str] = []
    while rows and not _is_data(rows[0][1]):
        header = rows.pop(0)[1]
    if not rows:
        raise InputError(f"{path.name} holds no numbers. Write one value a line, or rows of values.")
    if header and header[0].lower() in _INDEX_COLUMNS and len(header) == len(rows[0][1]) > 1:
        if rows[0][1][1:] == [] or not all(cells[0].isdigit() for _, cells in rows):
            raise InputError(f"{path.name}: the first column does not count the rows. Save the values alone.")
        rows = [(place, cells[1:]) for place, cells in rows]

    width = len(rows[0][1])
    for place, cells in rows:
        # The last row may be short, where values are wrapped at a fixed number a line.
        if len(cells) > width or (len(cells) < width and place != rows[-1][0]):
            raise InputError(
                f"{path.name}, line {place} has {len(cells)} values, but line {rows[0][0]} has {width}. "
                "Write rows of one length, with a point as the decimal mark."
            )
    values = [number(cell, path, place, mark) for place, cells in rows for cell in cells]
    tensor = torch.tensor(values, dtype=torch.float64)
    return tensor.view(len(rows), width) if len(values) == len(rows) * width and 1 not in (width, len(rows)) else tensor


def _is_data(cells: list[str]) -> bool:
    """A header has a word in it and starts with no number. A damaged first row is data, and so gets its error."""
    if cells[0] == "" and cells[1:] == [str(index) for index in range(len(cells) - 1)]:
        return False  # pandas numbers its columns
    return re.fullmatch(NUMBER, cells[0]) is not None or all(re.match(r"[-+−]?[.,]?\d|$", cell) for cell in cells)


def _printed_array(path: Path, lines: list[tuple[int, str]]) -> torch.Tensor:
    """As Python, NumPy, torch, JSON or Java print one."""
    text = "\n".join(line for _, line in lines)
    start, end = text.find("["), text.rfind("]")
    if end < start or text.count("[") != text.count("]"):
        raise InputError(f"{path.name} has unmatched brackets. Check that it was copied whole.")
    first = text.count("\n", 0, start)
    values = [
        number(word.strip('"'), path, place, ".")
        for (place, _), line in zip(lines[first:], text[start:end].split("\n"), strict=False)
        for word in re.findall(r"[^\s,;\[\]]+", line)
    ]
    return torch.tensor(values, dtype=torch.float64)
