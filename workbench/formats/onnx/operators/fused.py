"""ONNX Runtime's own operators for parts of a transformer, which its optimizer and its model builder write."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from workbench.formats.onnx.operators import common, spatial
from workbench.formats.onnx.operators.common import require

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "": lambda x: x,
    "Relu": torch.relu,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "Clip": torch.clamp,
    "LeakyRelu": functional.leaky_relu,
    "HardSigmoid": lambda x, alpha, beta: (x * alpha + beta).clamp(0, 1),
}


def _plus(x: Tensor, *others: Tensor | None) -> Tensor:
    return sum((other for other in others if other is not None), x)


def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.gelu(_plus(x, bias))


def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.gelu(_plus(x, bias), approximate="tanh")


def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    require(not transBatchA and not transBatchB, "transposed batches")
    return (a.mT if transA else a) @ (b.mT if transB else b) * alpha


def fused_gemm(*operands: Tensor, activation: str = "", activation_alpha: float | None = None, **form: Any) -> Tensor:
    settings = [] if activation_alpha is None else [activation_alpha]
    return _ACTIVATIONS[activation](common.gemm(*operands, **form), *settings)


def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    added: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **form: Any,
) -> Tensor:
    return _ACTIVATIONS[activation](_plus(spatial.conv(x, weight, bias, **form), added), *activation_params)


def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return functional.rms_norm(x, x.shape[axis:], eps=epsilon) * scale


def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor | None, ...]:
    total = _plus(x, skip, bias)
    return functional.layer_norm(total, total.shape[-1:], scale, shift, epsilon), None, None, total


def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor | None, ...]:
    total = _plus(x, skip, bias)
    return rms_norm(total, scale, epsilon=epsilon), None, None, total


def embed_layer_norm(
    ids: Tensor,
    segments: Tensor | None,
    words: Tensor,
    positions: Tensor,
    of_segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    places: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    total = words[ids].double() + positions[torch.arange(ids.shape[1]) if places is None else places]
    if segments is not None and of_segments is not None:
        total = total + of_segments[segments]
    lengths = torch.zeros(len(ids)) if mask is None else (mask == 1).sum(1)
    return functional.layer_norm(total, total.shape[-1:], scale, shift, epsilon), lengths.int(), total


def _heads(x: Tensor, count: int) -> Tensor:
    """From (batch, length, hidden) to (batch, heads, length, size)."""
    return x if x.dim() == 4 else x.unflatten(-1, (count, -1)).transpose(1, 2)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, added: Tensor, scale: float) -> Tensor:
    repeats = queries.shape[1] // keys.shape[1]
    keys, values = (each.repeat_interleave(repeats, 1) for each in (keys, values))
    scores = queries @ keys.mT * (scale or queries.shape[-1] ** -0.5) + added
    return (scores.softmax(-1) @ values).transpose(1, 2).flatten(2)


def _future(new: int, total: int) -> Tensor:
    return torch.arange(total) > torch.arange(total - new, total)[:, None]


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    added: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    *,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
) -> tuple[Tensor, ...]:
    require(query.dim() == 3 and key.dim() == value.dim() and (bias is None or key.dim() == 3), "packed operands")
    parts = [query, key, value]
    if bias is not None:
        parts = list(map(torch.add, parts, bias.split([part.shape[-1] for part in parts])))
    queries, keys, values = (_heads(part, num_heads) for part in parts)
    if past_keys is not None and past_values is not None:
        keys, values = torch.cat([past_keys, keys], 2), torch.cat([past_values, values], 2)
    new, total = queries.shape[2], keys.shape[2]
    hidden = queries.new_zeros(len(query), 1, new, total)
    if mask is not None:
        require(mask.dim() > 1 or len(mask) == len(query), "a mask of starts and ends")
        is_seen = torch.arange(total) < mask[:, None] if mask.dim() == 1 else mask > 0
        hidden = hidden + ~is_seen.view(len(query), 1, -1, total) * mask_filter_value
    if unidirectional:
        require(key.dim() == 3 and key.shape[1] == new, "a causal mask over other keys")
        hidden = hidden.masked_fill(_future(new, total), -math.inf)
    return _attend(queries, keys, values, _plus(hidden, added), scale), keys, values


def attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    added: Tensor | None = None,
    *,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    **form: Any,
) -> tuple[Tensor, ...]:
    require(not do_rotary, "rotary positions")
    parts = _plus(x @ weight, bias).split(list(qkv_hidden_sizes) or weight.shape[1] // 3, -1)
    caches = (None, None) if past is None else (past[0], past[1])
    result, keys, values = multi_head_attention(parts[0], parts[1], parts[2], None, mask, added, *caches, **form)
    return (result, torch.stack([keys, values])) if keys.shape == values.shape else (result,)


def _rotated(x: Tensor, places: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`x` is (batch, heads, length, size), and `places` (batch, length)."""
    cos, sin = cos[places][:, None], sin[places][:, None]
    turned, rest = x[..., : 2 * cos.shape[-1]], x[..., 2 * cos.shape[-1] :]
    first, second = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    pair = torch.stack([first * cos - second * sin, first * sin + second * cos], -1 if interleaved else -2)
    return torch.cat([pair.flatten(-2), rest], -1)


def rotary_embedding(
    x: Tensor,
    places: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    require(rotary_embedding_dim in (0, 2 * cos.shape[-1]), "a table that is wider than the rotation")
    heads = _heads(x, num_heads or x.shape[-1] // (2 * cos.shape[-1]))
    require(rotary_embedding_dim or heads.shape[-1] == 2 * cos.shape[-1], "a table that is narrower than a head")
    if places.numel() == 1:  # It is that of the first token.
        places = places.view(1, 1) + torch.arange(heads.shape[2])
    result = _rotated(heads, places, cos, sin, interleaved)
    return result if x.dim() == 4 else result.transpose(1, 2).flatten(2)


def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_keys: Tensor | None,
    past_values: Tensor | None,
    last_places: Tensor,
    total: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *further: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    softcap: float = 0,
) -> tuple[Tensor, ...]:
    require(all(each is None for each in further) and local_window_size < 0 and not softcap, "this form of attention")
    if key is None or value is None:
        size = query.shape[-1] // (num_heads + 2 * kv_num_heads)
        query, key, value = query.split([size * num_heads, size * kv_num_heads, size * kv_num_heads], -1)
    queries, keys, values = _heads(query, num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    new, length = queries.shape[2], int(total)
    past = 0 if past_keys is None else past_keys.shape[2]
    require(past + new == length and (last_places == length - 1).all(), "padding, or a cache of a fixed size")
    if do_rotary:
        assert cos is not None and sin is not None
        places = torch.arange(past, length)[None]
        queries, keys = (_rotated(each, places, cos, sin, rotary_interleaved) for each in (queries, keys))
    if past_keys is not None and past_values is not None:
        keys, values = torch.cat([past_keys, keys], 2), torch.cat([past_values, values], 2)
    hidden = queries.new_zeros(new, length).masked_fill(_future(new, length), -math.inf)
    return _attend(queries, keys, values, hidden, scale), keys, values
