import torch
from torch import nn

from workbench.graph.arithmetic.evaluate import Arithmetic
from workbench.graph.flat import Flat
from workbench.graph.tracing.trace import trace


class Reshaping(nn.Module):
    def forward(self, x):
        y = x * 2
        first_row = y[0]
        y.unsqueeze_(0).transpose_(1, 2).squeeze_(0).relu_()
        return y, first_row + 1


def test_a_view_that_is_taken_in_place_has_a_reference():
    x = torch.randn(4, 10)

    graph, outputs = trace(Flat(Reshaping()), (x,))

    for got, want in zip(Arithmetic(graph).run((x,)), outputs, strict=True):
        torch.testing.assert_close(got.float(), want)
