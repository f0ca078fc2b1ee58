"""A quantized file is its own reference. This tests whether it is a quantization of the user's float model at all."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from workbench.execution.plan.run_plan import RunPlan
from workbench.execution.reference.measured import ideal_outputs
from workbench.graph import cut
from workbench.graph.ir import Graph, Site, Tensors
from workbench.graph.quantized.partly_rounded import Change, PartlyRounded, Unrounded
from workbench.graph.quantized.roundings import roundings_of
from workbench.judging.quantization_loss import foreign_weights, relative_error
from workbench.judging.verdict.measurements import FileAsModel
from workbench.numerics.metrics import difference
from workbench.numerics.tasks import percent
from workbench.results.errors import InputError, UnavailableError

_TRIALS = 3
_SEED = 0x5EED_F11E
_MOST_SAMPLES = 4
# Quantizers also clip weights and correct biases. The margin and the least error leave room for that.
_MARGIN, _LEAST_ERROR = 5, 0.02
_USUAL_LOSS = 0.1  # Int8 seldom costs more of an output's RMS.


def measure_file_as_model(plan: RunPlan, stage: str) -> FileAsModel:
    """With its activations left unrounded, the file may differ from the model only by its weights' rounding.

    A quantizer can fold a clamp into an activation's range, so what clipping to those ranges does is allowed too.
    """
    plain = plan.quantized[stage].plain
    assert plain is not None
    try:
        floats = plain.outputs
    except (InputError, UnavailableError) as problem:
        return FileAsModel(doubt=f"The float model cannot be compared with the file. {problem}")
    plan.progress("comparing the file with the float model")

    pairs = [
        pair
        for call, wanted in list(zip(plain.calls, floats, strict=True))[:_MOST_SAMPLES]
        for pair in _errors(call.graph, call.job.inputs, wanted)
    ]
    for error, explained in pairs:
        if error > max(_LEAST_ERROR, _MARGIN * explained):
            return FileAsModel(error, explained, far=True)

    loss = relative_error([ideal_outputs(call) for call in plain.calls], floats)
    if not loss <= _USUAL_LOSS and (foreign := foreign_weights(plain.calls[0].graph, plain.graphs[0])):
        doubt = f"The engine runs the file rightly, but the file is {percent(loss)} from the model. {foreign}"
        return FileAsModel(doubt=doubt)
    return FileAsModel(*max(pairs, default=(math.nan, math.nan)))


def _errors(graph: Graph, inputs: Tensors, floats: Tensors) -> Iterator[tuple[float, float]]:
    """For each output: how far the float model is from the unrounded file, and how far quantizing could put it."""
    stored = {
        each.site: cut.run_exactly(cut.subgraph_of(graph, each.readers, each.readers[0].outputs), ())[0]
        for each in roundings_of(graph)
        if not each.quantize and set(each.readers[0].inputs) <= graph.constants.keys()
    }
    file = PartlyRounded(graph, inputs, stored)
    random = torch.Generator().manual_seed(_SEED)

    def clipped(tensor: Unrounded) -> torch.Tensor:
        return tensor.grid().clamp(tensor.exact).to(tensor.exact.dtype)

    def before_rounding(tensor: Unrounded) -> torch.Tensor:
        offset = torch.rand(tensor.exact.shape, generator=random) - 0.5
        return tensor.exact + (offset * tensor.grid().spacing).to(tensor.exact.dtype)

    clips: dict[Site, Change] = {each.site: clipped for each in file.roundings if each.quantize}
    moves: dict[Site, Change] = dict.fromkeys(stored, before_rounding)
    with torch.no_grad():
        unrounded = file.run({})
        trials = [file.run(clips), *(file.run(moves) for _ in range(_TRIALS))]
    for index, (got, want) in enumerate(zip(unrounded, floats, strict=False)):
        if got.shape == want.shape and want.is_floating_point() and got.is_floating_point():
            yield difference(got, want).error, max(difference(trial[index], got).error for trial in trials)
