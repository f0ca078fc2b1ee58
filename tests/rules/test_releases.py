import itertools
import re

import pytest
from packaging.version import Version

from workbench.rules.releases import ReleaseSearch

VERDICTS = {"x": "faulty", ".": "healthy", "?": "inconclusive"}


def search(history, investigated, bisect, most=99):
    """`history` has a character for each of 1.0, 1.1 and so on: x is wrong, . is right, and ? does not run."""
    truth = {Version(f"1.{minor}"): VERDICTS[mark] for minor, mark in enumerate(history)}
    plan, verdicts = ReleaseSearch(Version(investigated), list(truth), bisect), {}
    while len(verdicts) < most and (release := plan.next_release(verdicts)):
        assert release not in verdicts
        verdicts[release] = truth[release]
    return plan.summary(verdicts), verdicts


@pytest.mark.parametrize(
    ("history", "investigated", "line", "tried"),
    [
        ("..xxxx", "1.3", "Still wrong in 1.5, the newest.", 1),
        ("..xxxx", "1.5", "Still wrong in 1.5, the newest.", 0),
        ("..xx..", "1.3", "Fixed in 1.5: upgrade.", 1),
        ("..xxx?", "1.3", "Wrong in 1.3. 1.5, the newest, could not run.", 1),
        ("......", "1.6.dev1", "First wrong in 1.6.dev1, which is not published yet.", 1),
    ],
)
def test_tries_only_the_newest_unless_asked_to_bisect(history, investigated, line, tried):
    summary, verdicts = search(history, investigated, bisect=False)

    assert (summary, len(verdicts)) == (line, tried)


@pytest.mark.parametrize(
    ("history", "investigated", "line"),
    [
        ("xxx.....", "1.1", "Fixed in 1.3: upgrade."),
        ("xxx?....", "1.1", "Fixed in 1.4: upgrade. 1.3 could not run."),
        ("xxx....?", "1.1", "Fixed in 1.3: upgrade. 1.7, the newest, could not run."),
        ("..xxxxxx", "1.6", "First wrong in 1.2. Still wrong in 1.7, the newest."),
        (".......x", "1.7", "First wrong in 1.7, the newest."),
        (
            ".??xxxxx",
            "1.6",
            "Still wrong in 1.7, the newest. It went wrong after 1.0, and by 1.3. 1.1, 1.2 could not run.",
        ),
        ("??xxxxxx", "1.6", "Still wrong in 1.7, the newest. Already wrong in 1.2. 1.0, 1.1 could not run."),
        ("xxxxxxxx", "1.6", "Still wrong in 1.7, the newest. Already wrong in 1.0, the oldest that is supported."),
    ],
)
def test_bisects_to_the_fix_or_else_to_the_first_wrong_release(history, investigated, line):
    assert search(history, investigated, bisect=True)[0] == line


def test_a_bisection_of_32_releases_tries_at_most_six():
    assert max(len(search("." * first + "x" * (32 - first), "1.30", True)[1]) for first in range(31)) == 6


def test_claims_only_what_was_run_whatever_the_history_and_wherever_it_stops():
    for history, own, most in itertools.product(itertools.product("x.?", repeat=5), range(5), (0, 1, 2, 99)):
        if history[own] != "x":
            continue
        summary, verdicts = search(history, f"1.{own}", True, most)
        known = {release.minor: verdict for release, verdict in verdicts.items()} | {own: "faulty"}
        for minor in map(int, re.findall(r"[Ww]rong in 1\.(\d)", summary)):
            assert known[minor] == "faulty"
        for minor in map(int, re.findall(r"First wrong in 1\.(\d)", summary)):
            assert known[minor - 1] == "healthy"
        for minor in map(int, re.findall(r"Fixed in 1\.(\d)", summary)):
            assert known[minor] == "healthy"
            assert all(verdict != "faulty" for later, verdict in known.items() if later > minor)
            assert known.get(minor - 1) == "faulty" or re.search(rf"1\.{minor - 1} (could|was|were) not", summary)
        assert ("Still wrong" in summary or "First wrong in 1.4" in summary) == (known.get(4) == "faulty")
