"""The other forms in which a call can reach an engine that cannot take the pickle of the user's module."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from workbench.execution.packing.model import PackedModel
from workbench.execution.plan.call import StageCall
from workbench.execution.reference.state import step_job
from workbench.execution.sessions.job import Job
from workbench.execution.sessions.target import Target
from workbench.graph.ir import Graph
from workbench.results.errors import Crashed, InputError, UnavailableError
from workbench.worker.aftermath import Aftermath
from workbench.worker.engine import EngineCommands
from workbench.worker.process import RaisedInWorker
from workbench.worker.protocol.forms import CaseFile, StageForm
from workbench.worker.protocol.messages import command

_AS_A_FILE = "the case's file, run again there, with the same weights and inputs"
_AS_A_GRAPH = "the operators that the model called on the CPU, since its own code could not be carried there"
_COPIES = "In that environment, the inputs and buffers that the model changes were copies of its own."


def as_graph(own: Job, graph: Graph, target: Target) -> Job:
    """A job with the model's graph in its place, held to the same dtypes and the same untouched inputs."""
    aftermath = Aftermath(kept_inputs=own.aftermath.kept_inputs, on_device=own.aftermath.on_device)
    job = step_job(target, getattr(own.model, "stage", ""), graph, own.inputs, own.cpu_seconds)
    return dataclasses.replace(job, aftermath=aftermath, dtypes=own.dtypes)


def on_its_graph(call: StageCall, target: Target) -> StageCall:
    """The call of the operators that the model called, with any state passed in and out."""
    return call.with_job(as_graph(call.job, call.graph, target))


def for_another_python(calls: Sequence[StageCall], packed: PackedModel, target: Target) -> tuple[list[StageCall], str]:
    """The calls without the pickle, which would crash it, and a clause that says what they have in its place."""
    forms = [call.job.model for call in calls if isinstance(call.job.model, StageForm)]
    file = packed.own_file() if forms else None
    if file and _builds_there(dataclasses.replace(forms[0], case=file), target):
        return [from_case_file(call, file) for call in calls], _AS_A_FILE
    return [_without_its_module(call, target) for call in calls], _AS_A_GRAPH


def from_case_file(call: StageCall, file: CaseFile) -> StageCall:
    """The call of the module that this file builds."""
    if not isinstance(call.job.model, StageForm):
        return call
    static = call.static_job.with_form(case=file) if call.static_job else None
    return dataclasses.replace(call, job=call.job.with_form(case=file), static_job=static)


def _builds_there(form: StageForm, target: Target) -> bool:
    with target.start() as worker:
        try:
            worker.ask(command(EngineCommands.rebuild, form))
        except (RaisedInWorker, Crashed, InputError, UnavailableError):
            return False
    return True


def _without_its_module(call: StageCall, target: Target) -> StageCall:
    if not isinstance(call.job.model, StageForm):
        return call
    not_checked = list(call.not_checked)
    if call.job.aftermath.changed_inputs or call.job.aftermath.changed_buffers:
        not_checked.append(_COPIES)
    return dataclasses.replace(on_its_graph(call, target), static_job=None, not_checked=not_checked)
