"""Operators as models call them, and the pairs that engines fuse. PyTorch's samples are tiny, single calls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional as F

Shape = tuple[int, ...]
Function = Callable[..., object]


class Layer(NamedTuple):
    label: str
    function: Function
    shapes: tuple[Shape, ...]  # of its tensors, which are drawn from a normal distribution


_IMAGE, _TOKENS, _HEADS = (1, 8, 11, 12), (2, 9, 16), (1, 2, 12, 16)
_CONV, _LINEAR, _CHANNELS = ((6, 8, 3, 3), (6,)), ((24, 16), (24,)), ((8,), (8,))


def _with(function: Function, **arguments: object) -> Function:
    return functools.partial(function, **arguments)


def _batch_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    mean, variance = (torch.tensor([0.5 + step * n for n in range(len(bias))], dtype=x.dtype) for step in (-0.2, 0.3))
    return F.batch_norm(x, mean, variance, weight, bias)


def _padded(mode: str) -> Layer:
    return Layer("an image", _with(F.pad, pad=(2, 1, 1, 2), mode=mode), (_IMAGE,))


def _scaled(mode: str) -> Layer:
    return Layer("twice the size", _with(F.interpolate, scale_factor=2.0, mode=mode), (_IMAGE,))


def _windows(pool: Function) -> list[Layer]:
    return [
        Layer("2×2", _with(pool, kernel_size=2, stride=2), (_IMAGE,)),
        Layer("3×3 with padding", _with(pool, kernel_size=3, stride=2, padding=1), (_IMAGE,)),
    ]


# By the names of PyTorch's samples, which these follow.
LAYERS: dict[str, list[Layer]] = {
    "nn.functional.conv1d": [Layer("3 taps", _with(F.conv1d, padding=1), ((1, 8, 21), (6, 8, 3), (6,)))],
    "nn.functional.conv2d": [
        Layer("3×3", _with(F.conv2d, padding=1), (_IMAGE, *_CONV)),
        Layer("1×1", F.conv2d, (_IMAGE, (6, 8, 1, 1), (6,))),
        Layer("depthwise", _with(F.conv2d, groups=8), (_IMAGE, (8, 1, 3, 3), (8,))),
        Layer("two groups", _with(F.conv2d, groups=2), (_IMAGE, (6, 4, 3, 3), (6,))),
        Layer("one channel", F.conv2d, ((1, 1, 11, 12), (6, 1, 3, 3), (6,))),
    ],
    "nn.functional.conv_transpose2d": [
        Layer("stride 2", _with(F.conv_transpose2d, stride=2), (_IMAGE, (8, 6, 3, 3), (6,)))
    ],
    "nn.functional.linear": [Layer("tokens", F.linear, (_TOKENS, *_LINEAR))],
    "nn.functional.avg_pool2d": _windows(F.avg_pool2d),
    "nn.functional.max_pool2d": _windows(F.max_pool2d),
    "nn.functional.batch_norm": [Layer("an image", _batch_norm, (_IMAGE, *_CHANNELS))],
    "nn.functional.group_norm": [Layer("an image", lambda x, w, b: F.group_norm(x, 2, w, b), (_IMAGE, *_CHANNELS))],
    "nn.functional.layer_norm": [
        Layer("tokens", lambda x, w, b: F.layer_norm(x, w.shape, w, b), (_TOKENS, (16,), (16,)))
    ],
    "nn.functional.rms_norm": [Layer("tokens", lambda x, w: F.rms_norm(x, w.shape, w), (_TOKENS, (16,)))],
    "nn.functional.prelu": [Layer("an image", F.prelu, (_IMAGE, (8,)))],
    "nn.functional.interpolate.nearest": [_scaled("nearest")],
    "nn.functional.interpolate.bilinear": [_scaled("bilinear")],
    "nn.functional.interpolate.bicubic": [_scaled("bicubic")],
    **{f"nn.functional.pad.{mode}": [_padded(mode)] for mode in ("constant", "reflect", "replicate", "circular")},
    "nn.functional.scaled_dot_product_attention": [
        Layer("heads", F.scaled_dot_product_attention, (_HEADS,) * 3),
        Layer("one query", F.scaled_dot_product_attention, ((1, 2, 1, 8), (1, 2, 2051, 8), (1, 2, 2051, 8))),
    ],
    "cat": [Layer("two images", lambda a, b: torch.cat([a, b], 1), (_IMAGE, _IMAGE))],
}


def masked_layers(name: str, dtype: torch.dtype) -> list[tuple[str, Function, tuple[torch.Tensor, ...]]]:
    """The calls whose tensors cannot all be drawn alike."""
    keep = torch.rand(12, 12) < 0.7
    keep.fill_diagonal_(True)
    heads = tuple(torch.randn(_HEADS).to(dtype) for _ in range(3))
    if name == "nn.functional.scaled_dot_product_attention":
        added = torch.zeros(12, 12, dtype=dtype).masked_fill(~keep, -torch.inf)
        return [
            ("a boolean mask", F.scaled_dot_product_attention, (*heads, keep)),
            ("an added mask", F.scaled_dot_product_attention, (*heads, added)),
        ]
    if name in ("softmax", "log_softmax", "logsumexp"):
        scores = torch.randn(2, 12, 12).to(dtype).masked_fill(~keep, -torch.inf)
        return [("masked scores", _with(getattr(torch, name), dim=-1), (scores,))]
    return []


_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "hardswish": F.hardswish,
    "gelu": F.gelu,
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def _then(first: Function, activation: Function) -> Function:
    return lambda *tensors: activation(first(*tensors))


def _spelled_out_norm(x: torch.Tensor) -> torch.Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()


_PAIRS: dict[str, tuple[Function, tuple[Shape, ...]]] = {
    **{f"conv2d+{name}": (_then(F.conv2d, after), (_IMAGE, *_CONV)) for name, after in _ACTIVATIONS.items()},
    **{f"linear+{name}": (_then(F.linear, after), (_TOKENS, *_LINEAR)) for name, after in _ACTIVATIONS.items()},
    "conv2d+batch_norm": (lambda x, w, b, *norm: _batch_norm(F.conv2d(x, w, b), *norm), (_IMAGE, *_CONV, (6,), (6,))),
    "conv2d+add": (lambda x, w, b: F.conv2d(x, w, b, padding=1) + x, (_IMAGE, (8, 8, 3, 3), (8,))),
    "conv2d+mul": (lambda x, w, b: F.conv2d(x, w, b) * 0.3, (_IMAGE, *_CONV)),
    "pad+conv2d": (lambda x, w, b: F.conv2d(F.pad(x, (1, 2, 0, 1)), w, b), (_IMAGE, *_CONV)),
    "pad+max_pool2d": (lambda x: F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 2), (_IMAGE,)),
    "pad+avg_pool2d": (lambda x: F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 2), (_IMAGE,)),
    "batch_norm+relu": (_then(_batch_norm, F.relu), (_IMAGE, *_CHANNELS)),
    "add+relu": (_then(torch.add, F.relu), (_IMAGE, _IMAGE)),
    "add+layer_norm": (lambda x, y, w, b: F.layer_norm(x + y, w.shape, w, b), (_TOKENS, _TOKENS, (16,), (16,))),
    "mul+add": (lambda x, y, z: x * y + z, (_TOKENS, _TOKENS, (16,))),
    "mul+sigmoid": (lambda x: x * (1.702 * x).sigmoid(), (_TOKENS,)),
    "matmul+add": (lambda x, y, z: x @ y + z, (_TOKENS, (16, 24), (24,))),
    "matmul+softmax": (lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v, (_HEADS,) * 3),
    "softmax+log": (lambda x: x.softmax(-1).log(), (_TOKENS,)),
    "transpose+matmul": (lambda x, y: x.mT @ y, (_TOKENS, _TOKENS)),
    "transpose+softmax": (lambda x: x.transpose(1, 2).softmax(-1), (_IMAGE,)),
    "transpose+argmax": (lambda x: x.mT.neg().argmax(), ((9, 16),)),
    "transpose+sum": (lambda x: x.transpose(1, 3).sum(2), (_IMAGE,)),
    "mean+sqrt": (_spelled_out_norm, (_TOKENS,)),
    "mean+rsqrt": (lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt(), (_TOKENS,)),
}
FUSED = {f"fused.{name}": [Layer("the pair", function, shapes)] for name, (function, shapes) in _PAIRS.items()}
