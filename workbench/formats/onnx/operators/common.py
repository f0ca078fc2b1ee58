"""The operators of convolutional networks and transformers, from opset 13 on, in forms that export again."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from workbench.formats.arrays import to_tensor
from workbench.graph.ir import resolve_op

if TYPE_CHECKING:
    from onnx import AttributeProto, NodeProto

FIRST_OPSET = 13  # It brought scales by channel, and changed Softmax.
Ints = Sequence[int] | Tensor | None  # Later opsets moved many lists from attributes to inputs.
# By ONNX's number for each.
DTYPES = {
    1: torch.float32, 2: torch.uint8, 3: torch.int8, 5: torch.int16, 6: torch.int32, 7: torch.int64, 9: torch.bool,
    10: torch.float16, 11: torch.float64, 4: torch.uint16,
}  # fmt: skip


def ints(given: Ints) -> list[int]:
    if isinstance(given, Tensor):
        return given.flatten().tolist()
    return list(given or ())


def require(holds: object, what: str) -> None:
    if not holds:
        raise NotImplementedError(what)


def _on_grid(kind: str, x: Tensor, scale: Tensor, zero: Tensor, axis: int) -> Tensor:
    """The calls that convert_pt2e writes, so that the rest of the workbench knows them."""
    require(scale.dtype == torch.float32, "scales in half precision")
    require(zero.dtype in (torch.int8, torch.uint8, torch.int32), f"quantization to {zero.dtype}")
    limits = torch.iinfo(zero.dtype).min, torch.iinfo(zero.dtype).max, zero.dtype
    if scale.numel() == 1:
        return resolve_op(f"quantized_decomposed.{kind}_per_tensor.default")(x, scale.item(), int(zero), *limits)
    return resolve_op(f"quantized_decomposed.{kind}_per_channel.default")(x, scale, zero, axis % x.dim(), *limits)


def quantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, saturate: int = 1, block_size: int = 0
) -> Tensor:
    require(not block_size, "scales by block")
    return _on_grid("quantize", x, scale, torch.zeros(scale.shape, dtype=torch.uint8) if zero is None else zero, axis)


def dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0) -> Tensor:
    require(not block_size, "scales by block")
    return _on_grid("dequantize", x, scale, torch.zeros(scale.shape, dtype=x.dtype) if zero is None else zero, axis)


def even_padding(x: Tensor, pads: Ints, auto_pad: str) -> list[int]:
    sides, rank = ints(pads), x.dim() - 2
    require(auto_pad in ("NOTSET", "VALID") and sides[:rank] == sides[rank:], "uneven padding")
    return sides[:rank] or [0] * rank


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
    ones = [1] * (x.dim() - 2)
    call = getattr(functional, f"conv{x.dim() - 2}d")
    return call(x, weight, bias, strides or ones, even_padding(x, pads, auto_pad), dilations or ones, group)


def _pool(
    kind: str,
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> Tensor:
    require(set(ints(dilations)) <= {1}, "dilated pooling")
    options = {"count_include_pad": bool(count_include_pad)} if kind == "avg" else {}
    call = getattr(functional, f"{kind}_pool{x.dim() - 2}d")
    strides = strides or [1] * (x.dim() - 2)
    return call(x, kernel_shape, strides, even_padding(x, pads, auto_pad), ceil_mode=bool(ceil_mode), **options)


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require(alpha == beta == 1 and not transA, "a Gemm that scales, or transposes its first operand")
    return functional.linear(a, b if transB else b.t(), c)


def _reduce(how: str, x: Tensor, axes: Ints = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    dims = ints(axes) or list(range(x.dim()))
    return x if noop_with_empty_axes and not ints(axes) else getattr(x, how)(dims, bool(keepdims)).to(x.dtype)


def _layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return functional.layer_norm(x, x.shape[axis:], scale, bias, epsilon)


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    require(spatial and not training_mode, "a batch norm that trains")
    return functional.batch_norm(x, mean, var, scale, bias, eps=epsilon)


def _clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return x.clamp(-math.inf if low is None else low.item(), math.inf if high is None else high.item())


def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[dim] for dim, size in enumerate(ints(shape))])


def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    rank = x.dim() + len(ints(axes))
    return functools.reduce(torch.unsqueeze, sorted(axis % rank for axis in ints(axes)), x)


def _slice(x: Tensor, starts: Tensor, ends: Tensor, axes: Ints = None, steps: Ints = None) -> Tensor:
    require(all(step > 0 for step in ints(steps)), "a slice that runs backwards")
    count = len(ints(starts))
    for each in zip(ints(axes) or range(count), ints(starts), ints(ends), ints(steps) or [1] * count, strict=True):
        x = torch.ops.aten.slice.Tensor(x, *each)
    return x


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.dim()
    picked = x.index_select(axis, indices.flatten().long() % x.shape[axis])
    return picked.reshape([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    require(not batch_dims, "a GatherND by batch")
    return x[indices.unbind(-1)]


def _split(x: Tensor, split: Ints = None, *, axis: int = 0, num_outputs: int = 0) -> Sequence[Tensor]:
    require(ints(split) or num_outputs, "a split with no sizes")
    return x.split(ints(split) or math.ceil(x.shape[axis] / num_outputs), axis)


def _cast(x: Tensor, *, to: int, saturate: int = 1) -> Tensor:
    require(to in DTYPES, "a cast to an unusual type")
    return x.to(DTYPES[to])


OPERATORS: dict[str, Callable[..., object]] = {
    "QuantizeLinear": quantize,
    "DequantizeLinear": dequantize,
    "Conv": conv,
    "Gemm": gemm,
    "MatMul": torch.matmul,
    "MaxPool": functools.partial(_pool, "max"),
    "AveragePool": functools.partial(_pool, "avg"),
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.dim())), keepdim=True),
    "ReduceMean": functools.partial(_reduce, "mean"),
    "ReduceSum": functools.partial(_reduce, "sum"),
    "ReduceMax": functools.partial(_reduce, "amax"),
    "LayerNormalization": _layer_norm,
    "BatchNormalization": _batch_norm,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Pow": lambda a, b: torch.pow(a, b).to(a.dtype),
    "Sqrt": torch.sqrt,
    "Reciprocal": torch.reciprocal,
    "Neg": torch.neg,
    "Abs": torch.abs,
    "Max": lambda *xs: functools.reduce(torch.maximum, xs),
    "Min": lambda *xs: functools.reduce(torch.minimum, xs),
    "Exp": torch.exp,
    "Erf": torch.erf,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "Relu": torch.relu,
    "Clip": _clip,
    "LeakyRelu": lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1),
    "HardSwish": lambda x: functional.hardswish(x),
    "Gelu": lambda x, *, approximate="none": functional.gelu(x, approximate=approximate),
    "Equal": torch.eq,
    "Less": torch.lt,
    "Greater": torch.gt,
    "LessOrEqual": torch.le,
    "GreaterOrEqual": torch.ge,
    "And": torch.logical_and,
    "Not": torch.logical_not,
    "IsNaN": torch.isnan,
    "Where": torch.where,
    "Cast": _cast,
    "Identity": lambda x: x,
    "Reshape": _reshape,
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Transpose": lambda x, *, perm=None: x.permute(perm or list(reversed(range(x.dim())))),
    "Squeeze": lambda x, axes=None: x.squeeze(ints(axes)) if ints(axes) else x.squeeze(),
    "Unsqueeze": _unsqueeze,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, ints(shape))),
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "Slice": _slice,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "GatherElements": lambda x, indices, *, axis=0: x.gather(axis, indices.long() % x.shape[axis]),
    "Split": _split,
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Range": lambda start, limit, delta: torch.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype),
    "ConstantOfShape": lambda shape, *, value=None: (torch.zeros(1) if value is None else value)[0].expand(ints(shape)),
}


def run(*inputs: Tensor | None, op_type: str, attributes: dict[str, object]) -> object:
    try:
        return OPERATORS[op_type](*inputs, **attributes)
    except TypeError as error:  # It has an attribute that is not covered.
        raise NotImplementedError(f"{op_type} with {', '.join(attributes) or 'these inputs'}") from error


def run_node(
    op_type: str, inputs: Sequence[str], attributes: dict[str, object], values: Mapping[str, Tensor]
) -> tuple[object, ...]:
    """`inputs` are the node's, of which one that is left out has no name."""
    result = run(*(values.get(name) for name in inputs), op_type=op_type, attributes=attributes)
    return tuple(result) if isinstance(result, Sequence) else (result,)


def attributes_of(node: NodeProto) -> dict[str, object]:
    attributes = {each.name: _attribute(each) for each in node.attribute}
    if node.op_type == "Split":
        attributes.setdefault("num_outputs", len(node.output))
    return attributes


def _attribute(attribute: AttributeProto) -> object:
    from onnx import TensorProto, helper, numpy_helper

    value = helper.get_attribute_value(attribute)
    if isinstance(value, TensorProto):
        return to_tensor(numpy_helper.to_array(value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value
