"""Guards against state that tracing did not see, such as a global, by making a process's calls again on the CPU.

State in the model's own attributes needs none of this: its reference keeps that too.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

from workbench.execution.plan.call import are_steps
from workbench.execution.plan.run_plan import RunPlan
from workbench.results.records import SUSPICIOUS, OwnState, Run


def find_own_state(plan: RunPlan, runs: Sequence[Run]) -> list[OwnState]:
    """For each stage, the call from which `runs` tell nothing of the backend. Empty if the model repeats itself."""
    telling = _telling_positions(plan, runs)
    if plan.packed is None or not plan.executes or not telling:
        return []
    if are_steps(plan.calls) and len(plan.stages) == 1:  # The reference made these very calls, in one process.
        return []
    if plan.reference.spares_the_cpu and min(telling) == 0:  # No call came before.
        return []
    plan.progress("checking that the model repeats itself on the CPU")
    calls = list(itertools.islice(itertools.cycle(plan.calls), max(telling) + 1))
    first = plan.packed.first_unlike_itself(calls)
    if first is None:
        return []
    before = [call.stage for call in calls[:first]]
    return [OwnState(plan.label, stage, before.count(stage)) for stage in plan.stages]


def explain(states: Sequence[OwnState]) -> str:
    first = min(state.first_call for state in states)
    return (
        f"The model keeps some state that the reference could not follow: on the CPU too, from call {first} of a "
        "process it fails, or gives other outputs than it does alone. Those calls were not judged. Keep the state in "
        "buffers of the one stage that uses it."
    )


def _telling_positions(plan: RunPlan, runs: Sequence[Run]) -> list[int]:
    """Where in a process the calls stand that a verdict rests on.

    For each stage, those are each sample's first with each bad status, the worst, and the first with a new output.
    """
    stages = plan.stages
    earliest: dict[tuple[object, ...], int] = {}
    worst: dict[str, tuple[float, int]] = {}
    hashes: dict[tuple[str, int, str], set[str]] = defaultdict(set)
    for run in sorted(runs, key=lambda run: run.call):
        position = run.call * len(stages) + stages.index(run.stage)
        seen = hashes[run.stage, run.sample, run.output]
        if run.status in SUSPICIOUS:
            earliest.setdefault((run.stage, run.sample, run.status), position)
            if run.floor_ratio > worst.get(run.stage, (0.0, 0))[0]:
                worst[run.stage] = (run.floor_ratio, position)
        if seen and run.hash not in seen:
            earliest.setdefault((run.stage, "new"), position)
        seen.add(run.hash)
    return [*earliest.values(), *(position for _, position in worst.values())]
