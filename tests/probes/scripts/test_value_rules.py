import pytest
import torch
from torch import nn

from workbench.graph.flat import Flat
from workbench.graph.tracing.tap import Observation
from workbench.graph.tracing.trace import trace
from workbench.judging.operators.check import judge_operator
from workbench.probes.locating.subgraph import FailingSubgraph
from workbench.probes.scripts.shrinking import Synthetic
from workbench.probes.scripts.value_rules import find_value_rule


class Negate(nn.Module):
    def forward(self, x):
        return -x


def spread(low, high, dtype=torch.float32):
    return torch.linspace(low, high, 64, dtype=torch.float64).to(dtype)


@pytest.mark.parametrize(
    ("values", "likeness", "is_wrong", "rule"),
    [
        (spread(0, 9e10, torch.int64), "plain", lambda x: x.int() != x, "abs(x) >= 2**31"),
        (spread(0, 1e9, torch.int64), "plain", lambda x: x.float().long() != x, "abs(x) >= 2**24"),
        (spread(0, 100), "same range", lambda x: x >= 8, "x >= 8"),
        (spread(-200, 10), "same range", lambda x: x < -88.7, "x <= -92"),
        (spread(1e-9, 1e-8), "plain", lambda x: x.abs() < 2**-14, "0 < x < 2**-14"),
        (spread(-1, 1).relu(), "zeros", lambda x: x == 0, "x == 0"),
        (spread(0, 1).log(), "special values", lambda x: x.isinf(), 'x == float("-inf")'),
        (spread(0, 9e10, torch.int64), "plain", lambda x: x == x, None),
    ],
)
def test_the_values_that_a_fault_needs_are_stated_as_a_rule(values, likeness, is_wrong, rule):
    subgraph = FailingSubgraph(trace(Flat(Negate()), (values,))[0], (values,), "wrong")

    def fails(case, _):
        return bool(is_wrong(case.in_place_of(subgraph).inputs[0]).any())

    found = find_value_rule(Synthetic.like(subgraph, likeness), fails)

    assert (found and found.expression) == rule


@pytest.mark.parametrize(("held", "clause"), [(torch.int32, "cut to 32 bits"), (torch.float32, "rounded to float32")])
def test_integers_that_an_engine_narrows_are_named(held, clause):
    x = spread(0, 9e10, torch.int64)
    seen = Observation(trace(Flat(Negate()), (x,))[0], (x,), (-x.to(held).long(),))

    assert judge_operator(seen).relative == f"as if its int64 input were {clause}"
