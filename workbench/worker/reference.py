"""The commands of the worker that computes references. It never imports a vendor's plugin."""

from __future__ import annotations

import random
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from workbench.graph import cut
from workbench.graph.capture import capture
from workbench.graph.ir import Tensors
from workbench.graph.program import Program
from workbench.graph.reference import Floors, measure_floors
from workbench.graph.serial import GraphJson, graph_from_json, graph_to_json
from workbench.graph.trace import trace
from workbench.numerics.layout import digest
from workbench.worker.blobs import Blobs
from workbench.worker.forms import StageForm
from workbench.worker.models import Models


@dataclass(frozen=True)
class Traced:
    """One call of a stage on the CPU."""

    graph: GraphJson
    parameters: list[str]  # those of the graph's constants that are the model's parameters
    names: list[str]  # of its outputs
    hashes: list[str]  # of its outputs
    seconds: float
    random: bool  # the model drew random numbers


class Reference:
    def __init__(self, blobs: Blobs) -> None:
        self.blobs = blobs

    def trace(self, model: StageForm, inputs: Tensors) -> Traced:
        flat = Models(self.blobs).stage(model)  # a new copy, so that no state passes from one sample to the next
        flat.note_names = True
        random_state, start = _random_state(), time.perf_counter()
        graph, outputs = trace(flat, inputs)
        seconds = time.perf_counter() - start
        parameters = {p.data_ptr() for p in flat.parameters() if type(p) is torch.nn.Parameter}
        return Traced(
            graph=graph_to_json(graph, self.blobs.put),
            parameters=[name for name, tensor in graph.constants.items() if tensor.data_ptr() in parameters],
            names=flat.output_names,
            hashes=[digest(tensor) for tensor in outputs],
            seconds=seconds,
            random=random_state != _random_state(),
        )

    def fold(self, graph: GraphJson, parameters: list[str]) -> GraphJson:
        """The graph with its sizes and positions worked out beforehand."""
        folded = cut.fold_bookkeeping(graph_from_json(graph, self.blobs.get_constant), parameters)
        return graph_to_json(folded, self.blobs.put)

    def capture(self, model: StageForm, calls: Sequence[Tensors]) -> Program:
        return capture(Models(self.blobs).stage(model), calls)

    def floors(
        self, graph: GraphJson, inputs: Tensors, narrow: torch.dtype | None, trial_inputs: Sequence[Tensors]
    ) -> tuple[Floors, list[Tensors]]:
        return measure_floors(graph_from_json(graph, self.blobs.get), inputs, narrow, trial_inputs=trial_inputs)

    def repeats_itself(self, calls: Sequence[tuple[StageForm, Tensors]], alone: list[str]) -> bool:
        """Whether the last call gives the same after the others as it did `alone`, when it was traced."""
        if self._last_hashes(calls) == alone:
            return True
        torch.set_num_threads(1)  # slower, but threads may add in any order
        return self._last_hashes(calls) == self._last_hashes(calls[-1:])

    def _last_hashes(self, calls: Sequence[tuple[StageForm, Tensors]]) -> list[str]:
        models = Models(self.blobs)
        return [[digest(tensor) for tensor in trace(models.stage(form), inputs)[1]] for form, inputs in calls][-1]


def _random_state() -> object:
    numpy = sys.modules.get("numpy")
    return digest(torch.get_rng_state()), random.getstate(), numpy and [str(part) for part in numpy.random.get_state()]
