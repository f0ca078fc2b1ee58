"""Starts the builds for the check of each operator beside the model's own, where those are slow."""

from __future__ import annotations

import os

from workbench.backends.protocol import Compiler
from workbench.execution.plan.run_plan import RunPlan
from workbench.execution.reference.sources import Parts
from workbench.execution.resources import has_memory_for_builds
from workbench.graph import whole_graph_taps
from workbench.judging.free_measurements import is_coarse_beforehand, shapes_to_check
from workbench.judging.replay import Replay
from workbench.judging.taps.operators import graph_to_tap
from workbench.results.records import Conditions

# An exporter takes a few seconds for so many operators. Under that, a second exporter's start eats the gain.
MANY_OPERATORS = 64


def start_tapped_builds(plan: RunPlan, *, would_locate: bool) -> None:
    """Under coarse rounding even a right output has its operators checked, in one more build for each shape.

    Otherwise only a fault needs such a build. Whoever asks for a fault to be located expects one, so it starts too.
    """
    if not plan.target.can(Compiler) or plan.target.runs_users_file or os.cpu_count() == 1:
        return
    for stage in dict.fromkeys(call.stage for call in plan.calls):
        replay = Replay.of(plan, Conditions(plan.label, stage))
        graph = plan.reference.graph_of(replay.call)
        if graph is None or replay.parts is not Parts.OPERATORS or len(graph.nodes) < MANY_OPERATORS:
            continue
        if is_coarse_beforehand(replay, graph):
            calls = [replay.calls[sample] for sample in shapes_to_check(replay)]
        elif would_locate:
            calls = [replay.call]
        else:
            continue
        if not has_memory_for_builds(graph, len(calls) + 1):
            continue
        for call in calls:
            whole, inputs = graph_to_tap(call, call.graph, state={})
            plan.target.build_early(replay.job_for(whole_graph_taps.tapped(whole), inputs))
        return  # Further stages would only take cores from these.
