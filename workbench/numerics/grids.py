"""Whether a tensor's values are evenly spaced, as those of a dequantized one are."""

from __future__ import annotations

import torch

_MOST_LEVELS = 65535  # 16 bits
# A value is on a grid within this share of a spacing. By chance, one value in 25 is.
_NEAR = 0.02
# Two values fix a grid's ends. With this many in all, fewer than one float tensor in a million fits one of 8 bits, or
# with the larger number one of 16.
_FEWEST_VALUES, _FEWEST_FOR_16_BITS = 9, 12
_MOST_TRIED = 24  # values


def grid_spacing(tensor: torch.Tensor) -> float | None:
    """The widest spacing of a grid of at most 16 bits that holds every value. None if none does, or too few tell."""
    if not tensor.is_floating_point():
        return 1.0
    values = tensor[tensor.isfinite()].unique()
    # Floats of few bits lie on a grid too, that of their smallest exponent.
    is_narrow = any(torch.equal(values.to(dtype).to(values.dtype), values) for dtype in (torch.float16, torch.bfloat16))
    if is_narrow or not _FEWEST_VALUES <= len(values) <= _MOST_LEVELS + 1:
        return None
    span = values[-1].double() - values[0].double()
    places = (values.double() - values[0].double()) / span
    counts = torch.arange(len(values) - 1, (_MOST_LEVELS if len(values) >= _FEWEST_FOR_16_BITS else 255) + 1)
    counts = counts[_off_grid(places[:: -(-len(places) // _MOST_TRIED)] * counts[:, None]) <= _NEAR]
    return next((span.item() / count for count in counts.tolist() if _off_grid(places * count) <= _NEAR), None)


def _off_grid(levels: torch.Tensor) -> torch.Tensor:
    return (levels - levels.round()).abs().amax(-1)
