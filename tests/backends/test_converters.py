"""OpenVINO, ncnn and LiteRT, beyond conformance. The bugs are real, and those of the pinned releases."""

import re
from importlib.metadata import PackageNotFoundError

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb
from workbench.backends.ncnn.cpu import Ncnn
from workbench.backends.openvino.runtime import OpenVino
from workbench.backends.recipes.as_backend import Script
from workbench.backends.recipes.rewrites import rewrite_workarounds, split_workarounds
from workbench.backends.spec import parse_spec
from workbench.execution.sessions import survey
from workbench.report.issue import issue
from workbench.results.investigation import select
from workbench.results.records import Engine, Origin, Workaround


class Around(nn.Module):
    """One call between two convolutions."""

    def __init__(self, call):
        super().__init__()
        self.first, self.call, self.last = nn.Conv2d(2, 2, 1), call, nn.Conv2d(2, 2, 1)

    def forward(self, x):
        return (self.last(self.call(self.first(x))),)


def around(call):
    torch.manual_seed(0)
    return Around(call).eval(), (torch.randn(1, 2, 3, 5),)


def far_log_sigmoid(x):
    return F.logsigmoid(x * 300)


def circular_pad(x):
    return F.pad(x, (1, 1, 1, 1), mode="circular")


def test_openvino_2026_5_converts_log_sigmoid_to_the_log_of_a_sigmoid(investigate):
    inv = investigate(*around(far_log_sigmoid), "openvino", runs=1, probes=["origin", "workaround"])

    assert (inv.culprit.op, inv.culprit.engine_op) == ("aten.log_sigmoid.default", "Sigmoid, Log")
    assert inv.culprit.proven
    assert select(inv, Origin)[0].step == "OpenVINO's converter"
    assert select(inv, Workaround)[0].title == "Decompose log_sigmoid into simpler operators"
    assert re.search(r"OPENVINO_TELEMETRY_OPTOUT'\] = '1'\n(.*\n)*import openvino", select(inv, Workaround)[0].code)
    assert issue(inv).link.startswith("https://github.com/openvinotoolkit/openvino/issues/new?template=bug.yml")
    assert "CPU plugin" in issue(inv).fields["Device used for inference"]
    assert issue(inv).fields["Framework"].strip() == "PyTorch"


def test_openvino_2026_5_misdivides_an_overhanging_window_and_no_reference_kernel_can_say_where(investigate):
    inv = investigate(
        nn.AvgPool2d(4, 2, 1, ceil_mode=True), (torch.randn(1, 2, 3, 5),), "openvino", runs=1, probes=["origin"]
    )

    assert (inv.culprit.op, inv.culprit.proven) == ("aten.avg_pool2d.default", True)
    assert select(inv, Origin)[0].step == "OpenVINO's converter or OpenVINO's CPU plugin"


# Its pool that divides a last window as if it were whole is in the notebook.
def test_a_reference_that_borrows_openvinos_wrong_pool_does_not_clear_a_lone_file(investigate, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENVINO_TELEMETRY_OPTOUT", "1")
    import openvino

    x = openvino.opset14.parameter([1, 2, 3, 5], openvino.Type.f32)
    y = openvino.opset14.avg_pool(x, [2, 2], [1, 1], [1, 1], [4, 4], False, "ceil_torch")
    openvino.save_model(openvino.Model([openvino.opset14.clamp(y, -9, 9)], [x]), tmp_path / "m.xml")

    inv = investigate(tmp_path / "m.xml", backend="openvino,precision=f32", runs=1)

    assert inv.verdict == "inconclusive"
    assert "One suspect is left: the AvgPool node" in inv.reason


@pytest.mark.parametrize(("layer", "op"), [(nn.LogSigmoid(), "log_sigmoid"), (nn.CircularPad2d(1), "pad")])
def test_pnnx_20261020_converts_these_wrongly(investigate, layer, op):
    image = torch.linspace(-200, 10, 30).view(1, 2, 3, 5)
    inv = investigate(layer, (image,), "ncnn,fp16=false", runs=1, probes=["locate"])

    assert (inv.verdict, inv.culprit.op, inv.culprit.proven) == ("faulty", f"aten.{op}.default", True)


def test_litert_torch_0_10_resizes_by_the_sizes_in_place_of_the_scale(investigate):
    resize = nn.Upsample(scale_factor=1.5, mode="bilinear")
    inv = investigate(resize, (torch.randn(1, 1, 3, 3),), "litert", runs=1, probes=["origin"])

    assert (inv.culprit.op, inv.culprit.proven) == ("aten.upsample_bilinear2d.vec", True)
    assert select(inv, Origin)[0].step == "litert-torch's conversion"
    assert select(inv, Engine)[0].facts["torch"].startswith("2.13.")
    assert issue(inv).link.startswith("https://github.com/google-ai-edge/litert-torch/issues/new?template=bug_report")


def test_ncnn_names_the_operator_that_pnnx_passes_over_in_silence(investigate):
    with pytest.raises(wb.UnavailableError, match=r"ncnn has no layer.*stops it is aten\.cumprod\.default.*the rest"):
        investigate(*around(lambda x: x.cumprod(-1)), "ncnn")


def test_ncnn_vulkan_does_not_take_the_cpu_when_there_is_no_driver(investigate, tmp_path):
    with pytest.raises(wb.UnavailableError, match="no Vulkan device"):
        investigate(*around(torch.tanh), "ncnn-vulkan", env={"VK_DRIVER_FILES": str(tmp_path / "none.json")})


def test_a_layer_with_no_shader_does_not_clear_ncnn_vulkan(investigate):
    inv = investigate(nn.GLU(), (torch.randn(1, 2, 3, 4),), "ncnn-vulkan,fp16=false", runs=1, probes=())

    assert inv.verdict == "inconclusive"
    assert "fell back to the CPU" in inv.reason


def test_openvino_is_held_to_the_precision_that_its_device_chose():
    facts = {"INFERENCE_PRECISION_HINT": "bf16"}

    assert OpenVino().narrows_to(facts) == ("bfloat16", "its default INFERENCE_PRECISION_HINT=bf16")
    assert [s.options for s in OpenVino().switches(facts) if s.about == "precision"] == [{"precision": "f32"}]
    assert OpenVino().narrows_to({"INFERENCE_PRECISION_HINT": "f32"})[0] is None


def test_openvino_takes_no_device_that_may_move_the_model(investigate):
    with pytest.raises(wb.UnavailableError, match="finds no device AUTO"):
        investigate(*around(torch.tanh), "openvino,device=AUTO")


class Refuses:
    """Runs a model in torch, unless that holds this operator or takes its weights as inputs."""

    def __init__(self, op):
        self.op = op

    def load(self, model, inputs):
        assert self.op not in model.code and len(inputs) == 1
        return lambda *values: torch.utils._pytree.tree_leaves(model(*values))


@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("avg_pool2d.default", nn.AvgPool2d((2, 4), 2, 1, ceil_mode=True, count_include_pad=False)),
        ("adaptive_avg_pool2d.default", nn.AdaptiveAvgPool2d((2, 3))),
        ("upsample_bicubic2d.vec", nn.Upsample(scale_factor=(1.5, 0.7), mode="bicubic")),
        ("pad.default", circular_pad),
    ],
)
def test_a_rewritten_model_lacks_the_operator_and_computes_the_same(op, call):
    model, inputs = around(call)
    backend, ops = Refuses(f"aten.{op}"), [f"aten.{op}"]
    for _, recipe in [rewrite_workarounds(backend, ops)[1], *split_workarounds(backend, ops)]:
        torch.testing.assert_close(tuple(Script(recipe).load(model, inputs)(*inputs)), model(*inputs))


def test_a_missing_engine_names_its_extra(monkeypatch):
    def version(package):
        raise PackageNotFoundError(package)

    monkeypatch.setattr("workbench.backends.pytorch.exported.version", version)
    for backend, extra in ((Ncnn(), "ncnn"), (OpenVino(), "openvino")):
        with pytest.raises(wb.UnavailableError, match=rf"numerics-workbench\[{extra}\]"):
            backend.describe()


def test_litert_has_one_environment_of_its_own_unless_another_is_named():
    own = parse_spec("litert")

    assert {"litert-torch==0.10.0", "torch==2.13.0"} <= set(own.release.requirements)
    assert own.get("python") == parse_spec("litert,release=0.10.0").get("python")
    assert "torch==2.13.0" not in parse_spec("litert,release=0.11.0").release.requirements
    assert parse_spec("litert,python=python3").release is None


def test_listing_the_backends_builds_no_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_RELEASES", str(tmp_path))
    monkeypatch.setattr(survey, "backend_names", lambda: ["litert"])
    (found,) = survey.survey()

    assert not found.usable and "workbench backends --install litert" in found.detail
    assert not any(tmp_path.iterdir())


def test_a_first_input_that_openvino_drops_as_unused_is_no_fault(investigate):
    class SecondOnly(nn.Module):
        def forward(self, unused, x):
            return x * 2

    inv = investigate(SecondOnly(), (torch.randn(2, 3), torch.randn(4)), "openvino", runs=1)

    assert inv.verdict == "healthy"
