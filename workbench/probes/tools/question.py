from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from workbench.execution.prepared import PreparedCase
from workbench.results.records import Answer, Hypothesis, Table


@dataclass(frozen=True)
class Question:
    probe: str
    text: str

    def answer(self, prepared: PreparedCase, stage: str, answer: Answer, evidence: str) -> Hypothesis:
        return Hypothesis(prepared.label, stage, self.probe, self.text, answer, evidence)


def table(prepared: PreparedCase, stage: str, name: str, rows: Sequence[dict[str, Any]]) -> Table:
    return Table(name, prepared.label, stage, tuple(rows))
