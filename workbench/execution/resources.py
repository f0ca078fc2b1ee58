"""Refuses work that cannot fit, before it has begun and with the figures."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from pathlib import Path

import psutil
import torch

from workbench.graph.arithmetic.cost import peak_bytes
from workbench.graph.ir import Graph
from workbench.results.errors import UnavailableError

# An exporter holds its libraries, and many copies of the weights in the forms that they pass through.
_EXPORTER_BYTES, _COPIES_IN_AN_EXPORTER = 2 << 30, 12


def check_disk(folder: Path, weights: Iterable[torch.Tensor], dtype: torch.dtype | None) -> None:
    """Workers map the weights from files in this folder, cast to `dtype` if that is smaller."""
    needed = sum(each.numel() * min(each.element_size(), (dtype or each.dtype).itemsize) for each in weights)
    if needed > (free := shutil.disk_usage(folder).free):
        raise UnavailableError(
            f"The workers need a copy of the weights, which takes {_gib(needed)}, and {folder.parent.parent} has "
            f"{_gib(free)} free. Free some space there, or point TMPDIR at another disk."
        )


def check_memory(graph: Graph) -> None:
    """For a reference that the CPU is to compute."""
    if (needed := peak_bytes(graph)) > (free := psutil.virtual_memory().available):
        raise UnavailableError(
            f"The float64 reference needs about {_gib(needed)} of memory, and {_gib(free)} is free. Use smaller "
            "inputs, or judge against a backend: --reference SPEC."
        )


def has_memory_for_builds(graph: Graph, count: int) -> bool:
    """Whether so many exporters can each work on such a graph at once."""
    weights = sum(tensor.nbytes for tensor in graph.constants.values())
    return count * (_EXPORTER_BYTES + _COPIES_IN_AN_EXPORTER * weights) < psutil.virtual_memory().available


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
