"""The common operators of an IR on torch's kernels in float64. They owe nothing to OpenVINO."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from workbench.formats.arrays import count_elements, to_array, to_tensor
from workbench.formats.graph import FileNode, NotComputable, Value
from workbench.formats.openvino.reading import IrModel, dtype_named, numbers, settings_of

Settings = Mapping[str, str]
ZERO_LEVEL = 1e-6  # of a FakeQuantize's range. Its rounded bounds leave the level that stands for 0 a little off.
_PRODUCTS_AN_ELEMENT = 100  # that take as long as NumPy does for one element


class IrEvaluator:
    title = "the same operator in torch"

    def __init__(self, model: IrModel) -> None:
        self._model = model

    def compute(self, node: FileNode, given: Mapping[str, Value], *, wide: bool = True) -> list[Value]:
        try:
            values = {name: self._operand(name, given[name]) for name in node.inputs}
            for each in node.parsed:
                settings = settings_of(each.parsed)
                if settings.get("auto_broadcast", "numpy") not in ("numpy", "none") or len(each.outputs) != 1:
                    raise NotImplementedError(each.op)
                values[each.outputs[0]] = _run(each.op, settings, [values[name] for name in each.inputs])
            result = values[node.outputs[0]]
            if not wide and result.is_floating_point():
                result = result.to(getattr(torch, dtype_named(self._model.ports[node.outputs[0]].attrib["precision"])))
        except Exception as error:  # Torch refuses a dtype or a form with errors of many classes.
            raise NotComputable(self.title, node, NotImplementedError(str(error))) from None
        return [to_array(result.contiguous())]

    def cost(self, node: FileNode, given: Mapping[str, Value]) -> float:
        if not all(each.op in _OF_FLOATS or each.op in _WITH_SETTINGS or each.op in _OF_ANY for each in node.parsed):
            return math.inf
        sizes = [count_elements(given[name]) for name in node.inputs]
        if not node.is_product or not all(sizes):
            return sum(sizes)
        first = given[node.inputs[0]]
        terms = first.shape[-1] if node.op == "MatMul" else first.shape[1]
        return sum(sizes) + sizes[0] // terms * max(sizes[1:], default=sizes[0]) / _PRODUCTS_AN_ELEMENT

    def script(self, nodes: Sequence[FileNode], given: Mapping[str, Value]) -> str:
        return ""

    def _operand(self, name: str, value: Value) -> Tensor:
        constant = self._model.constants.get(name)
        if constant is not None and value.dtype == "uint8" and settings_of(constant)["element_type"] != "u8":
            raise NotImplementedError("a packed weight")
        tensor = to_tensor(value)
        return tensor.double() if tensor.is_floating_point() else tensor


def _run(op: str, settings: Settings, inputs: list[Tensor]) -> Tensor:
    if op in _WITH_SETTINGS:
        return _WITH_SETTINGS[op](settings, *inputs)
    if op in _OF_FLOATS and inputs[0].is_floating_point():  # Integers have rules of their own for rounding.
        return _OF_FLOATS[op](*inputs)
    return _OF_ANY[op](*inputs)


def _is_on(settings: Settings, name: str) -> bool:
    return settings.get(name, "false").lower() in ("true", "1")


def _convert(settings: Settings, x: Tensor) -> Tensor:
    dtype = getattr(torch, dtype_named(settings["destination_type"]))
    is_a_weights_code = not x.is_floating_point() and x.itemsize == 1
    if dtype.is_floating_point and (dtype.itemsize >= 4 or is_a_weights_code):
        return x.double()
    if dtype.is_floating_point or (x.is_floating_point() and dtype != torch.bool):
        raise NotImplementedError("a cast that a plugin may round or saturate in its own way")
    return x.to(dtype)


def _padded(settings: Settings, x: Tensor, value: float = 0.0) -> Tensor:
    if settings.get("auto_pad", "explicit") != "explicit":
        raise NotImplementedError("auto_pad")
    sides = zip(numbers(settings["pads_begin"]), numbers(settings["pads_end"]), strict=True)
    return F.pad(x, [size for pair in reversed(list(sides)) for size in pair], value=value)


def _convolution(settings: Settings, x: Tensor, weight: Tensor) -> Tensor:
    groups = 1
    if weight.ndim > x.ndim:
        groups, weight = len(weight), weight.flatten(0, 1)
    convolve = (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3]
    return convolve(
        _padded(settings, x), weight, None, numbers(settings["strides"]), 0, numbers(settings["dilations"]), groups
    )


def _transposed_convolution(settings: Settings, x: Tensor, weight: Tensor) -> Tensor:
    groups = 1
    if weight.ndim > x.ndim:
        groups, weight = len(weight), weight.flatten(0, 1)
    pads = numbers(settings["pads_begin"])
    if settings.get("auto_pad", "explicit") != "explicit" or pads != numbers(settings["pads_end"]):
        raise NotImplementedError("uneven pads")
    convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[x.ndim - 3]
    extra = numbers(settings.get("output_padding", "")) or 0
    return convolve(x, weight, None, numbers(settings["strides"]), pads, extra, groups, numbers(settings["dilations"]))


def _average_pool(settings: Settings, x: Tensor) -> Tensor:
    rounding = settings.get("rounding_type", "floor").lower()
    if rounding not in ("floor", "ceil_torch") or set(numbers(settings.get("dilations", ""))) - {1}:
        raise NotImplementedError("a window that overhangs otherwise than torch's, or has gaps")
    pool = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[x.ndim - 3]
    window = numbers(settings["kernel"]), numbers(settings["strides"])
    if rounding == "ceil_torch":
        if settings.get("auto_pad", "explicit") != "explicit" or settings["pads_begin"] != settings["pads_end"]:
            raise NotImplementedError("uneven pads")
        return pool(x, *window, numbers(settings["pads_begin"]), True, not _is_on(settings, "exclude-pad"))
    means = pool(_padded(settings, x), *window)
    return means / pool(_padded(settings, torch.ones_like(x)), *window) if _is_on(settings, "exclude-pad") else means


def _max_pool(settings: Settings, x: Tensor) -> Tensor:
    if settings.get("rounding_type", "floor") != "floor":
        raise NotImplementedError("a window that may overhang")
    pool = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[x.ndim - 3]
    gaps = numbers(settings.get("dilations", "")) or 1
    return pool(_padded(settings, x, -math.inf), numbers(settings["kernel"]), numbers(settings["strides"]), 0, gaps)


def _fake_quantize(settings: Settings, x: Tensor, low: Tensor, high: Tensor, first: Tensor, last: Tensor) -> Tensor:
    steps = int(settings["levels"]) - 1
    inside = ((x - low) / (high - low) * steps).round() / steps
    share = torch.where(x <= low.minimum(high), 0.0, torch.where(x > low.maximum(high), 1.0, inside))
    y = first + share * (last - first)
    return y.masked_fill(y.abs() < ZERO_LEVEL * (last - first).abs(), 0.0)


def _gather(settings: Settings, x: Tensor, chosen: Tensor, axis: Tensor) -> Tensor:
    if int(settings.get("batch_dims", 0)):
        raise NotImplementedError("batch_dims")
    dim = int(axis.item()) % x.ndim
    picked = x.index_select(dim, torch.where(chosen < 0, chosen + x.shape[dim], chosen).long().flatten())
    return picked.reshape((*x.shape[:dim], *chosen.shape, *x.shape[dim + 1 :]))


def _matmul(settings: Settings, a: Tensor, b: Tensor) -> Tensor:
    if _is_on(settings, "transpose_a") and a.ndim > 1:
        a = a.mT
    if _is_on(settings, "transpose_b") and b.ndim > 1:
        b = b.mT
    return a @ b


def _reshape(settings: Settings, x: Tensor, shape: Tensor) -> Tensor:
    sizes = shape.reshape(-1).tolist()
    if _is_on(settings, "special_zero"):
        sizes = [size or x.shape[dim] for dim, size in enumerate(sizes)]
    return x.reshape(sizes)


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(settings: Settings, x: Tensor, axes: Tensor) -> Tensor:
        if not x.is_floating_point() or not x.numel() or not axes.numel():
            raise NotImplementedError("a reduction of integers or of nothing")
        return reduce(x, axes.reshape(-1).tolist(), keepdim=_is_on(settings, "keep_dims"))

    return run


def _normalized(settings: Settings, x: Tensor, axes: Tensor) -> Tensor:
    variance, mean = torch.var_mean(x, axes.reshape(-1).tolist(), correction=0, keepdim=True)
    if not _is_on(settings, "normalize_variance"):
        return x - mean
    eps = float(settings["eps"])
    is_inside = settings["eps_mode"].lower() == "inside_sqrt"
    return (x - mean) / ((variance + eps).sqrt() if is_inside else variance.sqrt() + eps)


def _attention(settings: Settings, query: Tensor, key: Tensor, value: Tensor, *more: Tensor) -> Tensor:
    is_causal = _is_on(settings, "causal")
    mask = more[0] if more and more[0].ndim and not is_causal else None
    if more[2:] or (
        mask is not None and not (mask.any(-1) if mask.dtype == torch.bool else mask.amax(-1) > -1e4).all()
    ):
        raise NotImplementedError("sinks, or a row that is masked whole")
    scale = more[1].item() if more[1:] else None
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale)


def _gelu(settings: Settings, x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh" if settings.get("approximation_mode", "").lower() == "tanh" else "none")


_OF_ANY: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "Subtract": torch.sub,
    "Multiply": torch.mul,
    "Select": torch.where,
    "Transpose": lambda x, order: x.permute(order.tolist()),
}
_OF_FLOATS: dict[str, Callable[..., Tensor]] = {
    "Divide": torch.div,
    "Power": torch.pow,
    "Maximum": torch.maximum,
    "Minimum": torch.minimum,
    "Abs": torch.abs,
    "Negative": torch.neg,
    "Sqrt": torch.sqrt,
    "Exp": torch.exp,
    "Log": torch.log,
    "Erf": torch.erf,
    "Sin": torch.sin,
    "Cos": torch.cos,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "ReLU": torch.relu,
    "Relu": torch.relu,
    "HSwish": F.hardswish,
    "HSigmoid": F.hardsigmoid,
    "Mish": F.mish,
    "SoftPlus": lambda x: torch.logaddexp(x, torch.zeros_like(x)),
    "Swish": lambda x, beta=1.0: x * torch.sigmoid(beta * x),
    "AdaptiveAvgPool": lambda x, sizes: getattr(F, f"adaptive_avg_pool{x.ndim - 2}d")(x, sizes.tolist()),
}
_WITH_SETTINGS: dict[str, Callable[..., Tensor]] = {
    "Convert": _convert,
    "Convolution": _convolution,
    "GroupConvolution": _convolution,
    "ConvolutionBackpropData": _transposed_convolution,
    "GroupConvolutionBackpropData": _transposed_convolution,
    "AvgPool": _average_pool,
    "MaxPool": _max_pool,
    "FakeQuantize": _fake_quantize,
    "Gather": _gather,
    "MatMul": _matmul,
    "Reshape": _reshape,
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "ReduceMax": _reduction(torch.amax),
    "MVN": _normalized,
    "ScaledDotProductAttention": _attention,
    "Gelu": _gelu,
    "Concat": lambda settings, *xs: torch.cat(xs, int(settings["axis"])),
    "SoftMax": lambda settings, x: x.softmax(int(settings["axis"])),
    "Softmax": lambda settings, x: x.softmax(int(settings["axis"])),
    "LogSoftmax": lambda settings, x: x.log_softmax(int(settings["axis"])),
    "Elu": lambda settings, x: F.elu(x, float(settings["alpha"])),
    "Einsum": lambda settings, *xs: torch.einsum(settings["equation"], *xs),
    "GroupNormalization": lambda settings, x, scale, bias: F.group_norm(
        x, int(settings["num_groups"]), scale, bias, float(settings["epsilon"])
    ),
}
