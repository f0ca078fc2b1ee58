"""Traces each stage of a case on the CPU, and computes its reference and noise floor."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.metadata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

import torch

from workbench.backends.protocol import Compiler
from workbench.cases.decoding import Decoding
from workbench.execution.cache import cached, content_key
from workbench.execution.packing.model import PackedModel, Script
from workbench.execution.packing.operators import calls_only_known_operators
from workbench.execution.plan.call import StageCall
from workbench.execution.plan.coverage import Coverage
from workbench.execution.reference.autocast import CastSurvey
from workbench.execution.reference.state import CarriedState, step_job
from workbench.execution.resources import check_memory
from workbench.execution.sessions.job import Job, not_a_finding
from workbench.execution.sessions.target import Target
from workbench.graph.arithmetic.cost import is_large
from workbench.graph.arithmetic.reference import Floors
from workbench.graph.ir import Graph, Tensors
from workbench.graph.serial import GraphJson, graph_to_json
from workbench.numerics.blocks import HUGE
from workbench.numerics.floor import Floor
from workbench.numerics.formats import Narrow
from workbench.numerics.layout import quick_digest
from workbench.results.errors import Crashed, InputError, UnavailableError
from workbench.worker.aftermath import Aftermath
from workbench.worker.engine import Engine
from workbench.worker.process import Raised, Worker
from workbench.worker.protocol import wire
from workbench.worker.protocol.forms import StageForm
from workbench.worker.protocol.messages import command
from workbench.worker.reference import FloorOptions, Reference, Traced

_FEW_CALLS = 4


def measured_calls(
    packed: PackedModel,
    target: Target,
    narrow: Narrow | None,
    progress: Callable[[str, int, int], None],
    executes: bool = True,
    *,
    made: Sequence[Tensors] | None = None,
) -> list[StageCall]:
    """Every call of the case, with a reference from a process that has no vendor's plugin.

    `made` are the inputs of further samples to take instead. Those that the model refuses are left out.
    """
    calls: list[StageCall] = []
    stages, own = len(packed.stages), len(packed.samples)
    total = (own if made is None else len(made)) * stages
    with packed.on_cpu() as worker, CastSurvey(packed, target) as survey:
        measurer = _Measurer(packed, worker, target, narrow, executes, survey)
        for number in range(total // stages):
            sample = number if made is None else own + len(calls) // stages
            inputs, trials = packed.sample_after(calls, sample) if made is None else made[number], list[Tensors]()
            found: list[StageCall] = []
            with contextlib.suppress(*() if made is None else (InputError,)):
                for stage in packed.stages:
                    done = number * stages + len(found)
                    measurer.progress = functools.partial(_count, progress, stage, done, total)
                    measurer.progress(0, 0)
                    call, trials = measurer.call(stage, sample, inputs, trials)
                    found.append(call)
                    returned = enumerate((call.floors or ())[: call.returned])
                    inputs = tuple(rounded_reference(floor, call.output_dtype(i)) for i, floor in returned)
                calls += found
    return calls


def _count(progress: Callable[[str, int, int], None], stage: str, calls: int, of: int, done: int, total: int) -> None:
    """Many calls are counted whole. Of a few, each is counted by its operators, pass after pass."""
    progress(f"computing the reference of {stage}", *((calls, of) if of > _FEW_CALLS else (done, total)))


class _Measurer:
    progress: Callable[[int, int], None]

    def __init__(
        self,
        packed: PackedModel,
        worker: Worker,
        target: Target,
        narrow: Narrow | None,
        executes: bool,
        survey: CastSurvey,
    ) -> None:
        self.survey = survey
        self.packed, self.worker, self.target, self.narrow, self.executes = packed, worker, target, narrow, executes
        self.states = {stage: CarriedState() for stage in packed.stages}
        self._last: tuple[Traced, Coverage, Graph] | None = None

    def call(self, stage: str, sample: int, inputs: Tensors, trials: list[Tensors]) -> tuple[StageCall, list[Tensors]]:
        """`trials` are what the floor's trials gave in the stage before. Those of this stage are returned."""
        packed, target = self.packed, self.target
        self.survey.ask(stage, sample, inputs)
        traced, coverage, graph = self._last = self._trace(stage, sample, inputs)
        returned = len(traced.effects.names)
        if not returned and set(graph.outputs) <= graph.constants.keys():
            raise InputError(
                f"The model returns no tensor, nor anything else that can be judged on {target.spec.name}. "
                "Return a tensor, or a tuple, dict or dataclass of them."
            )
        if traced.step:
            state, inherited = self.states[stage], traced.step.inherited
            graph = state.placed_in(graph, inherited)
            floors, trials = state.step(graph, inherited, inputs, trials, self._floors_of_a_step)
        else:
            floors, trials = self._floors(graph, traced.graph, inputs, trials, is_last=stage == list(packed.stages)[-1])

        job = own = coverage.job(packed.job(stage, sample, inputs), graph)
        if packed.case.freeze and target.can(Compiler):
            with not_a_finding("The model's sizes cannot be worked out beforehand"):
                folded = self.worker.ask(command(Reference.fold, traced.graph, traced.effects.parameters))
            job = as_graph(own, graph := packed.graph(folded), target)
        elif target.can(Compiler):
            # Samples share a build only if they take the same path through the model.
            key = content_key(stage, packed.arguments(stage, sample), traced.graph)
            job = dataclasses.replace(job, key=key, lasting=calls_only_known_operators(graph) and not packed.twin)
        call = StageCall(
            stage,
            sample,
            dataclasses.replace(job, cpu_seconds=traced.seconds, size=len(graph.nodes)),
            floors,
            names=coverage.names,
            trace=functools.partial(_itself, graph),
            random=traced.random,
            traced_outputs=traced.hashes,
            on_cpu=dataclasses.replace(own, model=packed.for_the_reference(cast(StageForm, own.model))),
            returned=returned,
            not_checked=list(coverage.left_out()),
            hides_numbers=bool(traced.effects.computed_in_python) and coverage.engine.runs_module,
            step=traced.step,
        )
        return call, [outputs[:returned] for outputs in trials]

    def _trace(self, stage: str, sample: int, inputs: Tensors) -> tuple[Traced, Coverage, Graph]:
        packed, spec = self.packed, self.target.spec
        # All steps of decoding have one shape, and no state but the cache. Unless they branch, one trace serves them.
        if isinstance(packed.case, Decoding) and self._last and (step := self._last[0].step) and step.is_straight:
            return self._last
        traced = packed.trace(self.worker, stage, sample, inputs, spec.get("timeout"), in_order=True)
        coverage = Coverage(traced.effects, self.executes, spec.info, of_a_twin=packed.twin is not None)
        traced = _with_outputs(traced, coverage.positions)
        return traced, coverage, packed.graph(traced.graph)

    def _floors_of_a_step(
        self, graph: Graph, inputs: Tensors, trials: Sequence[Tensors]
    ) -> tuple[Floors, list[Tensors]]:
        form = graph_to_json(graph, self.packed.blobs.put)
        return self._floors(graph, form, inputs, trials, is_step=True)

    def _floors(
        self,
        graph: Graph,
        form: GraphJson,
        inputs: Tensors,
        trial_inputs: Sequence[Tensors],
        *,
        is_step: bool = False,
        is_last: bool = False,
    ) -> tuple[Floors, list[Tensors]]:
        """What `measure_floors` gives, through the cache."""
        packed, device = self.packed, self.target.gpu if is_large(graph) else None
        if device and not self.worker.ask(command(Reference.can_use, device)):
            device = None
        options = FloorOptions(self.narrow, device, keep_trials=not is_last, is_step=is_step)

        def compute() -> tuple[Floors, list[Tensors]]:
            if not device:
                check_memory(graph)
            advice = "Judge against a backend: --reference SPEC."
            with not_a_finding("The reference cannot be computed in float64", advice):
                asked = command(Reference.floors, form, inputs, trial_inputs, options)
                return self.worker.ask(asked, progress=self.progress)

        def save(folder: Path) -> None:
            reply = compute()
            with (folder / "reference").open("wb") as file:
                wire.write(reply, file.write)

        if any(graph.layouts[name].numel > HUGE for name in graph.outputs):
            return compute()
        values = [quick_digest(tensor) for group in (inputs, *trial_inputs) for tensor in group]
        elsewhere = None if calls_only_known_operators(graph) else packed.blobs.folder
        key = content_key(form, values, options, _releases())
        with (cached(key, save, elsewhere) / "reference").open("rb") as file:
            return cast(tuple[Floors, list[Tensors]], wire.read(file.readinto))


@functools.cache
def _releases() -> list[str]:
    """Of the packages whose operators a cached reference may call."""
    return [torch.__version__, *(found.version for found in importlib.metadata.distributions(name="torchao"))]


def _with_outputs(traced: Traced, positions: Sequence[int]) -> Traced:
    graph = {**traced.graph, "outputs": [traced.graph["outputs"][index] for index in positions]}
    return dataclasses.replace(traced, graph=graph, hashes=[traced.hashes[index] for index in positions])


def as_graph(own: Job, graph: Graph, target: Target) -> Job:
    """A job with the model's graph in its place, held to the same dtypes and the same untouched inputs."""
    aftermath = Aftermath(kept_inputs=own.aftermath.kept_inputs, on_device=own.aftermath.on_device)
    job = step_job(target, getattr(own.model, "stage", ""), graph, own.inputs, own.cpu_seconds)
    return dataclasses.replace(job, aftermath=aftermath, dtypes=own.dtypes)


def rounded_reference(floor: Floor, dtype: torch.dtype) -> torch.Tensor:
    return (torch.view_as_complex(floor.expected) if dtype.is_complex else floor.expected).to(dtype)


def for_another_python(calls: list[StageCall], packed: PackedModel, target: Target, script: Script | None) -> str:
    """Replace each job's pickle, which would crash another Python. Returns a sentence that says with what."""
    calls = [call for call in calls if isinstance(call.job.model, StageForm)]
    if script and calls and (file := packed.as_file(script)):
        forms = [dataclasses.replace(cast(StageForm, call.job.model), case=file) for call in calls]
        with target.start() as worker:
            try:
                worker.ask(command(Engine.rebuild, forms[0]))
            except (Raised, Crashed, InputError, UnavailableError):
                pass
            else:
                for call, form in zip(calls, forms, strict=True):
                    call.job = dataclasses.replace(call.job, model=form)
                    if call.static_job:
                        static = dataclasses.replace(cast(StageForm, call.static_job.model), case=file)
                        call.static_job = dataclasses.replace(call.static_job, model=static)
                return "the case's file, run again there, with the same weights and inputs"
    for call in calls:
        if call.job.aftermath.changed_inputs or call.job.aftermath.changed_buffers:
            copies = "In that environment, the inputs and buffers that the model changes were copies of its own."
            call.not_checked = [*call.not_checked, copies]
        call.job, call.static_job = as_graph(call.job, call.graph, target), None
    return "the operators that the model called on the CPU, since its own code could not be carried there"


def _itself(graph: Graph) -> Graph:
    return graph
