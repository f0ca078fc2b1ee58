"""Settles which calls a backend is to make of a model, in what order, and which of them share a loaded program."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from workbench.execution.packing.model import PackedModel
from workbench.execution.plan.call import StageCall, are_steps, by_stage
from workbench.execution.plan.order import SampleOrder, VaryingSizes
from workbench.execution.plan.setup import Setup
from workbench.execution.planning.exports import OurExport
from workbench.execution.planning.further_sizes import at_more_sizes
from workbench.execution.planning.shared_program import settled_sizes, share_program
from workbench.execution.reference.sources import ReferenceSource
from workbench.graph.sizes import Sizes


def sequence_of(
    calls: Sequence[StageCall],
    packed: PackedModel,
    setup: Setup,
    export: OurExport,
    reference: ReferenceSource,
    *,
    one_size: bool,
) -> tuple[list[StageCall], SampleOrder]:
    """The case's calls and those at further dynamic sizes, and their order. `one_size` is as `Planner` takes it."""
    first_stage = calls[0].stage

    def shared(every: Sequence[StageCall], sizes: Sizes) -> list[StageCall]:
        changed: dict[StageCall, StageCall] = {}
        for stage, own in by_stage(every).items():
            dynamic = sizes if stage == first_stage else ()
            changed.update(zip(own, share_program(own, packed, setup.target, dynamic, at_bounds=one_size), strict=True))
        return [changed[call] for call in every]

    declared = settled_sizes(packed, setup.target, by_stage(calls)[first_stage], packed.sizes)
    calls = shared(calls, declared)
    sizes = export.dynamic_sizes(calls, declared)

    order = SampleOrder()
    if sizes.to_try and not one_size:
        if why := _why_no_other_sizes(calls, reference):
            setup.notes.not_checked.append(f"Sizes other than those of the samples, since {why}.")
        else:
            calls = [*calls, *at_more_sizes(calls, packed, setup, sizes.to_try, sizes.ports)]
            order = VaryingSizes()
    if sizes.to_export:
        calls = shared(calls, sizes.to_export)
    return calls, order


def _why_no_other_sizes(calls: Sequence[StageCall], reference: ReferenceSource) -> str:
    if are_steps(calls):
        return "each call goes on from the state that the one before left"
    return "none are made against another backend" if reference.spares_the_cpu else ""


def with_steps_named(calls: Sequence[StageCall]) -> list[StageCall]:
    """Once a model keeps state, a finding says at which of several steps it begins."""
    has_several = len({call.sample for call in calls}) > 1
    named = []
    for call in calls:
        if call.step and has_several:
            call = dataclasses.replace(call, remark=f"That begins at step {call.sample}.")
        named.append(call)
    return named
