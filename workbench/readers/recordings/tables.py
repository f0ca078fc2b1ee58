"""Reads a table of statistics: a row for each run or each run's stage, or the same turned on its side."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from workbench.readers.recordings.entries import MAIN_STATS, RUN_KEYS, STAGE_KEYS, STAT_NAMES, LogEntry
from workbench.readers.recordings.labels import words
from workbench.readers.tensors.parsing import MAX_TITLE_LINES, NUMBER, Lines, Rows, split_table
from workbench.results.errors import InputError

# A row that starts with one of these words sums up other rows, and is skipped.
_SUMMARIES = ("total", "totals", "sum", "average", "avg", "mean", "overall", "all")
# Rows that differ in one of these columns are not repeats of the same call.
_CONDITIONS = ("backend", "device", "engine", "sample", "input", "image", "seed", "dtype", "model")


def parse_table(path: Path, lines: Lines) -> list[LogEntry]:
    """The statistics in a table. The list is empty if the text is not a table of statistics."""
    if not any(
        STAT_NAMES.get(word) in MAIN_STATS for _, line in lines[:MAX_TITLE_LINES] for word in words(line[:4096])
    ):
        return []
    rows = _transposed_if_needed(split_table(path, lines))
    start = next((index for index, (_, cells) in enumerate(rows[:MAX_TITLE_LINES]) if _is_header(cells)), None)
    if start is None:
        return []
    header = rows[start][1]
    body = [(place, cells) for place, cells in rows[start + 1 :] if cells != header and not _is_remark(cells)]
    if body and not any(re.search(r"[0-9]|(?i:nan|inf)", cell) for cell in body[0][1]):
        body = body[1:]  # The row under the header gives units.
    if body and header[0] and all(len(cells) == len(header) + 1 for _, cells in body):
        if not all(cells[0].isdigit() for _, cells in body):
            raise InputError(f"{path.name}: the rows have one cell more than the header. Name every column.")
        header = ["", *header]  # pandas prints no name over its index
    names = ["".join(words(cell)) for cell in header]
    statistics = [_statistic(cell) for cell in header]
    if twice := [cell for cell, found in zip(header, statistics, strict=True) if found and statistics.count(found) > 1]:
        raise InputError(f"{path.name} has several columns like {twice[0]!r}. Put the stage in each one's name.")
    run = _column(names, [f"{key}{end}" for key in RUN_KEYS for end in ("", "id", "no", "number")])
    stage = _column(names, STAGE_KEYS)

    entries: list[LogEntry] = []
    conditions: dict[str, str] = {}
    for place, cells in body:
        if len(cells) > len(header):
            raise InputError(
                f"{path.name}, line {place} has {len(cells)} cells, but the header has {len(header)}. "
                "Write numbers with a decimal point, and quote text that holds the delimiter."
            )
        cells = cells + [""] * (len(header) - len(cells))
        for name, cell in zip(names, cells, strict=True):
            if name in _CONDITIONS and conditions.setdefault(name, cell).lower() != cell.lower():
                raise InputError(f"{path.name}, line {place}: the {name} changes. Give the runs of one {name}.")
        numbered = None if run is None else re.fullmatch(r"\D*([0-9]{1,9})(?:[.,]0*)?", cells[run])
        row: dict[str, LogEntry] = {}
        for found, cell in zip(statistics, cells, strict=True):
            if found:
                label = f"{'' if stage is None else cells[stage]} {found[0]}".strip()
                entry = row.setdefault(label, LogEntry(place, label, int(numbered[1]) if numbered else None))
                entry.values[found[1]] = cell
        entries += [entry for entry in row.values() if entry.is_complete]
    if stage is None:
        _name_by_text_column(entries, body, statistics, run)
    return entries


def _statistic(cell: str) -> tuple[str, str] | None:
    """The label and the statistic in a column's name: `decoder_std_dev` gives decoder and std."""
    said = words(re.sub(r"\(.*", "", cell[:80])) if not re.search(r"[=:]\s*\S", cell) else []
    for length in (2, 1):
        if name := STAT_NAMES.get("".join(said[-length:])):
            return " ".join(said[:-length]), name
    for length in (2, 1):
        if (name := STAT_NAMES.get("".join(said[:length]))) and all(word.isalpha() for word in said):
            return " ".join(said[length:]), name
    return None


def _is_header(cells: Sequence[str]) -> bool:
    found = {statistic[1] for cell in cells[:1000] if (statistic := _statistic(cell))}
    return len(found & MAIN_STATS) >= 2 and not any(re.search(r"[=:]\s*\S", c) or _is_value(c) for c in cells)


def _is_value(cell: str) -> bool:
    return cell.lower() not in STAT_NAMES and re.fullmatch(NUMBER, cell) is not None


def _is_remark(cells: Sequence[str]) -> bool:
    first = cells[0].lower().rstrip(":")
    return (
        first in _SUMMARIES or (first.startswith("#") and not first[1:].isdigit()) or (len(cells) == 1 and " " in first)
    )


def _transposed_if_needed(rows: Rows) -> Rows:
    """Transpose a table that has a row for each statistic, as pandas' `describe` writes."""
    named = [(place, cells) for place, cells in rows if "".join(words(cells[0])) in STAT_NAMES]
    kinds = [STAT_NAMES["".join(words(cells[0]))] for _, cells in named]
    numeric = all(len(cells) > 2 and re.fullmatch(NUMBER, cells[1]) for _, cells in named)
    if len(MAIN_STATS & set(kinds)) < 2 or len(set(kinds)) < len(kinds) or not numeric:
        return rows
    above = rows[: rows.index(named[0])][:1]
    width = len(named[0][1]) - 1
    titles = [["name", *cells[-width:]] for _, cells in above if len(cells) >= width]
    if titles and all(re.fullmatch(r"(?i)(run)?[ _]?[0-9]+", cell) for cell in titles[0][1:]):
        titles[0][0] = "run"
    return [(named[0][0], list(column)) for column in zip_longest(*titles, *(c for _, c in named), fillvalue="")]


def _column(names: Sequence[str], wanted: Sequence[str]) -> int | None:
    return next((names.index(name) for name in wanted if name in names), None)


def _name_by_text_column(entries: list[LogEntry], body: Rows, statistics: Sequence[object], run: int | None) -> None:
    """Unless each row is a run of its own, a column of repeating words says which stage it is, whatever its heading."""
    if len({(entry.run, entry.label) for entry in entries}) == len(entries):
        return
    for column in (index for index, found in enumerate(statistics) if not found and index != run):
        cells = {place: row[column] if column < len(row) else "" for place, row in body}
        if 1 < len(set(cells.values())) < len(cells) and all(cell[:1].isalpha() for cell in cells.values()):
            for entry in entries:
                entry.label = f"{cells[entry.line]} {entry.label}".strip()
            return
