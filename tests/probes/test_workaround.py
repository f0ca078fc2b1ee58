"""From a model that does not work to one that does, and its file."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import workbench as wb
from tests.quantized_models import mlp, with_an_outlier
from workbench.cli.summary import summary
from workbench.plots import range_by_layer


class Stream(nn.Module):
    """Like T5, it carries huge values from block to block, and clamps them in fp16."""

    def __init__(self):
        super().__init__()
        self.first, self.loud, self.norm = nn.Linear(16, 16), nn.Linear(16, 16), nn.LayerNorm(16)
        self.last = nn.Linear(16, 8)
        with torch.no_grad():
            self.first.weight *= 1000
            self.loud.weight[:4] *= 1000

    def forward(self, x):
        x = self.first(x)
        x = x + self.loud(x)
        if x.dtype == torch.float16:
            x = x.clamp(-64_504, 64_504)
        return self.last(self.norm(x))


class Scores(nn.Module):
    """The product that overflows is in a module's own forward, between its layers."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.out = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(8, 8)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1  # The values grow from step to step.
        x = x * 40**self.calls / 2
        scores = self.q(x) @ self.k(x).T
        return self.out(scores / scores.abs().max())


def seeded(make, samples=1):
    torch.manual_seed(0)
    return make().eval(), [(torch.randn(8, 16),) for _ in range(samples)]


def mend_of(inv):
    return json.loads((inv.folder / "report.json").read_text())["mend"]


def relative(got, want):
    return ((got - want).norm() / want.norm()).item()


def test_an_overflow_is_mended_by_lines_that_give_the_reported_error_on_other_inputs(investigate):
    model, samples = seeded(Stream, 2)
    inv = investigate(model, samples[0], "cpu,dtype=float16", runs=1, evaluate_on=samples)
    mend, scope = mend_of(inv), {}
    expected = model(*samples[1])
    exec(inv.workarounds[0].code, scope)

    assert (mend["keeps"], mend["held_out"], mend["file"]) == (["loud", "norm"], 8, None)
    assert mend["error_before"] > 0.1 and mend["error_after"] < 0.003
    assert relative(scope["mend"](model)(*samples[1]), expected) == pytest.approx(mend["error_after"], rel=0.01)
    assert model.last.weight.dtype == torch.float16
    assert inv.table("mend").recommended.tolist() == [False, True, False]
    assert "Keep loud and norm in fp32. On 8 held-out inputs" in " ".join(summary(inv).split())

    (loss,) = json.loads((inv.folder / "report.json").read_text())["half_precision"]
    assert loss["error"] > 0.1 and loss["backend_error"] < 0.01
    assert inv.table("ranges").query("problem == 'overflows'").module.tolist() == ["loud", ""]
    assert range_by_layer(inv).axes[0].texts[0].get_text() == "first: loud"


def test_a_later_step_that_overflows_between_layers_is_mended_for_the_whole_sequence(investigate):
    inv = investigate(*seeded(Scores, 2), "cpu,dtype=float16", runs=1, probes=["workaround"])

    mend = mend_of(inv)
    assert (inv.findings[0].kind, inv.findings[0].sample, mend["keeps"]) == ("overflow", 1, [""])
    assert mend["error_before"] == "Infinity" and mend["error_after"] < 0.003
    assert "It was not tried on other inputs" in mend["summary"]


def test_a_lone_fp16_file_is_mended_into_another_that_is_judged_too(investigate, tmp_path):
    from onnxruntime.transformers.onnx_model import OnnxModel

    model, ((x,),) = seeded(Stream)
    converted = OnnxModel(torch.onnx.export(model, (x,), verbose=False).model_proto)
    onnx.save(converted.model, tmp_path / "model_fp32.onnx")
    converted.convert_float_to_float16(use_symbolic_shape_infer=False)
    onnx.save(converted.model, path := tmp_path / "mended.onnx")
    theirs = path.read_bytes()

    # Its sums overflow on the way too, which is not the engine's fault.
    inv = investigate(path, backend="vulkan", runs=1, out=tmp_path, probes=["workaround"])

    mend = mend_of(inv)
    assert [finding.kind for finding in inv.findings] == ["overflow"]
    assert (len(mend["keeps"]), mend["file"], mend["file_verdict"]) == (4, "mended_2.onnx", "healthy")
    assert path.read_bytes() == theirs
    exec(inv.workarounds[0].code.replace('"model_', f'"{tmp_path}/model_'), {})
    for name in (mend["file"], "model_fp16.onnx"):
        (got,) = onnxruntime.InferenceSession(tmp_path / name).run(None, {"x": x.numpy()})
        assert relative(torch.tensor(got), model(x)) < 0.003
    # The inputs were made up, so the mend must hold for far larger ones.
    np.save(larger := tmp_path / "larger.npy", x.numpy() * 100)
    assert investigate(inv.folder / mend["file"], [larger], "vulkan", runs=1).verdict == "healthy"


def test_a_smaller_error_is_no_gain_unless_the_tasks_own_figure_gains(investigate):
    model, x = mlp(depth=4)
    with torch.no_grad():
        model[2].weight[:, 7] *= 200  # It sets each row's scale, and meets only zeros.
        model[0].bias[7] = -100
    case = wb.Case(model, (x,), metric=lambda output, expected: {"accuracy": 1.0})

    inv = investigate(case, backend="cpu,quantize=8w", runs=1)

    before, *_, after = inv.table("mend").itertuples()
    assert after.error < before.error / 4
    assert (mend_of(inv), inv.workarounds) == (None, [])
    assert "the task's own figure, accuracy, goes from 1 to 1" in summary(inv).replace("\n    ", " ")


def test_with_too_few_inputs_no_gain_is_claimed(investigate):
    model, x = mlp(depth=4)
    inv = investigate(with_an_outlier(model, 2), (x[:3],), "cpu,quantize=8da4w,group_size=16", runs=1)

    assert mend_of(inv) is None
    assert any("No gain can be claimed" in each.evidence for each in inv.hypotheses)


class CacheInTwoPlaces(nn.Module):
    """As in transformers, a plain object holds the same tensor as a buffer."""

    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(4, 8))
        self.cache = {"total": self.total}

    def forward(self, x):
        return self.cache["total"].add_(x.cos()).tanh()


def test_a_workaround_is_tried_on_a_model_whose_cache_shares_its_buffers(investigate, planted_device):
    device = planted_device(dict(effect="scale", op="cos"))
    steps = [(torch.randn(4, 8),) for _ in range(2)]

    inv = investigate(CacheInTwoPlaces(), steps, device, runs=1, probes=["workaround"])

    assert [workaround.title for workaround in inv.workarounds] == ["Run cos on the CPU"]
