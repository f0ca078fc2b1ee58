"""Convolutions and pools with any padding, and resampling."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from workbench.formats.onnx.operators import common
from workbench.formats.onnx.operators.common import Ints, ints, require

_TO_NEAREST: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": torch.floor,
    "ceil": torch.ceil,
    "round_prefer_floor": lambda place: (place - 0.5).ceil(),
    "round_prefer_ceil": lambda place: (place + 0.5).floor(),
}


def _padded(x: Tensor, kernel: Ints, value: float, auto_pad: str, pads: Ints, strides: Ints, dilations: Ints) -> Tensor:
    rank = x.dim() - 2
    sides = ints(pads) or [0] * 2 * rank
    if auto_pad.startswith("SAME"):
        require(set(ints(dilations)) <= {1}, "automatic padding with a dilation")
        for dim, (size, width) in enumerate(zip(x.shape[2:], ints(kernel), strict=True)):
            stride = (ints(strides) or [1] * rank)[dim]
            total = max(0, (math.ceil(size / stride) - 1) * stride + width - size)
            sides[dim] = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            sides[dim + rank] = total - sides[dim]
    last_first = [side for dim in reversed(range(rank)) for side in (sides[dim], sides[dim + rank])]
    return functional.pad(x, last_first, value=value) if any(sides) else x


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    x = _padded(x, weight.shape[2:], 0, auto_pad, pads, strides, dilations)
    return common.conv(x, weight, bias, dilations=dilations, group=group, strides=strides)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    require(auto_pad in ("NOTSET", "VALID"), "automatic padding")
    rank = x.dim() - 2
    call = getattr(functional, f"conv_transpose{rank}d")
    whole = call(x, weight, bias, strides or 1, 0, output_padding or 0, group, dilations or 1)
    sides = ints(pads) or [0] * 2 * rank
    return functional.pad(whole, [-side for dim in reversed(range(rank)) for side in (sides[dim], sides[dim + rank])])


def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> Tensor:
    call = getattr(functional, f"max_pool{x.dim() - 2}d")
    if ceil_mode:  # Whether a last window counts depends on where the padding begins.
        return call(x, kernel_shape, strides or 1, common.even_padding(x, pads, auto_pad), dilations or 1, True)
    padded = _padded(x.double(), kernel_shape, -math.inf, auto_pad, pads, strides, dilations)
    return call(padded, kernel_shape, strides or 1, 0, dilations or 1).to(x.dtype)


def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> Tensor:
    """Sizes and places are worked out in fp32, the type of the scales. A wider one rounds 10 times 0.7 down to 6."""
    require(mode in ("nearest", "linear") and not antialias and keep_aspect_ratio_policy == "stretch", "this Resize")
    require(mode == "nearest" or x.is_floating_point(), "integers between their levels")
    before = torch.tensor(x.shape, dtype=torch.float32)
    if sizes is not None and sizes.numel():
        after, factors = sizes, sizes / before
    else:
        assert scales is not None
        factors = scales.float()
        after = (before * factors).floor()
    for dim, (length, scale) in enumerate(zip(map(int, after), factors, strict=True)):
        size = x.shape[dim]
        if length == size and scale == 1:
            continue
        places = _places(coordinate_transformation_mode, size, length, scale)
        if mode == "nearest":
            x = x.index_select(dim, _TO_NEAREST[nearest_mode](places).long().clamp(0, size - 1))
            continue
        places = places.clamp(0, size - 1)
        left = places.floor().long()
        share = (places - left).to(x.dtype).view(-1, *[1] * (x.dim() - dim - 1))
        x = x.index_select(dim, left) * (1 - share) + x.index_select(dim, (left + 1).clamp(max=size - 1)) * share
    return x


def _places(how: str, size: int, length: int, scale: Tensor) -> Tensor:
    """Where in the input each element of the output lies."""
    index = torch.arange(length, dtype=torch.float32)
    if how == "asymmetric":
        return index / scale
    if length == 1 and how in ("align_corners", "pytorch_half_pixel"):
        return index
    if how == "align_corners":
        return index * (size - 1) / (length - 1)
    require(how in ("half_pixel", "pytorch_half_pixel"), f"coordinates that are {how}")
    return (index + 0.5) / scale - 0.5


def upsample(x: Tensor, scales: Tensor | list[float], *, mode: str = "nearest") -> Tensor:
    """It is also the Resize of opset 10."""
    factors = torch.as_tensor(scales)
    require(mode != "nearest" or (factors >= 1).all(), "shrinking, whose rounding that opset leaves open")
    return resize(x, None, factors, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
