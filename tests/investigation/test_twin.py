"""A model with fused or GPU-only kernels is judged against its plain twin."""

import copy

import pytest
import torch
from torch import nn

import workbench as wb
from workbench.cases.twin import with_twin
from workbench.results.errors import InputError
from workbench.results.investigation import select
from workbench.results.records import Origin


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(32) + 0.5)

    def forward(self, x):
        return x.tanh() * self.weight


class FusedScale(Scale):
    """Like a Triton kernel, it refuses the CPU, and computes where torch does not see."""

    gain = 1.0

    def forward(self, x):
        if x.device.type == "cpu":
            raise ValueError("this kernel needs a device")
        result = x.cpu().float().tanh().numpy() * self.weight.cpu().float().detach().numpy() * self.gain
        return torch.from_numpy(result).to(x.dtype).to(x.device)


class Net(nn.Module):
    def __init__(self, kind, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), kind()) for _ in range(3)))

    def forward(self, x, offset=0.0):
        return self.blocks(x) + offset


def samples():
    return [dict(offset=1.0, x=torch.randn(8, 32)), dict(x=torch.randn(5, 32))]


def test_a_model_that_needs_its_device_is_told_to_pass_its_twin(investigate, planted_device):
    with pytest.raises(InputError, match="pass its plain twin as --against"):
        investigate(Net(FusedScale), samples(), planted_device())


def test_a_sound_one_is_healthy_in_half_precision(investigate, planted_device):
    inv = investigate(Net(FusedScale), samples(), planted_device(), against=Net(Scale), dtype="bfloat16", runs=1)

    assert inv.verdict == "healthy"


def test_the_first_module_that_parts_is_named_and_a_rerun_keeps_the_twin(investigate, planted_device, tmp_path):
    model, inputs, device = Net(FusedScale), samples(), planted_device()
    model.blocks[1][1].gain = 1.01

    inv = investigate(model, inputs, device, against=Net(Scale), runs=1, probes=["origin", "reduce"])

    assert [(c.op, c.module, c.proven) for c in inv.findings[0].culprits] == [
        ("FusedScale.forward", "blocks.1.1", True)
    ]
    assert [origin.party for origin in select(inv, Origin)] == ["model"]
    assert not (inv.folder / "repro.py").exists()
    assert wb.rerun(inv, device, runs=1, probes=(), out=tmp_path / "again", progress=False).verdict == "faulty"
    with pytest.raises(InputError, match="judged against Net"):
        wb.rerun(inv.folder, device, case=(model, inputs))


def test_a_folded_batch_norm_is_no_fault_beside_a_wrong_weight(investigate):
    torch.manual_seed(0)
    twin = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3)).eval()
    twin[1].running_var.uniform_(0.3, 2)
    model = copy.deepcopy(twin)
    model[0], model[1] = nn.utils.fuse_conv_bn_eval(model[0], model[1]), nn.Identity()
    model[3].weight.data[2] *= 1.5

    inv = investigate(model, (torch.randn(1, 3, 12, 12),), against=twin, runs=1, probes=["locate"])

    assert [culprit.module for culprit in inv.findings[0].culprits] == ["3"]
    assert "3.weight" in inv.culprit.evidence


def test_a_twin_with_unrelated_weights_is_refused():
    with pytest.raises(InputError, match=r"twin\.load_state_dict"):
        with_twin(wb.Case(Net(FusedScale), samples()), Net(Scale, seed=1))


def test_a_twin_is_rounded_as_the_model_is_and_the_users_own_is_left_alone():
    twin = Net(Scale)

    case = with_twin(wb.Case(Net(FusedScale).bfloat16(), samples()), twin)

    assert {weight.dtype for weight in case.against["model"].parameters()} == {torch.bfloat16}
    assert {weight.dtype for weight in twin.parameters()} == {torch.float32}


@pytest.mark.parametrize("option", [dict(reference="cpu,threads=1"), dict(quantize="8da4w")])
def test_what_does_not_go_with_a_twin_is_refused(investigate, option):
    with pytest.raises(InputError, match="against"):
        investigate(Net(Scale), samples(), against=Net(Scale), **option)
