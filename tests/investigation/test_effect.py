import json

import pytest
import torch
from torch import nn

import workbench as wb
from workbench.cli.summary import summary
from workbench.results.effect import FaultEffect
from workbench.results.investigation import select

QUICK = {"runs": 1, "probes": []}
GENERATOR = torch.Generator().manual_seed(0)
SAMPLES = [(torch.randn(4, 10, generator=GENERATOR),) for _ in range(3)]


def effect_of(inv):
    (found,) = select(wb.load(inv.folder), FaultEffect)
    return found.effect


def test_garbage_and_a_small_error_read_differently_in_every_view(investigate, planted_device):
    case = wb.Case(nn.Tanh(), SAMPLES, task="classification")
    devices = [planted_device(dict(effect="scale", op="tanh", factor=by)) for by in (-1, 1.0005)]

    garbage, small = (investigate(case, backend=device, **QUICK) for device in devices)

    assert (garbage.verdict, small.verdict) == ("faulty", "faulty")
    assert effect_of(garbage).summary == (
        "On 3 samples: top-1 agreement 0% (0 of 12) and top-5 agreement 0% (0 of 12); "
        "relative error 200%, cosine -1.000."
    )
    words = "On 3 samples: top-1 agreement 100% (12 of 12)"
    files = [(small.folder / name).read_text() for name in ("issue.md", "report.html")]
    for view in (*files, summary(small), small._repr_html_()):
        assert words in view
    (saved,) = json.loads((small.folder / "report.json").read_text())["effects"]
    assert (saved["samples"], saved["task"], saved["guessed"]) == (3, "classification", False)
    assert saved["figures"]["error"] == pytest.approx(5e-4, rel=1e-3)


def test_a_fault_in_an_early_stage_is_followed_to_the_models_output(investigate, planted_device):
    def largest(output, expected):
        return output.max()

    case = wb.Case({"encoder": nn.Tanh(), "head": nn.Sigmoid()}, SAMPLES, metric=largest)

    effect = effect_of(investigate(case, backend=planted_device(dict(effect="zero", op="tanh")), **QUICK))

    assert effect.metric == {"largest": 0.5}  # the sigmoid of zero
    assert effect.summary.endswith("That is the output of head, when it follows the faulty encoder.")


def test_a_metric_that_raises_costs_nothing_else_and_stays_text(investigate, planted_device):
    def metric(output, expected):
        raise ValueError("<b>no labels</b>")

    device = planted_device(dict(effect="nan_row", op="tanh", rate=0.5))
    inv = investigate(wb.Case(nn.Tanh(), SAMPLES[:1], metric=metric), backend=device, runs=12, probes=[])

    effect = effect_of(inv)
    assert (inv.verdict, effect.metric_error) == ("faulty", "ValueError: <b>no labels</b>")
    assert "are NaN or infinite" in effect.summary
    assert effect.summary.endswith("That is the worst of 12 runs.")
    assert "&lt;b&gt;no labels" in inv._repr_html_()
    assert json.loads((inv.folder / "report.json").read_text())["effects"][0]["figures"]["error"] == "NaN"


@pytest.mark.parametrize(
    ("options", "message"), [({"task": "vision"}, "Use one of"), ({"metric": "psnr"}, "use task=")]
)
def test_a_wrong_task_or_metric_is_refused_at_once(options, message):
    with pytest.raises(wb.InputError, match=message):
        wb.Case(nn.Tanh(), SAMPLES, **options)
