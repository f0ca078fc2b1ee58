"""Fits a model's tensors to a file whose converter has put their channels last, or narrowed their integers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import torch

from workbench.execution.user_files.ports import Given
from workbench.formats.protocol import ModelFile, Port
from workbench.graph.ir import Tensors
from workbench.worker.wiring import Wiring

_RANKS_WITH_CHANNELS = (4, 5)  # of images and of volumes


def input_wiring(file: ModelFile, order: tuple[int, ...], inputs: Tensors, documented: Mapping[str, str]) -> Wiring:
    """Only an input that the file would refuse is converted. `documented` are the dtypes that the engine narrows."""
    pairs = list(enumerate(zip(file.inputs, (inputs[at] for at in order), strict=True)))
    last = [index for index, (port, x) in pairs if not port.takes(tuple(x.shape)) and _takes_last(port, tuple(x.shape))]
    narrowed = []
    for index, (port, x) in pairs:
        is_narrowed = x.dtype == torch.int64 and port.dtype == "int32" and (port.is_guess or "int64" in documented)
        if is_narrowed and torch.equal(x.int().long(), x):
            narrowed.append(index)
    return Wiring(order, channels_last_inputs=tuple(last), int32_inputs=tuple(narrowed))


def with_outputs(wiring: Wiring, file: ModelFile, pairs: Mapping[int, int], outputs: Sequence[Given]) -> Wiring:
    """`pairs` are what `match_outputs` gave. Where both layouts fit an output, it has that of the inputs."""
    last, squeezed = [], []
    for own, at in pairs.items():
        port, shape = file.outputs[at], outputs[own].shape
        if port.is_guess:
            squeezed.append((at, shape))
        elif _takes_last(port, shape) and (wiring.channels_last_inputs or not port.takes(shape)):
            last.append(at)
    return dataclasses.replace(wiring, channels_last_outputs=tuple(last), squeezed_outputs=tuple(squeezed))


def as_wired(file: ModelFile, wiring: Wiring) -> ModelFile:
    """With its ports as the model's side of the wiring sees them."""
    inputs, outputs = list(file.inputs), list(file.outputs)
    for ports, positions in ((inputs, wiring.channels_last_inputs), (outputs, wiring.channels_last_outputs)):
        for position in positions:
            batch, *sizes, channels = ports[position].shape or ()
            ports[position] = dataclasses.replace(ports[position], shape=(batch, channels, *sizes))
    for position in wiring.int32_inputs:
        inputs[position] = dataclasses.replace(inputs[position], dtype="int64")
    return dataclasses.replace(file, inputs=tuple(inputs), outputs=tuple(outputs))


def describe(file: ModelFile, wiring: Wiring) -> str:
    """Empty if nothing is converted."""
    last = [file.inputs[at] for at in wiring.channels_last_inputs]
    last += [file.outputs[at] for at in wiring.channels_last_outputs]
    clauses = [f"{port.name} has its channels last" for port in last]
    return "; ".join([*clauses, *(f"{file.inputs[at].name} is int32" for at in wiring.int32_inputs)])


def _takes_last(port: Port, shape: tuple[int, ...]) -> bool:
    """A port must declare its channels, since open sizes fit in any order."""
    if len(shape) not in _RANKS_WITH_CHANNELS or not port.shape or port.is_guess or port.shape[-1] != shape[1]:
        return False
    return port.takes((shape[0], *shape[2:], shape[1]))
