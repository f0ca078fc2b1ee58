from collections import Counter

import pytest
import torch

from workbench.scans.batches import BatchFailure, CaseRun
from workbench.scans.cases.case import case_of_call
from workbench.scans.cases.fitness import with_reference
from workbench.scans.placement import ON_ENGINE, Placement
from workbench.scans.search import Search


def case_of(label, function, *args):
    return with_reference(case_of_call(label, function, args), None)


CASES = [case_of(f"{rank} {n}", torch.neg, torch.ones(n, *[2] * (rank - 1))) for rank in (2, 3) for n in range(2, 42)]


def searched(fails=lambda case: "", falls_back=lambda case: False, tells=True, cases=CASES):
    """On an engine whose builds fail for the sake of any one case, and which may only give totals of its placement."""

    class Runner:
        is_eager = False

        def run(self, batch):
            if kind := next(filter(None, map(fails, batch)), ""):
                return BatchFailure(kind, "It failed.")
            if not tells and len({falls_back(case) for case in batch}) > 1:
                return [CaseRun(None) for _ in batch]
            return [CaseRun(Placement("It fell back.") if falls_back(case) else ON_ENGINE) for case in batch]

        def check_still_works(self):
            pass

    search = Search(Runner(), lambda ran: [])
    search.run(cases)
    return search, {case.label: outcome.verdict for case, outcome in search.outcomes.items()}


def is_3d(case):
    return case.inputs[0].dim() == 3


def test_sound_cases_share_their_builds():
    search, verdicts = searched()

    assert (Counter(verdicts.values()), search.builds) == ({"healthy": 80}, 3)


@pytest.mark.parametrize("death", ["crash", "hang"])
def test_a_crash_or_a_hang_costs_one_case(death):
    search, verdicts = searched(fails=lambda case: death if case.label == "2 30" else "")

    assert Counter(verdicts.values()) == {"healthy": 79, "suspect": 1}
    assert [(each.case.label, each.symptom) for each in search.suspicions] == [("2 30", death)]
    assert search.builds <= 17


def test_an_operator_that_falls_back_costs_one_small_build():
    search, verdicts = searched(falls_back=lambda case: True)

    assert (Counter(verdicts.values()), search.builds) == ({"unsupported": 6, "not tried": 74}, 1)


def test_a_rank_that_does_not_export_costs_none_of_the_other_cases():
    search, verdicts = searched(fails=lambda case: "unsupported" if is_3d(case) else "")

    assert all((verdicts[case.label] == "healthy") != is_3d(case) for case in CASES)
    assert not search.suspicions


def test_an_operator_that_does_not_export_costs_four_builds():
    search, verdicts = searched(fails=lambda case: "unsupported")

    assert (Counter(verdicts.values()), search.builds) == ({"unsupported": 3, "not tried": 77}, 4)


def test_no_case_that_fell_back_is_healthy_where_the_engine_gives_only_totals():
    _, verdicts = searched(falls_back=is_3d, tells=False)

    assert all((verdicts[case.label] == "healthy") != is_3d(case) for case in CASES)


def test_an_operator_is_not_cleared_by_the_cases_in_which_it_does_nothing():
    pools = [case_of(str(size), torch.avg_pool1d, torch.randn(2, 8), size) for size in (1, 2)]

    _, verdicts = searched(falls_back=lambda case: case.label == "2", cases=pools)

    assert verdicts == {"1": "unsupported", "2": "unsupported"}


def test_a_crash_that_no_case_repeats_alone_leaves_the_operator_in_doubt():
    crashes = iter(["crash"])

    _, verdicts = searched(fails=lambda case: next(crashes, ""))

    assert Counter(verdicts.values()) == {"healthy": 79, "inconclusive": 1}
