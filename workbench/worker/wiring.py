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


class Wired:
    """It has whatever further abilities its program has."""

    def __init__(self, program: Callable[..., Sequence[torch.Tensor]], wiring: Wiring) -> None:
        self._program, self._wiring = program, wiring

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return picked_tensors(self._program(*picked_tensors(inputs, self._wiring.inputs)), self._wiring.outputs)

    def __getattr__(self, name: str) -> object:
        return getattr(self._program, name)


def picked_tensors(tensors: Sequence[torch.Tensor], positions: Sequence[int] | None) -> tuple[torch.Tensor, ...]:
    return tuple(tensors if positions is None else (tensors[position] for position in positions))
