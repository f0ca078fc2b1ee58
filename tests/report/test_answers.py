import re

import pytest
from bs4 import BeautifulSoup

from tests.plots import builders
from tests.plots.builders import BACKEND
from tests.report.test_issue import rendered
from workbench.cli.summary import summary
from workbench.report.answers import QUESTIONS
from workbench.report.changes import Change
from workbench.report.issue import issue
from workbench.report.page import page
from workbench.report.summary import summarize
from workbench.results import records as r

WRONG = r.Finding("wrong", BACKEND, "model", "It is wrong.")


def said(inv):
    answers = summarize(inv).outcomes[0].answers
    return {each.name: " ".join([each.short, *(one.text for one in each.statements)]).strip() for each in answers}


def test_every_view_leads_with_the_same_answers_in_the_same_order(located):
    html = BeautifulSoup(page(located, issue(located), [], include_data=False), "html.parser").main.text
    answers = [located.reason, located.culprit.op, "pytorch/executorch", located.workarounds[0].title]
    in_order = ".*?".join(re.escape(text) for pair in zip(QUESTIONS.values(), answers, strict=True) for text in pair)

    for view in (summary(located), rendered(issue(located).markdown).text, html):
        assert re.search(in_order, " ".join(view.split()))


def test_what_has_not_been_asked_is_said_to_be_open(builder):
    assert said(builder.add(WRONG)) == {
        "bug": "Yes. It is wrong.",
        "cause": "Not known yet.",
        "party": "Not known yet.",
        "cure": "No workaround has been sought yet.",
    }


def test_a_healthy_result_has_only_the_first_answer(healthy):
    assert [(name, text[:3]) for name, text in said(healthy).items()] == [("bug", "No.")]


def test_a_stale_file_leads_the_cause_and_is_reported_to_nobody(builder):
    weights = r.Hypothesis(BACKEND, "model", "export", "Is it the export?", "confirmed", "It holds other weights.")
    found = said(builder.add(WRONG, weights, r.Origin(BACKEND, "model", "the export of m.onnx", "", "file")))

    assert found["cause"] == "The file is not the model. It holds other weights."
    assert found["party"] == "The export of m.onnx."
    assert "Report" not in found["cure"]


def test_an_overflow_beside_a_wrong_operator_is_part_of_the_cause(builder):
    wrong = r.Finding("all-zero", BACKEND, "model", "It is zero.", (r.Culprit("ReduceMean", "norm"),))
    narrow = r.HalfPrecision(BACKEND, "model", "It overflows in wo.", "float16")
    found = said(builder.add(wrong, narrow, r.Conditions(BACKEND, "model", overflows=True)))

    assert found["cause"] == "An overflow, and a wrong operator as well. It overflows in wo. ReduceMean in module norm"


def test_a_recording_promises_no_later_answer_and_says_what_would_give_one(tmp_path):
    inv = builders.Builder(tmp_path, backends=("recorded",)).add(r.Finding("wrong", "recorded", "model", "It is off."))
    found = said(inv)

    assert (found["cause"], found["party"]) == ("Not known.", "Not known.")
    assert found["cure"].startswith("Run the model itself on that device")


def test_an_overflow_is_not_told_again_as_a_cost_of_half_precision(builder):
    overflow = r.Finding("overflow", BACKEND, "model", "It overflows.", (r.Culprit("Gemm", "wo"),))
    found = said(builder.add(overflow, r.HalfPrecision(BACKEND, "model", "It overflows in wo.", "float16")))

    assert found["cause"] == "An overflow. Gemm in module wo"
    assert "in wo" not in found["bug"]


@pytest.mark.parametrize(("before", "shown"), [(float("inf"), "NaN or infinity"), (0.44, "44%")])
def test_a_mend_is_given_as_before_and_after(builder, before, shown):
    mend = r.Mend(BACKEND, "model", "Keep it wide.", (), before, 0.011, file="mended.onnx", file_verdict="healthy")
    rows = ({"bytes": 8100, "seconds": 0.002}, {"bytes": 11000, "seconds": 0.003, "recommended": True})
    inv = builder.add(WRONG, mend, r.Table("mend", BACKEND, "model", rows))

    (statement,) = summarize(inv).outcomes[0].answers[-1].statements
    assert statement.changes == (
        Change("verdict", "faulty", "healthy"),
        Change("error", shown, "1.1%"),
        Change("size", "8.1 kB", "11 kB"),
        Change("time of a call", "2 ms", "3 ms"),
    )
