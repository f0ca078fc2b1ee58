"""The commands of the worker that computes references. It never imports a vendor's plugin."""

from __future__ import annotations

import random
import sys
import time
from typing import Any

import torch

from workbench.graph import cut
from workbench.graph.flat import Flat
from workbench.graph.reference import measure_floors
from workbench.graph.serial import graph_from_json, graph_to_json
from workbench.graph.trace import trace
from workbench.numerics.formats import dtype_name, parse_dtype
from workbench.numerics.layout import digest
from workbench.worker.blobs import Blobs
from workbench.worker.models import Models


def trace_model(blobs: Blobs, model: dict[str, Any], inputs: list[torch.Tensor]) -> dict[str, Any]:
    flat = Models(blobs).get(model)  # afresh, so that no state passes from one sample to the next
    assert isinstance(flat, Flat)
    flat.note_names = True
    random_state, start = _random_state(), time.perf_counter()
    graph, outputs = trace(flat, tuple(inputs))
    seconds = time.perf_counter() - start
    parameters = {p.data_ptr() for p in flat.parameters() if type(p) is torch.nn.Parameter}
    return {
        "graph": graph_to_json(graph, blobs.put),
        "parameters": [name for name, tensor in graph.constants.items() if tensor.data_ptr() in parameters],
        "names": flat.output_names,
        "outputs": [digest(tensor) for tensor in outputs],
        "seconds": seconds,
        "random": random_state != _random_state(),
    }


def fold(blobs: Blobs, graph: dict[str, Any], parameters: list[str]) -> dict[str, Any]:
    return graph_to_json(cut.fold_bookkeeping(graph_from_json(graph, blobs.get_constant), parameters), blobs.put)


def floors(
    blobs: Blobs, graph: dict[str, Any], inputs: list[torch.Tensor], narrow: str | None, trial_inputs: list[Any]
) -> dict[str, Any]:
    found, trials = measure_floors(
        graph_from_json(graph, blobs.get),
        tuple(inputs),
        parse_dtype(narrow) if narrow else None,
        trial_inputs=[tuple(fed) for fed in trial_inputs],
    )
    return {"floors": [[f.expected, f.spread, f.worst, dtype_name(f.dtype)] for f in found], "trials": trials}


def repeats_itself(blobs: Blobs, calls: list[tuple[dict[str, Any], list[torch.Tensor]]], alone: list[str]) -> bool:
    """Whether the last call gives the same after the others as it did `alone`, when it was traced."""

    def outputs_after(some: list[tuple[dict[str, Any], list[torch.Tensor]]]) -> list[str]:
        models = Models(blobs)
        return [[digest(tensor) for tensor in trace(models.get(form), tuple(inputs))[1]] for form, inputs in some][-1]

    if outputs_after(calls) == alone:
        return True
    torch.set_num_threads(1)  # slower, but threads may add in any order
    return outputs_after(calls) == outputs_after(calls[-1:])


def _random_state() -> Any:
    numpy = sys.modules.get("numpy")
    return digest(torch.get_rng_state()), random.getstate(), numpy and [str(part) for part in numpy.random.get_state()]
