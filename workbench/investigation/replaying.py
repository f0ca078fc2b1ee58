"""Takes a fault's conditions from a saved investigation, and replays them in a new one."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from workbench.execution.plan.call import StageCall
from workbench.execution.runs.meter import Position, RunMeter
from workbench.execution.sessions.job import CallResult
from workbench.execution.sessions.session import Session
from workbench.judging.conditions import conditions_of_runs
from workbench.judging.replay import Replay
from workbench.probes.locating.subgraph import conditions_for_subgraph
from workbench.results.investigation import Investigation, judged_runs, opened, select
from workbench.results.records import FAILED, Conditions, Finding, Reproducer, Run


def saved_conditions(investigation: Investigation, backend: str, stage: str, far: float = math.inf) -> Conditions:
    """The first release saved none, so for its investigations they are worked out again from the runs and findings."""
    if saved := select(investigation, Conditions, backend=backend, stage=stage):
        return saved[0]
    runs = judged_runs(investigation, backend, stage)
    conditions = conditions_of_runs(runs, opened(investigation).samples, far)
    if any(finding.kind == "stale-memory" for finding in select(investigation, Finding, backend=backend, stage=stage)):
        return dataclasses.replace(conditions, memory_fill="poison")
    return conditions


def conditions_of_faults(investigation: Investigation) -> list[Conditions]:
    """For each stage that has a fault, those of its worst finding."""
    backends: dict[str, str] = {}
    for finding in investigation.findings:
        if not finding.note and select(investigation, Run, backend=finding.backend, stage=finding.stage):
            backends.setdefault(finding.stage, finding.backend)
    return [saved_conditions(investigation, backend, stage) for stage, backend in backends.items()]


def conditions_of_reduced(investigation: Investigation, reproducer: Reproducer, samples: int) -> Conditions:
    """A reduced case has one stage, "model", and its failing call is the last of its `samples`."""
    conditions = reproducer.conditions or conditions_for_subgraph(
        saved_conditions(investigation, reproducer.backend, reproducer.stage), samples - 1, may_be_counted=True
    )
    return dataclasses.replace(conditions, stage="model")


def plain_runs_cover(conditions: Conditions) -> bool:
    """Whether the first run of any process meets these conditions, and is sure to show the fault."""
    in_order = conditions.earlier == tuple(range(conditions.sample))
    return conditions.status == "ok" or (conditions.rate == 1 and in_order and not conditions.memory_fill)


def replayed_runs(replay: Replay, meter: RunMeter, before: Sequence[Run]) -> Iterator[Run]:
    """Runs under the replay's conditions, numbered on from those `before`, until one fails."""
    calls_made: Counter[Session] = Counter()

    def counted(session: Session, call: StageCall, _: bool) -> CallResult:
        calls_made[session] += 1
        return replay.plain_call(session, call)

    call, conditions = replay.call, replay.conditions
    first_run = max(run.run for run in before) + 1
    first_process = max(run.process for run in before) + 1
    feed = "input" if call.stage == replay.plan.stages[0] else "reference"
    detail = "replayed on poisoned memory" if conditions.memory_fill else ""
    for number, result in enumerate(dataclasses.replace(replay, make_call=counted).attempts()):
        replay.plan.progress("replaying what the saved fault needed", number, replay.attempts_needed)
        *_, made = calls_made.values()
        process = first_process + len(calls_made) - 1
        position = Position(first_run + number, process, made - 1, feed, result.seconds, result.detail or detail)
        rows = meter.result_rows(call, result, position)
        yield from rows
        if any(row.status in FAILED for row in rows):
            return
