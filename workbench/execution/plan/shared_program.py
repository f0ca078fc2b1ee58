"""Has one loaded program run all the samples of a stage, where their sizes are dynamic or state passes between them.

An engine that cannot do that still runs every call, in another form. That can show a fault, but clears nothing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import cast

from workbench.backends.protocol import Watchable
from workbench.cases.decoding import Decoding
from workbench.cases.dynamic import check_samples, input_names
from workbench.execution.cache import content_key
from workbench.execution.packing.model import PackedModel
from workbench.execution.plan.call import StageCall
from workbench.execution.plan.run_plan import RunPlan
from workbench.execution.reference.measured import as_graph
from workbench.execution.sessions.job import not_a_finding
from workbench.execution.sessions.target import Target
from workbench.graph import cut
from workbench.graph.ir import Tensors
from workbench.graph.sizes import Sizes, each_size, misfit, resized, spanning, values_of
from workbench.numerics.layout import Layout
from workbench.results.errors import InputError, UnavailableError
from workbench.worker.protocol.forms import FileForm, GraphForm, StageForm
from workbench.worker.protocol.messages import command
from workbench.worker.reference import Reference

_LEAST_EXAMPLE = 2  # torch.export takes a size of 0 or 1 for a constant.
_LARGEST_EXAMPLE = 1 << 24  # elements of an input that is made at its upper bounds


def settled_sizes(packed: PackedModel, target: Target, calls: Sequence[StageCall], sizes: Sizes) -> Sizes:
    """These sizes as the engine's export will have them. `calls` are those of the first stage."""
    if not any(size.hint for _, size in each_size(sizes)) or not _exports_dynamic_shapes(target):
        return sizes
    sizes = _settle(packed, calls, sizes)
    check_samples(packed.case, sizes, "the sizes that torch.export leaves dynamic")
    return sizes if any(sizes) else ()


def share_program(
    calls: Sequence[StageCall], packed: PackedModel, target: Target, sizes: Sizes, *, at_bounds: bool = False
) -> None:
    """Changes the jobs of one stage's calls.

    With `at_bounds`, the export does not depend on the samples' sizes, so that a case of other sizes finds it built.
    """
    info = target.spec.info
    if info.runs_module or not all(isinstance(call.job.model, StageForm) for call in calls):
        return
    carries = carries_state(calls)
    if not sizes and not carries:
        return
    if carries and not (info.keeps_state and not _beyond_export(calls)):
        own = None
    elif sizes:
        own = sizes if info.dynamic_shapes else None
    else:
        own = _sizes_that_serve_all(calls, packed, target)

    for call in calls[1:] if carries else ():
        call.job = dataclasses.replace(call.job, aftermath=dataclasses.replace(call.job.aftermath, needs_state=True))
    if own is not None:
        _on_one_export(calls, own, at_bounds, are_ours=not sizes or isinstance(packed.case, Decoding))
    elif carries and not (target.spec.get("file") or target.spec.get("export")):  # Those keep what state they keep.
        for call in calls:
            call.job = as_graph(call.job, call.graph, target)


def carries_state(calls: Sequence[StageCall]) -> bool:
    """Whether a call's outputs depend on what an earlier call left."""

    def depends(call: StageCall) -> bool:
        if not call.step or not call.step.inherited:
            return bool(call.step and call.step.beyond_export)
        graph = call.graph
        used = {*graph.outputs, *(name for node in cut.needed_for(graph, graph.outputs) for name in node.inputs)}
        return any(name in used and path in call.step.inherited for name, path in graph.state_before.items())

    return any(map(depends, calls))


def note_forms(plan: RunPlan) -> None:
    """Says in which form each stage runs, and gives cause for doubt if that is not the user's."""
    assert plan.packed is not None
    packed, name, doubts = plan.packed, plan.target.spec.name, []
    for stage in plan.stages:
        calls = plan.of_stage(stage)
        form, place = calls[0].job.model, f" of {stage}" * (len(plan.stages) > 1)
        is_declared = bool(packed.sizes) and stage == plan.stages[0]
        if isinstance(form, StageForm) and form.sizes:
            names = input_names(packed.case) if stage == plan.stages[0] else None
            said = (
                f"dimension {size.dim} of {names[i] if names else f'input {i}'} is {size.bounds}"
                for i, size in each_size(form.sizes)
            )
            source = "" if is_declared else ", from the samples, so that one program keeps the state"
            plan.notes.facts[f"dynamic shapes{place}"] = "; ".join(said) + source
        elif isinstance(form, FileForm):
            if len({call.job.key for call in calls}) > 1 and carries_state(calls):
                raise InputError(
                    "Your export gives a program for each size, but the model's state must stay in one. Export it with "
                    "dynamic shapes, such as model.dynamic_shapes, or give samples of one size."
                )
        elif isinstance(form, GraphForm) and carries_state(calls):
            ran = "Each step ran as the operators that the model called, with the state passed in and out as tensors"
            plan.notes.facts[f"state{place}"] = f"{ran}."
            if isinstance(packed.case, Decoding):  # The cache is ours, and this is how such an engine is given one.
                plan.notes.not_checked.append(f"One program that keeps the KV cache itself. {ran}.")
            else:
                doubts.append(f"{_why_state_is_lost(plan, calls)} {ran}, which is not the form that you would ship.")
        elif isinstance(form, GraphForm) and _writes_to_inputs(calls) and not plan.target.can(Watchable):
            # An eager device runs the same kernels on a copy. A compiler's handling of the write is what can go wrong.
            doubts.append(
                f"The model writes to its inputs, but its code could not be carried to that environment, so {name} got "
                "a program that writes to copies. Give the case as FILE.py:FUNC, with only imports that work there."
            )
        elif is_declared and not plan.target.spec.info.runs_module:
            why = f"{name} cannot take dynamic shapes here"
            if _exports_dynamic_shapes(plan.target) and isinstance(form, StageForm):
                why = "torch.export left no size dynamic"
            doubts.append(f"{why}, so each size was built by itself. That tells nothing of a dynamic export.")
        elif packed.sizes and not is_declared and len({call.job.key for call in calls}) > 1:
            plan.notes.not_checked += [f"A dynamic export of {stage}: each size was built by itself."] * (
                not plan.target.spec.info.runs_module
            )
    plan.notes.not_checked += doubts
    plan.doubt = " ".join(doubts)


def _writes_to_inputs(calls: list[StageCall]) -> bool:
    return any(call.on_cpu and call.on_cpu.aftermath.changed_inputs for call in calls)


def _why_state_is_lost(plan: RunPlan, calls: Sequence[StageCall]) -> str:
    spec = plan.target.spec
    if path := _beyond_export(calls):
        return f"The model keeps state in {path}, which an export loses: it keeps only buffers of a fixed shape."
    if not spec.info.keeps_state and not spec.info.runs_module:
        return f"A program of {spec.name} keeps no state, so a plain export of this model forgets each call."
    return f"No one program of {spec.name} could be made to run every step, and so to keep the model's state."


def _beyond_export(calls: Sequence[StageCall]) -> str:
    return next((call.step.beyond_export for call in calls if call.step and call.step.beyond_export), "")


def _exports_dynamic_shapes(target: Target) -> bool:
    return target.spec.info.dynamic_shapes and not target.spec.info.runs_module


def _sizes_that_serve_all(calls: Sequence[StageCall], packed: PackedModel, target: Target) -> Sizes | None:
    """For steps that declare no dynamic shapes. None if no one export takes them all."""
    given = [call.job.inputs for call in calls]
    kinds = {(packed.arguments(c.stage, c.sample), *((t.dim(), t.dtype) for t in c.job.inputs)) for c in calls}
    if len(kinds) > 1:
        return None
    if not (sizes := spanning(given)):
        return ()
    with contextlib.suppress(UnavailableError):
        sizes = _settle(packed, calls, sizes) if _exports_dynamic_shapes(target) else ()
        if any(sizes) and not any(misfit(sizes, given[0], inputs, [""] * len(inputs)) for inputs in given):
            return sizes
    return None


def _settle(packed: PackedModel, calls: Sequence[StageCall], sizes: Sizes) -> Sizes:
    form, example = packed.form(calls[0].stage, calls[0].sample), _example(calls, sizes)
    with packed.on_cpu() as worker, not_a_finding("The model does not export with its dynamic shapes"):
        return worker.ask(command(Reference.settle, packed.for_the_reference(form), example, sizes))


def _on_one_export(calls: Sequence[StageCall], sizes: Sizes, at_bounds: bool, are_ours: bool) -> None:
    form = dataclasses.replace(
        cast(StageForm, calls[0].job.model), sizes=sizes, sizes_are_ours=are_ours and bool(sizes)
    )
    example = (at_bounds and _example_at_bounds(calls[0], sizes)) or _example(calls, sizes)
    key = content_key(form, [Layout.of(tensor) for tensor in example])
    for call in calls:
        call.static_job = (call.static_job or call.job) if sizes else None
        call.job = dataclasses.replace(call.job, key=key, model=form, example=example)


def _example(calls: Sequence[StageCall], sizes: Sizes) -> Tensors:
    """The inputs to export on: the first sample's that will do, as a user would take them."""
    if not sizes:
        return calls[0].job.inputs
    every = [values_of(sizes, call.job.inputs) for call in calls]
    values = dict(next((own for own in every if min(own.values()) >= _LEAST_EXAMPLE), every[0]))
    for _, size in each_size(sizes):
        # An engine that plans its memory takes the example's size for the bound, where there is none.
        least = _LEAST_EXAMPLE if size.high else max(_LEAST_EXAMPLE, *(own[size.name] for own in every))
        values[size.name] = max(values[size.name], least)
    return calls[every.index(values)].job.inputs if values in every else resized(sizes, calls[0].job.inputs, values)


def _example_at_bounds(call: StageCall, sizes: Sizes) -> Tensors:
    """Empty if a size has no upper bound, or the inputs would be too large there."""
    highs, now = {size.name: size.high or 0 for _, size in each_size(sizes)}, call.job.inputs
    if not highs or not all(highs.values()):
        return ()
    for tensor, own in zip(now, sizes, strict=True):
        lengths = dict(enumerate(tensor.shape)) | {size.dim: size.at(highs[size.name]) for size in own}
        if own and math.prod(lengths.values()) > _LARGEST_EXAMPLE:
            return ()
    return resized(sizes, now, highs)
