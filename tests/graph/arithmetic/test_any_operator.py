"""No operator's lack of a float64 kernel stops the reference."""

import pytest
import torch
from torch import nn

from workbench.graph.arithmetic.evaluate import Arithmetic
from workbench.graph.arithmetic.products import grouped_mm
from workbench.graph.arithmetic.reference import measure_floors
from workbench.graph.ir import Graph, Node, Ref, Site
from workbench.graph.tracing.tap import Observation
from workbench.graph.tracing.trace import trace
from workbench.judging.operators.check import judge_operator
from workbench.numerics.assessment import assess
from workbench.numerics.floor import NEAR
from workbench.numerics.layout import Layout


class Does(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return (self.function(*inputs),)


@torch.library.custom_op("workbench_tests::product_in", mutates_args=())
def product_in(left: torch.Tensor, right: torch.Tensor, dtype: str) -> torch.Tensor:
    assert left.dtype == getattr(torch, dtype)
    return left @ right


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("left", "right", "ends"),
    [
        ((12, 8), (3, 8, 16), [5, 5, 12]),
        ((3, 4, 8), (8, 12), [4, 8, 12]),
        ((4, 12), (12, 8), [4, 8, 12]),
        ((3, 4, 8), (3, 8, 16), None),
    ],
)
def test_the_grouped_product_is_torchs(left, right, ends):
    operands = torch.randn(left), torch.randn(right), ends and torch.tensor(ends, dtype=torch.int32)

    torch.testing.assert_close(grouped_mm(*operands), torch._grouped_mm(*operands))


def test_a_grouped_product_is_judged_but_for_the_rows_that_it_leaves_unwritten():
    inputs = torch.randn(12, 64), torch.randn(2, 64, 16), torch.tensor([4, 10], dtype=torch.int32)
    graph, (output,) = trace(Does(torch._grouped_mm), inputs)
    output[10:] = 1e3

    assert judge_operator(Observation(graph, inputs, (output,))).status == "ok"
    output[9] *= 1.001
    assert judge_operator(Observation(graph, inputs, (output,))).status == "wrong"


@pytest.mark.parametrize(("dtype", "fault"), [("float32", 1.0001), ("bfloat16", 1.1)])
def test_an_operator_with_one_dtype_runs_in_that_with_a_floor_to_match(dtype, fault):
    inputs = tuple(torch.randn(shape).to(getattr(torch, dtype)) for shape in ((16, 2048), (2048, 16)))
    graph, _ = trace(Does(lambda left, right: product_in(left, right, dtype)), inputs)
    in_another_order = (inputs[0].float().unsqueeze(2) * inputs[1].float()).flip(1).cumsum(1)[:, -1].to(inputs[0].dtype)

    (floor,), _ = measure_floors(graph, inputs)

    assert assess(in_another_order, floor).ratio < NEAR < assess(in_another_order * fault, floor).ratio
    assert floor.how.endswith(f"workbench_tests.product_in.default in {dtype}")


def test_integers_are_counted_as_a_gpu_counts_them():
    values, counts = torch.tensor([0, 2, 2, 3], dtype=torch.int32), torch.tensor([1, 0, 2, 1], dtype=torch.int32)
    node = Node(Site("aten.histc.default", ""), (Ref("x"), 4, 0, 3), {}, ("y",))
    graph = Graph(("x",), (node,), ("y",), {"x": Layout.of(values), "y": Layout.of(counts)})

    torch.testing.assert_close(Arithmetic(graph).run((values,)), (counts,))
