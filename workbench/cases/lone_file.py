"""A case that is an exported file, with no torch model behind it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch

from workbench.cases.case import Prebuilt
from workbench.cases.inputs import read_samples
from workbench.formats.protocol import ModelFile, Port
from workbench.formats.registry import read_file
from workbench.results.errors import InputError


def lone_file(path: Path, paths: Sequence[Path], /) -> Prebuilt:
    file = read_file(path)
    example = {port.name or f"input{index}": _blank(file, port) for index, port in enumerate(file.inputs)}
    if not example and not paths:
        return Prebuilt(file, [()])
    if not paths:
        wanted = ", ".join(f"{port.name} {port}".strip() for port in file.inputs)
        raise InputError(f"{path.name} holds no inputs. Pass a file with --input for each of: {wanted}.")
    return Prebuilt(file, *read_samples(paths, example, exact=not file.is_dynamic))


def _blank(file: ModelFile, port: Port) -> torch.Tensor:
    name, dtype = file.path.name, getattr(torch, port.dtype, None)
    if not port.is_tensor:
        raise InputError(f"{name} takes an input that is no tensor ({port.dtype}). Export it with tensors only.")
    if not isinstance(dtype, torch.dtype) or port.shape is None:
        raise InputError(f"{name} takes {port.name} as {port}. Export it with tensors of a known rank only.")
    shape = [1 if isinstance(size, str) else size for size in port.shape]
    return torch.empty_permuted(shape, port.dim_order or list(range(len(shape))), dtype=dtype)
