"""A case in the forms that workers can load, and what the CPU can tell about it."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import itertools
import math
import os
import re
import sys
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager

import torch

from workbench.cases.case import Case, samples_of, stages_of
from workbench.cases.decoding import Decoding
from workbench.cases.dynamic import declared_sizes
from workbench.cases.torch_settings import TorchSettings
from workbench.execution.cache import content_key
from workbench.execution.clock import Clock
from workbench.execution.packing.operators import how_to_register, mentioned_in
from workbench.execution.packing.pickling import libraries_of, pack_case, users_sources
from workbench.execution.plan.call import StageCall
from workbench.execution.sessions.job import UNTIMED_CPU_SECONDS, Job, not_a_finding
from workbench.graph.flat import input_structure, named_tensors
from workbench.graph.ir import Graph, Site, Tensors
from workbench.graph.serialization import GraphJson, graph_from_json
from workbench.graph.tracing.device_casts import DeviceCasts
from workbench.numerics.formats import parse_dtype
from workbench.numerics.layout import Layout, restride
from workbench.results.errors import Crashed, Hung, InputError, UnavailableError
from workbench.worker.models import held_tensors
from workbench.worker.process import RaisedInWorker, WorkerProcess
from workbench.worker.protocol.blobs import Blobs
from workbench.worker.protocol.forms import CaseFile, StageForm
from workbench.worker.protocol.messages import command
from workbench.worker.reference import ReferenceCommands, Traced
from workbench.worker.serve import Server

Script = tuple[str, Mapping[str, object]]  # FILE.py:FUNC and its settings

# The SPEC's `timeout` is meant for the backend. The CPU may be slower, and must also load and trace the model.
_CPU_SLOWDOWN, _CPU_LOAD_SECONDS = 3, 15.0
_TIMES_AN_EARLIER_CALL = 20  # A call that is made again on the CPU hangs once it takes this much longer.
_PASS_A_TWIN = (
    " If it has kernels that need a GPU, pass its plain twin as --against FILE.py:FUNC, or in Python as against=module."
)
_MIXED_DTYPES = re.compile(r"dtype|scalar type|(input|weight) type", re.IGNORECASE)


class PackedModel:
    def __init__(self, case: Case, blobs: Blobs, clock: Clock, dtype: str | None) -> None:
        self.case = case
        self.blobs = blobs
        self.clock = clock
        self.stages = stages_of(case.model)
        self.samples = samples_of(case.inputs)
        self.torch_settings = case.torch_settings or TorchSettings()
        self.sizes = declared_sizes(case)
        self.casts = (dtype,) if dtype else ()
        self.casts_attributes = False  # as `StageForm` has it
        self.device_casts: dict[tuple[str, int], DeviceCasts] = {}  # by stage and sample
        self.script: Script | None = None  # set when running the case's file again would give the same case
        self.gpu: str | None = None  # the backend's CUDA device, which takes the largest products of a trace
        self._in_float32: dict[bool, PackedModel] = {}
        self._mapped = functools.cache(lambda named: blobs.get_constant(named[1]))
        narrowed = parse_dtype(dtype) if dtype else None
        twins = {} if case.against is None else stages_of(case.against)
        self.libraries = libraries_of(twins or self.stages)
        self.pickled = pack_case(self.stages, self.samples, blobs, narrowed)
        self.twin = pack_case(twins, self.samples, blobs, narrowed, patched=False) if twins else None
        self._operator_names = mentioned_in((blobs.folder / self.pickled.name).read_bytes(), users_sources())
        self.operators = how_to_register(self._operator_names, blobs)

    def form(self, stage: str, sample: int) -> StageForm:
        """A sample that we made is called as the first one is."""
        like = None
        if stage == next(iter(self.stages)):
            like = sample if sample < len(self.samples) else 0
        return StageForm(
            self.pickled,
            stage,
            like,
            self.casts,
            autocasts=self.torch_settings.autocasts,
            device_casts=self.device_casts.get((stage, sample)),
            casts_attributes=self.casts_attributes,
        )

    def for_the_reference(self, form: StageForm) -> StageForm:
        """The same call of the twin, if there is one."""
        return dataclasses.replace(form, case=self.twin) if self.twin else form

    def for_one_backend(self, script: Script | None, gpu: str | None) -> PackedModel:
        """A copy that shares the pickle, and takes what is learned on one device."""
        own = copy.copy(self)
        own.device_casts = {}
        own.script = script
        own.gpu = gpu
        return own

    def with_case(self, case: Case) -> PackedModel:
        """Another case, cast as this one is."""
        return PackedModel(case, self.blobs, self.clock, next(iter(self.casts), None))

    def in_float32(self, *, unquantized: bool = False) -> PackedModel:
        """The model as the user holds it, with any half precision widened. It is packed once."""
        unquantized = unquantized and self.case.unquantized is not None
        if unquantized not in self._in_float32:
            case = self.float_case() if unquantized else self.case
            self._in_float32[unquantized] = PackedModel(case, self.blobs, self.clock, "float32")
        return self._in_float32[unquantized]

    def float_case(self) -> Case:
        """The case as it was before it was quantized."""
        assert self.case.unquantized is not None
        return dataclasses.replace(self.case, model=self.case.unquantized, unquantized=None)

    def inputs(self, sample: int) -> Tensors:
        tensors = [tensor.detach().cpu() for _, tensor in named_tensors(self.samples[sample])]
        for dtype in map(parse_dtype, self.casts):
            tensors = [restride(t.to(dtype), t.stride()) if t.is_floating_point() else t for t in tensors]
        return tuple(tensor.clone() if Layout.of(tensor).is_dense else tensor for tensor in tensors)

    def sample_after(self, calls: Sequence[StageCall], sample: int) -> Tensors:
        """A sample's inputs, once these calls of the samples before it have a reference."""
        if isinstance(self.case, Decoding) and calls and calls[-1].floors:
            return self.case.next_inputs(self.inputs(sample), calls[-1].floors[0].expected)
        return self.inputs(sample)

    def arguments(self, stage: str, sample: int) -> str:
        """Equal for two calls of a stage that differ only in their tensors."""
        like = self.form(stage, sample).sample
        return "" if like is None else input_structure(self.samples[like])

    def keywords(self, stage: str, sample: int) -> list[list[int]]:
        """For each keyword argument of a call, in the order of `forward`, where its tensors are among the inputs."""
        like = self.form(stage, sample).sample
        args, kwargs = self.samples[like] if like is not None else ((), {})
        places = itertools.count(len(list(named_tensors(args))))
        found = {name: [next(places) for _ in named_tensors(value)] for name, value in kwargs.items()}
        try:
            declared = list(inspect.signature(self.stages[stage].forward).parameters)
        except ValueError:  # TorchScript's methods have no signature.
            declared = []
        return [found[name] for name in dict.fromkeys([*declared, *found]) if found.get(name)]

    def job(self, stage: str, sample: int, inputs: Tensors) -> Job:
        """The key does not cover the code that the model imports, so a build for this job must not last."""
        layouts = [Layout.of(tensor) for tensor in inputs]
        key = content_key(self.pickled, self.casts, stage, self.arguments(stage, sample), layouts)
        return Job(key, self.form(stage, sample), inputs, UNTIMED_CPU_SECONDS, lasting=False)

    @contextmanager
    def on_cpu(self) -> Iterator[WorkerProcess]:
        """A worker for the commands of `ReferenceCommands`, in which torch loads no vendor's plugin."""
        with WorkerProcess(
            self.clock.check, late_env={"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, libraries=self.libraries
        ) as cpu:
            with not_a_finding("The worker for the reference does not start"):
                path = [os.fspath(entry) for entry in sys.path]
                cpu.ask(command(Server.start, str(self.blobs.folder), path, self.operators, self.torch_settings))
            yield cpu

    def trace(
        self,
        worker: WorkerProcess,
        stage: str,
        sample: int,
        inputs: Tensors,
        timeout: float | None = None,
        *,
        in_order: bool = False,
    ) -> Traced:
        limit = _CPU_LOAD_SECONDS + _CPU_SLOWDOWN * timeout if timeout else math.inf
        what = "The model" if len(self.stages) == 1 else f"The stage {stage}"
        advice = _PASS_A_TWIN
        if self.twin:
            what, advice = f"{what}'s twin", ""
        what += " does not run on the CPU"
        if self.casts:
            what += f" in {self.casts[0]}"
        if sample:
            what += f" on sample {sample}"
        try:
            form = self.for_the_reference(self.form(stage, sample))
            traced = worker.ask(command(ReferenceCommands.trace, form, inputs, in_order, self.gpu), timeout=limit)
        except RaisedInWorker as error:
            if self.casts and not self.casts_attributes and not sample and _MIXED_DTYPES.search(str(error)):
                self.casts_attributes = True  # It may hold a table from before the cast.
                return self.trace(worker, stage, sample, inputs, timeout, in_order=in_order)
            if "'_OpNamespace'" in str(error):
                raise InputError(
                    f"{what} ({error}): a worker cannot find where this operator is defined. Define it with "
                    "torch.library.custom_op, or at the top of a module or of the case's file."
                ) from None
            raise InputError(
                f"{what} ({error}). Check its inputs: it must work there to be a reference.{advice}"
            ) from None
        except Hung as error:
            raise UnavailableError(
                f"{what}, so there is no reference: {error}. If it is only slow there, raise timeout, or judge against "
                "a backend: --reference SPEC."
            ) from None
        except Crashed as error:
            raise UnavailableError(f"{what}, so there is no reference: {error}.") from None
        # A library's function may have called operators that the user's code does not mention.
        called = {"::".join(node["site"][0].split(".")[:2]) for node in traced.graph["nodes"]}
        if not called <= self._operator_names:
            self._operator_names |= called
            self.operators = how_to_register(self._operator_names, self.blobs)
        return traced

    def returning_graph(
        self, worker: WorkerProcess, stage: str, sample: int, inputs: Tensors, *, in_order: bool = False
    ) -> Graph:
        """The graph of a call, with only the tensors that it returns as outputs."""
        traced = self.trace(worker, stage, sample, inputs, in_order=in_order)
        graph = self.graph(traced.graph)
        return dataclasses.replace(graph, outputs=graph.outputs[: len(traced.effects.names)])

    def trace_with_results(self, call: StageCall, results: Sequence[tuple[Site, Tensors]]) -> Graph:
        """The call's graph when some of its operators give these results. Raises UnavailableError if it then fails."""
        job = call.on_cpu or call.job
        assert isinstance(job.model, StageForm)
        with self.on_cpu() as worker, not_a_finding("The model does not run with the engine's results"):
            return self.graph(worker.ask(command(ReferenceCommands.trace_with_results, job.model, job.inputs, results)))

    def first_unlike_itself(self, calls: Sequence[StageCall]) -> int | None:
        """The position of the first call that, on the CPU, fails after the others or differs from itself alone."""
        first = self._first_unlike_itself(calls, one_thread=False)
        if first and first[1] is not None:  # Threads may add in any order, so see whether it was only that.
            first = self._first_unlike_itself(calls, one_thread=True)
        return first[0] if first else None

    def _first_unlike_itself(self, calls: Sequence[StageCall], one_thread: bool) -> tuple[int, list[str] | None] | None:
        alone: dict[StageCall, list[str] | None] = {
            call: list(call.traced_outputs) for call in calls if call.traced_outputs and not one_thread
        }
        with closing(self._hashes(calls, one_thread)) as series:
            for position, (call, hashes) in enumerate(zip(calls, series, strict=False)):
                if call.random and hashes is not None:  # Only its death tells anything.
                    continue
                if call not in alone:
                    (alone[call],) = self._hashes([call], one_thread)
                if hashes != alone[call]:
                    return position, hashes
        return None

    def _hashes(self, calls: Sequence[StageCall], one_thread: bool) -> Generator[list[str] | None, None, None]:
        """What each call gives in one new process. The series ends with None at a call that fails."""
        slowest = 0.0
        with self.on_cpu() as worker:
            for call in calls:
                job = call.on_cpu or call.job
                start = time.monotonic()
                assert isinstance(job.model, StageForm)
                limit = _CPU_LOAD_SECONDS + _TIMES_AN_EARLIER_CALL * max(slowest, call.job.cpu_seconds)
                again = command(ReferenceCommands.call, job.model, job.inputs, job.aftermath, one_thread, self.gpu)
                try:
                    hashes = worker.ask(again, timeout=limit if slowest else math.inf)
                except (RaisedInWorker, Crashed, Hung):
                    yield None
                    return
                slowest = max(slowest, time.monotonic() - start)
                yield hashes

    def graph(self, form: GraphJson) -> Graph:
        if "state_after" not in form:
            return graph_from_json(form, self.blobs.get_constant)
        # Steps share their weights, since a process may map only some 65,000 files.
        blobs = {name: (name, blob) for name, blob in form["constants"].items()}
        return graph_from_json({**form, "constants": blobs}, self._mapped)

    def own_file(self) -> CaseFile | None:
        """The case as the user's FILE.py:FUNC, if running that again would give the same one."""
        return self.as_file(self.script) if self.script else None

    def as_file(self, script: Script) -> CaseFile | None:
        """None if the model has tensors of a special class, such as quantized ones, whose values cannot be sent."""
        held = {name: held_tensors(stage) for name, stage in self.stages.items()}
        if any(type(t) not in (torch.Tensor, torch.nn.Parameter) for own in held.values() for t in own.values()):
            return None
        weights = {name: {path: self.blobs.put(t.detach().cpu()) for path, t in held[name].items()} for name in held}
        return CaseFile(*script, weights)
