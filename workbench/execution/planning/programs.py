"""Runs a part of a captured program just as a user's own model is run."""

from __future__ import annotations

import hashlib
import runpy
from collections.abc import Sequence

import jinja2

from workbench.cases.case import Case
from workbench.execution.packing.model import PackedModel
from workbench.execution.plan.call import StageCall
from workbench.execution.plan.run_plan import RunPlan
from workbench.execution.planning.shared_program import share_program
from workbench.execution.reference.measured import measured_calls
from workbench.execution.sessions.job import not_a_finding
from workbench.graph.ir import Tensors
from workbench.graph.programs.program import IMPORTS, ModelProgram
from workbench.graph.sizes import varying_sizes
from workbench.results.errors import UnavailableError
from workbench.worker.protocol.forms import StageForm
from workbench.worker.protocol.messages import command
from workbench.worker.reference import ReferenceCommands

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("workbench.execution", "planning"), undefined=jinja2.StrictUndefined, trim_blocks=True
)


def capture_program(plan: RunPlan, calls: Sequence[StageCall]) -> ModelProgram:
    """The last of these calls of the case's own model. Raises UnavailableError if it cannot be captured."""
    form = plan.model.form(calls[-1].stage, calls[-1].sample)
    inputs = [call.job.inputs for call in calls]
    state = list(calls[-1].graph.state_after)
    with plan.model.on_cpu() as worker, not_a_finding("The model cannot be captured"):
        return worker.ask(command(ReferenceCommands.capture, form, inputs, state))


def calls_of_program(
    plan: RunPlan, program: ModelProgram, samples: Sequence[Tensors], *, dynamic: bool = False
) -> list[StageCall]:
    """A call for each sample, with its reference. With `dynamic`, one export takes the sizes of them all."""
    source = _TEMPLATES.get_template("program_case.py.j2").render(
        imports=IMPORTS.values(),
        arguments=program.inputs,
        forward=program.forward_lines({name: name for name in (*program.inputs, *program.constants)}),
        weights={name: t.is_floating_point() and name not in program.state for name, t in program.constants.items()},
        calls=len(samples),
    )
    target = plan.target
    path = target.blobs.folder / f"part_{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
    path.write_text(source, encoding="utf-8")
    model, _ = runpy.run_path(str(path), run_name=path.stem)["build"]()
    for name, tensor in program.constants.items():
        getattr(model, name).data = tensor
    case = Case(model, list(samples), torch_settings=target.torch_settings.without_autocast())
    packed = PackedModel(case, target.blobs, plan.clock, None)
    calls = measured_calls(packed, target, plan.narrow, lambda *_: plan.clock.check())
    calls = share_program(calls, packed, target, varying_sizes(samples) if dynamic else ())
    if any(not isinstance(call.job.model, StageForm) for call in calls):
        raise UnavailableError("No one program runs every step of it.")
    # They go as the file, and not as a pickle, so that the same calls can run on another release of the engine.
    file = packed.as_file((f"{path}:build", {}))
    assert file is not None  # A program's weights are plain tensors.
    return [call.with_job(call.job.with_form(case=file)) for call in calls]
