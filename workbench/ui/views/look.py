"""Look: the verdict, then the runs, the layers and the backends."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from workbench import plots
from workbench.plots import selection
from workbench.plots.depth import layer_tables
from workbench.report import tables
from workbench.report.summary import summarize
from workbench.results.investigation import Investigation, opened, select
from workbench.results.records import FAILED, Closed, Conclusion, Engine, Run
from workbench.ui.calls import Variable
from workbench.ui.controls import Choice, choice, slices
from workbench.ui.pictures import Gallery, plot
from workbench.ui.state import PanelState
from workbench.ui.views import go_on, layers

_FIGURES = {
    "psnr": "PSNR (dB)", "error": "relative error", "floor_ratio": "× noise floor", "bits": "bits kept",
    "min": "min", "max": "max", "mean": "mean", "std": "std",
}  # fmt: skip
_FIRST_FIGURES = 2


def view(state: PanelState, gallery: Gallery) -> dict[str, object]:
    assert state.inv
    inv = state.inv.value
    parts = {"verdict": _verdict, "runs": _runs, "layers": layers.view, "backends": _backends}
    part = state.text("look.part") if state.text("look.part") in parts else "verdict"
    counts = {
        "runs": len({(run.backend, run.run) for run in select(inv, Run)}),
        "layers": sum(len(table.rows) for table in layer_tables(inv)),
        "backends": len(opened(inv).backends),
    }
    unfinished = bool(state.busy and state.task and state.task.has_result) and not select(inv, Closed)
    return {
        "parts": {name: counts.get(name) for name in parts},
        "part": part,
        "report": summarize(inv),
        "unfinished": unfinished,
        # While work goes on, a backend without a conclusion has no verdict yet, which is not "inconclusive".
        "waiting": {name for name, verdict in inv.verdicts.items() if unfinished and verdict == "inconclusive"}
        - {conclusion.backend for conclusion in select(inv, Conclusion)},
        "simulated": [engine.backend for engine in select(inv, Engine, simulated=True)],
        **parts[part](state, gallery, state.inv),
    }


def _verdict(state: PanelState, gallery: Gallery, name: Variable[Investigation]) -> dict[str, object]:
    inv = name.value
    offered = plots.figures(inv)
    if state.busy and len(select(inv, Conclusion)) < len(opened(inv).backends):  # those that grow with each run
        offered = [figure for figure in offered if not figure.shows_data]
    pictures = []
    for figure in offered if state.text("look.more") == "plots" else offered[:_FIRST_FIGURES]:
        assert isinstance(figure.draw, partial)
        pictures.append(
            gallery.draw(plot(figure.draw.func, name, **figure.draw.keywords), figure.title, figure.caption)
        )
    return {
        "pictures": pictures[:_FIRST_FIGURES],
        "more_pictures": pictures[_FIRST_FIGURES:],
        "has_more_plots": len(offered) > _FIRST_FIGURES,
        "worst": dict(_worst_figures(inv)),
        "observed": tables.observed(inv, 40),
        "offers": go_on.offers(state),
        "release_offers": go_on.release_offers(inv),
    }


def _worst_figures(inv: Investigation) -> Iterator[tuple[str, dict[str, object]]]:
    """For each backend, the figures of its worst stage."""
    for backend in opened(inv).backends:
        if worst := selection.worst(inv, selection.matching(inv, backend=backend)):
            runs = selection.matching(inv, backend=backend, stage=worst.stage)
            failed = {run.run for run in runs if run.status in FAILED}
            where = f"{worst.stage}: " * (len(opened(inv).stages) > 1)
            figures = {"worst PSNR (dB)": worst.psnr, "× noise floor": worst.floor_ratio, "bits kept": worst.bits}
            yield backend, {f"{where}failed runs": f"{len(failed)} of {len({run.run for run in runs})}", **figures}


def _runs(state: PanelState, gallery: Gallery, name: Variable[Investigation]) -> dict[str, object]:
    inv = name.value
    choices, runs = _narrowed(state, inv, "backend", "stage", "output", "sample")
    worst = selection.worst(inv, runs)
    if worst is None:
        return {"run": None}
    by_number = {run.run: run for run in sorted(runs, key=selection.badness, reverse=True)}
    scrubber = choice(state, "look.run", "run", sorted(by_number), worst.run)
    run = by_number[scrubber.value]
    where = {one.label: one.value for one in choices if len(one.options) > 1}
    output = selection.tensor(inv, run.hash)
    cuts = slices(state, "look.output", output.shape) if output is not None else []
    pictures = []
    if output is not None:
        cut = {one.label: one.value for one in cuts}
        pictures = [
            gallery.draw(plot(plots.output_and_error, name, **where, run=run.run, **cut), "Output and error"),
            gallery.draw(plot(plots.histogram, name, **where, run=run.run), "Values"),
        ]
        if selection.slot(run) in selection.expectations(inv):
            pictures.append(gallery.draw(plot(plots.error_profile, name, **where, run=run.run), "Error by axis"))
    over_runs = plots.psnr_by_run if selection.slot(run) in selection.expectations(inv) else plots.statistics_by_run
    where.pop("sample", None)
    pictures.append(gallery.draw(plot(over_runs, name, **where), "Over the runs"))
    return {
        "choices": choices,
        "scrubber": scrubber,
        "statuses": [by_number[number].status for number in scrubber.options],
        "failed": FAILED,
        "run": run,
        "kept": output is not None,
        "figures": _figures(run),
        "cuts": cuts,
        "pictures": pictures,
    }


def _backends(state: PanelState, gallery: Gallery, name: Variable[Investigation]) -> dict[str, object]:
    inv = name.value
    choices, runs = _narrowed(state, inv, "stage", "output", "sample")
    where = {one.label: one.value for one in choices if len(one.options) > 1}
    columns = []
    for outcome in summarize(inv).outcomes:
        own = [run for run in runs if run.backend == outcome.backend]
        worst = min(own, key=selection.badness, default=None)
        call = plot(plots.output_and_error, name, backend=outcome.backend, **where)
        columns.append(
            {
                "outcome": outcome,
                "failed": f"{sum(run.status in FAILED for run in own)} of {len(own)}",
                "distinct": len({run.hash for run in own if run.hash}),
                "figures": _figures(worst) if worst else {},
                "picture": gallery.draw(call, outcome.backend) if selection.worst_kept(inv, own) else None,
            }
        )
    return {"choices": choices, "columns": columns, "labels": list(_FIGURES.values())}


def _narrowed(state: PanelState, inv: Investigation, *fields: str) -> tuple[list[Choice[str | int]], list[Run]]:
    """A choice for each field in turn, among the runs that the earlier choices leave. Defaults go to the worst run."""
    choices: list[Choice[str | int]] = []
    runs = selection.matching(inv)
    for field in fields:
        if worst := selection.worst(inv, runs):
            options = (getattr(run, field) for run in runs)
            choices.append(choice(state, f"look.{field}", field, options, getattr(worst, field)))
            runs = selection.matching(inv, **{one.label: one.value for one in choices})
    return choices, runs


def _figures(run: Run) -> dict[str, float]:
    return {label: getattr(run, field) for field, label in _FIGURES.items()}
