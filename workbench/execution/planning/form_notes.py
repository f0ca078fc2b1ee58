"""Says in which form each stage runs, and gives cause for doubt if that is not the user's."""

from __future__ import annotations

from collections.abc import Sequence

from workbench.backends.protocol import Watchable
from workbench.backends.spec import Spec
from workbench.cases.decoding import Decoding
from workbench.cases.dynamic import input_names
from workbench.execution.packing.model import PackedModel
from workbench.execution.plan.call import StageCall, by_stage
from workbench.execution.plan.setup import Setup
from workbench.execution.planning.shared_program import carries_state, exports_dynamic_shapes, state_beyond_export
from workbench.graph.sizes import Sizes, each_size
from workbench.results.errors import InputError
from workbench.worker.protocol.forms import FileForm, GraphForm, StageForm

_STATE_PASSED = "Each step ran as the operators that the model called, with the state passed in and out as tensors"


def note_forms(calls: Sequence[StageCall], packed: PackedModel, setup: Setup) -> str:
    """Returns the sentences on why clean runs would not clear the backend, if there are any."""
    stages, doubts = by_stage(calls), []
    for stage, own in stages.items():
        place = f" of {stage}" if len(stages) > 1 else ""
        if doubt := _note_form(own, packed, setup, place, is_first=stage == calls[0].stage):
            doubts.append(doubt)
    setup.notes.not_checked += doubts
    return " ".join(doubts)


def _note_form(calls: Sequence[StageCall], packed: PackedModel, setup: Setup, place: str, *, is_first: bool) -> str:
    target = setup.target
    notes = setup.notes
    form = calls[0].job.model
    is_declared = bool(packed.sizes) and is_first
    has_several_programs = len({call.job.key for call in calls}) > 1

    if isinstance(form, StageForm) and form.sizes:
        said = _spelled(form.sizes, input_names(packed.case) if is_first else ())
        if not is_declared:
            said += ", from the samples, so that one program keeps the state"
        notes.facts[f"dynamic shapes{place}"] = said
    elif isinstance(form, FileForm):
        if has_several_programs and carries_state(calls):
            raise InputError(
                "Your export gives a program for each size, but the model's state must stay in one. Export it with "
                "dynamic shapes, such as model.dynamic_shapes, or give samples of one size."
            )
    elif isinstance(form, GraphForm) and carries_state(calls):
        notes.facts[f"state{place}"] = f"{_STATE_PASSED}."
        if not isinstance(packed.case, Decoding):
            why = _why_state_is_lost(target.spec, calls)
            return f"{why} {_STATE_PASSED}, which is not the form that you would ship."
        # The cache is ours, and this is how such an engine is given one.
        notes.not_checked.append(f"One program that keeps the KV cache itself. {_STATE_PASSED}.")
    elif isinstance(form, GraphForm) and _writes_to_inputs(calls) and not target.can(Watchable):
        # An eager device runs the same kernels on a copy. A compiler's handling of the write is what can go wrong.
        return (
            "The model writes to its inputs, but its code could not be carried to that environment, so "
            f"{target.spec.name} got a program that writes to copies. Give the case as FILE.py:FUNC, with only "
            "imports that work there."
        )
    elif packed.sizes and not target.spec.info.runs_module:
        if is_declared:
            why = f"{target.spec.name} cannot take dynamic shapes here"
            if exports_dynamic_shapes(target) and isinstance(form, StageForm):
                why = "torch.export left no size dynamic"
            return f"{why}, so each size was built by itself. That tells nothing of a dynamic export."
        if has_several_programs:
            notes.not_checked.append(f"A dynamic export of {calls[0].stage}: each size was built by itself.")
    return ""


def _spelled(sizes: Sizes, names: Sequence[str]) -> str:
    clauses = []
    for index, size in each_size(sizes):
        name = names[index] if names else f"input {index}"
        clauses.append(f"dimension {size.dim} of {name} is {size.bounds}")
    return "; ".join(clauses)


def _writes_to_inputs(calls: Sequence[StageCall]) -> bool:
    return any(call.on_cpu and call.on_cpu.aftermath.changed_inputs for call in calls)


def _why_state_is_lost(spec: Spec, calls: Sequence[StageCall]) -> str:
    if path := state_beyond_export(calls):
        return f"The model keeps state in {path}, which an export loses: it keeps only buffers of a fixed shape."
    if not spec.info.keeps_state and not spec.info.runs_module:
        return f"A program of {spec.name} keeps no state, so a plain export of this model forgets each call."
    return f"No one program of {spec.name} could be made to run every step, and so to keep the model's state."
