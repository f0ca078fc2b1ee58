"""Is a loss of precision only a documented setting, such as TF32?"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import torch

from workbench.backends.protocol import Switch
from workbench.graph.reference import measure_floors
from workbench.numerics.assessment import assess
from workbench.numerics.floor import NEAR, Floor
from workbench.probes import precision, races
from workbench.probes.fault import Fault
from workbench.results.records import Finding, Record, Ruling

_TF32_IN_BFLOAT16 = 2**-3  # it has three more bits, and the same range


def stricter_setting(fault: Fault) -> Switch | None:
    """An engine that was asked for a narrow dtype is judged by that one already."""
    return next(iter(races.switches(fault, "precision")), None) if fault.prepared.narrow is None else None


def is_within_ten_bits(fault: Fault) -> bool:
    """Whether the output is as good as that of an ideal engine with TF32's mantissa."""
    subject, outputs = fault.subject, fault.failing_outputs()
    if not outputs or not subject.floors or not subject.trace:
        return False
    graph, inputs, check = subject.graph, subject.job.inputs, fault.prepared.clock.control.check
    coarse, _ = measure_floors(graph, inputs, torch.bfloat16, check=check)
    for output, own, wide in zip(outputs, subject.floors, coarse, strict=True):
        scale = _TF32_IN_BFLOAT16 if output.is_floating_point() else 1.0
        if assess(output, Floor(own.expected, wide.spread * scale, wide.worst * scale, own.dtype)).ratio > 2 * NEAR:
            return False
    return True


def explained_by(fault: Fault, switch: Switch) -> Iterator[Record]:
    prepared, stage = fault.prepared, fault.stage
    runs = fault.suspicious
    bits = min((run.bits for run in runs if run.bits >= 0), default=None)
    summary = f"Declared fp32, but {f'only {bits:.0f} of its 23 bits survive' if bits else 'it rounds to fewer bits'}. "
    summary += f"That is a documented setting, and {switch.title} restores them: {switch.code}"
    yield Ruling(prepared.label, stage, faulty=False)
    yield Finding("lower-precision", prepared.label, stage, summary, note=True)
    yield precision.NARROWER.answer(prepared, stage, "confirmed", summary)
    yield races.as_workaround(fault, switch)
    fault.runs = [dataclasses.replace(run, status="ok") if run in runs else run for run in fault.runs]
    fault.status, fault.through = "ok", None
