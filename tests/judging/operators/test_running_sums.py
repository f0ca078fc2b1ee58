import pytest
import torch

from tests.judging.one_operator import randn, settled
from workbench.judging.operators.experiments import NARROW_ACCUMULATOR


def in_order(left, right):
    total = torch.zeros(len(left), right.shape[1], dtype=torch.float16)
    for column, row in zip(left.float().T, right.float(), strict=True):
        total = (total + torch.outer(column, row)).half()
    return total


@pytest.mark.parametrize(
    ("kernel", "status", "excuse"),
    [
        (in_order, "ok", NARROW_ACCUMULATOR),
        (lambda left, right: in_order(left[:, :-40], right[:-40]), "wrong", ""),
        (lambda left, right: (left.float() @ right.float() * 1.004).half(), "wrong", ""),
    ],
)
def test_after_a_massive_term_a_narrow_accumulator_may_lose_the_small_ones(kernel, status, excuse):
    left, right = randn(12, 1024).abs() * 0.05, randn(1024, 48, seed=1) * 0.05
    left[0, 3], right[3, 7] = 150.0, 1.0
    right[:, 7] = right[:, 7].abs()

    judgement = settled(torch.matmul, kernel, left.half(), right.half())

    assert (judgement.status, judgement.excuse) == (status, excuse)
