"""The case as one backend gets it, which need not be the case as the user gave it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from torch import nn

from workbench.backends.protocol import Adapting, Compiler
from workbench.cases.case import Case, stages_of
from workbench.cases.huggingface.experts import with_batched_experts
from workbench.execution.plan.setup import Setup
from workbench.execution.planning.quantizing import quantized


def as_the_backend_gets_it(case: Case, setup: Setup) -> Case:
    """The case quantized as the SPEC asks, and with its weights as the engine will store them."""
    target = setup.target
    if target.can(Compiler) and not target.runs_users_file:
        case = _adapted(case, with_batched_experts)
    with target.torch_settings.applied():  # The user's own quantizer runs the model in this process.
        case = quantized(case, setup)
    return _adapted(case, target.backend.adapt) if target.can(Adapting) else case


def _adapted(case: Case, adapt: Callable[[nn.Module], tuple[nn.Module, str] | None]) -> Case:
    changed = {name: adapted for name, stage in stages_of(case.model).items() if (adapted := adapt(stage))}
    if not changed:
        return case
    stages = stages_of(case.model) | {name: stage for name, (stage, _) in changed.items()}
    notes = dict.fromkeys([*case.notes, *(note for _, note in changed.values())])
    return dataclasses.replace(case, model=stages, notes=tuple(notes))
