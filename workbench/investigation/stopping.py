"""What can be said of a backend whose work was stopped before its verdict. Nothing more may be run."""

from __future__ import annotations

import dataclasses

from workbench.execution.runs.meter import RunMeter
from workbench.investigation.journal import Journal
from workbench.investigation.ruling import conclude, rule_on
from workbench.judging.conditions import conditions_of_runs, far_limit
from workbench.judging.evidence import Evidence
from workbench.judging.free_measurements import free_measurements
from workbench.judging.replay import Replay
from workbench.judging.verdict.measurements import Obstacle, OperatorCheck
from workbench.results.investigation import judged_runs, select
from workbench.results.records import FAILED, Conclusion


def rule_on_finished_runs(meter: RunMeter, record: Journal) -> None:
    """Records the faults that the runs alone prove. A stop never gives "healthy"."""
    plan, found = meter.plan, record.investigation
    if select(found, Conclusion, backend=plan.label):
        return
    if any(not finding.note and finding.backend == plan.label for finding in found.findings):
        return  # A stage was ruled on already, and its finding stands.
    verdicts = {}
    for stage in plan.stages:
        if not (runs := judged_runs(found, plan.label, stage)):
            continue
        calls = plan.of_stage(stage)
        replay = Replay.of(plan, conditions_of_runs(runs, len(calls), far_limit(calls)))
        measured = dataclasses.replace(
            free_measurements(replay, runs, meter, thorough=False),
            stopped=True,
            failed_in_a_first_call=any(run.status in FAILED and run.call == 0 for run in runs),
            operators=OperatorCheck(obstacle=Obstacle.OUT_OF_TIME),
        )
        verdicts[stage] = rule_on(Evidence(replay, runs, measured, deadline=0, show_layers=record), meter, record)
    if verdicts:
        record(conclude(found, meter, verdicts))
