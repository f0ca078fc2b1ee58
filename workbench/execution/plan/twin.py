"""Refuses what cannot go with a twin as the reference."""

from __future__ import annotations

from collections.abc import Sequence

from workbench.backends.spec import Spec
from workbench.execution.plan.call import StageCall
from workbench.results.errors import InputError
from workbench.worker.protocol.forms import StageForm


def check_goes_with_a_twin(spec: Spec, reference: Spec | None) -> None:
    if reference:
        raise InputError("against and reference each say what the model is judged against. Keep one.")
    if spec.get("quantize"):
        raise InputError("With quantize the model is no longer its twin's equal. Leave out quantize or against.")
    if spec.name == "recorded" or spec.get("file") or spec.get("export"):
        raise InputError(
            "against is for a model that the workbench runs itself. To judge a file, an export or a recording, pass "
            "the twin as the case."
        )


def check_runs_the_model(calls: Sequence[StageCall], spec: Spec) -> None:
    """Where a backend cannot take a module, it gets the operators that were traced. Those are the twin's."""
    if all(isinstance(call.job.model, StageForm) for call in calls):
        return
    if spec.get("python"):
        raise InputError(
            "The model's code cannot be carried to that environment, and the twin's would clear nothing. Give the "
            "case as FILE.py:FUNC, with only imports that work there."
        )
    raise InputError(f"{spec.name} cannot keep this model's state, as against needs. Use a torch device, such as cuda.")
