"""The caller's default dtype, precision flags and autocast reach every worker, and none of our own arithmetic."""

import pytest
import torch
from torch import nn

from workbench.cases.torch_settings import TorchSettings
from workbench.execution.reference.torch_defaults import own_arithmetic
from workbench.results.investigation import opened, select
from workbench.results.records import Engine, Reproducer


class MakesItsOwnTensors(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        return self.linear(x + torch.ones(16, device=x.device)).tanh()


@pytest.fixture(autouse=True)
def _torch_as_it_was():
    with TorchSettings().applied():
        torch.manual_seed(0)
        yield


def test_a_model_runs_in_the_callers_default_dtype(investigate):
    torch.set_default_dtype(torch.float16)

    inv = investigate(MakesItsOwnTensors(), (torch.randn(8, 16),), "cpu", runs=1)

    assert (inv.verdict, select(inv, Engine)[-1].dtype) == ("healthy", "float16")
    assert opened(inv).torch_settings == {"default_dtype": "float16"}
    assert torch.get_default_dtype() == torch.float16


def test_a_fault_that_needs_the_callers_settings_has_them_in_its_reproducer(investigate, planted_device):
    torch.set_default_dtype(torch.bfloat16)
    torch.backends.cudnn.benchmark = True
    when = "torch.backends.cudnn.benchmark and torch.get_default_dtype() == torch.bfloat16"
    device = planted_device(dict(effect="scale", op="tanh", when=when))

    inv = investigate(MakesItsOwnTensors(), (torch.randn(8, 16),), device, runs=1, probes=["locate", "reduce"])

    assert (inv.verdict, inv.culprit.op) == ("faulty", "aten.tanh.default")
    (reproducer,) = select(inv, Reproducer)  # It is saved only if it failed in a fresh process.
    assert "torch.backends.cudnn.benchmark = True" in reproducer.code


def test_an_autocast_around_the_call_is_the_models_precision(investigate):
    with torch.autocast("cpu"):
        inv = investigate(MakesItsOwnTensors(), (torch.randn(8, 16),), "cpu", runs=1)

    assert (inv.verdict, select(inv, Engine)[-1].dtype) == ("healthy", "bfloat16")


def test_our_own_arithmetic_stays_in_float32():
    torch.set_default_dtype(torch.float16)

    with torch.autocast("cpu"), own_arithmetic():
        made = [torch.rand(2), torch.tensor([[0.1]]), torch.full((1,), 0.1), torch.eye(2) @ torch.eye(2)]
        whole = torch.arange(2)

    assert ({tensor.dtype for tensor in made}, whole.dtype) == ({torch.float32}, torch.int64)
