import pytest
import torch
from torch import nn

from workbench.graph.tracing.trace import trace
from workbench.graph.weights import revealing_values


class Model(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.compute, self.weight = compute, nn.Parameter(torch.randn(4, 4))
        self.register_buffer("order", torch.tensor([1, 0, 3, 2]))

    def forward(self, x):
        return self.compute(self, x)


@pytest.mark.parametrize(
    ("compute", "reveals"),
    [
        (lambda m, x: (m.weight * 0.25).tanh(), True),
        (lambda m, x: m.weight.type_as(x) + torch.zeros_like(x), True),
        (lambda m, x: m.weight[0].expand_as(x) * 2, True),
        (lambda m, x: nn.functional.embedding(x.argmax(-1), m.weight).t().contiguous(), True),
        (lambda m, x: torch.cat([m.weight[:1], x]), True),
        (lambda m, x: torch.cat([m.weight[:1], x]).tanh(), False),
        (lambda m, x: nn.functional.linear(x, m.weight * 0.25), False),
        (lambda m, x: x[m.order], False),
        (lambda m, x: torch.cat([x, torch.ones(1, 4)]), False),
    ],
)
def test_a_value_reveals_weights_if_it_is_computed_from_them_alone_or_holds_copies(compute, reveals):
    graph = trace(Model(compute), (torch.randn(4, 4),))[0]
    assert (graph.outputs[0] in revealing_values(graph)) == reveals
