"""The verdict on one stage, as a pure function of its measurements. Nothing else sets or changes a verdict."""

from __future__ import annotations

from enum import Enum, auto

from workbench.judging.verdict.measurements import MOST_FROM_QUANTIZATION, Measurements, Need, Obstacle, OperatorCheck
from workbench.results.records import DIED, Verdict


class Healthy(Enum):
    """Each ground rests on a measurement of what the engine did, and never on what the model merely contains."""

    WITHIN_ROUNDING = auto()  # Every run is near the floor.
    ROUNDING_DECIDES = auto()  # The output tells nothing, but each operator is right.
    DOCUMENTED_SETTING = auto()  # It was run with the setting off, and was right.
    # For these three, each operator is right, and so is the output once the reference follows the engine.
    EXCUSED_OPERATOR = auto()
    JUMP_WAS_CROSSED = auto()
    ROUNDING_ADDS_UP = auto()
    JUMP_WITHIN_REACH = auto()  # It cannot be tapped, but ideal trials cross a jump and end as far away.


class Faulty(Enum):
    DEAD_OUTPUT = auto()
    DEFECTIVE_CALL = auto()
    FAR_OFF = auto()
    WRONG_OPERATOR = auto()
    HIDDEN_OPERATOR = auto()  # It is wrong, though the output stays under the floor.
    OVERWRITES = auto()
    SOMETIMES_DEAD = auto()
    RUNS_DISAGREE = auto()
    OVERFLOW = auto()  # of the model's own values
    ANOTHER_MODEL = auto()  # The engine runs the file rightly, but no quantization of the model gives that file.
    SHOWN_BY_PROBE = auto()


class Inconclusive(Enum):
    NOT_CLEARED = auto()  # Nothing ran, or not on the engine, or not in the user's form.
    STOPPED = auto()
    RANDOM_MODEL = auto()
    NOTHING_COMPARED = auto()
    MODEL_OVERFLOWS = auto()  # An ideal engine is not finite either, though no one operator's result is too large.
    BEYOND_RANGE = auto()  # The model leaves the range that the engine documents, which only this engine suffers from.
    NO_REFERENCE = auto()
    MADE_INPUTS = auto()  # The engine fails on inputs that we made, and nothing shows that they are valid.
    ONLY_WRONG_INPUTS = auto()
    ONLY_STATISTICS = auto()
    LOOKS_QUANTIZED = auto()  # The model is not, so the error may be what quantization costs on any engine.
    MAY_BE_ANOTHER_MODEL = auto()
    ROUNDING_DECIDES = auto()  # The output tells nothing, and the operators could not be checked.
    CHECK_CUT_SHORT = auto()  # A fault could hide under the floor, and the check for one did not finish.
    UNCHECKED_WITH_SETTING = auto()
    REFERENCE_IN_DOUBT = auto()
    ONLY_A_SUSPECT = (
        auto()
    )  # One reference finds an operator wrong, no second confirms it, and the output is not far off.
    POSSIBLE_JUMP = auto()
    POSSIBLE_OTHER_ANSWER = auto()
    TOO_NEAR = auto()


# The class of a decision is its verdict, and the member is its ground.
Decision = Healthy | Faulty | Inconclusive


def verdict_of(decision: Decision) -> Verdict:
    if isinstance(decision, Healthy):
        return "healthy"
    return "faulty" if isinstance(decision, Faulty) else "inconclusive"


def decide(m: Measurements) -> Decision | Need:
    """The decision, or the measurement that must be taken first."""
    if not m.runs.statuses:
        return Inconclusive.NOT_CLEARED
    outcome = _by_what_ran(m)
    if m.stopped and not (isinstance(outcome, Faulty) and m.failed_in_a_first_call):
        return Inconclusive.STOPPED
    if not isinstance(outcome, Healthy):
        return outcome

    # What ran is right. That clears the backend only if it is what the user asked about.
    if m.file_is_its_reference:
        if m.file_as_model is None:
            return Need.FILE_AS_MODEL
        if m.file_as_model.far:
            return Faulty.ANOTHER_MODEL
        if m.file_as_model.doubt:
            return Inconclusive.MAY_BE_ANOTHER_MODEL
    if m.nothing_to_compare:
        return Inconclusive.NOTHING_COMPARED
    return Inconclusive.NOT_CLEARED if m.doubts else outcome


def _by_what_ran(m: Measurements) -> Decision | Need:
    """The first rule that applies settles it."""
    runs = m.runs

    # 1. What the model does by itself is never the backend's fault. Calls that its own state changes are not in `runs`.
    if m.draws_random_numbers and not runs.died:
        return Inconclusive.RANDOM_MODEL
    if m.shown_by_probe:
        return Faulty.SHOWN_BY_PROBE

    # 2. With nothing to compare them with, runs can only condemn each other.
    if m.reference is None:
        if m.made_inputs and runs.statuses <= set(DIED):
            return Inconclusive.MADE_INPUTS
        if runs.died or runs.sometimes_dead:
            return Faulty.SOMETIMES_DEAD
        return Faulty.RUNS_DISAGREE if runs.disagree else Inconclusive.NO_REFERENCE
    if runs.statuses <= {"inherited", "unjudged"}:
        if runs.disagree:
            return Faulty.RUNS_DISAGREE
        return Inconclusive.ONLY_STATISTICS if "unjudged" in runs.statuses else Inconclusive.ONLY_WRONG_INPUTS

    # 3. Nothing that a sound engine does explains these.
    if runs.died:
        return Faulty.DEAD_OUTPUT
    if m.defective:
        return Faulty.DEFECTIVE_CALL

    # 4. The model's own values may leave the range of its format. That excuses an output, but never a wrong operator.
    if m.in_float16 or m.overflows:
        if m.overflow is None:
            return Need.OVERFLOW
        if m.overflow.spoils_runs and (m.overflow.spoils_ideal_engine or m.narrowed_by):
            if m.operators is None:
                return Need.OPERATORS
            if m.operators.wrong:
                return Faulty.WRONG_OPERATOR if runs.above_floor else Faulty.HIDDEN_OPERATOR
            return Faulty.OVERFLOW if m.overflow.spoils_ideal_engine else Inconclusive.BEYOND_RANGE

    if not runs.above_floor:
        return _near_the_floor(m)
    if runs.dead and not m.decomposes:
        return Faulty.DEAD_OUTPUT
    if m.looks_quantized and runs.error < MOST_FROM_QUANTIZATION and not runs.vary:
        return Inconclusive.LOOKS_QUANTIZED
    if m.gross and not m.thorough:
        return Faulty.FAR_OFF
    return _by_a_setting(m) or _by_the_operators(m) or _by_the_output_alone(m)


def _near_the_floor(m: Measurements) -> Decision | Need:
    """Healthy, unless a fault could hide there, as one does under coarse rounding."""
    if m.overflows:
        return Inconclusive.MODEL_OVERFLOWS
    # An overflow raises the floor. If it did no harm, the output was held against a floor without it.
    is_blind = m.rounding_decides and not (m.overflow and m.overflow.was_found and not m.overflow.spoils_runs)
    could_hide = m.coarse or is_blind or m.hides_numbers
    if not could_hide and not (m.runs.vary and m.thorough):
        return Healthy.WITHIN_ROUNDING
    if m.operators is None:
        return Need.OPERATORS
    if m.operators.wrong:
        return Faulty.HIDDEN_OPERATOR
    if m.operators.suspected:
        return Inconclusive.ONLY_A_SUSPECT
    if is_blind:
        # A file's sound operators do not show that it is the model, and here its output cannot either.
        is_unproven = m.operators.obstacle or m.operators.incomplete or m.runs_a_file
        return Inconclusive.ROUNDING_DECIDES if is_unproven else Healthy.ROUNDING_DECIDES
    if could_hide and m.operators.was_cut_short:
        return Inconclusive.CHECK_CUT_SHORT
    return Healthy.WITHIN_ROUNDING


def _by_a_setting(m: Measurements) -> Decision | Need | None:
    """A documented setting, such as TF32, excuses the bits that it loses and nothing else."""
    if not m.setting:
        return None
    if m.with_setting is None:
        return Need.WITH_SETTING
    if m.with_setting != "right":
        if m.operators_with_setting is None:
            return Need.OPERATORS_WITH_SETTING
        if m.survives_setting:
            return None
        if not m.operators_with_setting.explains_the_runs:
            return Inconclusive.UNCHECKED_WITH_SETTING
    if m.within_ten_bits is None:
        return Need.WITHIN_TEN_BITS
    if m.within_ten_bits and m.with_setting == "right":
        return Healthy.DOCUMENTED_SETTING
    if m.operators is None:
        return Need.OPERATORS
    return Healthy.DOCUMENTED_SETTING if _setting_explains(m, m.operators) else None


def _setting_explains(m: Measurements, operators: OperatorCheck) -> bool:
    """A setting may also pick a kernel that is simply wrong, or have no part in the error at all."""
    if operators.obstacle:
        return bool(m.within_ten_bits)
    if m.with_setting != "right" and not operators.wrong:
        return False
    return bool(m.within_ten_bits) or operators.only_lose_bits


def _by_the_operators(m: Measurements) -> Decision | Need | None:
    """The output was only the screen. Each operator, on the inputs that it really got, is the judge."""
    if m.operators is None:
        return Need.OPERATORS
    if m.operators.wrong:
        return Faulty.WRONG_OPERATOR
    if m.operators.suspected:
        return Faulty.FAR_OFF if m.runs.far or m.runs.dead else Inconclusive.ONLY_A_SUSPECT
    excuse = _proven_excuse(m, m.operators)
    if excuse is None:
        is_each_right = m.operators.shown and not m.operators.incomplete
        return Inconclusive.REFERENCE_IN_DOUBT if is_each_right and m.reference == "backend" else None

    # One tapped run was innocent. That must hold for every sample, and for the worst run and not a milder one.
    if m.operators_of_every_sample is None:
        return Need.OPERATORS_OF_EVERY_SAMPLE
    if m.operators_of_every_sample.wrong:
        return Faulty.WRONG_OPERATOR
    if not m.operators_of_every_sample.explains_the_runs:
        return None
    # Operators are judged on what the device holds, so that must be what it was given.
    if m.overwritten is None:
        return Need.OVERWRITTEN
    return Faulty.OVERWRITES if m.overwritten else excuse


def _proven_excuse(m: Measurements, operators: OperatorCheck) -> Healthy | None:
    following = operators.following
    if not operators.shown or operators.incomplete or following is None or not following.explains:
        return None
    # An engine's way of computing is the same in every run, but its pick among right answers need not be.
    if operators.free_choice or (operators.excuse and not m.runs.come_and_go and not m.runs.dead):
        return Healthy.EXCUSED_OPERATOR
    if m.runs.dead:
        return None
    if following.crossed:
        return Healthy.JUMP_WAS_CROSSED
    return None if m.runs.far or operators.unsure else Healthy.ROUNDING_ADDS_UP


def _by_the_output_alone(m: Measurements) -> Decision | Need:
    """The operators could not be checked, or do not account for the error."""
    runs = m.runs
    operators = m.operators_of_every_sample or m.operators or OperatorCheck()
    if m.decomposes and (operators.obstacle or operators.incomplete):
        return Inconclusive.POSSIBLE_OTHER_ANSWER
    if runs.dead:
        return Faulty.DEAD_OUTPUT

    following = operators.following
    if following and operators.shown and not following.explains:
        if following.is_lost:
            return Inconclusive.POSSIBLE_JUMP
        return Faulty.FAR_OFF if following.far and runs.far else Inconclusive.TOO_NEAR

    if m.may_be_a_files_jump:
        return Inconclusive.POSSIBLE_JUMP
    if m.reference == "float64" and m.is_discontinuous and not m.gross:
        if m.jump_within_reach is None:
            return Need.JUMP_WITHIN_REACH
        if m.jump_within_reach and not (m.coarse and operators.was_cut_short):
            return Healthy.JUMP_WITHIN_REACH
        if m.jump_within_reach or operators.obstacle is Obstacle.OUT_OF_TIME:
            return Inconclusive.POSSIBLE_JUMP
    # A narrow accumulator is recognised only operator by operator, and can be some 30 times the floor.
    may_be_its_sums = m.half_precision and operators.hindrance and runs.spread_thin and not operators.file_differs
    if may_be_its_sums:
        return Inconclusive.TOO_NEAR
    return Faulty.FAR_OFF if runs.far else Inconclusive.TOO_NEAR
