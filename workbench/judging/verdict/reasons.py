"""Says why a stage is healthy or inconclusive. The reason of a faulty one is its first finding."""

from __future__ import annotations

from workbench.graph.ir import Site
from workbench.judging.verdict.decision import Healthy, Inconclusive
from workbench.judging.verdict.measurements import (
    FileAsModel,
    Following,
    Measurements,
    Obstacle,
    OperatorCheck,
    Overflow,
)
from workbench.numerics.floor import NEAR
from workbench.results.words import beyond_rounding, count, magnitude, percent

_ONLY_A_FILE = "its sound operators do not show that the file is this model"
_MOST_LAYERS = 3  # in one sentence


def reason_for(decision: Healthy | Inconclusive, m: Measurements) -> str:
    """Without `m.doubts`, which several stages may share."""
    following = (m.operators_of_every_sample or m.operators or OperatorCheck()).following or Following()
    crossed = following.crossed or ((m.operators or OperatorCheck()).following or following).crossed
    then = "the two agree" if following.ratio <= NEAR else f"what is left is {beyond_rounding(following.ratio)}"
    undecided = "Rounding alone decides this output"
    if m.only_in_small_values:
        undecided = "The output's smallest values are lost in rounding"
    part = "stretch from one step to the next" if following.by_stretches else "operator"
    each_is_right = f"Each {part} is right given its inputs; the output differs more than usual because"
    operators = m.operators or OperatorCheck()
    hindrance = (m.operators_of_every_sample or operators).hindrance
    dead = next((status for status in ("non-finite", "all-zero") if status in m.runs.statuses), "")
    reasons: dict[Healthy | Inconclusive, str] = {
        Healthy.WITHIN_ROUNDING: "",
        Healthy.ROUNDING_DECIDES: (f"{undecided}, on any engine; each {part} is right given its inputs."),
        Healthy.DOCUMENTED_SETTING: (
            f"It keeps fewer bits than fp32 by a documented setting; {m.setting} restores them."
        ),
        Healthy.EXCUSED_OPERATOR: (
            f"{each_is_right} the engine {operators.excuse}. Once the reference takes its results there, {then}."
        ),
        Healthy.JUMP_WAS_CROSSED: (
            f"{each_is_right} rounding tipped a value over a step in {crossed}. Once the reference takes the "
            f"same side of each step, {then}."
        ),
        Healthy.ROUNDING_ADDS_UP: f"{each_is_right} their rounding adds up.",
        Healthy.JUMP_WITHIN_REACH: (
            f"Rounding can tip a value over a step in {m.jump_within_reach}, and correct arithmetic then ends as far "
            "from the reference."
        ),
        Inconclusive.NOT_CLEARED: "",
        Inconclusive.STOPPED: (
            f"It was stopped before the checks that a verdict needs, after {count(m.runs.count, 'run')}"
            + (", some of which looked wrong." if m.runs.above_floor else ".")
        ),
        Inconclusive.RANDOM_MODEL: _random(m),
        Inconclusive.NOTHING_COMPARED: (
            f"Nothing was compared, since {m.nothing_to_compare}. Check the inputs and the weights on the CPU."
        ),
        Inconclusive.MAY_BE_ANOTHER_MODEL: (m.file_as_model or FileAsModel()).doubt,
        Inconclusive.CHECK_CUT_SHORT: (
            f"The output is within rounding, but a small fault could hide there, and {hindrance}."
            + (" Raise the budget." if operators.obstacle is Obstacle.OUT_OF_TIME else "")
        ),
        Inconclusive.MODEL_OVERFLOWS: (
            f"The model does not work in {m.dtype}: correct arithmetic gives NaN or infinity there too, so the backend "
            "is not to blame. No one operator's result is too large, so look for one that becomes zero."
        ),
        Inconclusive.BEYOND_RANGE: (
            f"The output is off, but the model does not fit float16: {where_it_overflows(m.overflow or Overflow())}. "
            f"The engine computes in float16 because of {m.narrowed_by}, and may saturate there, so that shows no "
            "fault. Scale that part down, or keep it in fp32."
        ),
        Inconclusive.NO_REFERENCE: (
            (
                f"The {m.runs.count:,} runs agree, but there is no reference to compare them with."
                if m.runs.count > 1
                else "There is no reference to compare the one run with."
            )
            + (f" Every run is {dead}, which may be the model's own doing." if dead else "")
            + " Pass the model as the case, or a backend as the reference."
        ),
        Inconclusive.MADE_INPUTS: (
            "No call gives an output, but the inputs that we made may not be valid for this file. Give it input "
            "files of your own."
        ),
        Inconclusive.ONLY_A_SUSPECT: (
            f"One reference finds a fault in {operators.suspected}, but no second one confirms it, so that is only a "
            "suspect."
        ),
        Inconclusive.ONLY_WRONG_INPUTS: "It only ever got a wrong input from the stage before.",
        Inconclusive.ONLY_STATISTICS: (
            "No run is all zeros or NaN, but statistics alone cannot show that an output is right. Record the outputs "
            "themselves."
        ),
        Inconclusive.LOOKS_QUANTIZED: (
            f"What ran looks quantized, since {m.looks_quantized}. It is {percent(m.runs.error)} from the float model, "
            "which quantization alone can cause on any backend. To judge the backend, pass the quantized file or model "
            "as the case, or add quantize=FILE.py:FUNC with your own recipe."
        ),
        Inconclusive.ROUNDING_DECIDES: (
            f"{undecided}, so a fault could hide there, and "
            f"{hindrance or ('some of its operators have no reference' if operators.incomplete else _ONLY_A_FILE)}."
        ),
        Inconclusive.UNCHECKED_WITH_SETTING: (
            f"It is off by more than rounding even after {m.setting}, and "
            f"{_unexplained(m.operators_with_setting or operators)}."
        ),
        Inconclusive.REFERENCE_IN_DOUBT: (
            "It differs from the reference backend, but each of its operators is right. The reference may be the wrong "
            "one, or the model may magnify rounding: investigate the torch model against the CPU."
        ),
        Inconclusive.POSSIBLE_JUMP: (
            "The output differs from the reference, as it may when a tie or a rounding step falls the other way, and "
            f"{_unexplained(m.operators_of_every_sample or operators)}."
            + (" Raise the budget." if operators.obstacle is Obstacle.OUT_OF_TIME else "")
        ),
        Inconclusive.POSSIBLE_OTHER_ANSWER: (
            "The output differs from the reference, as it may when a matrix's factors come with other signs or in "
            f"another order, and {hindrance or 'some of its operators have no reference'}."
        ),
        Inconclusive.TOO_NEAR: (
            f"The output's error is {beyond_rounding(m.runs.ratio)}. That alone does not prove a "
            f"fault, and {_unexplained(m.operators_of_every_sample or operators)}."
        ),
    }
    return reasons[decision]


def where_it_overflows(overflow: Overflow) -> str:
    """A clause that names the layers, with their sizes."""
    limit = f"{overflow.dtype} ends at {'65,504' if overflow.dtype == 'float16' else '3.4e+38'}"
    if overflow.given:
        return f"{overflow.given} is too large for it, as {limit}"
    named = []
    for layer in overflow.layers[:_MOST_LAYERS]:
        named.append(f"{Site(layer.op, layer.module)} reaches {magnitude(layer.size)}")
    if more := len(overflow.layers) - len(named):
        named.append(f"{count(more, 'more layer')} {'go' if more > 1 else 'goes'} too far")
    return f"{' and '.join(named)}, but {limit}"


def _random(m: Measurements) -> str:
    if m.random_node:
        return (
            f"The file draws random numbers in its {m.random_node} node, so its runs cannot be compared. Export it "
            "with that noise as an input."
        )
    return (
        "The model draws random numbers, so no two runs can agree. Call model.eval() if dropout is on, and pass "
        "sampling noise in as an input."
    )


def _unexplained(operators: OperatorCheck) -> str:
    """A clause on why the check of each operator does not account for the error."""
    following = operators.following
    if operators.hindrance:
        return operators.hindrance
    if operators.incomplete:
        return "some of its operators have no reference"
    if not operators.shown or not operators.as_bad_as_runs or following is None:
        return "the difference went away when each operator's result was read"
    if following.is_lost:
        return f"after {following.crossed or 'that'} the model takes a path that the reference could not follow"
    if not following.same_calls:
        return "though each operator is right, the model calls others on this device than on the CPU"
    return "each operator is right given its inputs"


def left_out(m: Measurements) -> list[str]:
    """Sentences on the small faults that a healthy verdict under coarse rounding does not rule out."""
    operators = m.operators_of_every_sample or m.operators
    if operators is None and m.reference == "backend" and m.dtype in ("float16", "bfloat16"):
        why = "operators are checked against another backend only when the outputs differ"
    elif operators is None or not m.coarse:
        return []
    else:
        why = operators.hindrance or ("some of its operators have no reference" if operators.incomplete else "")
    gaps = [why] if why else []
    if m.other_shapes:
        gaps.append(f"operators were not checked on the shapes of {count(m.other_shapes, 'further sample')}")
    rounding = "this model"
    if m.integer_kernels or m.half_precision:
        rounding = "integer kernels" if m.integer_kernels else "half precision"
    return [f"A small fault can hide under the rounding of {rounding}, and {gap}." for gap in gaps]
