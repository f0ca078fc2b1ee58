"""In what order a process takes the samples, and whether it may go through them again."""

from __future__ import annotations

import random
from collections.abc import Sequence

from workbench.execution.plan.call import StageCall


class SampleOrder:
    """Each process takes the samples as the user gave them, as often as it likes."""

    # Only a fresh process is sure to start from the state that the user's model has.
    needs_fresh_processes = False

    def arranged(self, calls: Sequence[StageCall], process: int) -> list[StageCall]:
        """These calls, one for each sample, as the process of that number is to make them."""
        return list(calls)


class OneSequence(SampleOrder):
    """For a model that keeps state: each process goes through the samples once."""

    needs_fresh_processes = True


class VaryingSizes(SampleOrder):
    """For dynamic sizes: processes take the samples as given, then growing, then shrinking, and then shuffled."""

    def arranged(self, calls: Sequence[StageCall], process: int) -> list[StageCall]:
        if process in (1, 2):
            return sorted(calls, key=_elements, reverse=process == 2)
        arranged = list(calls)
        if process > 2:
            random.Random(process).shuffle(arranged)
        return arranged


def _elements(call: StageCall) -> int:
    return sum(tensor.numel() for tensor in call.job.inputs)
