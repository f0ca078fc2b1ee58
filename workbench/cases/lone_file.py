"""A case that is an exported file, with no torch model behind it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from workbench.cases.case import Prebuilt
from workbench.cases.inputs import read_samples
from workbench.cases.made_inputs import GUESSES, MOST_ELEMENTS, Guess, first_sizes, made_sample
from workbench.formats.protocol import ModelFile, Port
from workbench.formats.registry import read_file
from workbench.results.errors import InputError

_MADE = (
    "The inputs are made from what the file declares: seeded random values, with indices in range, masks of ones and "
    "an empty cache. A fault that needs real data may not show. Pass yours with --input."
)


def lone_file(path: Path, paths: Sequence[Path], /) -> Prebuilt:
    file = read_file(path)
    example = {port.name or f"input{index}": _blank(file, port) for index, port in enumerate(file.inputs)}
    if not example and not paths:
        return Prebuilt(file, [()])
    if not paths:
        return with_made_inputs(file, GUESSES[0])
    return Prebuilt(file, *read_samples(paths, example, exact=not file.is_dynamic))


def with_made_inputs(file: ModelFile, guess: Guess) -> Prebuilt:
    return Prebuilt(file, [made_sample(file, first_sizes(file, guess), guess)], [_MADE], guess)


def ask_for_inputs(file: ModelFile, why: str) -> InputError:
    wanted = ", ".join(f"{port.name} {port}".strip() for port in file.inputs)
    return InputError(f"{why} Pass a file with --input for each of: {wanted}.")


def _blank(file: ModelFile, port: Port) -> torch.Tensor:
    name = file.path.name
    dtype = getattr(torch, port.dtype, None)
    if not port.is_tensor:
        raise InputError(f"{name} takes an input that is no tensor ({port.dtype}). Export it with tensors only.")
    if not isinstance(dtype, torch.dtype) or port.shape is None:
        raise InputError(f"{name} takes {port.name} as {port}. Export it with tensors of a known rank only.")
    shape = [1 if isinstance(size, str) else size for size in port.shape]
    if math.prod(max(1, size) for size in shape) > MOST_ELEMENTS:
        raise InputError(f"{name} takes {port.name or 'an input'} as {port}, which is too large. Check the file.")
    return torch.empty_permuted(shape, port.dim_order or list(range(len(shape))), dtype=dtype)
