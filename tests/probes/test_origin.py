import torch
from torch import nn

from workbench.report.issue import issue
from workbench.results.investigation import select
from workbench.results.records import Origin

OVERRIDES_SILU = """
import torch

library = torch.library.Library("aten", "IMPL")
library.impl("silu", lambda x: x * torch.sigmoid(1.1 * x), "CPU")
"""


class Branching(nn.Module):
    def __init__(self, bound):
        super().__init__()
        self.bound = bound

    def forward(self, x):
        if not x.is_cpu:
            x = x.clone()
        x = x.tanh()
        if x.device.type == "cpu":
            return x.clamp(max=0.5)
        return -(-x).clamp(min=-self.bound)


def sample():
    return (torch.linspace(-3, 3, 64).view(4, 16),)


def test_a_branch_of_the_models_own_is_named_by_its_line(investigate, planted_device):
    inv = investigate(Branching(0.7), sample(), planted_device(), runs=1, probes=["origin"])

    (origin,) = select(inv, Origin)
    assert (origin.party, origin.project, inv.culprit) == ("model", "", None)
    assert origin.step.endswith(': if x.device.type == "cpu":)')


def test_a_harmless_branch_is_not_blamed_for_a_kernel(investigate, planted_device):
    inv = investigate(
        Branching(0.5), sample(), planted_device(dict(effect="scale", op="neg")), runs=1, probes=["origin"]
    )

    assert ([origin.party for origin in select(inv, Origin)], inv.culprit.op) == (["engine"], "aten.neg.default")


def test_a_kernel_that_a_plugin_replaced_is_the_plugins(investigate, tmp_path):
    (plugin := tmp_path / "kernels.py").write_text(OVERRIDES_SILU)
    inv = investigate(nn.Sequential(nn.Tanh(), nn.SiLU()), sample(), f"cpu,plugin={plugin}", runs=1, probes=["origin"])

    assert [(origin.party, origin.step) for origin in select(inv, Origin)] == [("plugin", "the plugin kernels.py")]
    assert (inv.culprit.op, inv.culprit.proven, issue(inv).link) == ("aten.silu.default", True, None)


class NormAcrossRows(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.linspace(1, 2, 8))

    def forward(self, x):
        return x / (x.pow(2).mean(-1) + 1e-5).sqrt() * self.gain


def test_onnx_runtime_1_32_fuses_a_mean_that_drops_its_axis(investigate):
    x = torch.linspace(-1, 3, 64).view(8, 8)
    inv = investigate(NormAcrossRows(), (x,), "onnxruntime", runs=1, probes=["origin", "workaround"])

    (origin,) = select(inv, Origin)
    assert (inv.culprit.op, inv.culprit.proven) == ("aten.mean.dim", True)
    assert "from the fused pattern pow → mean → add → sqrt → div → mul on" in issue(inv).title
    assert (origin.party, origin.project) == ("engine", "microsoft/onnxruntime")
    assert "SimplifiedLayerNormFusion" in origin.step and "SimplifiedLayerNormFusion" in inv.workarounds[0].code


class Guarded(nn.Module):
    def forward(self, x):
        return (x + 1e-8).log()


def test_the_optimizer_of_onnxscript_0_7_drops_a_small_guard(investigate):
    inv = investigate(Guarded(), (sample()[0].relu(),), "onnxruntime", runs=1, probes=["origin", "workaround"])

    assert [(origin.party, origin.project) for origin in select(inv, Origin)] == [("exporter", "microsoft/onnxscript")]
    assert "optimize=False" in inv.workarounds[0].change


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer1 = nn.Sequential(nn.Sequential(nn.Tanh()))
        self.register_buffer("total", torch.zeros(4, 16))

    def forward(self, x):
        return self.total.add_(self.layer1(x)) * 2


def test_a_file_that_cannot_keep_the_models_state_is_the_party(investigate, tmp_path):
    torch.onnx.export(Summing().eval(), sample(), path := tmp_path / "m.onnx", dynamo=False, do_constant_folding=False)
    model = Summing().eval()
    inv = investigate(model, [sample(), sample()], f"onnxruntime,file={path}", runs=1, probes=["origin"])

    assert [origin.party for origin in select(inv, Origin)] == ["file"]
    assert any("keeps state" in each.evidence for each in inv.hypotheses if each.probe == "export")
    assert (inv.culprit, issue(inv).link) == (None, None)
    assert "layer1.0.0" in inv.table("layers").module.tolist()  # Its node is /layer1/layer1.0/layer1.0.0/Tanh.
