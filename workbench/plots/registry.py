"""Which figures have something to say about an investigation."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from matplotlib.figure import Figure

from workbench.plots import depth, runs, selection, tensors
from workbench.results.investigation import Investigation


@dataclass(frozen=True)
class Plot:
    name: str  # fit for a file name
    title: str
    caption: str
    draw: Callable[[], Figure]
    shows_data: bool = False  # drawn from the user's tensors


_WORDS = {
    "depth": (
        "Error against depth",
        "Each operator's own error is measured on the inputs that it really got, so inherited error blames nobody. "
        "The grey band is what rounding explains.",
    ),
    "status": ("Status by run", "Each cell has the worst status among its calls."),
    "statistics": ("Statistics by run", "A vertical line marks a dead run: all zeros, NaN or infinite, or no output."),
    "output": ("Output and error", "The worst output that was kept, cut through its worst element."),
    "psnr": (
        "PSNR by run",
        "Against the reference; higher is better. The noise floor is the PSNR of an ideal engine that only rounds.",
    ),
    "equal-runs": ("Equal runs", "Runs in the same row gave the same bits."),
    "error-profile": (
        "Error along each axis",
        "Rounding spreads evenly. A fault often sits in a few tokens, channels, rows or columns.",
    ),
    "histogram": ("Values", "How the values of the worst output that was kept are spread."),
}


def figures(inv: Investigation, *, backend: str | None = None, stage: str | None = None) -> list[Plot]:
    """The figures that make sense so far, the most telling first. Nothing is drawn until `draw` is called."""
    calls = selection.matching(inv, backend=backend, stage=stage)
    focus = selection.series(inv, backend, stage, None)
    pictured = selection.worst_kept(inv, calls)
    expected = selection.expectations(inv).get(selection.slot(pictured)) if pictured else None
    compared = any(not math.isnan(run.psnr) for run in focus)
    outputs = {(run.sample, run.hash) for run in focus if run.hash}
    layers = any(backend in (None, t.backend) and stage in (None, t.stage) for t in depth.layer_tables(inv))

    candidates: list[tuple[str, Callable[..., Figure], bool]] = [
        ("depth", depth.error_by_depth, layers),
        ("statistics", runs.statistics_by_run, not compared and any(not math.isnan(run.mean) for run in focus)),
        ("status", runs.health_strip, len({run.status for run in calls}) > 1),
        ("output", tensors.output_and_error, pictured is not None),
        ("psnr", runs.psnr_by_run, compared),
        ("equal-runs", runs.equal_runs, len(outputs) > len({sample for sample, _ in outputs})),
        ("error-profile", tensors.error_profile, expected is not None and selection.kept(inv, expected.tensor)),
        ("histogram", tensors.histogram, pictured is not None),
    ]
    from_tensors = ("output", "error-profile", "histogram")
    return [
        Plot(name, *_WORDS[name], partial(draw, inv, backend=backend, stage=stage), name in from_tensors)
        for name, draw, useful in candidates
        if useful
    ]
