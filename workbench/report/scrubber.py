"""The data behind the HTML report's run scrubber: each call's figures, and small pictures within a budget."""

from __future__ import annotations

import io
from itertools import zip_longest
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
HASH_DIGITS = 16  # enough to match a call with its picture
PIXELS = 160  # along each side of a picture
LEVELS = 63  # of a colour map: more would only make the files larger
FIGURES = {
    "process": "process",
    "call": "call",
    "psnr": "PSNR (dB)",
    "error": "relative error",
    "floor_ratio": "× rounding",
    "min": "min",
    "max": "max",
    "mean": "mean",
    "std": "std",
}


def scrubber_data(inv: Investigation, *, include_data: bool, share: float = 1.0) -> dict[str, Any] | None:
    """A series is the calls that should all give the same tensor. The worst series comes first.

    It keeps to this `share` of its limits on calls and pictures.
    """
    groups: dict[tuple[str, str, int, str], list[Run]] = {}
    for run in ruled_runs(inv):
        groups.setdefault(selection.slot(run), []).append(run)
    if not groups:
        return None
    expected = selection.expectations(inv)
    interest = selection.by_interest(inv)
    chosen = sorted(groups, key=lambda key: min(map(interest, groups[key])))[:MAX_SERIES]
    most = max(int(share * MAX_CALLS), len(chosen))
    longest = most // len(chosen) if sum(len(groups[key]) for key in chosen) > most else most

    series = []
    budget = int(share * PICTURE_BYTES)
    for position, key in enumerate(chosen):
        backend, stage, sample, output = key
        runs = groups[key][:longest]
        own = budget if position == len(chosen) - 1 else budget // 2
        pictures = _pictures(inv, runs, expected.get(key), own) if include_data else None
        budget -= len(str(pictures))
        name = clip(one_line(selection.place(inv, backend, stage, output, sample)), 120)
        series.append(
            {
                "name": name if len(runs) == len(groups[key]) else f"{name} (first {len(runs)} calls)",
                "slot": key,
                "start": runs.index(min(runs, key=selection.badness)),
                "calls": [_call(run) for run in runs],
                "pictures": pictures,
            }
        )
    return {"figures": list(FIGURES.values()), "series": series, "omitted": len(groups) - len(chosen)}


def _call(run: Run) -> list[object]:
    figures = [number(getattr(run, name)) for name in FIGURES]
    return [str(run.run), run.status, run.hash[:HASH_DIGITS], clip(one_line(run.detail), 300), figures]


def _pictures(inv: Investigation, runs: list[Run], expected: Expected | None, budget: int) -> dict[str, object] | None:
    """All outputs share one slice and one scale, so that moving the slider compares like with like."""
    names = _worth_showing(inv, runs)
    first = selection.tensor(inv, names[0]) if names else None
    if first is None or not first.numel():
        return None
    reference = selection.reference(inv, expected, first)
    whole = planes.Pair.of(reference, first)
    image_range = selection.image_range(inv, runs[0].stage)
    image_range = image_range if planes.is_image(first.shape, image_range) else None
    index = planes.choose_slice(whole, image=image_range is not None)

    part = index if first.ndim else ()
    wanted = None if reference is None or whole.reference is None else reference[part]
    pairs = {}
    for name in names:
        output = selection.tensor(inv, name)
        if output is not None and output.shape == first.shape:
            pairs[name] = _small(planes.Pair.of(wanted, output[part]))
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
        shown[name[:HASH_DIGITS]] = both
    caption = f"Slice {planes.index_text(index)} of {list(first.shape)}."
    caption += "" if image_range else f" Values run from {number(low)} (blue) to {number(high)} (yellow)."
    caption += "" if base is None else f" Errors run from 0 (black) to {number(top)} (pale yellow)."
    if any(np.isnan(pair.output).any() for pair in pairs.values()):
        caption += " Pink and cyan mark NaN or infinite values."
    return {"reference": reference_picture, "outputs": shown, "caption": caption} if shown else None


def _worth_showing(inv: Investigation, runs: list[Run]) -> list[str]:
    """Hashes of kept outputs, worst first. The statuses take turns, since a dead run says most beside a good one."""
    by_status: dict[str, list[str]] = {}
    for run in sorted({run.hash: run for run in runs}.values(), key=selection.badness):
        if selection.kept(inv, run.hash):
            by_status.setdefault(run.status, []).append(run.hash)
    return [name for turn in zip_longest(*by_status.values()) for name in turn if name][:MAX_PICTURED]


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
