"""Runs the case again and again, with no warm-up and over several fresh processes."""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from workbench.execution.call import StageCall
from workbench.execution.meter import RunMeter
from workbench.execution.prepared import PreparedCase
from workbench.execution.target import Session
from workbench.graph.ir import Tensors
from workbench.numerics.layout import restride
from workbench.results.records import Run

LEAST_PROCESSES = 3
# Unless told how many, a quick model gets 6 processes of 5 runs and a slow one 3 of 2.
_MOST_PROCESSES, _LEAST_PASSES, _MOST_PASSES = 6, 2, 5
_SECONDS_A_PROCESS, _SECONDS_IN_ALL = 5.0, 20.0
_MOST_HANGS = 2  # each costs a whole timeout


def repeat(
    prepared: PreparedCase, meter: RunMeter, runs: int | None, inspect: Callable[[Session, StageCall], None]
) -> Iterator[Run]:
    """`inspect` is called after each stage's first call on each sample, and again before each process ends."""
    processes = min(runs, max(LEAST_PROCESSES, min(20, runs // 10))) if runs else _MOST_PROCESSES
    run = hangs = 0
    began = time.monotonic()
    for process in itertools.count():
        enough = process >= LEAST_PROCESSES and time.monotonic() - began > _SECONDS_IN_ALL
        if hangs >= _MOST_HANGS or (run >= runs if runs else process >= processes or enough):
            return
        share = -((run - runs) // max(1, processes - process)) if runs else _MOST_PASSES
        with prepared.target.session() as session:
            counts: Counter[str] = Counter()
            opened = time.monotonic()
            for passes in range(1, share + 1):
                prepared.progress(f"run {run + 1}, in process {process + 1}", run, runs or max(run + 1, 6))
                for row in _one_pass(prepared, meter, session, counts, {"run": run, "process": process}):
                    hangs += row.status == "hang"
                    yield row
                run += 1
                if session.dead:
                    break
                if process == 0 or passes == share:
                    for call in prepared.calls:
                        inspect(session, call)
                if not runs and passes >= _LEAST_PASSES and time.monotonic() - opened > _SECONDS_A_PROCESS:
                    break


def _one_pass(
    prepared: PreparedCase, meter: RunMeter, session: Session, counts: Counter[str], position: dict[str, int]
) -> Iterator[Run]:
    previous: Tensors = ()
    sound = True
    for call in prepared.calls:
        first = call.stage == prepared.stages[0]
        sound = sound or first
        fits = [tensor.shape for tensor in previous] == [tensor.shape for tensor in call.job.inputs]
        chained = not first and fits and (prepared.feed == "chained" or (prepared.feed == "auto" and sound))
        inputs = call.job.inputs
        if chained:
            inputs = tuple(
                restride(own.to(like.dtype), like.stride()) for own, like in zip(previous, inputs, strict=True)
            )
        outcome = session.run(call.job, inputs)
        feed = "input" if first else "chained" if chained else "reference"
        place: dict[str, Any] = {**position, "call": counts[call.stage], "feed": feed}
        counts[call.stage] += 1
        if outcome.failure:
            yield Run(
                prepared.label, sample=call.sample, stage=call.stage, output=(*call.names, "output")[0],
                status=outcome.failure, detail=outcome.detail, **place,
            )  # fmt: skip
            return
        rows = meter.rows(call, outcome.outputs, **place, seconds=outcome.seconds)
        if chained and not sound:
            rows = [row if row.status == "ok" else dataclasses.replace(row, status="inherited") for row in rows]
        yield from rows
        previous, sound = outcome.outputs, all(row.status == "ok" for row in rows)
