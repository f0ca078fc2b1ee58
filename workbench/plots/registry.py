"""Which figures have something to say about an investigation."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from matplotlib.figure import Figure

from workbench.plots import depth, mend, quantization, runs, selection, steps, tensors
from workbench.results.investigation import Investigation

MAX_OF_A_KIND = 3  # of the figures that are drawn once for each backend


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
        "Each operator's own error is measured on the inputs that it really got, so it is not blamed for earlier ones. "
        "What rounding explains is drawn in grey.",
    ),
    "error-by-input": (
        "The culprit's error against its input",
        "Rounding gives an even band around zero. A wrong formula or constant gives a curve.",
    ),
    "quantization": (
        "Quantization loss by layer",
        "How far each layer's rounding alone moves the float model's output, on any backend.",
    ),
    "ranges": (
        "Values against their range",
        "Values outside the grey band are clipped. Values that fill little of it are left with few levels.",
    ),
    "fp16-range": (
        "Range by layer",
        "The model's values in fp32. Above the grey band they become infinite in fp16, and below it they lose bits.",
    ),
    "mend": (
        "What a mend costs",
        "Each point was run on the backend. Its number is its row in the table of workarounds tried, from 0.",
    ),
    "steps": (
        "Error by step",
        "The worst run of each step, on one loaded program. What rounding explains is drawn in grey.",
    ),
    "status": ("Status by run", "Each mark has the worst status among its calls."),
    "statistics": ("Statistics by run", "A dead run is all zeros, NaN or infinite, or has no output."),
    "output": ("Output and error", "The worst output that was kept, cut through its worst element."),
    "psnr": (
        "PSNR by run",
        "Against the reference; higher is better. The noise floor is the PSNR that rounding alone gives.",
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
    plots: list[Plot] = []

    def offer(kind: str, draw: Callable[..., Figure], **selectors: str) -> None:
        title, caption = _WORDS[kind]
        earlier = sum(plot.name.rstrip("-0123456789") == kind for plot in plots)
        name, title = (f"{kind}-{earlier + 1}", f"{title} ({earlier + 1})") if earlier else (kind, title)
        bound = partial(draw, inv, **{"backend": backend, "stage": stage, **selectors})
        plots.append(Plot(name, title, caption, bound, shows_data=draw.__module__ == tensors.__name__))

    calls = sorted(selection.matching(inv, backend=backend, stage=stage), key=selection.by_interest(inv))
    focus = selection.series(inv, backend, stage, None)
    pictured = selection.worst_kept(inv, calls)
    output = selection.tensor(inv, pictured.hash) if pictured else None
    elements = 0 if output is None else output.numel()

    for table in selection.tables_named(inv, "by-step", backend, stage)[:MAX_OF_A_KIND]:
        offer("steps", steps.error_by_step, backend=table.backend, stage=table.stage)
    for table in depth.layer_tables(inv, backend, stage)[:MAX_OF_A_KIND]:
        offer("depth", depth.error_by_depth, backend=table.backend, stage=table.stage)
    before = len(plots)
    for table in selection.tables_named(inv, "quantization-ranges", backend, stage)[:MAX_OF_A_KIND]:
        offer("quantization", quantization.quantization_by_layer, backend=table.backend, stage=table.stage)
        offer("ranges", quantization.quantization_ranges, backend=table.backend, stage=table.stage)
    overflows = any(finding.kind == "overflow" for finding in inv.findings)
    for table in selection.tables_named(inv, "ranges", backend, stage)[:MAX_OF_A_KIND]:
        offer("fp16-range", mend.range_by_layer, backend=table.backend, stage=table.stage)
    for table in selection.tables_named(inv, "mend", backend, stage)[:MAX_OF_A_KIND]:
        if any(row.get("bytes") for row in table.rows):
            offer("mend", mend.mend_trade, backend=table.backend, stage=table.stage)
    if inv.verdict != "faulty" or overflows:  # The model's own trouble is then what there is to see.
        plots[:] = [*plots[before:], *plots[:before]]
    if tensors.culprit_samples(inv, backend, stage):
        offer("error-by-input", tensors.error_by_input)
    if all(math.isnan(run.psnr) for run in focus) and any(not math.isnan(run.mean) for run in focus):
        offer("statistics", runs.statistics_by_run)
    if len({(run.backend, run.stage, run.sample, run.status) for run in calls}) > 1:
        offer("status", runs.health_strip)
    if elements:
        offer("output", tensors.output_and_error)
    for name in list(dict.fromkeys(run.backend for run in calls if not math.isnan(run.psnr)))[:MAX_OF_A_KIND]:
        if len({(run.run, run.sample) for run in calls if run.backend == name}) > 1:  # One point shows nothing.
            offer("psnr", runs.psnr_by_run, backend=name)
    outputs = {(run.sample, run.hash) for run in focus if run.hash}
    if len(outputs) > len({sample for sample, _ in outputs}):
        offer("equal-runs", runs.equal_runs)
    if pictured and elements > 1:
        expected = selection.expectations(inv).get(selection.slot(pictured))
        if expected and selection.kept(inv, expected.tensor):
            offer("error-profile", tensors.error_profile)
        offer("histogram", tensors.histogram)
    return plots
