"""The commands of the worker that computes references. It never imports a vendor's plugin."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from workbench.cases.torch_settings import TorchSettings
from workbench.graph import cut
from workbench.graph.arithmetic.reference import Floors, measure_floors, passes_for
from workbench.graph.arithmetic.wide_weights import WideWeights
from workbench.graph.ir import Site, Tensors
from workbench.graph.programs.capture import capture
from workbench.graph.programs.program import ModelProgram
from workbench.graph.serialization import GraphJson, graph_from_json, graph_to_json
from workbench.graph.sizes import Sizes, sizes_after_export
from workbench.graph.tracing.observables import Effects
from workbench.graph.tracing.trace import SteeredTracer, Tracer
from workbench.numerics import gpu
from workbench.numerics.formats import Narrow
from workbench.numerics.layout import digest
from workbench.worker.aftermath import Aftermath, Observer
from workbench.worker.models import Models
from workbench.worker.protocol.blobs import Blobs
from workbench.worker.protocol.forms import StageForm
from workbench.worker.protocol.messages import Count
from workbench.worker.steps import Step, Steps

_SECONDS_BETWEEN_COUNTS = 0.5


@dataclass(frozen=True)
class Traced:
    """One call of a stage on the CPU."""

    graph: GraphJson  # with every output that `effects` lists
    effects: Effects
    hashes: list[str]  # of its outputs
    seconds: float
    random: bool  # the model drew random numbers
    step: Step | None = None  # None unless the model keeps state


@dataclass(frozen=True)
class FloorOptions:
    narrow: Narrow | None
    gpu: str | None  # to compute on
    keep_trials: bool  # for a later stage or step
    is_step: bool  # The graph is one of many with the same weights.


class ReferenceCommands:
    def __init__(self, blobs: Blobs, notify: Callable[[Count], None]) -> None:
        self.blobs, self.notify = blobs, notify
        self._models = Models(blobs)  # for `call`
        self._observers: dict[StageForm, Observer] = {}
        self._steps: dict[str, Steps] = {}  # by stage
        self._weight = functools.cache(blobs.get)
        self._wide = WideWeights()

    def trace(self, model: StageForm, inputs: Tensors, in_order: bool = False, helper: str | None = None) -> Traced:
        """With `in_order`, a model that keeps state goes on from the last such call of its stage.

        `helper` is a CUDA device for the largest products.
        """
        steps = self._steps.setdefault(model.stage, Steps(self.blobs))
        with gpu.helping(helper):
            call = steps.next(model, inputs) if in_order else steps.alone(model, inputs)
        graph = call.graph if call.step else dataclasses.replace(call.graph, state_before={}, state_after={})
        return Traced(
            graph_to_json(graph, self.blobs.put), call.effects, call.hashes, call.seconds, call.random, call.step
        )

    def trace_with_results(
        self, model: StageForm, inputs: Tensors, results: Sequence[tuple[Site, Tensors]]
    ) -> GraphJson:
        tracer = SteeredTracer(tuple(tensor.clone() for tensor in inputs), dict(results))
        return graph_to_json(tracer.finish(tracer.run(Models(self.blobs).stage(model))), self.blobs.put)

    def weight_bytes(self, model: StageForm) -> int:
        flat = Models(self.blobs).stage(model)
        return sum(map(_stored_bytes, (*flat.parameters(), *flat.buffers())))

    def settle(self, model: StageForm, inputs: Tensors, sizes: Sizes) -> Sizes:
        return sizes_after_export(Models(self.blobs).stage(model), inputs, sizes)

    def fold(self, graph: GraphJson, parameters: list[str]) -> GraphJson:
        """The graph with its sizes and positions worked out beforehand."""
        whole = graph_from_json(graph, self.blobs.get_constant)
        with_state = dataclasses.replace(whole, outputs=(*whole.outputs, *whole.state_after.values()))
        folded = cut.fold_bookkeeping(with_state, [*parameters, *whole.state_before])
        before = {name: path for name, path in whole.state_before.items() if name in folded.constants}
        folded = dataclasses.replace(folded, outputs=whole.outputs, state_before=before, state_after=whole.state_after)
        return graph_to_json(folded, self.blobs.put)

    def capture(self, model: StageForm, calls: Sequence[Tensors], state: Sequence[str]) -> ModelProgram:
        return capture(Models(self.blobs).stage(model), calls, [f"model.{path}" for path in state])

    def can_use(self, device: str) -> bool:
        """Whether this torch reaches that CUDA device. The backend's may be another."""
        return torch.cuda.is_available() and (torch.device(device).index or 0) < torch.cuda.device_count()

    def floors(
        self, graph: GraphJson, inputs: Tensors, trial_inputs: Sequence[Tensors], how: FloorOptions
    ) -> tuple[Floors, list[Tensors]]:
        own = graph_from_json(graph, self._weight if how.is_step else self.blobs.get)
        if how.is_step and not (how.narrow or how.gpu):
            own = self._wide.placed_in(own)
        with gpu.helping(how.gpu), TorchSettings().applied():  # The caller's flags must not make it less exact.
            total = len(own.nodes) * passes_for(own)
            done = 0
            told = time.monotonic()

            def count() -> None:
                nonlocal done, told
                done += 1
                if time.monotonic() - told > _SECONDS_BETWEEN_COUNTS:
                    told = time.monotonic()
                    self.notify(Count(min(done, total), total))

            return measure_floors(
                own, inputs, how.narrow, trial_inputs=trial_inputs, check=count, keep_trials=how.keep_trials
            )

    def call(
        self, model: StageForm, inputs: Tensors, aftermath: Aftermath, one_thread: bool, helper: str | None
    ) -> list[str]:
        """Hashes of what a call gives, on a model that keeps the state which this worker's earlier calls left."""
        if one_thread:
            torch.set_num_threads(1)
        flat = self._models.stage(model)
        observer = self._observers.setdefault(model, Observer(flat))
        inputs = tuple(tensor.clone() for tensor in inputs)  # as for a trace, which this must equal bit for bit
        with gpu.helping(helper):
            outputs, overwritten = observer.call(lambda given: Tracer(given).run(flat), inputs, aftermath)
        return [*map(digest, outputs), *overwritten]


def _stored_bytes(tensor: torch.Tensor) -> int:
    """A quantized weight is a subclass, which claims to be float and holds its integers and scales within."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(_stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.numel() * tensor.element_size()
