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
from workbench.execution.packing.model import PackedModel
from workbench.execution.packing.operators import calls_only_known_operators
from workbench.execution.plan.call import StageCall
from workbench.execution.plan.coverage import Coverage, kinds_shown
from workbench.execution.plan.forms import as_graph
from workbench.execution.reference.autocast import CastSurvey
from workbench.execution.reference.state import CarriedState
from workbench.execution.resources import check_memory
from workbench.execution.sessions.job import not_a_finding
from workbench.execution.sessions.target import Target
from workbench.graph.arithmetic.cost import is_large
from workbench.graph.arithmetic.reference import Floors
from workbench.graph.ir import Graph, Tensors
from workbench.graph.serialization import GraphJson, graph_to_json
from workbench.numerics.blocks import HUGE
from workbench.numerics.floor import Floor
from workbench.numerics.formats import Narrow
from workbench.numerics.layout import quick_digest
from workbench.results.errors import InputError
from workbench.worker.process import WorkerProcess
from workbench.worker.protocol import wire
from workbench.worker.protocol.forms import StageForm
from workbench.worker.protocol.messages import command
from workbench.worker.reference import FloorOptions, ReferenceCommands, Traced

_FEW_CALLS = 4


Progress = Callable[[str, int, int], None]


def measured_calls(packed: PackedModel, target: Target, narrow: Narrow | None, progress: Progress) -> list[StageCall]:
    """Every call of the case, with a reference from a process that has no vendor's plugin."""
    calls: list[StageCall] = []
    with packed.on_cpu() as worker, CastSurvey(packed, target) as survey:
        measurer = _Measurer(packed, worker, target, narrow, survey)
        for sample in range(len(packed.samples)):
            count = _Count(progress, sample, len(packed.samples))
            calls += measurer.sample(sample, packed.sample_after(calls, sample), count)
    return calls


def further_calls(
    packed: PackedModel, target: Target, narrow: Narrow | None, progress: Progress, samples: Sequence[Tensors]
) -> list[StageCall]:
    """The same for samples that we made, numbered on from the user's. Those that the model refuses are left out."""
    calls: list[StageCall] = []
    number = len(packed.samples)
    with packed.on_cpu() as worker, CastSurvey(packed, target) as survey:
        measurer = _Measurer(packed, worker, target, narrow, survey)
        for done, inputs in enumerate(samples):
            with contextlib.suppress(InputError):
                calls += measurer.sample(number, inputs, _Count(progress, done, len(samples)))
                number += 1
    return calls


@dataclasses.dataclass(frozen=True)
class _Count:
    """How far the work has come when a sample begins."""

    progress: Progress
    samples_done: int
    samples: int

    def show(self, stage: str, stages: Sequence[str], operators_done: int, operators: int) -> None:
        """Many calls are counted whole. Of a few, each is counted by its operators, pass after pass."""
        message = f"computing the reference of {stage}"
        calls = self.samples * len(stages)
        if calls > _FEW_CALLS:
            self.progress(message, self.samples_done * len(stages) + stages.index(stage), calls)
        else:
            self.progress(message, operators_done, operators)


class _Measurer:
    progress: Callable[[int, int], None]  # of the call that is being measured

    def __init__(
        self, packed: PackedModel, worker: WorkerProcess, target: Target, narrow: Narrow | None, survey: CastSurvey
    ) -> None:
        self.packed = packed
        self.worker = worker
        self.target = target
        self.narrow = narrow
        self.survey = survey
        self.states = {stage: CarriedState() for stage in packed.stages}
        self._last: tuple[Traced, Coverage, Graph] | None = None

    def sample(self, sample: int, inputs: Tensors, count: _Count) -> list[StageCall]:
        """A call of each stage, which is fed the reference's output of the stage before."""
        calls = []
        stages = list(self.packed.stages)
        trials: list[Tensors] = []
        for stage in stages:
            self.progress = functools.partial(count.show, stage, stages)
            self.progress(0, 0)
            call, trials = self._call(stage, sample, inputs, trials)
            calls.append(call)
            inputs = ideal_outputs(call)
        return calls

    def _call(self, stage: str, sample: int, inputs: Tensors, trials: list[Tensors]) -> tuple[StageCall, list[Tensors]]:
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
            state = self.states[stage]
            inherited = traced.step.inherited
            graph = state.placed_in(graph, inherited)
            floors, trials = state.step(graph, inherited, inputs, trials, self._floors_of_a_step)
        else:
            floors, trials = self._floors(graph, traced.graph, inputs, trials, is_last=stage == list(packed.stages)[-1])

        job = own = coverage.job(packed.job(stage, sample, inputs), graph)
        if packed.case.freeze and target.can(Compiler):
            with not_a_finding("The model's sizes cannot be worked out beforehand"):
                folded = self.worker.ask(command(ReferenceCommands.fold, traced.graph, traced.effects.parameters))
            graph = packed.graph(folded)
            job = as_graph(own, graph, target)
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
        coverage = Coverage(traced.effects, spec.info, kinds_shown(self.target, packed))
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
        packed = self.packed
        device = self.target.gpu if is_large(graph) else None
        if device and not self.worker.ask(command(ReferenceCommands.can_use, device)):
            device = None
        options = FloorOptions(self.narrow, device, keep_trials=not is_last, is_step=is_step)

        def compute() -> tuple[Floors, list[Tensors]]:
            if not device:
                check_memory(graph)
            advice = "Judge against a backend: --reference SPEC."
            with not_a_finding("The reference cannot be computed in float64", advice):
                asked = command(ReferenceCommands.floors, form, inputs, trial_inputs, options)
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


def rounded_reference(floor: Floor, dtype: torch.dtype) -> torch.Tensor:
    exact = torch.view_as_complex(floor.expected) if dtype.is_complex else floor.expected
    return exact.to(dtype)


def ideal_outputs(call: StageCall) -> Tensors:
    """The reference's values of the tensors that the model returns, in the model's own dtypes."""
    floors = (call.floors or ())[: call.returned]
    return tuple(rounded_reference(floor, call.output_dtype(index)) for index, floor in enumerate(floors))


def _itself(graph: Graph) -> Graph:
    return graph
