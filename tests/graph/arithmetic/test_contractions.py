import pytest
import torch
from torch import nn

from workbench.graph.arithmetic import contractions
from workbench.graph.arithmetic.cost import peak_bytes
from workbench.graph.arithmetic.evaluate import Arithmetic
from workbench.graph.tracing.tap import Observation, Tap
from workbench.graph.tracing.trace import trace
from workbench.graph.tracing.watch import watching
from workbench.judging.operators.check import judge_operator


class Scan(nn.Module):
    def forward(self, c, b):
        return ((c[:, None] * b).sum(-1),)


@pytest.fixture(autouse=True)
def _small_products_are_huge(monkeypatch):
    monkeypatch.setattr(contractions, "_HUGE", 1000)
    torch.manual_seed(0)


def test_the_reference_never_holds_the_product():
    c, b = torch.randn(40, 64), torch.randn(30, 64)
    graph, _ = trace(Scan(), (c, b))

    torch.testing.assert_close(Arithmetic(graph).run((c, b))[0], c.double() @ b.double().T)
    assert peak_bytes(graph) < 40 * 30 * 64 * 8 / 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tap_judges_the_pair_without_copying_the_product(dtype):
    seen = []
    with watching(model := Scan(), Tap(seen.append, lambda site: None, ())):
        model(torch.randn(40, 64).to(dtype), torch.randn(30, 64).to(dtype))
    pair = seen[-1]

    assert max(tensor.numel() for each in seen for tensor in each.inputs + each.outputs) == 40 * 64
    assert judge_operator(pair).status == "ok"
    assert judge_operator(Observation(pair.graph, pair.inputs, (pair.outputs[0] * 1.1,))).status == "wrong"
