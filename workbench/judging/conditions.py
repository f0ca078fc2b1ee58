"""Works out, from a stage's runs, what it takes to make its fault show again."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from workbench.execution.plan.call import StageCall
from workbench.numerics.floor import NEAR
from workbench.results.records import FAILED, Conditions, Run

# A few runs overstate how reliably a fault shows, so every rate below is taken on the low side.
_RUNS_TO_TRUST = 6  # a fault that showed in this many runs, and in all of them, is taken to show every time
_RATE_IF_ALWAYS_SO_FAR = 0.9  # it showed in every run, but those were fewer
RATE_IF_REGULAR = 0.6  # it first shows at the same call of each process, but not at every call
_UNSEEN_PROCESSES, _UNSEEN_RUNS = 2, 4  # clean ones to add to those that were counted

# Attempts at meeting runs that differ and yet all look right.
_ATTEMPTS_IF_ALL_DIFFER, _MOST_ATTEMPTS = 4, 30


def far_limit(calls: Sequence[StageCall]) -> float:
    """The multiple of the noise floor that no sound engine reaches; infinite where there is no reference."""
    return min((floor.far for call in calls for floor in call.floors or ()), default=math.inf)


def shows_reliably(conditions: Conditions) -> bool:
    """Whether the fault showed in all of its runs, however few, or in nearly all of many."""
    return conditions.rate >= _RATE_IF_ALWAYS_SO_FAR


def first_to_fail(runs: Sequence[Run]) -> int | None:
    """The first sample that failed. If none did, the first that is nearer to the worst one than to the floor."""
    elevated = [run for run in runs if run.status == "elevated"]
    midway = math.sqrt(NEAR * max((run.floor_ratio for run in elevated), default=0.0))
    failed = [run for run in runs if run.status in FAILED] or [run for run in elevated if run.floor_ratio >= midway]
    return min((run.sample for run in failed), default=None)


def conditions_of_runs(
    runs: Sequence[Run], samples: int, far: float = math.inf, sample: int | None = None
) -> Conditions:
    """The conditions under which one stage's `runs` failed.

    Args:
        samples: How many the case has.
        far: From `far_limit`.
        sample: The one to look at; by default, the one that fails most often.
    """
    conditions = Conditions(runs[0].backend, runs[0].stage, threshold=NEAR)
    own = [run for run in runs if sample in (None, run.sample)]
    bad = [run for run in own if run.status in FAILED] or [run for run in own if run.status == "elevated"]
    if not bad:
        return conditions
    sample = Counter(run.sample for run in bad).most_common(1)[0][0]
    bad = [run for run in bad if run.sample == sample]
    status = Counter(run.status for run in bad).most_common(1)[0][0]
    # The threshold lies midway, by ratio, between the floor and the mildest failure, and well short of `far`.
    mildest = min(math.inf if math.isnan(run.floor_ratio) else run.floor_ratio for run in bad)
    threshold = max(NEAR, min(math.sqrt(mildest), far / 3)) if math.isfinite(far) else NEAR
    conditions = dataclasses.replace(conditions, sample=sample, status=status, threshold=threshold)

    failed = {(run.process, run.call) for run in bad}
    # Processes may take the samples in different orders. The one that failed soonest is followed, with those like it.
    orders = _orders(runs, samples)
    order = orders[min(bad, key=lambda run: run.call).process]
    conditions = dataclasses.replace(conditions, earlier=order[: order.index(sample)])
    processes: dict[int, dict[int, bool]] = defaultdict(dict)
    for run in runs:
        if run.sample == sample and orders[run.process] == order:
            processes[run.process][run.call] = (run.process, run.call) in failed
    return _with_rhythm(conditions, list(processes.values()), order)


def _orders(runs: Sequence[Run], samples: int) -> dict[int, tuple[int, ...]]:
    """For each process, the samples in the order of its first calls. Those that it never came to follow."""
    made: dict[int, dict[int, int]] = defaultdict(dict)
    for run in runs:
        made[run.process][run.call] = run.sample
    firsts = {process: itertools.takewhile(own.__contains__, range(samples)) for process, own in made.items()}
    return {
        process: tuple(dict.fromkeys([*(own[call] for call in firsts[process]), *range(samples), *own.values()]))
        for process, own in made.items()
    }


def _with_rhythm(conditions: Conditions, processes: Sequence[dict[int, bool]], order: Sequence[int]) -> Conditions:
    """Each process is given as whether each of its calls failed, by the call's number."""
    every = [failed for calls in processes for failed in calls.values()]
    first_failures = {min((call for call, failed in calls.items() if failed), default=None) for calls in processes}
    if len(first_failures) == 1:  # Each process first failed at the same call, so replay the calls before that one.
        earlier = tuple(order[call % len(order)] for call in range(first_failures.pop() or 0))
        if not all(every):
            rate = RATE_IF_REGULAR
        elif len(every) >= _RUNS_TO_TRUST:
            rate = 1.0
        else:
            rate = _RATE_IF_ALWAYS_SO_FAR
        return dataclasses.replace(conditions, earlier=earlier, rate=rate)
    if all(len(set(calls.values())) == 1 for calls in processes):  # A process is good or bad throughout.
        bad_processes = sum(any(calls.values()) for calls in processes)
        return dataclasses.replace(conditions, rate=bad_processes / (len(processes) + _UNSEEN_PROCESSES))
    rate = sum(every) / (len(every) + _UNSEEN_RUNS)
    return dataclasses.replace(conditions, rate=rate, attempts_per_process=max(map(len, processes)))


def where_runs_differ(runs: Sequence[Run], samples: int) -> tuple[Conditions, int]:
    """For runs that differ and yet all look right: the conditions to look under, and how many attempts to make."""
    hashes: dict[tuple[int, str], list[str]] = defaultdict(list)
    for run in runs:
        hashes[run.sample, run.output].append(run.hash)
    (sample, output), seen = max(hashes.items(), key=lambda item: len(set(item[1])))
    conditions = dataclasses.replace(conditions_of_runs(runs, samples), sample=sample, earlier=tuple(range(sample)))
    if len(set(seen)) == len(seen):
        return dataclasses.replace(conditions, attempts_per_process=2), _ATTEMPTS_IF_ALL_DIFFER
    # A compiler that tunes its kernels differs from launch to launch, and a second call then shows nothing new.
    outcomes = {(run.process, run.hash) for run in runs if (run.sample, run.output) == (sample, output)}
    if len(outcomes) == len(dict(outcomes)):
        return dataclasses.replace(conditions, attempts_per_process=1), len(outcomes)
    # Calls that repeat bit for bit are judged once, so where most do, many attempts cost little.
    per_process = max(run.call for run in runs) // samples + 1
    return dataclasses.replace(conditions, attempts_per_process=per_process), min(len(seen), _MOST_ATTEMPTS)
