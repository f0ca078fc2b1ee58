"""Adds an operator's terms up one by one, where a model of random rounding errors would allow too little."""

from __future__ import annotations

import numpy as np
import torch

from workbench.graph import cut, ops
from workbench.graph.arithmetic.evaluate import Arithmetic
from workbench.graph.ir import Tensors, named_arguments
from workbench.graph.tracing.tap import Observation
from workbench.judging.operators.integer_kernels import as_matrices
from workbench.numerics.metrics import rms

# Another order of the same running sum may drift this many times as far as ours.
_OTHER_ORDER = 2
_FOLLOWS_OUTPUT = 0.5  # An error whose cosine to the output is this much over the running sum's is a change of scale.
_MOST_ROWS = 16  # of a product, the worst first


def is_a_plain_running_sum(seen: Observation, exact: Tensors) -> bool:
    """Adding similar terms one by one rounds the same way each time, so its error grows with n and not with √n."""
    node = seen.node
    if node.site.short_op not in ("sum", "mean", "cumsum") or len(seen.graph.nodes) > 1 or not seen.inputs:
        return False
    if not seen.inputs[0].dtype == seen.outputs[0].dtype == torch.float32 or not seen.inputs[0].dim():
        return False
    terms = seen.inputs[0]
    dim = named_arguments(node).get("dim")
    dims = [dim] if isinstance(dim, int) else list(dim or range(terms.dim()))
    rows = terms.movedim(tuple(dims), tuple(range(-len(dims), 0))).flatten(-len(dims)).numpy()
    drift = np.abs(np.cumsum(rows, -1, dtype=np.float32) - np.cumsum(rows, -1, dtype=np.float64)).max(initial=0.0)
    drift /= rows.shape[-1] if node.site.short_op == "mean" else 1
    return bool((seen.outputs[0] - exact[0]).abs().max() <= _OTHER_ORDER * drift)


def errs_like_a_narrow_running_sum(seen: Observation, exact: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether a product's worst rows are no further off than when each partial sum is rounded to `dtype`.

    After one very large term, as transformers have them, such a sum loses most of each small term that follows.
    """
    node, got = seen.node, seen.outputs[0]
    if not ops.is_product(node.site) or len(node.inputs) < 2 or got.shape != exact.shape:
        return False
    left, right = Arithmetic(cut.up_to(seen.graph, node.inputs[:2])).run(seen.inputs)
    error = got.double() - exact
    matrices = as_matrices(node, left.to(dtype).float(), right.to(dtype).float(), right, error)
    if matrices is None:
        return False
    left, right, _, error = matrices
    rows = error.abs().amax(1).topk(min(_MOST_ROWS, len(error))).indices
    left, error = left[rows], error[rows]

    total = torch.zeros_like(error, dtype=dtype)
    for column, weights in zip(left.T, right.T, strict=True):
        total = (total + torch.outer(column, weights)).to(dtype)
    emulated = total.double() - left.double() @ right.double().T
    sums = total.double().flatten()
    theirs, ours = (torch.cosine_similarity(each.flatten(), sums, dim=0).abs() for each in (error, emulated))
    if theirs > ours + _FOLLOWS_OUTPUT:
        return False
    is_as_large = rms(error) <= _OTHER_ORDER * rms(emulated)
    return is_as_large and bool(error.abs().max() <= _OTHER_ORDER * emulated.abs().max())
