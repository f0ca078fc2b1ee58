"""A backend as one investigation has it, before anything is known of the calls that it will make."""

from __future__ import annotations

from dataclasses import dataclass

from workbench.execution.clock import Clock
from workbench.execution.plan.gathered import KeptTensors, ReportNotes
from workbench.execution.sessions.target import Target
from workbench.numerics.formats import Narrow
from workbench.results.store import Store


@dataclass(frozen=True, eq=False, kw_only=True)
class Setup:
    """Planning starts from this, and a `RunPlan` adds the calls to it.

    Attributes:
        label: What records call the backend.
        target: Starts the backend's processes.
        narrow: What the engine computes in, if that is less than the model's dtype.
        narrowed_by: The documented setting that causes `narrow`.
        clock: Ends long work, on a stop or when the time budget is spent.
        store: The investigation's folder.
        kept: The outputs and references so far.
        notes: What the report will say of this backend.
    """

    label: str
    target: Target
    narrow: Narrow | None = None
    narrowed_by: str = ""
    clock: Clock
    store: Store
    kept: KeptTensors
    notes: ReportNotes

    def progress(self, message: str, done: int = 0, total: int = 0) -> None:
        self.clock.check()
        self.clock.control.progress(f"{self.label}: {message}", done, total)
