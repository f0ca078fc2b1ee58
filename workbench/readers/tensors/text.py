"""Tensors written as text: one value a line, rows of a table, or a printed array."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from pathlib import Path
from typing import NamedTuple

import torch

from workbench.readers.tensors.described import DescribedTensor, described_tensors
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
from workbench.readers.tensors.stored import MAX_DIMENSIONS, Digits, StoredTensor
from workbench.results.errors import InputError

_INDEX_COLUMNS = ("", "i", "#", "idx", "index", "row", "unnamed: 0")
_WORD = r'[^\s,;"\[\]]+'


class Numbering(NamedTuple):
    """How many of a table's first rows and columns only number the others."""

    rows: int
    columns: int


_PLAIN = Numbering(0, 0)
_HEADER = Numbering(1, 0)
_INDEX = Numbering(0, 1)


def scan_text(path: Path) -> list[StoredTensor]:
    """Text has no header to check, so it is parsed now. A file of one tensor is parsed again when that is wanted."""
    text = read_text(path)
    if described := described_tensors(path, text):
        return [_stored(path, one, keep=len(described) > 1) for one in described]
    values, digits, numbering = _parse(path, text)

    def reading(skip: Numbering) -> StoredTensor:
        def read() -> torch.Tensor:
            return _without(_parse(path, read_text(path))[0], skip)

        return StoredTensor("", tuple(_without(values, skip).shape), None, read, flat=True, digits=digits)

    first, *others = map(reading, numbering)
    return [dataclasses.replace(first, other_readings=tuple(others))]


def _stored(path: Path, described: DescribedTensor, keep: bool) -> StoredTensor:
    def read_again() -> torch.Tensor:
        (same,) = described_tensors(path, read_text(path))
        return _values(path, same.words).view(same.shape)

    values = _values(path, described.words)
    digits = Digits.of([word for _, word in described.words])
    if len(values) != math.prod(described.shape):
        raise InputError(
            f"{path.name} gives the shape {described.shape}, which needs {math.prod(described.shape):,} values, but "
            f"holds {len(values):,}. Check that it was copied whole."
        )
    read = values.view(described.shape).clone if keep else read_again
    return StoredTensor(described.name, described.shape, None, read, flat=True, digits=digits)


def _parse(path: Path, text: str) -> tuple[torch.Tensor, Digits, list[Numbering]]:
    if text.isascii() and not any(mark in text for mark in " \t_") and (column := text.split()):
        with contextlib.suppress(ValueError):  # One plain value a line is the usual form, and the slowest below.
            values = torch.tensor(list(map(float, column)), dtype=torch.float64)
            return values, Digits.of(column), _numberings([(0, [word]) for word in column[:2]])
    lines = [(place, line) for place, line in lines_of(text) if not re.match(r"\s*(#(?![A-Z]+[/!?])|//)", line)]
    printed = any("[" in line and re.match(r"\s*(\w+\()?\[", line) for _, line in lines[:MAX_TITLE_LINES])
    rows, shape = _printed_array(path, lines) if printed else (_table(path, lines), None)
    words = [(place, cell) for place, cells in rows for cell in cells]
    values = _values(path, words)
    digits = Digits.of([word for _, word in words])
    width = len(rows[0][1])
    if printed or len(words) != len(rows) * width or len(rows) == 1:
        return values.view(shape or -1), digits, [_PLAIN]
    return values if width == 1 else values.view(len(rows), width), digits, _numberings(rows)


def _values(path: Path, words: Lines) -> torch.Tensor:
    if not words:
        raise InputError(f"{path.name} holds no numbers. Write one value a line, or rows of values.")
    for place, word in words:
        if word in ("...", "…"):
            raise InputError(f"{path.name}, line {place}: values are left out at '...'. Print or save all of them.")
    mark = decimal_mark(path, words)
    return torch.tensor([number(word, path, place, mark) for place, word in words], dtype=torch.float64)


def _numberings(rows: Rows) -> list[Numbering]:
    """The ways to read a table, likeliest first. pandas numbers rows and columns from 0, and values may run so too."""
    (_, top), *rest = rows
    if rest and [cell.removesuffix(".0") for cell in top] == [str(index) for index in range(len(top))]:
        is_sure = top[1:2] == ["1"] and not any(cell.lstrip("-").isdigit() for _, cells in rest for cell in cells)
        return [_HEADER, _PLAIN] if is_sure else [_PLAIN, _HEADER]
    has_index = len(top) > 1 and all(cells[0] == str(index) for index, (_, cells) in enumerate(rows))
    return [_PLAIN, _INDEX] if has_index else [_PLAIN]


def _without(values: torch.Tensor, skip: Numbering) -> torch.Tensor:
    return values[skip.rows :, skip.columns :] if skip.columns else values[skip.rows :]


def _table(path: Path, lines: Lines) -> Rows:
    rows = split_table(path, lines)
    start = next((index for index, (_, cells) in enumerate(rows) if _is_data(cells, len(rows[-1][1]))), len(rows))
    header = rows[start - 1][1] if start else []
    rows = rows[start:]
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


def _printed_array(path: Path, lines: Lines) -> tuple[Rows, tuple[int, ...] | None]:
    """The values and the shape of an array in brackets, as Python, NumPy, torch, JSON or Java print it."""
    text = "\n".join(line for _, line in lines)
    start, end = text.find("["), text.rfind("]")
    if end < start or text.count("[") != text.count("]"):
        raise InputError(f"{path.name} has unmatched brackets. Check that it was copied whole.")
    first = text.count("\n", 0, start)
    rows = [
        (place, re.findall(_WORD, line))
        for (place, _), line in zip(lines[first:], text[start:end].split("\n"), strict=False)
    ]
    return rows, _nested_shape(text[start : end + 1], sum(len(cells) for _, cells in rows))


def _nested_shape(text: str, count: int) -> tuple[int, ...] | None:
    """None unless all lists at one depth are equally long. Several arrays, one after another, add a dimension."""
    lengths: dict[int, set[int]] = {}
    open_lists = [0]  # how many items each has so far
    for part in re.findall(r"[\[\]]|[^\[\]]+", text):
        if part == "[":
            open_lists[-1] += 1
            open_lists.append(0)
        elif part != "]":
            open_lists[-1] += len(re.findall(_WORD, part))
        elif len(open_lists) > 1:
            lengths.setdefault(len(open_lists), set()).add(open_lists.pop())
    if len(lengths) > MAX_DIMENSIONS or any(len(found) > 1 for found in lengths.values()):
        return None
    shape = (*open_lists[: open_lists[0] > 1], *(min(lengths[depth]) for depth in sorted(lengths)))
    return shape if math.prod(shape) == count else None
