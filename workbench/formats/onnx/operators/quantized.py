"""Operators on quantized tensors. Integers are multiplied in float64, which is exact for any sum that int32 holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workbench.formats.onnx.operators import spatial
from workbench.formats.onnx.operators.common import DTYPES, require

_LEVELS = (torch.uint8, torch.int8, torch.uint16, torch.int16)


def _spread(values: Tensor, like: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Scales or zero points, in a shape that broadcasts against their tensor."""
    if block_size and values.dim():
        return values.double().repeat_interleave(block_size, axis).narrow(axis, 0, like.shape[axis])
    if values.numel() == 1:
        return values.double().reshape(())
    return values.double().reshape(-1, *[1] * (like.dim() - axis % like.dim() - 1))


def _centred(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    return x.double() if zero is None else x.double() - _spread(zero, x, axis, block_size)


def dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0) -> Tensor:
    return _centred(x, zero, axis, block_size) * _spread(scale, x, axis, block_size)


def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    saturate: int = 1,
    output_dtype: int = 0,
) -> Tensor:
    """The division is in fp32, as ONNX defines it. In a wider type, a value near a tie would get the other level."""
    dtype = DTYPES[output_dtype or 2] if zero is None else zero.dtype
    require(dtype in _LEVELS, f"quantization to {dtype}")
    levels = (x.float() / _spread(scale, x, axis, block_size).float()).round()
    if zero is not None:
        levels = levels + _spread(zero, x, axis, block_size)
    return levels.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.float().min().clamp(max=0), x.float().max().clamp(min=0)
    scale = (high - low) / 255 if high > low else torch.ones(())
    zero = (-low / scale).clamp(0, 255).round().to(torch.uint8)
    return quantize(x, scale, zero), scale.double(), zero


def _product(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    require(all(zero is None or zero.dim() <= 1 for zero in (a_zero, b_zero)), "zero points by batch")
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return _product(a, b, a_zero, b_zero).int()


def conv_integer(x: Tensor, w: Tensor, zero: Tensor | None = None, w_zero: Tensor | None = None, **form: Any) -> Tensor:
    return spatial.conv(_centred(x, zero, 1), _centred(w, w_zero, 0), **form).round().int()


def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    result = _product(a, b, a_zero, b_zero) * a_scale * b_scale
    return result if bias is None else result + bias


def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    levels, scale, zero = dynamic_quantize(a)
    return matmul_integer_to_float(levels, b, scale, b_scale, zero, b_zero, bias)


def qlinear_conv(*operands: Tensor, **form: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *rest = operands
    bias = rest[0] * (x_scale * w_scale) if rest and rest[0] is not None else None
    result = spatial.conv(dequantize(x, x_scale, x_zero), dequantize(w, w_scale, w_zero, axis=0), bias, **form)
    return quantize(result, scale, zero)


def qlinear(operation: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """The quantized form of an operator of two tensors."""

    def run(*operands: Tensor) -> Tensor:
        a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
        require(a_scale.numel() == 1 and b_scale.dim() <= 1, "scales by row")
        result = operation(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero, axis=-1))
        return quantize(result, scale, torch.zeros((), dtype=a.dtype) if zero is None else zero)

    return run


def qgemm(*operands: Tensor, alpha: float = 1, transA: int = 0, transB: int = 0) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = (*operands, None, None, None)[:9]
    assert a is not None and b is not None and a_scale is not None and b_scale is not None
    sums = _product(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    result = (sums if bias is None else sums + bias) * (alpha * a_scale * b_scale)
    return result if scale is None else quantize(result, scale, zero)


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """Along the last dimension, the low bits of each byte first."""
    require(bits in (2, 4, 8) and packed.dtype == torch.uint8, f"{bits} bits in {packed.dtype}")
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
    return ((packed[..., None] >> shifts) & (2**bits - 1)).flatten(-2)


def nbits_weight(
    packed: Tensor, scales: Tensor, zeros: Tensor | None, *, K: int, N: int, bits: int, block_size: int
) -> Tensor:
    """MatMulNBits' weight, with a row for each of its N outputs."""
    scales = scales.reshape(N, -1, 1)
    levels = _unpacked(packed.reshape(N, scales.shape[1], -1), bits).to(scales.dtype)
    if zeros is None:
        levels -= 2 ** (bits - 1)
    elif zeros.is_floating_point():
        levels -= zeros.reshape(scales.shape)
    else:
        levels -= _unpacked(zeros.reshape(N, -1), bits)[:, : scales.shape[1], None]
    return levels.mul_(scales).flatten(1)[:, :K]


def matmul_nbits(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    accuracy_level: int = 0,
    bits: int = 4,
    **sizes: int,
) -> Tensor:
    """`accuracy_level` only lets an engine round `a`, so the exact result does not depend on it."""
    require(groups is None, "rows in another order")
    return torch.nn.functional.linear(a, nbits_weight(packed, scales, zeros, bits=bits, **sizes), bias)


def gather_block_quantized(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    require(table.dim() == 2 and gather_axis == 0 and quantize_axis in (1, -1), "blocks that are not parts of rows")
    rows = indices.flatten().long()
    levels, scales = table[rows], scales[rows]
    zeros = None if zeros is None else zeros[rows]
    if table.dtype == torch.uint8:
        levels = _unpacked(levels, bits)
        zeros = torch.full(scales.shape, 2 ** (bits - 1)) if zeros is None else _unpacked(zeros, bits)
    return dequantize(levels, scales, zeros, block_size=block_size).reshape(*indices.shape, -1)
