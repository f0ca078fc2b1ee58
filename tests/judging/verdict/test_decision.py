"""The verdict is a pure function of the measurements. Each row gives some, and what must follow from them."""

import dataclasses

import pytest

from workbench.judging.verdict.decision import Faulty, Healthy, Inconclusive, decide
from workbench.judging.verdict.measurements import (
    FileAsModel,
    Following,
    Measurements,
    Need,
    Obstacle,
    OperatorCheck,
    Overflow,
    OverflowingLayer,
    RunSummary,
)
from workbench.judging.verdict.reasons import left_out, reason_for


def runs(*statuses, **more):
    return RunSummary(count=6, statuses=frozenset(statuses), **more)


OK, VARYING = runs("ok"), runs("ok", vary=True)
ELEVATED, FAR = runs("elevated", ratio=9.0), runs("wrong", ratio=400.0)
GROSS = runs("wrong", ratio=1e6, gross=True)

SOUND = OperatorCheck(shown=True, as_bad_as_runs=True, following=Following(ratio=9.0))
CROSSED = dataclasses.replace(SOUND, following=Following(crossed="aten.argmax.default", ratio=0.5))
STILL_FAR = dataclasses.replace(SOUND, following=Following(crossed="aten.gt.Scalar", ratio=400.0, far=True))
OTHER_CALLS = dataclasses.replace(SOUND, following=Following(ratio=9.0, same_calls=False))
LOST = dataclasses.replace(SOUND, following=Following(crossed="aten.topk.default", is_lost=True))
CANNOT_RUN = OperatorCheck(obstacle=Obstacle.CANNOT_RUN)
VANISHED = OperatorCheck(shown=False)
WRONG = OperatorCheck(wrong="aten.gelu.default", only_lose_bits=False, shown=True)
SUSPECTED = OperatorCheck(suspected="QuickGelu", incomplete=True, shown=True)
ROUNDS_LIKE_TF32 = dataclasses.replace(WRONG, only_lose_bits=True)
EXCUSED = dataclasses.replace(SOUND, excuse="leaves its activations unquantized")
OTHER_SIGNS = dataclasses.replace(SOUND, excuse="gives another of several right answers", free_choice=True)
UNSURE = dataclasses.replace(SOUND, unsure="aten.layer_norm.default")
NO_TAPS, OUT_OF_TIME = OperatorCheck(obstacle=Obstacle.NO_TAPS), OperatorCheck(obstacle=Obstacle.OUT_OF_TIME)

TF32 = dict(setting="turning TF32 off")
FP16 = dict(narrowed_by="its default", half_precision=True, in_float16=True)
HARMLESS = Overflow(layers=(OverflowingLayer("aten.mul.Tensor", "head", "", 1e5, "float16"),))
OVERFLOWING = dict(FP16, overflow=dataclasses.replace(HARMLESS, spoils_runs=True, spoils_ideal_engine=True))
SATURATING = dict(FP16, overflow=dataclasses.replace(HARMLESS, spoils_runs=True))
QDQ_FILE = dict(file_is_its_reference=True)
CLEARED = dict(operators=SOUND, operators_of_every_sample=SOUND, overwritten=())

TABLE = [
    # What the model does by itself.
    (OK, dict(draws_random_numbers=True), Inconclusive.RANDOM_MODEL),
    (runs("crash"), dict(draws_random_numbers=True), Faulty.DEAD_OUTPUT),
    (OK, dict(draws_random_numbers=True, shown_by_probe=True), Inconclusive.RANDOM_MODEL),
    (OK, dict(shown_by_probe=True), Faulty.SHOWN_BY_PROBE),
    # The model's own overflow explains a wrong output, but never a wrong operator or a crash.
    (FAR, FP16, Need.OVERFLOW),
    (OK, FP16, Need.OVERFLOW),
    (OK, dict(overflows=True), Need.OVERFLOW),
    (OK, dict(overflows=True, overflow=Overflow()), Inconclusive.MODEL_OVERFLOWS),
    (OK, OVERFLOWING, Need.OPERATORS),
    (OK, dict(OVERFLOWING, operators=SOUND), Faulty.OVERFLOW),
    (runs("non-finite"), dict(OVERFLOWING, operators=CANNOT_RUN), Faulty.OVERFLOW),
    (FAR, dict(SATURATING, operators=SOUND), Inconclusive.BEYOND_RANGE),
    (FAR, dict(OVERFLOWING, operators=WRONG), Faulty.WRONG_OPERATOR),
    (OK, dict(OVERFLOWING, overflows=True, operators=WRONG), Faulty.HIDDEN_OPERATOR),
    (OK, dict(FP16, overflow=HARMLESS, rounding_decides=True, operators=CANNOT_RUN), Healthy.WITHIN_ROUNDING),
    (runs("non-finite"), dict(FP16, overflow=Overflow()), Faulty.DEAD_OUTPUT),
    (runs("crash"), OVERFLOWING, Faulty.DEAD_OUTPUT),
    # Clean runs clear only what the user asked about. A fault stands all the same.
    (runs(), dict(doubts=("It does not start.",)), Inconclusive.NOT_CLEARED),
    (OK, dict(doubts=("It fell back.",)), Inconclusive.NOT_CLEARED),
    (runs("all-zero"), dict(doubts=("It fell back.",)), Faulty.DEAD_OUTPUT),
    (OK, dict(nothing_to_compare="its inputs are empty"), Inconclusive.NOTHING_COMPARED),
    (runs("crash"), dict(nothing_to_compare="its inputs are empty"), Faulty.DEAD_OUTPUT),
    (OK, QDQ_FILE, Need.FILE_AS_MODEL),
    (OK, dict(QDQ_FILE, file_as_model=FileAsModel(0.01, 0.01)), Healthy.WITHIN_ROUNDING),
    (OK, dict(QDQ_FILE, file_as_model=FileAsModel(0.9, 0.01, far=True)), Faulty.ANOTHER_MODEL),
    (OK, dict(QDQ_FILE, file_as_model=FileAsModel(doubt="Its weights differ.")), Inconclusive.MAY_BE_ANOTHER_MODEL),
    # After a stop, only what the first calls prove is said.
    (OK, dict(stopped=True), Inconclusive.STOPPED),
    (FAR, dict(TF32, stopped=True, failed_in_a_first_call=True), Inconclusive.STOPPED),
    (runs("all-zero"), dict(stopped=True), Inconclusive.STOPPED),
    (runs("all-zero"), dict(stopped=True, failed_in_a_first_call=True), Faulty.DEAD_OUTPUT),
    # With no reference, or no output to hold against it, nothing is healthy.
    (runs("unjudged"), dict(reference=None), Inconclusive.NO_REFERENCE),
    (runs("all-zero"), dict(reference=None), Inconclusive.NO_REFERENCE),
    (runs("all-zero", "unjudged", sometimes_dead=True), dict(reference=None), Faulty.SOMETIMES_DEAD),
    (runs("hang"), dict(reference=None), Faulty.SOMETIMES_DEAD),
    (runs("refused"), dict(reference=None, made_inputs=True), Inconclusive.MADE_INPUTS),
    (runs("refused", "unjudged"), dict(reference=None, made_inputs=True), Faulty.SOMETIMES_DEAD),
    # A file with no model: one reference makes a suspect, and its estimated floor knows nothing of jumps.
    (FAR, dict(reference="backend", operators=SUSPECTED), Faulty.FAR_OFF),
    (ELEVATED, dict(reference="backend", operators=SUSPECTED), Inconclusive.ONLY_A_SUSPECT),
    (OK, dict(reference="backend", half_precision=True, operators=SUSPECTED), Inconclusive.ONLY_A_SUSPECT),
    (GROSS, dict(reference="backend", operators=VANISHED), Faulty.FAR_OFF),
    (GROSS, dict(reference="backend", operators=VANISHED, file_jumps=True), Inconclusive.POSSIBLE_JUMP),
    (GROSS, dict(reference="backend", thorough=False, file_quantizes=True), Need.OPERATORS),
    (runs("wrong", error=0.9), dict(reference="backend", operators=VANISHED, file_quantizes=True), Faulty.FAR_OFF),
    (runs("unjudged", disagree=True), dict(reference=None), Faulty.RUNS_DISAGREE),
    (runs("unjudged"), {}, Inconclusive.ONLY_STATISTICS),
    (runs("unjudged", disagree=True), {}, Faulty.RUNS_DISAGREE),
    (runs("inherited"), {}, Inconclusive.ONLY_WRONG_INPUTS),
    # Near the floor.
    (OK, {}, Healthy.WITHIN_ROUNDING),
    (VARYING, {}, Need.OPERATORS),
    (VARYING, dict(thorough=False), Healthy.WITHIN_ROUNDING),
    (VARYING, dict(operators=VANISHED), Healthy.WITHIN_ROUNDING),
    (VARYING, dict(operators=WRONG), Faulty.HIDDEN_OPERATOR),
    (OK, dict(rounding_decides=True, thorough=False), Need.OPERATORS),
    (OK, dict(rounding_decides=True, operators=VANISHED), Healthy.ROUNDING_DECIDES),
    (OK, dict(rounding_decides=True, operators=NO_TAPS), Inconclusive.ROUNDING_DECIDES),
    (OK, dict(rounding_decides=True, operators=OperatorCheck(incomplete=True)), Inconclusive.ROUNDING_DECIDES),
    (OK, dict(hides_numbers=True, thorough=False), Need.OPERATORS),
    (OK, dict(high_floor=True, thorough=False), Need.OPERATORS),
    (OK, dict(half_precision=True, thorough=False), Need.OPERATORS),
    (OK, dict(half_precision=True, operators=WRONG), Faulty.HIDDEN_OPERATOR),
    (OK, dict(half_precision=True, operators=NO_TAPS), Inconclusive.CHECK_CUT_SHORT),
    (OK, dict(integer_kernels=True, operators=OUT_OF_TIME), Inconclusive.CHECK_CUT_SHORT),
    (OK, dict(half_precision=True, operators=CANNOT_RUN), Healthy.WITHIN_ROUNDING),
    (OK, dict(rounding_decides=True, runs_a_file=True, operators=VANISHED), Inconclusive.ROUNDING_DECIDES),
    # Beyond any doubt. No setting excuses a NaN.
    (runs("ok", "all-zero"), {}, Faulty.DEAD_OUTPUT),
    (runs("non-finite"), dict(TF32, with_setting="right", within_ten_bits=True), Faulty.DEAD_OUTPUT),
    (FAR, dict(CLEARED, defective=True, is_discontinuous=True), Faulty.DEFECTIVE_CALL),
    (GROSS, dict(thorough=False), Faulty.FAR_OFF),
    (runs("wrong", error=0.03), dict(looks_quantized="it holds int8 weights"), Inconclusive.LOOKS_QUANTIZED),
    (runs("wrong", error=0.9), dict(looks_quantized="it holds int8 weights", operators=NO_TAPS), Faulty.FAR_OFF),
    (GROSS, dict(thorough=False, has_large_jumps=True), Need.OPERATORS),
    (GROSS, {}, Need.OPERATORS),
    # A documented setting.
    (FAR, TF32, Need.WITH_SETTING),
    (FAR, dict(TF32, with_setting="right"), Need.WITHIN_TEN_BITS),
    (FAR, dict(TF32, with_setting="right", within_ten_bits=True), Healthy.DOCUMENTED_SETTING),
    (FAR, dict(TF32, with_setting="right", within_ten_bits=False), Need.OPERATORS),
    (FAR, dict(TF32, with_setting="right", within_ten_bits=False, operators=WRONG), Faulty.WRONG_OPERATOR),
    (
        FAR,
        dict(TF32, with_setting="right", within_ten_bits=False, operators=ROUNDS_LIKE_TF32),
        Healthy.DOCUMENTED_SETTING,
    ),
    (FAR, dict(TF32, with_setting="right", within_ten_bits=False, operators=NO_TAPS), Faulty.FAR_OFF),
    (FAR, dict(TF32, with_setting="far", operators_with_setting=WRONG, operators=WRONG), Faulty.WRONG_OPERATOR),
    (FAR, dict(TF32, with_setting="far", operators_with_setting=STILL_FAR, operators=STILL_FAR), Faulty.FAR_OFF),
    (
        FAR,
        dict(TF32, with_setting="above", operators_with_setting=OTHER_CALLS, operators=ROUNDS_LIKE_TF32),
        Inconclusive.UNCHECKED_WITH_SETTING,
    ),
    (FAR, dict(TF32, with_setting="above"), Need.OPERATORS_WITH_SETTING),
    (FAR, dict(TF32, with_setting="above", operators_with_setting=NO_TAPS), Inconclusive.UNCHECKED_WITH_SETTING),
    (FAR, dict(TF32, with_setting="above", operators_with_setting=WRONG, operators=WRONG), Faulty.WRONG_OPERATOR),
    (
        FAR,
        dict(
            CLEARED, **TF32, with_setting="far", operators_with_setting=CROSSED, within_ten_bits=True, operators=CROSSED
        ),
        Healthy.JUMP_WAS_CROSSED,
    ),
    # The operators are the judge.
    (ELEVATED, dict(operators=WRONG), Faulty.WRONG_OPERATOR),
    (ELEVATED, dict(operators=SOUND), Need.OPERATORS_OF_EVERY_SAMPLE),
    (ELEVATED, dict(CLEARED, overwritten=None), Need.OVERWRITTEN),
    (ELEVATED, CLEARED, Healthy.ROUNDING_ADDS_UP),
    (ELEVATED, dict(CLEARED, overwritten=("input 0",)), Faulty.OVERWRITES),
    (ELEVATED, dict(CLEARED, operators_of_every_sample=WRONG), Faulty.WRONG_OPERATOR),
    (ELEVATED, dict(CLEARED, operators_of_every_sample=OperatorCheck(shown=True)), Inconclusive.TOO_NEAR),
    (ELEVATED, dict(operators=dataclasses.replace(SOUND, incomplete=True)), Inconclusive.TOO_NEAR),
    (FAR, CLEARED, Faulty.FAR_OFF),
    # An excuse needs a test of its own. That the model has a step, or the engine a habit, is none.
    (FAR, dict(CLEARED, operators=CROSSED), Healthy.JUMP_WAS_CROSSED),
    (FAR, dict(is_discontinuous=True, operators=STILL_FAR), Faulty.FAR_OFF),
    (FAR, dict(operators=dataclasses.replace(STILL_FAR, excuse="rounds towards zero")), Faulty.FAR_OFF),
    (FAR, dict(CLEARED, operators=CROSSED, operators_of_every_sample=STILL_FAR), Faulty.FAR_OFF),
    (FAR, dict(is_discontinuous=True, operators=LOST), Inconclusive.POSSIBLE_JUMP),
    (ELEVATED, dict(operators=OTHER_CALLS), Inconclusive.TOO_NEAR),
    (FAR, dict(CLEARED, operators=EXCUSED), Healthy.EXCUSED_OPERATOR),
    (runs("ok", "wrong", come_and_go=True), dict(CLEARED, operators=EXCUSED), Faulty.FAR_OFF),
    (FAR, dict(CLEARED, reference="backend"), Inconclusive.REFERENCE_IN_DOUBT),
    (ELEVATED, dict(CLEARED, operators=UNSURE), Inconclusive.TOO_NEAR),
    (runs("ok", "wrong", come_and_go=True), dict(CLEARED, operators=OTHER_SIGNS), Healthy.EXCUSED_OPERATOR),
    (runs("non-finite"), dict(CLEARED, decomposes=True, operators=OTHER_SIGNS), Healthy.EXCUSED_OPERATOR),
    (runs("non-finite"), dict(CLEARED, decomposes=True, is_discontinuous=True, operators=EXCUSED), Faulty.DEAD_OUTPUT),
    (runs("crash"), dict(decomposes=True), Faulty.DEAD_OUTPUT),
    # Only the output is left.
    (GROSS, dict(operators=NO_TAPS, decomposes=True), Inconclusive.POSSIBLE_OTHER_ANSWER),
    (runs("wrong", spread_thin=True), dict(operators=UNSURE, half_precision=True), Inconclusive.TOO_NEAR),
    (ELEVATED, dict(operators=VANISHED), Inconclusive.TOO_NEAR),
    (FAR, dict(operators=VANISHED), Faulty.FAR_OFF),
    (FAR, dict(operators=NO_TAPS, is_discontinuous=True), Need.JUMP_WITHIN_REACH),
    (
        FAR,
        dict(operators=NO_TAPS, is_discontinuous=True, jump_within_reach="aten.gt.Scalar"),
        Healthy.JUMP_WITHIN_REACH,
    ),
    (FAR, dict(operators=NO_TAPS, is_discontinuous=True, jump_within_reach=""), Faulty.FAR_OFF),
    (FAR, dict(operators=OUT_OF_TIME, is_discontinuous=True, jump_within_reach=""), Inconclusive.POSSIBLE_JUMP),
    (GROSS, dict(operators=OUT_OF_TIME, is_discontinuous=True), Faulty.FAR_OFF),
    (runs("wrong", spread_thin=True), dict(operators=NO_TAPS, half_precision=True), Inconclusive.TOO_NEAR),
    (runs("wrong", spread_thin=True), dict(operators=VANISHED, half_precision=True), Faulty.FAR_OFF),
]


@pytest.mark.parametrize(("summary", "measured", "expected"), TABLE)
def test_decision(summary, measured, expected):
    measurements = Measurements(summary, **measured)

    assert decide(measurements) is expected
    if isinstance(expected, Need):  # Asking for what is known already would never end.
        assert getattr(measurements, expected.name.lower()) is None
    elif not isinstance(expected, Faulty) and expected not in (Healthy.WITHIN_ROUNDING, Inconclusive.NOT_CLEARED):
        assert reason_for(expected, measurements).endswith(".")


@pytest.mark.parametrize(
    ("measured", "words"),
    [
        (dict(half_precision=True, operators=CANNOT_RUN), "cannot be checked one by one"),
        (dict(half_precision=True, operators=UNSURE), "narrow accumulator from a small fault in aten.layer_norm"),
        (dict(half_precision=True, operators=SOUND, other_shapes=2), "the shapes of 2 further samples"),
        (dict(reference="backend", dtype="bfloat16"), "against another backend"),
        (dict(half_precision=True, operators=SOUND), None),
        (dict(operators=NO_TAPS), None),
    ],
)
def test_a_healthy_verdict_in_half_precision_says_which_operators_it_leaves_out(measured, words):
    assert [words in sentence for sentence in left_out(Measurements(OK, **measured))] == [True] * bool(words)


def test_the_table_reaches_every_ground_and_every_need():
    assert {expected for *_, expected in TABLE} == {*Healthy, *Faulty, *Inconclusive, *Need}
