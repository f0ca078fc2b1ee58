"""QNN 2.51 and OpenVINO 2026.5 behind ExecuTorch 1.6.0 and ONNX Runtime, on real bugs of those releases."""

import json
import subprocess
import sys
from importlib.metadata import PackageNotFoundError

import pytest
import torch
from torch import nn

import workbench as wb
from workbench.backends.spec import parse_spec
from workbench.results.errors import InputError, UnavailableError
from workbench.results.investigation import select
from workbench.results.records import Engine, Origin, Workaround


def after_a_convolution(layer):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 3, 1), layer).eval(), (torch.randn(1, 2, 7, 7),)


@pytest.fixture(scope="module")
def resized(tmp_path_factory):
    case = after_a_convolution(nn.Upsample(scale_factor=1.5, mode="bilinear"))
    out = tmp_path_factory.mktemp("qnn") / "out"
    return wb.investigate(
        *case, "executorch-qnn,chip=SM8750", runs=1, probes=["reduce", "workaround"], out=out, progress=False
    )


def test_the_qnn_delegate_resizes_by_sizes_and_not_by_the_scale(resized):
    culprit = resized.culprit
    assert (resized.verdict, culprit.op, culprit.proven) == ("faulty", "aten.upsample_bilinear2d.vec", True)
    assert select(resized, Workaround)[0].title == "Keep upsample_bilinear2d out of QNN"


def test_every_file_says_that_it_was_an_emulator(resized):
    assert "emulator of the SM8750" in select(resized, Engine)[0].device
    (warning,) = json.loads((resized.folder / "report.json").read_text())["warnings"]
    assert "ran on an emulator" in warning
    assert all(warning in (resized.folder / name).read_text() for name in ("issue.md", "report.html"))


def test_the_reproducer_needs_no_variables_and_turns_the_download_off_first(resized, tmp_path):
    script = resized.folder / "repro.py"
    assert script.read_text().index("QNN_SDK_ROOT") < script.read_text().index("from executorch")

    ran = subprocess.run([sys.executable, script], env={"HOME": str(tmp_path)}, capture_output=True, text=True)

    assert ran.returncode == 1 and "Wrong: got" in ran.stderr


def test_a_fault_that_openvino_has_by_itself_is_not_the_delegates(investigate):
    case = after_a_convolution(nn.AvgPool2d(4, 2, 1, ceil_mode=True))
    inv = investigate(*case, "executorch-openvino", runs=1, probes=["origin"])

    assert (inv.verdict, inv.culprit.op, inv.culprit.proven) == ("faulty", "aten.avg_pool2d.default", True)
    assert select(inv, Origin)[0].project == "openvinotoolkit/openvino"


def test_the_qnn_providers_softplus_is_far_coarser_than_fp16(investigate):
    inv = investigate(
        nn.Softplus(), (torch.linspace(-3, 3, 256),), "onnxruntime,provider=qnn", runs=1, probes=["origin"]
    )

    assert (inv.verdict, inv.culprit.op, inv.culprit.proven) == ("faulty", "aten.softplus.default", True)
    assert "onnxruntime/onnxruntime-qnn/issues/new?template=07-general.yml" in (inv.folder / "issue.md").read_text()


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ("onnxruntime,provider=QNN,chip=SM9999", "Use one of SM8450"),
        ("onnxruntime,provider=QNN,chip=SM8650,provider_options={'soc_model': 57}", "only one of the two"),
        ("executorch-qnn,blocklist=geloo", "no ATen operator"),
        ("executorch-openvino,precision=half", "Use one of: f32"),
    ],
)
def test_a_wrong_option_is_refused_at_once(spec, said):
    with pytest.raises(InputError, match=said):
        parse_spec(spec)


@pytest.mark.parametrize(
    ("spec", "extra"),
    [("executorch-qnn", "qnn"), ("executorch-openvino", "executorch-openvino")],
)
def test_a_missing_package_names_its_extra(monkeypatch, spec, extra):
    def missing(package):
        raise PackageNotFoundError(package)

    monkeypatch.setattr("workbench.backends.pytorch.exported.version", missing)
    kind, options = parse_spec(spec).backend()
    with pytest.raises(UnavailableError, match=rf"numerics-workbench\[{extra}\]"):
        kind(**options).describe()


@pytest.mark.parametrize("spec", ["executorch-qnn", "executorch-openvino,precision=bf16", "onnxruntime,provider=QNN"])
def test_every_workaround_prints_as_a_script_with_its_telemetry_and_downloads_off(spec):
    kind, options = parse_spec(spec).backend()
    backend = kind(**options)

    for _, recipe in backend.workarounds(["aten.avg_pool2d.default"]):
        compile(recipe, "recipe", "exec")
        before_torch = recipe.partition("\nimport torch\n")[0]
        assert all(f"os.environ[{name!r}]" in before_torch for name in backend.engine_info.no_telemetry)


def test_a_blocked_operator_leaves_the_delegate_even_if_that_takes_it_whole(investigate):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Hardswish(), nn.Tanh()).eval()
    inv = investigate(model, (torch.randn(3, 8),), "executorch-qnn,blocklist=linear", runs=1, probes=())

    (engine,) = select(inv, Engine)
    assert inv.verdict == "healthy", inv.reason
    assert "aten.mm.out" in engine.placement and "In spite of" not in engine.placement
