"""Calls a user's file with the case's inputs, and gives its outputs in the model's order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Wiring:
    """With None, that side is passed on as it is."""

    inputs: tuple[int, ...] | None = None  # for each input of the file, which of the case's it gets
    outputs: tuple[int, ...] | None = None  # for each output that is judged, which of the file's it is
    # These are positions among the file's own inputs and outputs.
    channels_last_inputs: tuple[int, ...] = ()
    channels_last_outputs: tuple[int, ...] = ()
    int32_inputs: tuple[int, ...] = ()
    # The position and the model's shape of each output from which the file may have dropped dimensions of size 1.
    squeezed_outputs: tuple[tuple[int, tuple[int, ...]], ...] = ()

    def to_file(self, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        tensors = list(picked_tensors(inputs, self.inputs))
        for position in self.channels_last_inputs:
            tensors[position] = tensors[position].movedim(1, -1).contiguous()
        for position in self.int32_inputs:
            tensors[position] = tensors[position].int()
        return tuple(tensors)

    def from_file(self, outputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        tensors = list(outputs)
        for position in self.channels_last_outputs:
            tensors[position] = tensors[position].movedim(-1, 1).contiguous()
        for position, shape in self.squeezed_outputs:
            if list(tensors[position].squeeze().shape) == [size for size in shape if size != 1]:
                tensors[position] = tensors[position].reshape(shape)
        return picked_tensors(tensors, self.outputs)


class Wired:
    """It has whatever further abilities its program has."""

    def __init__(self, program: Callable[..., Sequence[torch.Tensor]], wiring: Wiring) -> None:
        self._program, self._wiring = program, wiring

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return self._wiring.from_file(self._program(*self._wiring.to_file(inputs)))

    def __getattr__(self, name: str) -> object:
        return getattr(self._program, name)


def picked_tensors(tensors: Sequence[torch.Tensor], positions: Sequence[int] | None) -> tuple[torch.Tensor, ...]:
    return tuple(tensors if positions is None else (tensors[position] for position in positions))
