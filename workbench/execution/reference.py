"""Sets a case up for a backend: ships the model, traces it, and computes its reference and noise floor."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from workbench.backends.protocol import Adapting, Compiler
from workbench.cases.case import Case, samples_of, stages_of
from workbench.cases.quantize import quantize
from workbench.execution.cache import cached, content_key
from workbench.execution.call import StageCall
from workbench.execution.clock import Clock
from workbench.execution.packing import code_digest, libraries_of, pack
from workbench.execution.target import Job, Target, not_a_finding, reference_worker
from workbench.graph.flat import named_tensors, structure
from workbench.graph.ir import Graph, Tensors
from workbench.graph.serial import graph_from_json
from workbench.numerics.floor import Floor
from workbench.numerics.formats import dtype_name, parse_dtype
from workbench.numerics.layout import Layout, digest, restride
from workbench.results.errors import Crashed, InputError, UnavailableError
from workbench.worker import wire
from workbench.worker.blobs import Blobs
from workbench.worker.models import held_tensors
from workbench.worker.process import Raised, Worker


def as_the_backend_gets_it(case: Case, target: Target) -> Case:
    spec = target.spec
    if spec.get("quantize"):
        case = quantize(case, spec.get("quantize"), spec.get("group_size") or 32, spec.get("scale_dtype"))
    elif spec.get("group_size") or spec.get("scale_dtype"):
        raise InputError("group_size and scale_dtype go with quantize=8da4w. For a case's own, use --set.")
    if not target.can(Adapting):
        return case
    stages, notes = stages_of(case.model), list(case.notes)
    for name, stage in stages.items():
        if adapted := target.backend.adapt(stage):
            stages[name] = adapted[0]
            notes.append(adapted[1])
    return dataclasses.replace(case, model=stages, notes=tuple(dict.fromkeys(notes)))


class PackedModel:
    """A case in the forms that workers can load."""

    def __init__(self, case: Case, blobs: Blobs, clock: Clock, dtype: str | None) -> None:
        self.case, self.blobs, self.clock = case, blobs, clock
        self.stages, self.samples = stages_of(case.model), samples_of(case.inputs)
        self.casts = [dtype] if dtype else []
        self.libraries = libraries_of(self.stages)
        self.pickle = pack(self.stages, self.samples, blobs)
        self.code = code_digest(self.stages)

    def form(self, stage: str, sample: int) -> dict[str, Any]:
        first = stage == next(iter(self.stages))
        return {"pickle": self.pickle, "casts": self.casts, "stage": stage, "sample": sample if first else None}

    def inputs(self, sample: int) -> Tensors:
        tensors = [tensor.detach().cpu() for _, tensor in named_tensors(self.samples[sample])]
        for dtype in map(parse_dtype, self.casts):
            tensors = [restride(t.to(dtype), t.stride()) if t.is_floating_point() else t for t in tensors]
        return tuple(tensor.clone() if Layout.of(tensor).is_dense else tensor for tensor in tensors)

    def job(self, stage: str, sample: int, inputs: Tensors) -> Job:
        """Without a trace, the key cannot cover the model's code."""
        form = self.form(stage, sample)
        arguments = "" if form["sample"] is None else structure(self.samples[sample])
        key = content_key(self.pickle, self.casts, stage, arguments, [Layout.of(tensor) for tensor in inputs])
        return Job(key, form, inputs, cpu_seconds=2.0, lasting=False)

    @contextmanager
    def on_cpu(self) -> Iterator[Worker]:
        with reference_worker(self.blobs, self.clock.check, self.libraries) as worker:
            yield worker

    def trace(self, worker: Worker, stage: str, sample: int, inputs: Tensors) -> dict[str, Any]:
        what = "The model" if len(self.stages) == 1 else f"The stage {stage}"
        what += f" does not run on the CPU{f' in {self.casts[0]}' if self.casts else ''}"
        try:
            traced = worker.ask("trace_model", model=self.form(stage, sample), inputs=inputs)
        except Raised as error:
            raise InputError(f"{what} ({error}). Check its inputs: it must work there to be a reference.") from None
        except Crashed as error:
            raise UnavailableError(f"{what}, so there is no reference: {error}.") from None
        if not traced["names"]:
            raise InputError("The model returns no tensor. Return a tensor, or a tuple, dict or dataclass of them.")
        return traced

    def repeats_itself(self, calls: Sequence[StageCall]) -> bool:
        """Whether, on the CPU, the last of these calls gives the same after the others as it does alone."""
        sent = [(call.on_cpu, call.job.inputs) for call in calls]
        with self.on_cpu() as worker, not_a_finding("The model does not run twice"):
            return worker.ask("repeats_itself", calls=sent, alone=calls[-1].traced_outputs)

    def graph(self, form: dict[str, Any]) -> Graph:
        return graph_from_json(form, self.blobs.get_constant)

    def script_form(self, source: str, settings: Any) -> dict[str, Any]:
        """For another Python environment, where our pickle is of no use: it runs the user's file again."""
        weights = {
            name: {path: self.blobs.put(t.detach().cpu()) for path, t in held_tensors(stage).items()}
            for name, stage in self.stages.items()
        }
        return {"script": [source, settings], "weights": weights, "casts": self.casts}

    @property
    def is_plain(self) -> bool:
        held = (tensor for stage in self.stages.values() for tensor in held_tensors(stage).values())
        return all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in held)


def measured_calls(
    packed: PackedModel, target: Target, narrow: torch.dtype | None, progress: Callable[[str, int, int], None]
) -> list[StageCall]:
    """With references computed on the CPU, in a process that has no vendor's plugin."""
    calls: list[StageCall] = []
    total = len(packed.samples) * len(packed.stages)
    with packed.on_cpu() as worker:
        for sample in range(len(packed.samples)):
            inputs, trials = packed.inputs(sample), list[Any]()
            for stage in packed.stages:
                progress(f"computing the reference of {stage}", len(calls), total)
                traced = packed.trace(worker, stage, sample, inputs)
                form, graph = traced["graph"], packed.graph(traced["graph"])
                floors, trials = _floors(worker, form, inputs, narrow, trials)

                job = packed.job(stage, sample, inputs)
                own_form = job.model
                if packed.case.freeze and target.can(Compiler):
                    with not_a_finding("The model's sizes cannot be worked out beforehand"):
                        form = worker.ask("fold", graph=form, parameters=traced["parameters"])
                    graph = packed.graph(form)
                    job = target.graph_job(graph, inputs)
                elif target.can(Compiler):
                    job = dataclasses.replace(job, key=content_key(form, packed.code), lasting=True)
                job = dataclasses.replace(job, cpu_seconds=traced["seconds"], size=len(graph.nodes))
                trace = functools.partial(_itself, graph)
                facts = (traced["names"], trace, traced["random"], traced["outputs"], own_form)
                calls.append(StageCall(stage, sample, job, floors, *facts))
                inputs = tuple(map(rounded_reference, floors, (graph.layouts[name].dtype for name in graph.outputs)))
    return calls


def rounded_reference(floor: Floor, dtype: torch.dtype) -> torch.Tensor:
    return (torch.view_as_complex(floor.expected) if dtype.is_complex else floor.expected).to(dtype)


def for_another_python(calls: list[StageCall], packed: PackedModel, target: Target, script: Any) -> str:
    """Replace each job's pickle, which would crash another Python. Returns a sentence that says with what."""
    if script and packed.is_plain and "graph" not in calls[0].job.model:
        form = packed.script_form(*script)
        jobs = [
            dataclasses.replace(s.job, model={**form, "stage": s.stage, "sample": s.on_cpu["sample"]}) for s in calls
        ]
        with target.start() as worker:
            try:
                worker.ask("rebuilds", model=jobs[0].model)
            except (Raised, Crashed, InputError, UnavailableError):
                pass
            else:
                for call, job in zip(calls, jobs, strict=True):
                    call.job = job
                return "the case's file, run again there, with the same weights and inputs"
    for call in calls:
        call.job = target.graph_job(call.graph, call.job.inputs, call.job.cpu_seconds)
    return "the operators that the model called on the CPU, since its own code could not be carried there"


def _itself(graph: Graph) -> Graph:
    return graph


def _floors(
    worker: Worker, graph: dict[str, Any], inputs: Tensors, narrow: torch.dtype | None, trial_inputs: list[Any]
) -> tuple[tuple[Floor, ...], list[Any]]:
    narrow_name = narrow and dtype_name(narrow)

    def compute(folder: Path) -> None:
        with not_a_finding("The reference cannot be computed in float64", "Judge against a backend: --reference SPEC."):
            reply = worker.ask("floors", graph=graph, inputs=inputs, narrow=narrow_name, trial_inputs=trial_inputs)
        with (folder / "reference").open("wb") as file:
            wire.write(reply, file.write)

    values = [digest(tensor) for group in (inputs, *trial_inputs) for tensor in group]
    with (cached(content_key(graph, values, narrow_name, torch.__version__), compute) / "reference").open("rb") as file:
        reply = wire.read(file.readinto)
    floors = (Floor(expected, spread, worst, parse_dtype(dtype)) for expected, spread, worst, dtype in reply["floors"])
    return tuple(floors), reply["trials"]
