"""A captured program keeps what a graph leaves out, and any part of it runs."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import associative_scan, map, scan, while_loop

from workbench.graph.arithmetic.evaluate import Arithmetic
from workbench.graph.flat import Flat
from workbench.graph.programs.capture import capture
from workbench.graph.tracing.trace import trace


class Does(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.mix = function, nn.Linear(4, 4)

    def forward(self, x):
        return self.function(self.mix(x))


def outputs_of(program, inputs):
    tensors = program.tensors(inputs)
    return [tensors[name] for name in program.outputs]


def beyond_graph(program):
    return [(operation.site.op, operation.beyond_graph) for operation in program.operations if operation.beyond_graph]


def test_works_out_sizes_as_the_model_does():
    model = Does(lambda h: h.sum(0) / round(h.shape[0], -1) + h.reshape(2 * len(h.T), -1)[0, :1])
    short, long, other = ((torch.randn(rows, 4),) for rows in (14, 26, 38))
    program = capture(Flat(model), [short, long])

    torch.testing.assert_close(outputs_of(program, other), [model(*other)])
    assert beyond_graph(program) == [("aten.div.Tensor", "takes a size")]


def test_keeps_the_branch_that_was_not_taken():
    model = Does(lambda h: torch.cond(h.mean() > 0, torch.sin, lambda v: v.cos() * 2, [h]))
    model.mix.weight.data.fill_(1)
    x = torch.rand(3, 4) + 1
    program = capture(Flat(model), [(x,)])

    torch.testing.assert_close(outputs_of(program, (-x,)), [model(-x)])
    assert beyond_graph(program) == [("higher_order.cond", "control flow")]


@torch.no_grad()
def test_a_part_takes_what_other_steps_gave_as_inputs_and_keeps_writes_through_a_view():
    def function(h):
        left, right = h.tanh().chunk(2, 1)
        left[1:] = right[:-1]
        return left * right

    x = torch.randn(3, 4)
    program = capture(Flat(model := Does(function)), [(x,)])
    tensors = program.tensors((x,))
    part = program.part(program.operations[2:], tensors)

    assert beyond_graph(program) == [("aten.copy_.default", "writes in place")]
    assert (program.operations[0].site.module, len(part.inputs), dict(part.constants)) == ("mix", 1, {})
    torch.testing.assert_close(outputs_of(part, (tensors[part.inputs[0]],)), [model(x)])
    assert "mix" not in "".join(program.forward_lines({name: name for name in (*program.inputs, *program.constants)}))


@pytest.mark.parametrize(
    "loop",
    [
        lambda h: while_loop(lambda i, v: i < 3, lambda i, v: (i + 1, v.sin()), (torch.tensor(0), h))[1],
        lambda h: scan(lambda total, row: (total + row, total * row), h[0].clone(), h)[1],
        lambda h: map(torch.cos, h),
        lambda h: associative_scan(torch.add, h, 0, combine_mode="generic"),
    ],
)
def test_a_loop_has_a_reference(loop):
    x = torch.randn(3, 4)
    graph, (output,) = trace(Flat(Does(loop)), (x,))

    torch.testing.assert_close(Arithmetic(graph).run((x,))[0].float(), output)


def test_a_literal_is_no_step_and_stays_with_the_step_that_reads_it():
    class Scaled(nn.Module):
        def forward(self, x):
            return (nn.functional.normalize(x * torch.tensor([3.0])),)

    inputs = (torch.ones(2, 4),)
    program = capture(Scaled(), [inputs])
    product, composite = program.operations

    assert (product.site.op, product.beyond_graph, composite.composite) == ("aten.mul.Tensor", "", "normalize")
    assert "torch.tensor([3.0])" in program.part([product], program.tensors(inputs)).statements[0].code
    assert len(program.part([composite], program.tensors(inputs)).statements) == 1
