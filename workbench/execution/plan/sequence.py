"""Settles which calls a backend is to make, and which of them share a loaded program."""

from __future__ import annotations

import contextlib
from pathlib import Path

from workbench.execution.plan.call import StageCall
from workbench.execution.plan.further_sizes import at_more_sizes
from workbench.execution.plan.run_plan import RunPlan
from workbench.execution.plan.shared_program import settled_sizes, share_program
from workbench.execution.user_files.calls import on_own_files
from workbench.execution.user_files.sizes import ports_of, sizes_of
from workbench.graph.sizes import Sizes
from workbench.results.errors import InputError, UnavailableError

_UNTOLD = (
    "Any size below the smallest sample's, or in a dimension in which every sample is at its bound. A .pte does not "
    "say which sizes vary, nor how small they may be: give the case dynamic_shapes."
)


def sequence_of(calls: list[StageCall], plan: RunPlan, lone: Path | None, *, one_size: bool) -> list[StageCall]:
    """The case's calls, and those at further dynamic sizes.

    `lone` is a file that is the case itself, and `one_size` is as `Planner` takes it.
    """
    packed, target = plan.packed, plan.target
    assert packed is not None
    first = [call for call in calls if call.stage == calls[0].stage]

    def share(every: list[StageCall], sizes: Sizes) -> None:
        for stage in packed.stages:
            own = [call for call in every if call.stage == stage]
            share_program(own, packed, target, sizes if stage == calls[0].stage else (), at_bounds=one_size)

    sizes = exported = settled_sizes(packed, target, first, packed.sizes)
    share(calls, sizes)
    is_own = bool(lone or target.spec.get("file") or target.spec.get("export"))
    ports = ports_of(on_own_files(calls, plan, lone)[0]) if is_own and len(packed.stages) == 1 else ()
    if is_own and not (ports and target.spec.info.dynamic_shapes):
        if sizes or any(port and port.is_dynamic for port in ports):
            plan.notes.not_checked.append("Sizes other than those of the samples, which cannot be tried on this file.")
        return calls
    if ports and not sizes:
        sizes = sizes_of(ports, [call.job.inputs for call in first])
        plan.notes.not_checked += [_UNTOLD] * any(port and port.bounded for port in ports)
        if target.spec.get("file"):  # The fresh export that the file is compared with must be as dynamic as it is.
            with contextlib.suppress(InputError, UnavailableError):
                exported = settled_sizes(packed, target, first, sizes)
    if sizes and not one_size:
        calls = [*calls, *at_more_sizes(calls, plan, sizes, ports)]
        plan.in_any_order = plan.measured_floor and not any(call.step for call in calls)
    if exported and not target.spec.get("export"):
        share(calls, exported)
    return calls
