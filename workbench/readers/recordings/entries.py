"""The statistics of one tensor, as a log or a table gives them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

_SPELLINGS = {
    "min": "min minimum minval minvalue",
    "max": "max maximum maxval maxvalue",
    "mean": "mean avg average meanvalue",
    "std": "std stddev stdev sd sigma standarddeviation stddeviation",
    "absmax": "absmax maxabs amax",
    "nan_count": "nan nans nancount numnan numnans",
    "inf_count": "inf infs infcount numinf numinfs",
}
NAMES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}
CORE = frozenset({"min", "max", "mean", "std"})
MENTION = re.compile("min|max|mean|av[ge]|std|sd|sigma|standard|range", re.IGNORECASE)  # a quick first look
RUN_KEYS = ("run", "iter", "iteration", "trial", "attempt", "repeat")
STAGE_KEYS = ("stage", "tensor", "layer", "module", "label", "name", "tag")


@dataclass
class Entry:
    line: int
    label: str  # What the text calls the tensor.
    run: int | None
    values: dict[str, str] = field(default_factory=dict)  # As spelled: the decimal mark is decided for a whole file.
    tag: str = ""  # logcat's

    @property
    def is_complete(self) -> bool:
        """One statistic alone is too often about something else."""
        return len(CORE & self.values.keys()) >= 2
