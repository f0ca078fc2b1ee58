"""The images of a report: drawn figures, and a sketch in text for places that strip images."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from workbench.plots import Plot, planes, selection
from workbench.plots.canvas import png
from workbench.results.investigation import Investigation
from workbench.results.records import FAILED

SKETCH_ROWS, SKETCH_COLUMNS = 16, 64
_FEW_MARKS = 8
SKETCH_MARGIN = 10  # an element is marked when its error is this many times the ideal engine's worst


@dataclass(frozen=True)
class Drawn:
    name: str
    title: str
    caption: str
    png: bytes


@dataclass(frozen=True)
class Sketch:
    caption: str
    text: str


def draw(plots: Iterable[Plot]) -> list[Drawn]:
    drawn = []
    for plot in plots:
        try:
            drawn.append(Drawn(plot.name, plot.title, plot.caption, png(plot.draw())))
        except Exception as error:  # one figure must not cost the user the report of a long investigation
            warnings.warn(f"The figure {plot.title!r} is left out: {error!r}", RuntimeWarning, stacklevel=2)
    return drawn


def _is_scattered(wrong: np.ndarray) -> bool:
    """Whether the marks are many and look like chance. Bands, tiles and stripes repeat their rows or columns."""
    return wrong.sum() > _FEW_MARKS and all(
        len(np.unique(lines, axis=0)) > len(lines) / 2 for lines in (wrong, wrong.T)
    )


def error_sketch(inv: Investigation) -> Sketch | None:
    """Where the worst output is wrong. None unless some of it is wrong and some right, since only that is a pattern."""
    run = selection.worst_kept(inv, (run for run in selection.matching(inv) if run.status in FAILED))
    expected = selection.expectations(inv).get(selection.slot(run)) if run else None
    if run is None or expected is None or expected.part or not math.isfinite(expected.floor_worst):
        return None
    output = selection.tensor(inv, run.hash)
    if output is None or output.numel() < 2:
        return None
    pair = planes.Pair.of(selection.reference(inv, expected, output), output)
    if pair.error is None:
        return None
    index = planes.choose_slice(pair)
    plane = np.atleast_2d(pair.error[index])
    wrong = planes.shrink(plane, SKETCH_ROWS, SKETCH_COLUMNS, peaks=True) > SKETCH_MARGIN * expected.floor_worst
    if wrong.all() or not wrong.any() or _is_scattered(wrong):
        return None
    rows = -(-plane.shape[0] // SKETCH_ROWS)
    columns = -(-plane.shape[1] // SKETCH_COLUMNS)
    scale = f" A character stands for {rows} × {columns} elements." if rows * columns > 1 else ""
    return Sketch(
        f"Slice {planes.index_text(index)} of the {list(output.shape)} output of run {run.run} "
        f"({selection.place(inv, run.backend, run.stage, run.output, run.sample)}). "
        f"X marks an error over {SKETCH_MARGIN} times the worst that rounding gives.{scale}",
        "\n".join("".join("X" if cell else "." for cell in row) for row in wrong),
    )
