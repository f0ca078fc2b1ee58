"""LSTM and GRU, with their usual activations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from workbench.formats.onnx.operators.common import require

# Takes the direction's number, one step's input times its weights, and the states. The first state is the output.
_Cell = Callable[[int, Tensor, Sequence[Tensor]], Sequence[Tensor]]


def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    *,
    hidden_size: int,
    direction: str = "forward",
    clip: float = math.inf,
    activations: Sequence[bytes] = (),
    input_forget: int = 0,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    require(not input_forget and not layout, "this form of LSTM")
    require(list(activations) in ([], [b"Sigmoid", b"Tanh", b"Tanh"] * len(w)), "other activations")
    biases = x.new_zeros(len(w), 1) if bias is None else torch.add(*bias.chunk(2, 1))

    def cell(way: int, step: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
        hidden, memory = states
        enter, out, forget, new = (step + hidden @ r[way].T + biases[way]).clamp(-clip, clip).chunk(4, 1)
        memory = forget.sigmoid() * memory + enter.sigmoid() * new.tanh()
        return out.sigmoid() * memory.tanh(), memory

    return _unrolled(cell, x, w, lengths, [initial_h, initial_c], hidden_size, direction)


def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    hidden_size: int,
    direction: str = "forward",
    clip: float = math.inf,
    activations: Sequence[bytes] = (),
    linear_before_reset: int = 0,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    require(not layout and list(activations) in ([], [b"Sigmoid", b"Tanh"] * len(w)), "this form of GRU")
    of_input, of_state = (x.new_zeros(len(w), 6 * hidden_size) if bias is None else bias).chunk(2, 1)

    def cell(way: int, step: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
        (hidden,) = states
        fed = (step + of_input[way]).chunk(3, 1)
        kept = (hidden @ r[way].T + of_state[way]).chunk(3, 1)
        update, reset = ((fed[gate] + kept[gate]).clamp(-clip, clip).sigmoid() for gate in (0, 1))
        if linear_before_reset:
            recalled = reset * kept[2]
        else:
            recalled = (reset * hidden) @ r[way].chunk(3)[2].T + of_state[way].chunk(3)[2]
        return [(1 - update) * (fed[2] + recalled).clamp(-clip, clip).tanh() + update * hidden]

    return _unrolled(cell, x, w, lengths, [initial_h], hidden_size, direction)


def _unrolled(
    cell: _Cell,
    x: Tensor,
    w: Tensor,
    lengths: Tensor | None,
    starts: Sequence[Tensor | None],
    size: int,
    direction: str,
) -> tuple[Tensor, ...]:
    """Every step's output, and the last of each state. Past a sequence's length the state stays and the output is 0."""
    steps, batch = x.shape[:2]
    lengths = torch.full([batch], steps) if lengths is None else lengths
    require((lengths > 0).all(), "an empty sequence")
    outputs, ends = x.new_zeros(steps, len(w), batch, size), []
    for way, weights in enumerate(w):
        states = [x.new_zeros(batch, size) if start is None else start[way] for start in starts]
        projected = x @ weights.T
        for step in reversed(range(steps)) if way or direction == "reverse" else range(steps):
            is_live = (step < lengths)[:, None]
            pairs = zip(cell(way, projected[step], states), states, strict=True)
            states = [torch.where(is_live, new, old) for new, old in pairs]
            outputs[step, way] = states[0] * is_live
        ends.append(states)
    return outputs, *(torch.stack(each) for each in zip(*ends, strict=True))
