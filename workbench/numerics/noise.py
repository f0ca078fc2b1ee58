"""Fixed noise. A seed does not carry from one engine to another, so both sides read their random numbers from here."""

from __future__ import annotations

import functools
from typing import Literal

import torch

Distribution = Literal["normal", "uniform"]
LENGTH = 16381  # It is a prime, so that the rows of a tensor that is longer than this still differ.
_SEED = 0x0015_E001


@functools.cache
def noise_table(distribution: Distribution) -> torch.Tensor:
    """Standard normal, or uniform from 0 to 1. Element i of any random tensor is element i % LENGTH of this."""
    draw = torch.randn if distribution == "normal" else torch.rand
    return draw(LENGTH, generator=torch.Generator().manual_seed(_SEED), dtype=torch.float32)
