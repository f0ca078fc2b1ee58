"""Stand-ins for a layer's weights, for a fault that one odd channel brings out and the layer's statistics hide."""

from __future__ import annotations

import torch

from workbench.graph.programs.fills import Fill, fill_like
from workbench.graph.quantized.qdq import main_node
from workbench.judging.replay import Replay
from workbench.numerics.assessment import clearly_wrong
from workbench.numerics.layout import as_real
from workbench.probes.locating.subgraph import FailingSubgraph, replay_of

ONE_CHANNEL = "one channel"  # a likeness


def fills_like_the_worst_channel(replay: Replay, subgraph: FailingSubgraph) -> dict[str, Fill]:
    """For each weight that has one slice for each channel. Empty unless only some channels are wrong."""
    graph = subgraph.graph
    if subgraph.program or replay.dies or not graph.constants:
        return {}
    small = replay_of(subgraph, replay)
    result = next((result for result in small.attempts() if small.judge(result)[0]), None)
    if result is None or not result.outputs or not small.call.floors:
        return {}
    output = as_real(result.outputs[0])
    floor = small.call.floors[0]
    if output.shape != floor.expected.shape or output.dim() < 2:
        return {}
    op = main_node(graph).site.op
    dim = 1 if "conv" in op or "batch_norm" in op else -1
    wrong = clearly_wrong(output, floor).movedim(dim, 0).flatten(1).sum(1)
    if wrong.all() or not wrong.any():
        return {}
    channel = int(wrong.argmax())
    by_channel = {name: weight for name, weight in graph.constants.items() if weight.shape[:1] == wrong.shape}
    return {name: _fill_like(weight[channel]) for name, weight in by_channel.items()}


def _fill_like(values: torch.Tensor) -> Fill:
    if values.numel() == 1 and values.is_floating_point():  # A bias's scale must stay the product of two others.
        return Fill(f"torch.full({{shape}}, {values.item():.4g})")
    if values.is_floating_point() or values.dtype == torch.bool or values.min() == values.max():
        return fill_like(values, "same spread")
    mean = values.double().mean().item()
    spread = values.double().std().item()
    drawn = f"torch.randn({{sizes}}) * {spread:.2g} + {mean:.2g}"
    return Fill(f"({drawn}).clamp({int(values.min())}, {int(values.max())}).round().long()")
