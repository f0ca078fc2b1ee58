"""Chooses the telling part of a tensor that is too large to save whole."""

from __future__ import annotations

import math

import torch

from workbench.numerics import gpu
from workbench.numerics.blocks import Block, blocks
from workbench.numerics.layout import as_real
from workbench.results.records import Part

# This is eight rows of a large vocabulary's logits, or a 1024 × 1024 plane.
PART_ELEMENTS = 1 << 20


def worst_part(output: torch.Tensor, expected: torch.Tensor) -> Part:
    """The block with the largest error. A NaN or an infinity that the reference lacks is the largest."""
    output, expected = as_real(output), as_real(expected)
    device = output.device if output.is_cuda else gpu.device_for(output.numel()) or output.device

    def worst_error(block: Block) -> float:
        got, want = (tensor[block].to(device).float() for tensor in (output, expected))
        return (got - want).abs_().nan_to_num_(math.inf).masked_fill_(~want.isfinite(), 0.0).max().item()

    block = max(blocks(expected.shape, PART_ELEMENTS), key=worst_error)
    return tuple(cut.indices(size)[:2] for cut, size in zip(block, expected.shape, strict=True))


def part_of(tensor: torch.Tensor, part: Part) -> torch.Tensor:
    return as_real(tensor)[tuple(slice(*span) for span in part)].cpu()
