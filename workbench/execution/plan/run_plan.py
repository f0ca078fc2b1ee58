"""One case set up on one backend: what every probe works with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from workbench.backends.protocol import Quantizer
from workbench.execution.clock import Clock
from workbench.execution.packing.model import PackedModel, Script
from workbench.execution.plan.call import StageCall
from workbench.execution.plan.gathered import KeptTensors, ReportNotes
from workbench.execution.sessions.target import Target
from workbench.formats.protocol import ModelFile
from workbench.numerics.formats import Narrow
from workbench.readers.recordings.read import Recording
from workbench.results.store import Store


@dataclass(eq=False)
class RunPlan:
    label: str
    target: Target
    calls: Sequence[StageCall]  # sample by sample, and within one stage by stage
    clock: Clock
    store: Store
    kept: KeptTensors
    notes: ReportNotes
    narrow: Narrow | None = None  # what the engine computes in, if that is less than the model's dtype
    feed: str = "auto"
    image_range: tuple[float, float] | None = None
    measured_floor: bool = True  # False against another backend, where the floor is an estimate
    executes: bool = True  # False for a recording
    packed: PackedModel | None = None  # None when the case is an exported file, or there is no case
    script: Script | None = None  # set when running the case's file again would give the same case
    recording: Recording | None = None
    quantizer: Quantizer | None = None  # that the SPEC names
    files: Sequence[ModelFile] = ()  # the user's own, which run in place of our export
    # By file and stage: the order in which a file that names no inputs was found to take them.
    input_orders: dict[tuple[Path, str], tuple[int, ...]] = field(default_factory=dict)
    file_is_the_model: bool = False  # The model was read from the quantized file that runs.
    unread_quantization: str = ""  # a clause on why that could not be done
    narrowed_by: str = ""  # the documented setting that causes `narrow`
    doubt: str = ""  # why clean runs would not clear the backend, since it runs another form than the user's
    in_any_order: bool = False  # The samples are of dynamic sizes, and each process takes them in an order of its own.
    gpu: str | None = None  # that does our own arithmetic on large tensors

    @property
    def folder(self) -> Path:  # until probes/reduce.py asks the store
        return self.store.folder

    @property
    def stages(self) -> list[str]:
        return list(dict.fromkeys(call.stage for call in self.calls))

    @property
    def keeps_state(self) -> bool:
        return any(call.step for call in self.calls)

    def of_stage(self, stage: str) -> list[StageCall]:
        return [call for call in self.calls if call.stage == stage]

    def progress(self, message: str, done: int = 0, total: int = 0) -> None:
        self.clock.check()
        self.clock.control.progress(f"{self.label}: {message}", done, total)
