"""Judges one operator on the inputs that it really got, so that inherited error blames nobody."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import numpy as np
import torch

from workbench.graph import cut, ops
from workbench.graph.evaluate import Arithmetic
from workbench.graph.ir import Tensors, named_arguments
from workbench.graph.reference import Floors, measure_floors
from workbench.graph.tap import Observation
from workbench.numerics.assessment import assess
from workbench.numerics.floor import Floor, error_of
from workbench.numerics.formats import is_inexact, is_narrow, keep_bits, roundoff
from workbench.numerics.layout import as_real
from workbench.numerics.metrics import difference, rms
from workbench.numerics.patterns import describe_error
from workbench.results.records import Status

# An operator is wrong above this multiple of its own floor. The healthy set of the detection benchmark stays under it.
LIMIT = 6.0
# An accumulator that loses more than this share of the result is a fault, whatever its dtype.
_MOST_EXCUSED = 0.15
# An output whose every element is within so many roundings needs no floor. Libraries of fp32 functions promise a few
# ulps, and in half precision those vanish in the last rounding.
_FEW_ROUNDINGS, _FEW_NARROW_ROUNDINGS = 32, 2
# The median of this many elements is steady enough for a scale.
_MEDIAN_SAMPLE = 1 << 14
# Two values tie when they are within two ulps, since each may have been rounded on the way out.
_TIE_ROUNDINGS = 4
# Another order of the same running sum may drift this many times as far as ours.
_OTHER_ORDER = 2
# The floor of a narrow accumulator is a model of that very thing, so it needs less margin than LIMIT.
_ACCUMULATOR_LIMIT = 2.0
# Mean size ÷ RMS is 0.8 for Gaussian noise. It falls under this when a few elements hold most of the error.
_EVENLY_SPREAD = 0.4
# An error with a larger cosine to the output is a change of scale. A running sum of positive terms does come out low.
_FOLLOWS_OUTPUT, _BIASED_FOLLOWS_OUTPUT = 0.5, 0.98
# With fewer elements, a cosine is large by chance, and low bits are zero by chance.
_FEWEST_FOR_COSINE, _FEWEST_FOR_BITS = 16, 8
# An explanation must leave less than this share of the error, which is under a tenth of its square.
_LEFT_UNEXPLAINED = 0.3
# An error under this multiple of a format's floor is too small to come from that format.
_TOO_SMALL_FOR_FORMAT = 0.1
# Each format's name, its stored bits of mantissa, and a dtype that has as many.
_FORMATS = (("bfloat16", 7, torch.bfloat16), ("TF32", 10, torch.float16))


@dataclass(frozen=True)
class Judgement:
    status: Status
    ratio: float = math.inf
    error: float = math.nan  # relative RMS
    behaves_like: str = ""  # the narrower format whose rounding explains the error
    excuse: str = ""  # for being above the usual floor: something that an engine may do
    pattern: str = ""


def judge_operator(seen: Observation, narrow: torch.dtype | None = None) -> Judgement:
    graph, arithmetic = seen.graph, Arithmetic(seen.graph, narrow)
    exact = arithmetic.run(seen.inputs)
    if [tensor.shape for tensor in exact] != [tensor.shape for tensor in seen.outputs]:
        return Judgement("wrong", pattern="its output has the wrong shape")
    error = max(difference(got, want).error for got, want in zip(seen.outputs, exact, strict=True))
    dtypes = [arithmetic.claimed(name) for name in graph.outputs]
    closeness = max(map(_within_a_few_roundings, seen.outputs, exact, dtypes))
    if closeness <= 1 or _ties(seen, exact):
        return Judgement("ok", min(1.0, closeness), error)

    floors, _ = measure_floors(graph, seen.inputs, narrow, lenient=True)
    worst, output, floor = max(
        ((assess(output, floor), output, floor) for output, floor in zip(seen.outputs, floors, strict=True)),
        key=lambda judged: judged[0].ratio,
    )
    if worst.ratio <= LIMIT or _is_a_plain_running_sum(seen, exact):
        return Judgement("ok", min(worst.ratio, LIMIT), error)
    if finer := cut.with_exact_activations(graph):
        ratio = _ratio(seen.outputs, measure_floors(finer, seen.inputs, narrow, lenient=True)[0])
        if ratio <= LIMIT:
            return Judgement("ok", ratio, error, excuse="leaves its activations unquantized, which is more exact")
    rough = worst.status in ("wrong", "elevated") and math.isfinite(worst.ratio)
    if rough and is_narrow(floor.dtype) and ops.only_sums(seen.node.site) and error < _MOST_EXCUSED:
        wide_floors, _ = measure_floors(graph, seen.inputs, narrow, lenient=True, narrow_sums=True)
        if _is_rounding(seen, wide_floors, biased=not ops.is_product(seen.node.site)):
            return Judgement("ok", _ratio(seen.outputs, wide_floors), error, excuse="accumulates in its narrow dtype")
    return Judgement(
        "wrong" if worst.status == "elevated" else worst.status,
        worst.ratio,
        error,
        behaves_like=_narrower_format(seen, exact, floor) if rough and floor.dtype == torch.float32 else "",
        pattern=describe_error(output, floor) or "",
    )


def _within_a_few_roundings(output: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype) -> float:
    """At most 1 for an output so close that its floor need not be measured, which most are."""
    got, want = as_real(output), as_real(exact)
    if not is_inexact(dtype) or not want.numel():
        return 0.0 if torch.equal(got.to(want.dtype), want) else math.inf
    got, want = got.double(), want.double()
    error = (got - want).abs_().masked_fill_((got == want) | (got.isnan() & want.isnan()), 0.0)
    size = want.abs().nan_to_num_(0.0, 0.0, 0.0)
    # The scale uses the median, so that a mask of huge values does not raise it for the rest.
    scale = (
        size + size.flatten()[:: max(1, size.numel() // _MEDIAN_SAMPLE) | 1].median() + torch.finfo(torch.float32).tiny
    )
    few = _FEW_NARROW_ROUNDINGS if is_narrow(dtype) else _FEW_ROUNDINGS
    worst = error.div_(scale).max().item() / (few * roundoff(dtype))
    return math.inf if math.isnan(worst) else worst


def _ties(seen: Observation, exact: Tensors) -> bool:
    """Other indices are as good when they point at the same values."""
    node = seen.node
    if not ops.chooses(node, seen.graph) or len(seen.graph.nodes) > 1 or not seen.inputs:
        return False
    values, dim = seen.inputs[0], named_arguments(node).get("dim", None if "argm" in node.site.op else -1)
    if "pool" in node.site.op:
        spatial = 3 if "3d" in node.site.op else 2 if "2d" in node.site.op else 1
        values, dim = values.flatten(-spatial), -1
    elif dim is None:
        values, dim = values.flatten(), 0
    shape = list(values.shape)
    shape[dim] = -1
    try:
        ours, theirs = (values.gather(dim, out[-1].long().reshape(shape)).double() for out in (exact, seen.outputs))
    except (RuntimeError, IndexError):
        return False
    given = [out.reshape(shape).double() for out in seen.outputs[:-1]]
    if named_arguments(node).get("sorted") is False:
        ours, theirs, *given = (tensor.sort(dim).values for tensor in (ours, theirs, *given))
    chosen = seen.outputs[-1].reshape(shape).sort(dim).values
    repeats = node.site.short_op in ("topk", "sort", "argsort") and bool((chosen.diff(dim=dim) == 0).any())
    close = _TIE_ROUNDINGS * roundoff(values.dtype)
    return not repeats and all(torch.allclose(t, ours, rtol=close, atol=0, equal_nan=True) for t in (theirs, *given))


def _is_a_plain_running_sum(seen: Observation, exact: Tensors) -> bool:
    """Adding similar terms one by one rounds the same way each time, so its error grows with n and not with √n."""
    node = seen.node
    if node.site.short_op not in ("sum", "mean", "cumsum") or len(seen.graph.nodes) > 1 or not seen.inputs:
        return False
    if not seen.inputs[0].dtype == seen.outputs[0].dtype == torch.float32:
        return False
    terms, dim = seen.inputs[0], named_arguments(node).get("dim")
    dims = [dim] if isinstance(dim, int) else list(dim or range(terms.dim()))
    rows = terms.movedim(tuple(dims), tuple(range(-len(dims), 0))).flatten(-len(dims)).numpy()
    drift = np.abs(np.cumsum(rows, -1, dtype=np.float32) - np.cumsum(rows, -1, dtype=np.float64)).max()
    drift /= rows.shape[-1] if node.site.short_op == "mean" else 1
    return bool((seen.outputs[0] - exact[0]).abs().max() <= _OTHER_ORDER * drift)


def _ratio(outputs: Tensors, floors: Floors) -> float:
    return max(assess(output, floor).ratio for output, floor in zip(outputs, floors, strict=True))


def _is_rounding(seen: Observation, floors: Floors, *, biased: bool = False) -> bool:
    """Within this wider floor, and like rounding: spread over the whole output, and no change of scale."""
    if _ratio(seen.outputs, floors) > (LIMIT if biased else _ACCUMULATOR_LIMIT):
        return False
    error, expected = (
        error_of(seen.outputs[0], floors[0]).flatten(),
        floors[0].expected.nan_to_num(0.0, 0.0, 0.0).flatten(),
    )
    scaled = (error / floors[0].allowance().flatten())[expected != 0]
    if not scaled.numel() or scaled.abs().mean() < _EVENLY_SPREAD * rms(scaled):
        return False
    follows_output = torch.cosine_similarity(error, expected, dim=0, eps=0.0).abs().item()
    most = _BIASED_FOLLOWS_OUTPUT if biased else _FOLLOWS_OUTPUT
    return follows_output < most or error.numel() < _FEWEST_FOR_COSINE


def _narrower_format(seen: Observation, exact: Tensors, floor: Floor) -> str:
    """A wrong formula can be off by as much as fp16 is, so the size of the error alone proves nothing."""
    got = seen.outputs[0]
    if got.dtype != torch.float32:
        return ""
    error = rms(error_of(got, floor)) if got.shape == floor.expected.shape else math.inf
    too_close_for_bfloat16 = error < roundoff(torch.float16) * floor.signal
    for name, bits, dtype in _FORMATS[too_close_for_bfloat16:]:
        fits = got.numel() >= _FEWEST_FOR_BITS and torch.equal(keep_bits(got, bits), got)
        if fits and _ratio(seen.outputs, measure_floors(seen.graph, seen.inputs, dtype, lenient=True)[0]) <= LIMIT:
            return "float16" if bits == 10 else name
        for truncate in (False, True):
            for least_rank in (2, 0):  # TF32 leaves a bias alone
                left = got - _on_rounded_inputs(seen, bits, truncate, least_rank)
                if rms(left.nan_to_num()) < _LEFT_UNEXPLAINED * error:
                    return name
    if ops.is_product(seen.node.site) or "attention" in seen.node.site.op or seen.node.site.short_op in ("lstm", "gru"):
        for name, _, dtype in reversed(_FORMATS):
            floors, _ = measure_floors(seen.graph, seen.inputs, dtype, lenient=True)
            unrounded = tuple(dataclasses.replace(f, expected=e.double()) for f, e in zip(floors, exact, strict=True))
            if _ratio(seen.outputs, unrounded) > _TOO_SMALL_FOR_FORMAT and _is_rounding(seen, unrounded):
                return name
    return ""


def _on_rounded_inputs(seen: Observation, bits: int, truncate: bool, least_rank: int) -> torch.Tensor:
    def rounded(tensor: torch.Tensor) -> torch.Tensor:
        affected = tensor.dtype == torch.float32 and tensor.dim() >= least_rank
        return keep_bits(tensor, bits, truncate=truncate) if affected else tensor

    graph = dataclasses.replace(seen.graph, constants={name: rounded(t) for name, t in seen.graph.constants.items()})
    return Arithmetic(graph).run(tuple(map(rounded, seen.inputs)))[0]
