"""Judges one operator on the inputs that it really got, so that inherited error blames nobody."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import torch

from workbench.graph import cut, ops
from workbench.graph.arithmetic.evaluate import Arithmetic
from workbench.graph.arithmetic.reference import Floors, measure_floors
from workbench.graph.arithmetic.wide_weights import Widener, unchanged
from workbench.graph.ir import Graph, Tensors
from workbench.graph.tracing.tap import Observation, on_gpu_if_helping
from workbench.judging.operators import exact_sums, integer_kernels, narrower_format, non_unique_results, running_sums
from workbench.judging.operators.relatives import closest_relative
from workbench.numerics import rounding
from workbench.numerics.assessment import assess, difference_at_scale
from workbench.numerics.blocks import blocks_of
from workbench.numerics.floor import Floor, error_of
from workbench.numerics.formats import Narrow, is_inexact, is_narrow, roundoff
from workbench.numerics.layout import as_real
from workbench.numerics.metrics import difference, rms
from workbench.numerics.patterns import describe_error
from workbench.numerics.scales import ordinary_size
from workbench.results.records import Status

TOWARDS_ZERO = "rounds towards zero"
ABSOLUTE_NEAR_ZERO = "is accurate only in absolute terms near zero"
_UNQUANTIZED = "leaves its activations unquantized, which is more exact"
OTHER_ANSWER = "gives another of several right answers, such as a tie's other index or a vector's other sign"

# An operator is wrong above this multiple of its own floor. The healthy set of the detection benchmark stays under it.
LIMIT = 6.0
# Phones compute in fp16 from end to end, with functions that are a few ulps off. This is still under 0.5% of an output.
_FLOAT16_LIMIT = 10.0
# Hardware widens bfloat16 to compute, so only rounding is left. Rounding after each step gives under 1.5 floors.
# This limit is for figures that are steadier than the worst element: the RMS, and the mean over a band of inputs.
_STEADY_LIMITS = {torch.bfloat16: 2.0, torch.float16: _FLOAT16_LIMIT}
# An operator whose floor is over this many roundings magnifies the rounding of its inner steps too.
_WELL_CONDITIONED = 3
# Under this multiple of the floor, a replay or a script cannot find the fault by its worst element.
_PLAIN_TO_SEE = 20.0
# An accumulator that loses more than this share of the result is a fault, whatever its dtype.
_MOST_EXCUSED = 0.15
# An fp16 norm or attention may lose this share to a narrow accumulator, which no experiment of ours can show there.
MOST_UNEXPLAINED = 0.01
# An output whose every element is within so many roundings needs no floor. Libraries of fp32 functions promise a few
# ulps, and in half precision those vanish in the last rounding. A sum may also have had its inputs rounded.
_FEW_ROUNDINGS = 32
_FEW_NARROW_ROUNDINGS = 2
_FEW_ROUNDINGS_OF_A_SUM = 4
# No floor is under 0.6 roundings RMS, so an error under this many cannot reach the steady limit.
_SMALL_RMS_ROUNDINGS = 1.2
# Work in fp32 lands on the other side of a half-precision tie in well under this share of the elements.
_STRAYS = 0.01
# The formulas in use for an activation differ most for inputs of 2 to 3.
_PAST_THE_BEND = 3
# Rounding twice, as for a bias that is added afterwards, gives √2 times the error of rounding once.
_TWICE_ROUNDED = 1.6
# The floor of a narrow accumulator is a model of that very thing, so it needs less margin than LIMIT.
_ACCUMULATOR_LIMIT = 2.0
# Mean size ÷ RMS is 0.8 for Gaussian noise. It falls under this when a few elements hold most of the error.
_EVENLY_SPREAD = 0.4
# An error with a larger cosine to the output is a change of scale. A running sum of positive terms does come out low.
_FOLLOWS_OUTPUT, _BIASED_FOLLOWS_OUTPUT = 0.5, 0.98
# Values whose mean is over this share of their RMS lie to one side of zero. Noise gets there at 3 standard deviations
# with 16 elements, and at more with more.
_ONE_SIDED = 0.75
# With fewer elements, a cosine is large by chance.
_FEWEST_FOR_COSINE = 16
# A relative matches when it leaves this share of the squared error. An activation in fp16 adds noise of its own.
_LEFT_BY_A_RELATIVE, _LEFT_BY_ANOTHER_ACTIVATION = 0.1, 0.4
# A match convicts by itself only if it rests on so many different values.
_FEWEST_TO_CONVICT = 12
# A formula that goes through values near 1, such as (eˣ - 1) / (eˣ + 1), errs by up to so many roundings of 1. That is
# excused while it leaves all but this share of the result.
_ROUNDINGS_OF_ONE, _MOST_LOST_NEAR_ZERO = 16, 1e-3
# An error under this multiple of a format's floor is too small to come from that format.
_TOO_SMALL_FOR_FORMAT = 0.1


@dataclass(frozen=True)
class Judgement:
    status: Status
    ratio: float = math.inf
    error: float = math.nan  # relative RMS
    behaves_like: str = ""  # the narrower format that a test has shown it to work in
    excuse: str = ""  # for being above the usual floor: something that an engine may do, and that a test has shown
    pattern: str = ""
    relative: str = ""  # completes "It behaves ...", as in "as if `bias` were not given"
    subtle: bool = False  # Its distance from the floor does not show the fault, so a replay must judge it in full.
    unsure: bool = False  # A narrow accumulator would give an error like this one, but none has been shown.
    levels: float = 0.0  # For a quantized output that is wrong, its worst error in levels of its grid.
    # These say what an experiment on the engine could add.
    excess: float = 0.0  # In half precision, its error ÷ one rounding's. It is 0 when the bits leave no question.
    as_large_as: str = ""  # a narrower format whose error would be of this size, which proves nothing yet


def judge_operator(seen: Observation, narrow: Narrow | None = None, widen: Widener = unchanged) -> Judgement:
    """An engine that computes in less than its tensors declare is held to that, within that format's range."""
    return on_gpu_if_helping(lambda calls: _as_it_claims(calls[0], narrow, widen), [seen])


def _as_it_claims(seen: Observation, narrow: Narrow | None, widen: Widener) -> Judgement:
    judgement = _judge(narrower_format.as_claimed(seen, narrow), narrow, widen)
    if judgement.status == "ok" or not isinstance(narrow, torch.dtype):
        return judgement
    # It may be more exact than it claims, as an operator that falls back to the CPU is.
    if (in_fp32 := _judge(seen, None)).status == "ok":
        return in_fp32
    in_range = narrower_format.without_overflow(seen, narrow)
    return _judge(narrower_format.as_claimed(in_range, narrow), narrow) if in_range else judgement


def _judge(seen: Observation, narrow: Narrow | None, widen: Widener = unchanged) -> Judgement:
    """The first rule that applies settles it. The costly ones come last, and most operators never reach them."""
    quicker = widen(seen.graph)
    arithmetic = Arithmetic(quicker, narrow)
    exact = arithmetic.run(seen.inputs)
    if [tensor.shape for tensor in exact] != [tensor.shape for tensor in seen.outputs]:
        return Judgement("wrong", pattern="its output has the wrong shape")
    # Copies, lookups and dequantized weights are the largest tensors of a language model, and are exactly right.
    if all(map(_is_exact, seen.outputs, exact)):
        return Judgement("ok", 0.0, 0.0)
    error = max(difference(got, want).error for got, want in zip(seen.outputs, exact, strict=True))
    if integer_kernels.is_kernel(seen.graph):
        return _in_levels(seen, narrow, error)
    dtypes = [arithmetic.claimed(name) for name in seen.graph.outputs]
    is_sum = ops.accumulates(seen.node.site)
    half = dtypes[0] in rounding.HALF
    closeness = max(_closeness(*each, is_sum) for each in zip(seen.outputs, exact, dtypes, strict=True))
    fine = Judgement("ok", min(1.0, closeness), error)

    # 1. Where several answers are right, the reference's is only one of them.
    if closeness > 1 and non_unique_results.is_another_right_answer(seen, exact, narrow):
        return dataclasses.replace(fine, excuse=OTHER_ANSWER)
    if closeness > 1 and (broken := non_unique_results.broken_property(seen, narrow)) is not None:
        if broken:
            return Judgement("wrong", math.inf, error, pattern=broken, subtle=True)
        return dataclasses.replace(fine, excuse=OTHER_ANSWER)

    # 2. In half precision, rounding is large enough to hide a fault, but the bits tell them apart.
    if half:
        if wrong := exact_sums.miscounted(seen, exact[0], dtypes[0]):
            pattern = f"{wrong:,} of {exact[0].numel():,} sums of -1, 0 and 1 are wrong, which no rounding can cause"
            return Judgement("wrong", math.inf, error, pattern=pattern, subtle=True)
        # Small inputs hardly tell one activation's formula from another's, so there a single stray bit counts.
        is_nearly_straight = ops.saturates(seen.node.site) and not (exact[0].abs() > _PAST_THE_BEND).any()
        strays = 0.0 if is_nearly_straight else _STRAYS
        if closeness <= 1 and rounding.misrounded_share(seen.outputs[0], exact[0], dtypes[0]) <= strays:
            return fine
        if closeness <= 1 and rounding.rounds_towards_zero(seen.outputs[0], exact[0], dtypes[0]):
            return dataclasses.replace(fine, excuse=TOWARDS_ZERO)
        excess = rounding.excess_over_one_rounding(seen.outputs[0], exact[0], dtypes[0])
        if not (is_sum and closeness <= 1 and excess <= _TWICE_ROUNDED):
            fine = dataclasses.replace(fine, excess=excess)

    # 3. The floor decides, unless the output is too close to need one.
    if closeness > 1 or (half and error > _SMALL_RMS_ROUNDINGS * roundoff(dtypes[0])):
        judgement = _against_the_floor(seen, exact, narrow, fine, quicker)
    else:
        judgement = fine

    # 4. A near relative that matches is the diagnosis. In half precision it can also be the only sign of the fault.
    # The relatives of a product or an attention are costly, and too far from it to hide under its rounding.
    is_costly = ops.is_product(seen.node.site) or "attention" in seen.node.site.op
    if judgement.status != "ok" or (half and not is_costly):
        return _with_relative(seen, exact[0], narrow, judgement)
    return judgement


def _is_exact(got: torch.Tensor, want: torch.Tensor) -> bool:
    is_held_whole = got.dtype == want.dtype or (want.dtype == torch.float64 and got.is_floating_point())
    return is_held_whole and torch.equal(got.to(want.device, want.dtype), want)


def clearest_contrast(seen: Observation, narrow: Narrow | None) -> tuple[int, rounding.Contrast]:
    """Which output shows a subtle fault best to a script that compares it with float64, and by what measure."""
    arithmetic = Arithmetic(seen.graph, narrow)
    found = []
    outputs = zip(seen.outputs, arithmetic.run(seen.inputs), Arithmetic(seen.graph).run(seen.inputs), strict=True)
    for index, (output, exact, expected) in enumerate(outputs):
        sound = exact.to(arithmetic.claimed(seen.graph.outputs[index]))
        by_size = is_judged_by_size(seen.graph, index)
        tensors = output if output.shape == expected.shape else expected + math.inf, sound, expected
        found.append(rounding.contrast(*(tensor.abs() if by_size else tensor for tensor in tensors)))
    return max(enumerate(found), key=lambda pair: pair[1].ratio)


def is_judged_by_size(graph: Graph, index: int) -> bool:
    """Whether a script compares that output's absolute values, since the signs of a matrix's factors are free."""
    return ops.factorizes(graph.nodes[-1].site) or graph.layouts[graph.outputs[index]].dtype.is_complex


def _in_levels(seen: Observation, narrow: Narrow | None, error: float) -> Judgement:
    """A quantized output has a natural unit of error, which needs no floor."""
    if not seen.outputs[0].isfinite().all():
        return Judgement("non-finite", math.inf, error)
    found = integer_kernels.level_error(seen, narrow)
    ratio = found.worst / integer_kernels.MOST_LEVELS * LIMIT
    if not found.is_wrong:
        return Judgement("ok", min(ratio, LIMIT), error, excuse=_UNQUANTIZED if found.unrounded else "")
    pattern = "" if found.relative else describe_error(seen.outputs[0], _floors_in(seen, None)[0]) or ""
    return Judgement(
        "wrong", max(ratio, LIMIT), error, pattern=pattern, relative=found.relative, subtle=True, levels=found.worst
    )


def _against_the_floor(
    seen: Observation, exact: Tensors, narrow: Narrow | None, fine: Judgement, quicker: Graph
) -> Judgement:
    floors, _ = measure_floors(quicker, seen.inputs, narrow, lenient=True)
    worst, output, floor = max(
        ((assess(output, floor), output, floor) for output, floor in zip(seen.outputs, floors, strict=True)),
        key=lambda judged: judged[0].ratio,
    )
    limit = _FLOAT16_LIMIT if floor.dtype == torch.float16 else LIMIT
    sign = _steady_error(seen, floors[0])
    if (worst.ratio <= limit and sign is None) or running_sums.is_a_plain_running_sum(seen, exact):
        return dataclasses.replace(fine, ratio=min(worst.ratio, LIMIT))
    if finer := cut.with_exact_activations(seen.graph):
        ratio = _ratio(seen.outputs, measure_floors(finer, seen.inputs, narrow, lenient=True)[0])
        if ratio <= limit:
            return Judgement("ok", ratio, fine.error, excuse=_UNQUANTIZED)
    if floor.dtype == torch.float32 and _cancels_near_zero(seen, exact[0], fine.error):
        return dataclasses.replace(fine, ratio=LIMIT, excuse=ABSOLUTE_NEAR_ZERO)

    rough = worst.status in ("ok", "elevated", "wrong") and math.isfinite(worst.ratio)
    wrong = dataclasses.replace(
        fine,
        status="wrong" if rough else worst.status,
        ratio=worst.ratio,
        error=fine.error if math.isinf(worst.below) else difference_at_scale(output, floor, worst.below).error,
        pattern=describe_error(output, floor) or sign or "",
        subtle=is_narrow(floor.dtype) and worst.ratio < _PLAIN_TO_SEE,
    )
    if rough and floor.dtype == torch.float32:
        return _with_format(seen, exact, floor, wrong)
    if rough and is_narrow(floor.dtype) and _could_be_a_narrow_accumulator(seen, narrow, floor.dtype, fine.error):
        # An experiment can settle it for a plain sum, which stays wrong until one has.
        status: Status = "wrong" if exact_sums.is_plain_sum(seen.graph) else "ok"
        return dataclasses.replace(wrong, status=status, unsure=True)
    return wrong


def _cancels_near_zero(seen: Observation, exact: torch.Tensor, error: float) -> bool:
    if not ops.may_cancel_near_zero(seen.node.site) or not error < _MOST_LOST_NEAR_ZERO:
        return False
    return bool(((seen.outputs[0] - exact).abs() <= _ROUNDINGS_OF_ONE * roundoff(torch.float32)).all())


def _steady_error(seen: Observation, floor: Floor) -> str | None:
    """None unless it errs too much over many elements together. Then what is known of where, which may be nothing."""
    limit = _STEADY_LIMITS.get(floor.dtype)
    output = seen.outputs[0]
    if limit is None or ops.is_discontinuous(seen.graph) or floor.relative > _WELL_CONDITIONED * roundoff(floor.dtype):
        return None
    if ops.is_function_of_one_value(seen.graph):
        drift, where = rounding.drift_with_input(seen.inputs[0], output, floor)
        if drift > limit:
            return f"for inputs near {where:.2g} it errs in one direction, by {drift:.2g} times what rounding allows"
    return "" if rounding.rms_ratio(output, floor) > limit else None


def _with_relative(seen: Observation, exact: torch.Tensor, narrow: Narrow | None, judgement: Judgement) -> Judgement:
    match = closest_relative(seen, exact, narrow)
    if match is None or match.left > (
        _LEFT_BY_ANOTHER_ACTIVATION if ops.saturates(seen.node.site) else _LEFT_BY_A_RELATIVE
    ):
        return judgement
    if judgement.status == "ok" and match.support < _FEWEST_TO_CONVICT:
        return judgement
    # Being nearer is not enough. The output must be right for the relative.
    floor = measure_floors(match.relative.graph, match.relative.inputs or seen.inputs, narrow, lenient=True)[0][0]
    if assess(seen.outputs[0], floor).ratio > LIMIT:
        return judgement
    if judgement.status == "ok":
        judgement = dataclasses.replace(judgement, status="wrong", subtle=True)
    return dataclasses.replace(judgement, relative=match.relative.clause, unsure=False, behaves_like="", as_large_as="")


def _with_format(seen: Observation, exact: Tensors, floor: Floor, wrong: Judgement) -> Judgement:
    """A wrong formula can be off by as much as fp16 is, so the size of the error alone names no format."""
    got, site = seen.outputs[0], seen.node.site
    if got.dtype != torch.float32:
        return wrong
    error = rms(error_of(got, floor)) if got.shape == floor.expected.shape else math.inf
    too_close_for_bfloat16 = error < roundoff(torch.float16) * floor.signal
    for name, bits, dtype in narrower_format.FORMATS[too_close_for_bfloat16:]:
        if narrower_format.has_only(got, bits) and _ratio(seen.outputs, _floors_in(seen, dtype)) <= LIMIT:
            return dataclasses.replace(wrong, behaves_like="float16" if dtype == torch.float16 else name)
        if math.isfinite(error) and narrower_format.follows_rounded_inputs(seen, error, bits):
            return dataclasses.replace(wrong, behaves_like=name)
    if ops.holds_products(site):
        for name, _, dtype in reversed(narrower_format.FORMATS):
            pairs = zip(_floors_in(seen, dtype), exact, strict=True)
            unrounded = tuple(dataclasses.replace(each, expected=value.double()) for each, value in pairs)
            if _ratio(seen.outputs, unrounded) > _TOO_SMALL_FOR_FORMAT and _looks_like_rounding(seen, unrounded):
                return dataclasses.replace(wrong, as_large_as=name)
    return wrong


def _closeness(output: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype, is_sum: bool) -> float:
    """At most 1 for an output whose every element is within a few roundings, which most are."""
    output, exact = as_real(output), as_real(exact)
    if not is_inexact(dtype) or not exact.numel():
        return 0.0 if torch.equal(output.to(exact.dtype), exact) else math.inf
    typical = ordinary_size(exact) + torch.finfo(torch.float32).tiny
    worst = 0.0
    for block in blocks_of(exact):
        got, want = output[block].double(), exact[block].double()
        error = (got - want).abs_().masked_fill_((got == want) | (got.isnan() & want.isnan()), 0.0)
        error /= want.abs().nan_to_num_(0.0, 0.0, 0.0).add_(typical)
        worst = max(worst, error.max().nan_to_num_(math.inf, math.inf).item())
    if not is_narrow(dtype):
        few = _FEW_ROUNDINGS
    elif is_sum:
        few = _FEW_ROUNDINGS_OF_A_SUM
    else:
        few = _FEW_NARROW_ROUNDINGS
    return worst / (few * roundoff(dtype))


def _could_be_a_narrow_accumulator(seen: Observation, narrow: Narrow | None, dtype: torch.dtype, error: float) -> bool:
    site = seen.node.site
    if ops.only_sums(site):
        most = _MOST_EXCUSED
    elif dtype == torch.float16:
        most = MOST_UNEXPLAINED
    else:
        most = 0.0
    if not ops.accumulates(site) or not error < most:
        return False
    floors, _ = measure_floors(seen.graph, seen.inputs, narrow, lenient=True, narrow_sums=True)
    if _looks_like_rounding(seen, floors, biased=not ops.is_product(site)):
        return True
    return running_sums.errs_like_a_narrow_running_sum(seen, floors[0].expected, dtype)


def _looks_like_rounding(seen: Observation, floors: Floors, *, biased: bool = False) -> bool:
    """Within this wider floor, spread over the whole output, and neither an offset nor a change of scale."""
    if _ratio(seen.outputs, floors) > (LIMIT if biased else _ACCUMULATOR_LIMIT):
        return False
    error = error_of(seen.outputs[0], floors[0]).flatten()
    expected = floors[0].expected.nan_to_num(0.0, 0.0, 0.0).flatten()
    scaled = (error / floors[0].allowance().flatten())[expected != 0]
    if not scaled.numel() or scaled.abs().mean() < _EVENLY_SPREAD * rms(scaled):
        return False
    # Sums that cancel give a narrow accumulator no direction to err in.
    is_offset = abs(error.mean()) > _ONE_SIDED * rms(error) and abs(expected.mean()) < _ONE_SIDED * rms(expected)
    if is_offset and error.numel() >= _FEWEST_FOR_COSINE:
        return False
    follows_output = torch.cosine_similarity(error, expected, dim=0, eps=0.0).abs().item()
    most = _BIASED_FOLLOWS_OUTPUT if biased else _FOLLOWS_OUTPUT
    return follows_output < most or error.numel() < _FEWEST_FOR_COSINE


def _floors_in(seen: Observation, dtype: torch.dtype | None) -> Floors:
    return measure_floors(seen.graph, seen.inputs, dtype, lenient=True)[0]


def _ratio(outputs: Tensors, floors: Floors) -> float:
    return max(assess(output, floor).ratio for output, floor in zip(outputs, floors, strict=True))
