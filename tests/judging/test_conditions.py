import pytest

from workbench.judging.conditions import conditions_of_runs, shows_reliably, where_runs_differ
from workbench.results.records import Run


def runs_of(processes):
    """Each process is a string with a letter for each call's hash. A capital is a wrong output."""
    calls = [(process, call, name) for process, own in enumerate(processes) for call, name in enumerate(own)]
    return [
        Run("cpu", number, process, call, 0, "model", "output", "wrong" if name.isupper() else "ok", hash=name)
        for number, (process, call, name) in enumerate(calls)
    ]


@pytest.mark.parametrize(
    ("processes", "in_each_process", "attempts"),
    [(["aa", "bb", "aa"], 1, 3), (["ab", "ab", "ab"], 2, 6), (["aa", "ab", "aa"], 2, 6), (["ab", "cd", "ef"], 2, 4)],
)
def test_a_process_is_tapped_again_only_where_its_own_calls_differed(processes, in_each_process, attempts):
    conditions, found = where_runs_differ(runs_of(processes), samples=1)
    assert (conditions.attempts_per_process, found) == (in_each_process, attempts)


@pytest.mark.parametrize(
    ("processes", "is_reliable"),
    [(["A"], True), (["AA"] * 3, True), (["Ab"] * 3, False), (["AA", "bb", "AA"], False)],
)
def test_a_fault_is_reliable_after_few_runs_if_it_showed_in_all(processes, is_reliable):
    assert shows_reliably(conditions_of_runs(runs_of(processes), samples=1)) == is_reliable
