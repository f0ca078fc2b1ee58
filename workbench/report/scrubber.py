"""The data behind the HTML report's run scrubber: each call's figures, and small pictures within a budget."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from matplotlib.colors import Colormap
from PIL import Image

from workbench.plots import planes, selection
from workbench.report.render import data_url
from workbench.report.text import clip, number, one_line
from workbench.results.investigation import Investigation, ruled_runs
from workbench.results.records import Expected, Run

MAX_SERIES = 24
MAX_CALLS = 6000  # over all series
MAX_PICTURED = 60  # different outputs of one series
PICTURE_BYTES = 1_600_000  # over all series
PIXELS = 160
LEVELS = 63  # of a colour map: more would only make the files larger
FIGURES = {
    "process": "process",
    "call": "call",
    "psnr": "PSNR (dB)",
    "error": "relative error",
    "floor_ratio": "× floor",
    "min": "min",
    "max": "max",
    "mean": "mean",
    "std": "std",
}


def scrubber_data(inv: Investigation, *, include_data: bool) -> dict[str, Any] | None:
    """A series is the calls that should all give the same tensor. The worst series comes first."""
    groups: dict[tuple[str, str, int, str], list[Run]] = {}
    for run in ruled_runs(inv):
        groups.setdefault(selection.slot(run), []).append(run)
    if not groups:
        return None
    expected = selection.expectations(inv)
    chosen = sorted(groups, key=lambda key: min(map(selection.badness, groups[key])))[:MAX_SERIES]

    series, budget = [], PICTURE_BYTES
    for position, key in enumerate(chosen):
        backend, stage, sample, output = key
        runs = groups[key][: MAX_CALLS // len(chosen)] if sum(map(len, groups.values())) > MAX_CALLS else groups[key]
        share = budget if position == len(chosen) - 1 else budget // 2
        pictures = _pictures(inv, runs, expected.get(key), share) if include_data else None
        budget -= len(str(pictures))
        name = clip(one_line(selection.place(inv, backend, stage, output, sample)), 120)
        series.append(
            {
                "name": name if len(runs) == len(groups[key]) else f"{name} (first {len(runs)} calls)",
                "start": runs.index(min(runs, key=selection.badness)),
                "calls": [_call(run) for run in runs],
                "pictures": pictures,
            }
        )
    return {"figures": list(FIGURES.values()), "series": series, "omitted": len(groups) - len(chosen)}


def _call(run: Run) -> list[Any]:
    figures = [number(getattr(run, name)) for name in FIGURES]
    return [str(run.run), run.status, run.hash[:16], clip(one_line(run.detail), 300), figures]


def _pictures(inv: Investigation, runs: list[Run], expected: Expected | None, budget: int) -> dict[str, Any] | None:
    """All outputs are cut at the same slice and share their scales, so that moving the slider compares like with like."""
    # Each status gets a turn before any gets a second: a dead run says most beside a good one.
    turns: dict[str, list[str]] = {}
    for run in sorted({run.hash: run for run in runs}.values(), key=selection.badness):
        if selection.kept(inv, run.hash):
            turns.setdefault(run.status, []).append(run.hash)
    names = [name for _, name in sorted(((i, n) for t in turns.values() for i, n in enumerate(t)), key=lambda p: p[0])]
    first = selection.tensor(inv, names[0]) if names else None
    if first is None or not first.numel():
        return None
    reference = selection.tensor(inv, expected.tensor) if expected else None
    whole = planes.Pair.of(reference, first)
    image_range = selection.image_range(inv, runs[0].stage)
    image_range = image_range if planes.is_image(first.shape, image_range) else None
    index = planes.choose_slice(whole, image=image_range is not None)

    pairs = {}
    for name in names[:MAX_PICTURED]:
        output = selection.tensor(inv, name)
        if output is not None and output.shape == first.shape:
            part = index if output.ndim else ()
            pairs[name] = _small(planes.Pair.of(None if whole.reference is None else reference[part], output[part]))  # type: ignore[index]
    base = pairs[names[0]].reference
    low, high = planes.finite_range(base if base is not None else np.stack([pair.output for pair in pairs.values()]))
    top = (
        max((planes.largest_finite(pair.error) for pair in pairs.values() if pair.error is not None), default=0) or 1.0
    )

    def values(plane: np.ndarray) -> str:
        if image_range:
            return _encode(Image.fromarray(planes.rgb(plane, image_range)))
        return _mapped(plane, low, high, planes.VALUE_COLOURS)

    shown: dict[str, list[str | None]] = {}
    reference_picture = None if base is None else values(base)
    budget -= len(reference_picture or "")
    for name, pair in pairs.items():
        error = None if pair.error is None else _mapped(pair.error, 0, top, planes.ERROR_COLOURS)
        both = [values(pair.output), error]
        budget -= len(str(both))
        if budget < 0:
            break
        shown[name[:16]] = both
    caption = f"Slice {planes.index_text(index)} of {list(first.shape)}."
    caption += "" if image_range else f" Values run from {number(low)} (blue) to {number(high)} (yellow)."
    caption += "" if base is None else f" Errors run from 0 (black) to {number(top)} (pale yellow)."
    if any(np.isnan(pair.output).any() for pair in pairs.values()):
        caption += " Pink and cyan mark NaN or infinite values."
    return {"reference": reference_picture, "outputs": shown, "caption": caption} if shown else None


def _small(pair: planes.Pair) -> planes.Pair:
    def shrink(plane: np.ndarray, peaks: bool = False) -> np.ndarray:
        return planes.shrink(np.atleast_2d(plane), PIXELS, PIXELS, peaks=peaks)

    if pair.reference is None or pair.error is None:
        return planes.Pair(shrink(pair.output), None, None)
    error = pair.error.max(axis=0) if pair.error.ndim == 3 else pair.error
    return planes.Pair(shrink(pair.output), shrink(pair.reference), shrink(error, peaks=True))


def _mapped(plane: np.ndarray, low: float, high: float, colours: Colormap) -> str:
    levels = ((plane.clip(low, high) - low) / (high - low) * (LEVELS - 1)).round()
    image = Image.fromarray(np.where(np.isfinite(plane), levels, LEVELS).astype(np.uint8))
    image.putpalette(colours(np.append(np.linspace(0, 1, LEVELS), np.nan), bytes=True)[:, :3].tobytes())
    return _encode(image)


def _encode(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "png")
    return data_url(buffer.getvalue())
