"""All that a model's user can observe is judged, or said to be left out."""

import json
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import gelu

from workbench.graph.flat import Flat
from workbench.graph.tracing.observables import trace_observables

X = torch.linspace(-2, 2, 32).view(4, 8)


class Does(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("level", torch.ones(4, 8))

    def forward(self, *inputs):
        return self.function(self, *inputs)


def effects_of(function, *inputs):
    return trace_observables(Flat(Does(function)), inputs, lambda: Flat(Does(function)))[2]


def not_checked(inv):
    return json.loads((inv.folder / "report.json").read_text())["not_checked"]


@pytest.mark.parametrize(
    ("result", "judged", "in_python", "opaque"),
    [
        (lambda x: x.tolist(), ["1"], [], []),
        (lambda x: float(x.sum(0, keepdim=True)[:, :1]), ["1"], [], []),
        (lambda x: x.exp().numpy(), ["1"], [], []),
        (lambda x: [x.min().item(), 2 * x.max().item()], ["1.0"], ["1.1"], []),
        (
            lambda x: SimpleNamespace(scores=x.exp(), label="cat", size=x.shape[0]),
            ["1.scores", "1.size"],
            [],
            ["1.label"],
        ),
        (lambda x: torch.distributions.Normal(x.tanh(), x.exp()), ["1.loc", "1.scale"], [], []),
        (lambda x: [value + 1 for value in x[0].tolist()], [], ["1"], []),
        (lambda x: bool(x.long().abs().sum()), [], ["1"], []),
        (lambda x: time.perf_counter(), [], ["1"], []),
    ],
)
def test_each_part_of_a_result_is_traced_to_a_tensor_or_listed(result, judged, in_python, opaque):
    effects = effects_of(lambda _, x: (x + 1, result(x)), X)
    assert [each.name for each in effects.observables] == judged
    assert (effects.computed_in_python, effects.opaque) == (in_python, opaque)


def test_tells_what_a_model_changes_from_what_it_leaves_alone():
    def step(model, a, b, mean):
        a[1:].add_(b[1:])
        model.level = model.level * 2
        return nn.functional.batch_norm(b, mean, torch.ones(8), training=True)

    effects = effects_of(step, X, X, torch.ones(8))
    assert [each.name for each in effects.observables] == [
        "input 0 after the call",
        "buffer level after the call",
    ]
    assert (effects.kept_inputs, effects.changed_unseen) == ((1,), ["input 2"])


def saves_in_its_input(_, x):
    y = x + 1
    x[1:] = gelu(y)[1:]
    return y


def saves_in_a_buffer(model, x):
    model.level.add_(gelu(x))
    return x + 1


@pytest.mark.parametrize(
    ("function", "output"),
    [
        (lambda _, x: {"x": x + 1, "scores": gelu(x).tolist()}, "scores"),
        (lambda _, x: (x + 1, torch.distributions.Normal(gelu(x), x.exp())), "1.loc"),
        (saves_in_its_input, "input 0 after the call"),
        (saves_in_a_buffer, "buffer level after the call"),
    ],
)
def test_a_fault_that_no_returned_tensor_shows_is_found_and_proven(investigate, planted_device, function, output):
    inv = investigate(Does(function), (X,), planted_device(dict(effect="roll", op="gelu")), runs=1, probes=["locate"])

    assert set(inv.runs.output[inv.runs.status == "wrong"]) == {output}
    assert (inv.culprit.op, inv.culprit.proven) == ("aten.gelu.default", True)


def test_the_operators_behind_a_number_that_python_computes_are_judged(investigate, planted_device):
    model = Does(lambda _, x: (x + 1, gelu(x)[0, 0].item() * 2))
    inv = investigate(model, (X,), planted_device(dict(effect="roll", op="gelu")), runs=1, probes=[])
    assert inv.verdict == "faulty" and "aten.gelu.default" in inv.reason


def test_a_sound_device_is_healthy_on_all_of_it_in_every_call(investigate, planted_device):
    def everything(model, x):
        saves_in_a_buffer(model, x)
        return {"y": saves_in_its_input(model, x), "sum": x.sum().item(), "label": "cat"}

    inv = investigate(Does(everything), (X,), planted_device(), runs=6)

    assert (inv.verdict, inv.findings, inv.runs.output.nunique()) == ("healthy", [], 4)
    assert not_checked(inv)[0] == "No numbers were found in output label."


def test_a_later_stage_gets_only_the_tensors_that_were_returned(investigate):
    inv = investigate({"first": Does(saves_in_its_input), "second": nn.Tanh()}, (X,), runs=1)
    assert (inv.verdict, inv.runs.feed.tolist()) == ("healthy", ["input", "input", "chained"])


def test_an_input_that_the_model_leaves_alone_must_stay_as_it_was(investigate, planted_device):
    device = planted_device(dict(effect="overwrite_input", op="gelu"))
    inv = investigate(Does(lambda _, x: gelu(x).round()), (X,), device, runs=2, probes=["locate", "reduce"])

    assert "changed an input" in (inv.folder / "repro.py").read_text()
    assert inv.reason.startswith("Input 0 after the call is wrong in 2 of 2 runs")
    assert (inv.culprit.op, inv.culprit.proven) == ("aten.gelu.default", True)


def test_says_what_an_exported_model_does_not_show(investigate):
    inv = investigate(Does(saves_in_its_input), (X,), "onnxruntime", runs=1)

    assert (inv.verdict, inv.runs.output.tolist()) == ("healthy", ["output"])
    assert "The model changes input 0, which this backend does not show after a call." in not_checked(inv)


def test_executorch_returns_a_changed_input_and_is_judged_on_it(investigate):
    inv = investigate(nn.Sequential(nn.ReLU(inplace=True), nn.Tanh()), (X,), "executorch", runs=2)
    assert (inv.verdict, inv.runs.output.unique().tolist()) == ("healthy", ["output", "input 0 after the call"])


RETYPES = """
from dataclasses import dataclass
from workbench.backends.protocol import EngineInfo

@dataclass
class Retypes:
    documented: bool = False

    @property
    def engine_info(self):
        return EngineInfo(dtype_changes={"int64": "int32"} if self.documented else {})
    def describe(self):
        return {"engine": "retypes", "device": "CPU"}
    def load(self, model, inputs):
        return lambda *inputs: [y.int() for y in model(*inputs)]
"""


def test_another_dtype_is_a_fault_unless_the_engine_documents_it(investigate, tmp_path, monkeypatch):
    (tmp_path / "retyping_backend.py").write_text(RETYPES)
    (info := tmp_path / "retyping_backend-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: retyping-backend\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[workbench.backends]\nretypes = retyping_backend:Retypes\n")
    monkeypatch.syspath_prepend(tmp_path)
    model = Does(lambda _, x: x.argmax(1))

    silent = investigate(model, (X,), "retypes", runs=1, probes=["locate", "reduce"])
    documented = investigate(model, (X,), "retypes,documented=true", runs=1)

    assert (silent.verdict, documented.verdict) == ("faulty", "healthy")
    assert silent.culprit.op == "aten.argmax.default" and "y.dtype" in (silent.folder / "repro.py").read_text()
    assert "it is int32 where the model gives int64" in silent.reason
    assert "The engine returns int32 where the model gives int64" in documented.reason
