"""A tidy table, made ready for the Markdown and HTML templates."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from workbench.report.text import clip, number

if TYPE_CHECKING:
    import pandas as pd

MAX_COLUMNS = 30
MAX_CELL = 400
# A multiple of the noise floor rests on a few random trials, so more than two digits would be chance.
_MULTIPLES = ("× rounding", "floor_ratio", "own error ÷ rounding")
Row = Mapping[str, object]


@dataclass(frozen=True)
class Grid:
    title: str
    columns: tuple[str, ...]
    numeric: tuple[bool, ...]  # for each column
    rows: tuple[tuple[str, ...], ...]
    marked: tuple[bool, ...]  # for each row: it shows a fault
    omitted: int  # rows left out


def grid(rows: Iterable[Row], title: str = "", limit: int = 2000, mark: Callable[[Row], object] | None = None) -> Grid:
    """Columns that are empty throughout are dropped. Over `limit`, marked rows are the last to go."""
    rows = list(rows)
    marked = [bool(mark and mark(row)) for row in rows]
    shown = sorted(sorted(range(len(rows)), key=lambda i: not marked[i])[:limit])
    cells = [{name: clip(number(_rounded(name, value)), MAX_CELL) for name, value in rows[i].items()} for i in shown]
    filled = {name for row in cells for name, text in row.items() if text}
    columns = [name for name in dict.fromkeys(name for row in cells for name in row) if name in filled][:MAX_COLUMNS]
    return Grid(
        title,
        tuple(clip(str(name), MAX_CELL) for name in columns),
        tuple(all(type(rows[i].get(name)) not in (str, bool, list, tuple, dict) for i in shown) for name in columns),
        tuple(tuple(row.get(name, "") for name in columns) for row in cells) if columns else (),
        tuple(marked[i] for i in shown),
        len(rows) - len(shown),
    )


def _rounded(column: str, value: object) -> object:
    return float(f"{value:.2g}") if column in _MULTIPLES and isinstance(value, float) else value


def csv_text(table: pd.DataFrame) -> str:
    def cell(value: object) -> object:
        if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
            return f"'{value}"  # a spreadsheet would run it as a formula
        return "" if isinstance(value, float) and math.isnan(value) else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        map(cell, row) for row in [tuple(table.columns), *table.itertuples(index=False, name=None)]
    )
    return text.getvalue()
