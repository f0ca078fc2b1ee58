"""Where two runs of one model part ways, from the logs of their operator calls."""

from __future__ import annotations

import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from workbench.backends.pytorch.call_log import OUTPUT, Line, LoggedCall

_MOST_OF_IT = 0.1  # The values have parted once they are this share as far apart as the outputs.


@dataclass(frozen=True)
class BranchPoint:
    line: Line  # that decides between the paths, or else that of the first call which differs
    plain: Sequence[LoggedCall]  # the calls that only the one run makes there
    other: Sequence[LoggedCall]
    is_rewired: bool = False  # Both make the same call, but on different tensors.


def find_branch_point(plain: Sequence[LoggedCall], other: Sequence[LoggedCall]) -> BranchPoint | None:
    """None if they make the same calls. Models also part ways harmlessly, so it is the place where the values do."""
    keys = [[(call.op, call.module, call.arguments, call.source) for call in calls] for calls in (plain, other)]
    outputs = ([call for call in calls if call.op == OUTPUT] for calls in (plain, other))
    final = max(map(_distance, *outputs), default=0.0)
    parting = None
    stretches = difflib.SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_opcodes()
    twins: dict[int, int] = {}  # the calls that both runs make, by their numbers in each
    for kind, start, stop, other_start, other_stop in stretches:
        if kind != "equal":
            if start < len(plain) and other_start < len(other):
                # A run that makes no call of its own in this stretch has gone on to its next one.
                line = _deciding_line(plain[start], other[other_start])
                parting = BranchPoint(line, plain[start:stop], other[other_start:other_stop])
            continue
        for number, other_number in zip(range(start, stop), range(other_start, other_stop), strict=True):
            one, twin = plain[number], other[other_number]
            if _takes_other_tensors(one, twin, twins):
                parting = BranchPoint(_deciding_line(one, twin), [one], [twin], is_rewired=True)
            if parting and _distance(one, twin) > _MOST_OF_IT * final > 0:
                return parting
            twins[number] = other_number
    return parting


def _takes_other_tensors(one: LoggedCall, twin: LoggedCall, twins: Mapping[int, int]) -> bool:
    """Of those that both runs have. A tensor that only one run makes says no more than the call that made it."""
    for mine, theirs in zip(one.operands, twin.operands, strict=False):
        expected = twins.get(mine, "") if isinstance(mine, int) else mine
        if expected not in ("", theirs) and theirs != "" and (isinstance(theirs, str) or theirs in twins.values()):
            return True
    return False


def _deciding_line(one: LoggedCall, other: LoggedCall) -> Line:
    """The last line after which the two runs went different ways, before they made these calls."""
    stretches = difflib.SequenceMatcher(None, one.lines, other.lines, autojunk=False).get_opcodes()
    starts = [start for kind, start, *_ in stretches if kind != "equal" and start]
    if starts:
        return one.lines[starts[-1] - 1]
    # The choice is made within one line, or was made before an earlier call.
    return one.source if other.op == OUTPUT else other.source


def _distance(one: LoggedCall, other: LoggedCall) -> float:
    """Roughly the distance between their results, as a share of the larger."""
    if not one.sketch or not other.sketch or not (size := max(one.sketch[0], other.sketch[0])):
        return 0.0
    return math.dist(one.sketch, other.sketch) / size
