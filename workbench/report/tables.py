"""The tables of a report: expected against observed, every call, and what the probes measured."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from workbench.plots.depth import layer_tables, roles
from workbench.plots.selection import NO_OUTPUT, WORST_FIRST, badness, expectations, place, slot
from workbench.report.grid import Grid, Row, grid
from workbench.report.text import clip
from workbench.results.investigation import Investigation, ruled_runs, select
from workbench.results.records import FAILED, Run, Table
from workbench.results.words import ranges

_STATISTICS = ("min", "max", "mean", "std")
_PLACE = ("backend", "stage", "sample", "output", "feed")
_NOT_SHOWN = ("tensor", "expected", "by_input", "reads")
_LONGEST_LIST = 600  # characters
_LAYER_HEADINGS = {
    "index": "#", "op": "operator", "module": "module", "shape": "shape", "own_error": "own error",
    "own_ratio": "own error ÷ rounding", "error": "error so far", "floor": "noise floor",
}  # fmt: skip
# A probe's table keeps its short name and columns for scripts. A reader gets these.
_TITLES = {
    "pins": "With some operators moved",
    "memory": "With free memory filled",
    "steps": "On the way to the engine",
    "mend": "Workarounds tried",
    "trigger": "Variations tried",
    "races": "Tests for a race",
}
_HEADINGS = {"floor_ratio": "× rounding", "pinned": "moved", "kept": "parts changed"}
# These tables are all the evidence of one probe, so they have nothing to add once it has ruled its cause out.
_PROBES = {"memory": "stale-memory", "races": "races", "switches": "switches", "sequence": "sequence"}
_AROUND = 3  # layers on each side of a culprit


def observed(inv: Investigation, limit: int) -> Grid:
    """A row for each status of each output, with the figures of the worst call among them."""
    runs, expected = ruled_runs(inv), expectations(inv)
    groups: dict[tuple[str, str, str], dict[str, list[Run]]] = {}
    for run in runs:
        groups.setdefault((run.backend, run.stage, run.output), {}).setdefault(run.status, []).append(run)
    calls = Counter(key[:2] for key in {(r.backend, r.stage, r.run, r.sample, r.feed) for r in runs})
    where = _varying(runs, "backend", "stage", "output")

    rows = []
    for by_status in sorted(groups.values(), key=lambda group: not group.keys() & FAILED):
        for status in sorted(by_status, key=WORST_FIRST.index):
            group = by_status[status]
            run = min(group, key=badness)
            row: dict[str, object] = {name: getattr(run, name) for name in where}
            row |= {"status": status, "calls": f"{len(group)} of {calls[run.backend, run.stage]}"}
            # Counted within a sample, since different samples should give different outputs.
            distinct = Counter(
                sample for sample, _ in {(r.sample, r.hash) for r in group if r.hash and r.feed == run.feed}
            )
            row["distinct outputs"] = max(distinct.values(), default=None)
            if reference := expected.get(slot(run)):
                row |= {
                    "relative error": run.error,
                    "noise floor": reference.floor_error,
                    "× rounding": run.floor_ratio,
                    "worst element": run.worst_error,
                    "PSNR (dB)": run.psnr,
                    "bits kept": run.bits,
                    "PSNR to input": run.input_psnr,
                    "reference's PSNR to input": reference.input_psnr,
                }
            else:
                row |= {name: getattr(run, name) for name in _STATISTICS}
            rows.append(row | {"NaN or Inf": run.nan_count + run.inf_count or None})
    if all(row["distinct outputs"] in (1, None) for row in rows):
        rows = [row | {"distinct outputs": None} for row in rows]
    return grid(rows, limit=limit, mark=_failed)


def failing_runs(inv: Investigation) -> list[str]:
    """A sentence for each way of failing that only some of a stage's runs have, with the number of each such run."""
    sentences = []
    for (backend, stage), group in _grouped(ruled_runs(inv)).items():
        total = len({run.run for run in group})
        where = place(inv, backend, stage)
        for status in WORST_FIRST:
            numbers = {run.run for run in group if run.status == status}
            if status in FAILED and 0 < len(numbers) < total:
                listed = clip(ranges(numbers), _LONGEST_LIST)
                sentences.append(f"{where}: {status} in {len(numbers):,} of {total:,} runs: {listed}.")
    return sentences


def _grouped(runs: Sequence[Run]) -> dict[tuple[str, str], list[Run]]:
    groups: dict[tuple[str, str], list[Run]] = {}
    for run in runs:
        groups.setdefault((run.backend, run.stage), []).append(run)
    return groups


def every_call(inv: Investigation, limit: int) -> Grid:
    runs = ruled_runs(inv)
    names = ["run", "process", "call", *_varying(runs, *_PLACE), "status", *_STATISTICS, "absmax", "zero_share"]
    names += [name for name in ("nan_count", "inf_count") if any(getattr(run, name) for run in runs)]
    names += ["psnr", "sqnr", "cosine", "error", "worst_error", "floor_ratio", "bits", "seconds"]

    def row(run: Run) -> dict[str, object]:
        cells = {name: getattr(run, name) for name in names}
        if math.isfinite(run.cosine):
            cells["cosine"] = f"{run.cosine:.6f}"  # three digits would show every useful value as 1
        return cells | {"hash": run.hash[:8], "detail": run.detail}

    return grid(map(row, runs), "Every call", limit, _failed)


def differing_calls(inv: Investigation, limit: int) -> Grid:
    """Which runs gave what, for the outputs that were not the same in every run."""
    runs = ruled_runs(inv)
    slots: dict[object, dict[str, list[Run]]] = {}
    for run in runs:
        result = run.hash or repr([run.status, *(getattr(run, name) for name in _STATISTICS)])
        slots.setdefault(slot(run), {}).setdefault(result, []).append(run)
    names = [*_varying(runs, *_PLACE), "status", *_STATISTICS, "psnr", "detail"]
    rows = [
        {"runs": clip(", ".join(str(run.run) for run in same), 60), **{name: getattr(same[0], name) for name in names}}
        for results in slots.values()
        for same in results.values()
        if len(results) > 1
    ]
    return grid(rows, "Runs that differ", limit, _failed)


def probe_tables(
    inv: Investigation, limit: int, *, with_layers: bool = True, with_ruled_out: bool = True
) -> list[Grid]:
    left_out = ["quantization-ranges"]  # It holds the histograms of a plot.
    if not with_layers:
        left_out.append("layers")
    if not with_ruled_out:
        standing = {each.probe for each in inv.hypotheses if each.answer != "ruled out"}
        left_out += [name for name, probe in _PROBES.items() if probe not in standing]
    tables = [table for table in select(inv, Table) if table.rows and table.name not in left_out]
    where = _varying([*tables, *select(inv, Run)], "backend", "stage")
    grids = []
    for table in tables:
        rows = list(table.rows)
        if table.name == "layers":
            names = [name for name in dict.fromkeys([*_LAYER_HEADINGS, *rows[0]]) if name not in _NOT_SHOWN]
            rows = [{_LAYER_HEADINGS.get(name, name): row.get(name) for name in names} for row in rows]
        else:
            rows = [{_HEADINGS.get(name, name): value for name, value in row.items()} for row in rows]
        kind, _, culprit = table.name.partition(" of ")
        places = [getattr(table, name) for name in where]
        title = " · ".join(filter(None, [_TITLES.get(kind, kind.capitalize()), culprit, *places]))
        grids.append(grid(rows, title, limit, lambda row: row.get("suspect") is True))
    return [table for table in grids if table.rows]


def around_culprits(inv: Investigation) -> list[Grid]:
    """For each stage, the layers next to the first call of each guilty operator."""
    grids, tables = [], layer_tables(inv)
    for table in tables:
        role = roles(inv, table)
        firsts = {str(table.rows[at].get("op")): at for at in reversed(range(len(role))) if role[at]}
        near = [at for at in range(len(role)) if any(abs(at - first) <= _AROUND for first in firsts.values())]
        rows = [
            {**{title: table.rows[at].get(name) for name, title in _LAYER_HEADINGS.items()}, "role": role[at]}
            for at in near
        ]
        grids.append(
            grid(rows, place(inv, table.backend, table.stage) if len(tables) > 1 else "", 4 * (2 * _AROUND + 1))
        )
    return grids


def _varying(records: Sequence[Run | Table], *names: str) -> list[str]:
    """The fields that tell records apart. Outputs are told apart within a stage."""

    def varies(name: str) -> bool:
        if name != "output":
            return len({getattr(record, name) for record in records} - {""}) > 1
        outputs = {(run.stage, run.output) for run in records if isinstance(run, Run) and run.status not in NO_OUTPUT}
        return len(outputs) > len({stage for stage, _ in outputs})

    return [name for name in names if varies(name)]


def _failed(row: Row) -> bool:
    return row["status"] in FAILED
