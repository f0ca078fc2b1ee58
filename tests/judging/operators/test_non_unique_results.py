"""Operators with several right answers: each of those passes, and a near miss does not."""

import pytest
import torch

from tests.judging.one_operator import judged, randn
from workbench.judging.operators.check import OTHER_ANSWER

SIGNS = torch.tensor([1.0, -1, -1, 1, -1])
ORDER = [2, 0, 1, 4, 3]


def qr_in_reflectors(a):
    """LAPACK leaves a last column alone, where another library may reflect it."""
    reflectors, scales = torch.geqrf(a)
    reflectors[..., -1, -1] *= -1
    scales[..., -1] = 2
    return reflectors, scales


def lu_without_pivots(a):
    lower, upper = torch.eye(5).repeat(2, 1, 1), a.clone()
    for k in range(4):
        lower[:, k + 1 :, k] = upper[:, k + 1 :, k] / upper[:, k, k, None]
        upper[:, k + 1 :] -= lower[:, k + 1 :, k, None] * upper[:, k, None]
    return torch.eye(5).repeat(2, 1, 1), lower, upper.triu()


DECOMPOSITIONS = {
    "eigh": (torch.linalg.eigh, lambda a: (lambda w, v: (w, v * SIGNS))(*torch.linalg.eigh(a))),
    "eig": (torch.linalg.eig, lambda a: (lambda w, v: (w[:, ORDER], v[..., ORDER] * 1j))(*torch.linalg.eig(a))),
    "eigvals": (torch.linalg.eigvals, lambda a: (torch.linalg.eigvals(a)[:, ORDER],)),
    "svd": (torch.linalg.svd, lambda a: (lambda u, s, vh: (u * SIGNS, s, vh * SIGNS[:, None]))(*torch.linalg.svd(a))),
    "old svd": (torch.svd, lambda a: (lambda u, s, v: (u * SIGNS, s, v * SIGNS))(*torch.svd(a))),
    "qr": (torch.linalg.qr, lambda a: (lambda q, r: (q * SIGNS, r * SIGNS[:, None]))(*torch.linalg.qr(a))),
    "geqrf": (torch.geqrf, qr_in_reflectors),
    "lu": (torch.linalg.lu, lu_without_pivots),
}


@pytest.mark.parametrize("name", DECOMPOSITIONS)
def test_a_decomposition_is_judged_by_what_defines_it(name):
    function, other = DECOMPOSITIONS[name]
    matrices = randn(2, 5, 5)
    found = judged(function, other, matrices)
    assert (found.status, found.excuse) == ("ok", OTHER_ANSWER)
    for spoiled in range(len(other(matrices))):

        def slightly_off(a, spoiled=spoiled):
            return tuple(part * 1.01 if index == spoiled else part for index, part in enumerate(other(a)))

        found = judged(function, slightly_off, matrices)
        assert (found.status, found.behaves_like) == ("wrong", "")


def test_vectors_must_change_sign_together():
    found = judged(torch.linalg.svd, lambda a: (lambda u, s, vh: (u * SIGNS, s, vh))(*torch.linalg.svd(a)), randn(5, 5))
    assert found.pattern.startswith("U·S·Vᴴ is not A")


@pytest.mark.parametrize(("value", "index", "status"), [(7, 0, "ok"), (2, 1, "ok"), (5, 2, "wrong"), (7, 1, "wrong")])
def test_any_commonest_value_is_a_mode(value, index, status):
    answer = torch.tensor([float(value)]), torch.tensor([index])
    assert judged(torch.mode, lambda x: answer, torch.tensor([[7.0, 2, 5, 7, 2]])).status == status


@pytest.mark.parametrize(("stable", "status"), [(False, "ok"), (True, "wrong")])
def test_only_a_stable_sort_must_keep_ties_in_order(stable, status):
    answer = torch.tensor([1.0, 1, 3]), torch.tensor([2, 1, 0])
    assert judged(lambda x: x.sort(stable=stable), lambda x: answer, torch.tensor([3.0, 1, 1])).status == status


@pytest.mark.parametrize(
    "write",
    [
        lambda x, index, values: x.scatter(0, index, values),
        lambda x, index, values: x.index_put((index,), values),
        lambda x, index, values: x.index_copy(0, index, values),
        lambda x, index, values: x.put(index, values),
    ],
)
def test_either_of_two_writes_to_one_place_may_stay(write):
    inputs = torch.zeros(3), torch.tensor([0, 2, 0]), torch.tensor([1.5, 2.5, 3.5])
    assert judged(write, lambda *_: torch.tensor([1.5, 0, 2.5]), *inputs).status == "ok"
    assert judged(write, lambda *_: torch.tensor([2.5, 0, 2.5]), *inputs).status == "wrong"
