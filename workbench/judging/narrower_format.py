"""Recognises an fp32 operator that works in fewer bits."""

from __future__ import annotations

import dataclasses

import torch

from workbench.graph.evaluate import Arithmetic
from workbench.graph.tap import Observation
from workbench.numerics.formats import keep_bits
from workbench.numerics.metrics import rms

# Each format's name, its stored bits of mantissa, and a dtype that has as many.
FORMATS = (("bfloat16", 7, torch.bfloat16), ("TF32", 10, torch.float16))
# An explanation must leave less than this share of the error, which is under a tenth of its square.
_LEFT_UNEXPLAINED = 0.3
# With fewer elements, low bits are zero by chance.
_FEWEST_FOR_BITS = 8


def has_only(output: torch.Tensor, bits: int) -> bool:
    """Whether the rest of each mantissa is zero."""
    return output.numel() >= _FEWEST_FOR_BITS and torch.equal(keep_bits(output, bits), output)


def follows_rounded_inputs(seen: Observation, error: float, bits: int) -> bool:
    """Whether the same operator, on inputs of so many bits, makes the very errors that the engine made."""
    return any(
        rms((seen.outputs[0] - _on_rounded_inputs(seen, bits, truncate, least_rank)).nan_to_num())
        < _LEFT_UNEXPLAINED * error
        for truncate in (False, True)
        for least_rank in (2, 0)  # TF32 leaves a bias alone.
    )


def _on_rounded_inputs(seen: Observation, bits: int, truncate: bool, least_rank: int) -> torch.Tensor:
    def rounded(tensor: torch.Tensor) -> torch.Tensor:
        affected = tensor.dtype == torch.float32 and tensor.dim() >= least_rank
        return keep_bits(tensor, bits, truncate=truncate) if affected else tensor

    graph = dataclasses.replace(seen.graph, constants={name: rounded(t) for name, t in seen.graph.constants.items()})
    return Arithmetic(graph).run(tuple(map(rounded, seen.inputs)))[0]
