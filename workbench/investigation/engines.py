"""Says what a backend really ran on."""

from __future__ import annotations

from collections import Counter
from typing import Any

from workbench.backends.target import Session
from workbench.graph.reference import working_dtype
from workbench.investigation.benches import Setup
from workbench.numerics.formats import dtype_name, roundoff
from workbench.probes.bench import Subject
from workbench.results.records import Engine


class EngineNotes:
    """Gathers what the programs tell of themselves as they run."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.facts: dict[str, str] = {}
        self.placements: dict[str, Any] = {}  # by stage

    def inspect(self, session: Session, subject: Subject) -> None:
        told = session.ask("inspect", subject.job)
        self.facts.update(told.get("facts", {}))
        if "placement" in told:
            self.placements.setdefault(subject.stage, told["placement"])

    def ran_elsewhere(self) -> str:
        """Why a clean result would not clear the named engine; empty if it would."""
        idle = [stage for stage, (on_engine, fell_back) in self.placements.items() if not on_engine]
        if not idle or len(idle) < len(self.placements):
            return ""
        return f"The whole model fell back to the CPU, so this tells nothing of {self.setup.bench.target.spec.name}."

    def record(self) -> Engine:
        bench, recording = self.setup.bench, self.setup.recording
        own = (
            {"engine": "a recording", "device": "an unnamed device", **recording.facts}
            if recording
            else bench.target.facts
        )
        facts = {**own, **self.setup.facts, **self.facts}
        dtypes = [working_dtype(s.graph, bench.narrow) for s in bench.subjects if s.names]
        dtypes += [floor.dtype for subject in bench.subjects for floor in subject.floors or ()]
        engine = facts.pop("engine", bench.label)
        return Engine(
            bench.label,
            f"{engine} (recorded)" if recording and "engine" in recording.facts else engine,
            facts.pop("device", "not named by the backend"),
            dtype_name(max(dtypes, key=roundoff)) if dtypes else "",
            self._placement(),
            facts.pop("simulated", "no").lower() not in ("", "no", "false", "0"),
            facts,
        )

    def _placement(self) -> str:
        on_engine, fell_back = (
            sum((Counter(p[side]) for p in self.placements.values()), Counter[str]()) for side in (0, 1)
        )
        total = on_engine.total() + fell_back.total()
        if not total:
            return ""
        if not fell_back:
            return f"None of its {total:,} operators fell back."
        names = ", ".join(f"{name} ×{times}" if times > 1 else name for name, times in fell_back.most_common(6))
        more = " and others" if len(fell_back) > 6 else ""
        return f"{fell_back.total():,} of its {total:,} operators fell back to the CPU: {names}{more}."
