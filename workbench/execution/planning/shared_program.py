"""Has one loaded program run all the samples of a stage, where their sizes are dynamic or state passes between them.

An engine that cannot do that still runs every call, in another form. That can show a fault, but clears nothing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Sequence

from workbench.cases.decoding import Decoding
from workbench.cases.dynamic import check_samples
from workbench.execution.cache import content_key
from workbench.execution.packing.model import PackedModel
from workbench.execution.plan.call import StageCall
from workbench.execution.plan.forms import on_its_graph
from workbench.execution.sessions.job import not_a_finding
from workbench.execution.sessions.target import Target
from workbench.graph import cut
from workbench.graph.ir import Tensors
from workbench.graph.sizes import Sizes, each_size, resized, values_of, varying_sizes, why_inputs_do_not_fit
from workbench.numerics.layout import Layout
from workbench.results.errors import UnavailableError
from workbench.worker.protocol.forms import StageForm
from workbench.worker.protocol.messages import command
from workbench.worker.reference import ReferenceCommands

_LEAST_EXAMPLE = 2  # torch.export takes a size of 0 or 1 for a constant.
_LARGEST_EXAMPLE = 1 << 24  # elements of an input that is made at its upper bounds


def settled_sizes(packed: PackedModel, target: Target, calls: Sequence[StageCall], sizes: Sizes) -> Sizes:
    """These sizes as the engine's export will have them. `calls` are those of the first stage."""
    if not any(size.hint for _, size in each_size(sizes)) or not exports_dynamic_shapes(target):
        return sizes
    sizes = _settle(packed, calls, sizes)
    check_samples(packed.case, sizes, "the sizes that torch.export leaves dynamic")
    return sizes if any(sizes) else ()


def share_program(
    calls: Sequence[StageCall], packed: PackedModel, target: Target, sizes: Sizes, *, at_bounds: bool = False
) -> list[StageCall]:
    """One stage's calls, with jobs that share a program where they should and can.

    With `at_bounds`, the export does not depend on the samples' sizes, so that a case of other sizes finds it built.
    """
    info, calls = target.spec.info, list(calls)
    if info.runs_module or not all(isinstance(call.job.model, StageForm) for call in calls):
        return calls
    are_ours = not sizes or isinstance(packed.case, Decoding)
    if not carries_state(calls):
        return _on_one_export(calls, sizes, at_bounds, are_ours) if sizes and info.dynamic_shapes else calls

    calls[1:] = map(_needing_state, calls[1:])
    if info.keeps_state and not state_beyond_export(calls):
        if sizes and info.dynamic_shapes:
            return _on_one_export(calls, sizes, at_bounds, are_ours)
        if not sizes and (spanned := _sizes_that_serve_all(calls, packed, target)) is not None:
            return _on_one_export(calls, spanned, at_bounds, are_ours)
    if target.spec.get("file") or target.spec.get("export"):  # Those keep what state they keep.
        return calls
    return [on_its_graph(call, target) for call in calls]


def carries_state(calls: Sequence[StageCall]) -> bool:
    """Whether a call's outputs depend on what an earlier call left."""

    def depends(call: StageCall) -> bool:
        if not call.state.inherited:
            return bool(call.state.beyond_export)
        graph = call.graph
        used = {*graph.outputs, *(name for node in cut.needed_for(graph, graph.outputs) for name in node.inputs)}
        return any(name in used and path in call.state.inherited for name, path in graph.state_before.items())

    return any(map(depends, calls))


def state_beyond_export(calls: Sequence[StageCall]) -> str:
    """The path of the first state that an exported program would lose. Empty if there is none."""
    return next((call.state.beyond_export for call in calls if call.state.beyond_export), "")


def exports_dynamic_shapes(target: Target) -> bool:
    return target.spec.info.dynamic_shapes and not target.spec.info.runs_module


def _needing_state(call: StageCall) -> StageCall:
    aftermath = dataclasses.replace(call.job.aftermath, needs_state=True)
    return call.with_job(dataclasses.replace(call.job, aftermath=aftermath))


def _sizes_that_serve_all(calls: Sequence[StageCall], packed: PackedModel, target: Target) -> Sizes | None:
    """For steps that declare no dynamic shapes. None if no one export takes them all."""
    given = [call.job.inputs for call in calls]
    kinds = {(packed.arguments(c.stage, c.sample), *((t.dim(), t.dtype) for t in c.job.inputs)) for c in calls}
    if len(kinds) > 1:
        return None
    if not (sizes := varying_sizes(given)):
        return ()
    with contextlib.suppress(UnavailableError):
        sizes = _settle(packed, calls, sizes) if exports_dynamic_shapes(target) else ()
        if any(sizes) and not any(
            why_inputs_do_not_fit(sizes, given[0], inputs, [""] * len(inputs)) for inputs in given
        ):
            return sizes
    return None


def _settle(packed: PackedModel, calls: Sequence[StageCall], sizes: Sizes) -> Sizes:
    form = packed.form(calls[0].stage, calls[0].sample)
    example = _example(calls, sizes)
    with packed.on_cpu() as worker, not_a_finding("The model does not export with its dynamic shapes"):
        return worker.ask(command(ReferenceCommands.settle, packed.for_the_reference(form), example, sizes))


def _on_one_export(calls: Sequence[StageCall], sizes: Sizes, at_bounds: bool, are_ours: bool) -> list[StageCall]:
    form = calls[0].job.with_form(sizes=sizes, sizes_are_ours=are_ours and bool(sizes)).model
    example = _example_at_bounds(calls[0], sizes) if at_bounds else ()
    example = example or _example(calls, sizes)
    key = content_key(form, [Layout.of(tensor) for tensor in example])
    shared = []
    for call in calls:
        job = dataclasses.replace(call.job, key=key, model=form, example=example)
        static = (call.static_job or call.job) if sizes else None
        shared.append(dataclasses.replace(call, job=job, static_job=static))
    return shared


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
    if values in every:
        return calls[every.index(values)].job.inputs
    return resized(sizes, calls[0].job.inputs, values)


def _example_at_bounds(call: StageCall, sizes: Sizes) -> Tensors:
    """Empty if a size has no upper bound, or the inputs would be too large there."""
    highs = {size.name: size.high or 0 for _, size in each_size(sizes)}
    now = call.job.inputs
    if not highs or not all(highs.values()):
        return ()
    for tensor, own in zip(now, sizes, strict=True):
        lengths = dict(enumerate(tensor.shape)) | {size.dim: size.at(highs[size.name]) for size in own}
        if own and math.prod(lengths.values()) > _LARGEST_EXAMPLE:
            return ()
    return resized(sizes, now, highs)
