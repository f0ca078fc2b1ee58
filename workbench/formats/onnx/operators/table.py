"""Which function computes a node, by its domain and the file's opset."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from workbench.formats.onnx.operators import common, fused, quantized, recurrent, spatial

Operator = Callable[..., object]


def _hardmax(x: Tensor, axis: int = -1) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1)


def _flattened(operator: Callable[[Tensor, int], Tensor]) -> Operator:
    """Before opset 13, these worked on all the dimensions from `axis` on together."""
    return lambda x, *, axis=1: operator(x.flatten(axis), -1).reshape(x.shape)


def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """Opset 18 had a scale for each group, and 21 has one for each channel."""
    scale, bias = (each.repeat_interleave(x.shape[1] // len(each)) for each in (scale, bias))
    return functional.group_norm(x, num_groups, scale, bias, epsilon)


_STANDARD: dict[str, Operator] = {
    **common.OPERATORS,
    "Conv": spatial.conv,
    "ConvTranspose": spatial.conv_transpose,
    "MaxPool": spatial.max_pool,
    "Resize": spatial.resize,
    "Upsample": spatial.upsample,
    "LSTM": recurrent.lstm,
    "GRU": recurrent.gru,
    "QuantizeLinear": quantized.quantize,
    "DequantizeLinear": quantized.dequantize,
    "DynamicQuantizeLinear": quantized.dynamic_quantize,
    "MatMulInteger": quantized.matmul_integer,
    "ConvInteger": quantized.conv_integer,
    "QLinearConv": quantized.qlinear_conv,
    "QLinearMatMul": quantized.qlinear(torch.matmul),
    "LogSoftmax": lambda x, *, axis=-1: x.log_softmax(axis),
    "Hardmax": _hardmax,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": lambda x, w, b, *, epsilon=1e-5: functional.group_norm(x, x.shape[1], w, b, epsilon),
    "RMSNormalization": fused.rms_norm,
    "SimplifiedLayerNormalization": fused.rms_norm,  # ONNX Runtime's, though it has no domain
    "Softplus": lambda x: torch.logaddexp(x, torch.zeros(())),
    "Log": torch.log,
    "Sin": torch.sin,
    "Cos": torch.cos,
    "Atan": torch.atan,
    "Floor": torch.floor,
    "Ceil": torch.ceil,
    "Round": torch.round,
    "NonZero": lambda x: x.nonzero().T,
}
# The opset in which each got today's meaning, and its earlier one.
_EARLIER: dict[str, tuple[int, Operator]] = {
    "Softmax": (13, _flattened(torch.softmax)),
    "LogSoftmax": (13, _flattened(torch.log_softmax)),
    "Hardmax": (13, _flattened(_hardmax)),
    "Resize": (11, spatial.upsample),
}
_MICROSOFT: dict[str, Operator] = {
    "Gelu": fused.bias_gelu,
    "BiasGelu": fused.bias_gelu,
    "FastGelu": fused.fast_gelu,
    "QuickGelu": lambda x, *, alpha=1.702: x * (alpha * x).sigmoid(),
    "FusedMatMul": fused.fused_matmul,
    "FusedGemm": fused.fused_gemm,
    "FusedConv": fused.fused_conv,
    "SkipLayerNormalization": fused.skip_layer_norm,
    "SkipSimplifiedLayerNormalization": fused.skip_rms_norm,
    "EmbedLayerNormalization": fused.embed_layer_norm,
    "Attention": fused.attention,
    "MultiHeadAttention": fused.multi_head_attention,
    "GroupQueryAttention": fused.group_query_attention,
    "RotaryEmbedding": fused.rotary_embedding,
    "QuantizeLinear": quantized.quantize,
    "DequantizeLinear": quantized.dequantize,
    "MatMulNBits": quantized.matmul_nbits,
    "GatherBlockQuantized": quantized.gather_block_quantized,
    "MatMulIntegerToFloat": quantized.matmul_integer_to_float,
    "DynamicQuantizeMatMul": quantized.dynamic_quantize_matmul,
    "QLinearAdd": quantized.qlinear(torch.add),
    "QLinearMul": quantized.qlinear(torch.mul),
    "QGemm": quantized.qgemm,
}


@functools.cache
def operator_for(domain: str, op: str, opset: int) -> Operator | None:
    """It returns a tensor, or a sequence with an item for each output that the operator can have."""
    if domain == "com.microsoft":
        return _MICROSOFT.get(op)
    if domain not in ("", "ai.onnx"):
        return None
    if op in _EARLIER and opset < _EARLIER[op][0]:
        return _EARLIER[op][1]
    return _STANDARD.get(op)
