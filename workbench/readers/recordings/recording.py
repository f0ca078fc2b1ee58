"""What a recording holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

OutputSpec = tuple[Sequence[int], torch.dtype]
Expected = Mapping[str, Sequence[OutputSpec]]  # The shape and dtype of each output, for each stage in order.


@dataclass(frozen=True, eq=False)
class RecordedRun:
    """One stage of one run.

    Attributes:
        run: The app's own number where it gave each run one, else a count from 0. A run's stages share it.
        name: Where to find it: a file's name, or a line of one.
        outputs: In the shapes expected, and in the dtypes in which they were saved.
        statistics: In place of outputs: some of min, max, mean, std, absmax, nan_count and inf_count.
        rounding: The most that printing as text can have moved a value or statistic. No engine is to blame for that.
    """

    run: int
    stage: str
    name: str
    outputs: tuple[torch.Tensor, ...] | None = field(default=None, repr=False)
    statistics: dict[str, float] | None = None
    rounding: float = 0.0


class Runs:
    """Reads each run when the iteration reaches it, so that only one is in memory."""

    def __init__(self, readers: Sequence[Callable[[], RecordedRun]]) -> None:
        self._readers = readers

    def __iter__(self) -> Iterator[RecordedRun]:
        return (read() for read in self._readers)

    def __len__(self) -> int:
        return len(self._readers)


@dataclass(frozen=True, eq=False)
class Recording:
    facts: dict[str, str]  # From recording.json.
    runs: Runs  # By run, and within one by stage.
    stages: tuple[str, ...]  # Those that were recorded.
    notes: tuple[str, ...] = ()  # What was left out or assumed.
