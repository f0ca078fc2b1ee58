"""What ncnn's layers read from the .bin, and which inputs they take. The files say neither.

A layer's settings go by number, and the numbers here are those of `load_param` in its source.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

Shape = tuple[int, ...]  # without the batch

KNOWN = frozenset(
    """AbsVal ArgMax BatchNorm Bias BinaryOp BNLL Cast CELU Clip Concat Convolution Convolution1D Convolution3D
    ConvolutionDepthWise ConvolutionDepthWise1D ConvolutionDepthWise3D CopyTo Crop CumulativeSum Deconvolution
    Deconvolution1D Deconvolution3D DeconvolutionDepthWise DeconvolutionDepthWise1D DeconvolutionDepthWise3D DeepCopy
    DeformableConv2D Dequantize DetectionOutput Diag Dropout Einsum Eltwise ELU Embed Erf Exp ExpandDims Flatten Flip
    Fold GELU Gemm GLU GridSample GroupNorm GRU HardSigmoid HardSwish InnerProduct Input InstanceNorm Interp
    InverseSpectrogram LayerNorm Log LRN LSTM MatMul MemoryData Mish MultiHeadAttention MVN Noop Normalize Packing
    Padding Permute PixelShuffle Pooling Pooling1D Pooling3D Power PReLU PriorBox Proposal PSROIPooling Quantize
    Reduction ReLU Reorg Requantize Reshape RMSNorm RNN ROIAlign ROIPooling RotaryEmbed Scale SDPA SELU Shrink
    ShuffleChannel Sigmoid Slice Softmax Softplus Spectrogram Split SPP Squeeze StatisticsPooling Swish TanH Threshold
    Tile UnaryOp Unfold YoloDetectionOutput Yolov3DetectionOutput""".split()  # noqa: SIM905
)
_RECURRENT = {"RNN": (1, 1), "GRU": (3, 4), "LSTM": (4, 4)}  # how many gates it has, and how many biases
_FROM_AN_INPUT = -233  # as the size of Scale's weights
_FIRST_BLOCK_FORMAT = 400  # From here on, a quantization term says the bits, the format and the block's size.


@dataclass(frozen=True)
class Layer:
    kind: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    settings: Mapping[int, str] = field(default_factory=dict)  # as they are written

    def get(self, number: int, default: int = 0) -> int:
        """Raises ValueError unless it is an integer."""
        return int(self.settings.get(number, default))

    @property
    def is_convolution(self) -> bool:
        return self.kind.startswith(("Convolution", "Deconvolution"))

    @property
    def is_quantized(self) -> bool:
        if self.kind in ("Embed", "Gemm", "MultiHeadAttention", "SDPA"):
            return bool(self.get(18))
        if self.kind in ("Convolution", "ConvolutionDepthWise", "InnerProduct", *_RECURRENT):
            return bool(self.get(8))
        return self.kind in ("Quantize", "Requantize", "Dequantize")

    @property
    def gives_int8(self) -> bool:
        is_requantized = self.is_convolution and self.is_quantized and self.get(8) > 100
        return is_requantized or self.kind in ("Quantize", "Requantize")


class Stored(NamedTuple):
    """One array in the .bin."""

    length: int
    is_tagged: bool = False  # It begins with a word that tells its type. If not, it is fp32.


def stored_by(layer: Layer) -> list[Stored]:
    """In their order. Raises NotImplementedError for a form that is not known, and ValueError for bad settings."""
    if layer.is_convolution or layer.kind == "DeformableConv2D":
        return list(_of_a_convolution(layer))
    if layer.kind in _RECURRENT:
        return list(_of_a_recurrence(layer))
    if layer.kind in ("Gemm", "MultiHeadAttention") and layer.get(18) >= _FIRST_BLOCK_FORMAT:
        raise NotImplementedError("weights that are quantized in blocks")
    with_tags = {"InnerProduct": _of_an_inner_product, "Embed": _of_a_table, "Gemm": _of_gemm}
    with_tags |= {"MultiHeadAttention": _of_attention, "MemoryData": _of_data}
    if layer.kind in with_tags:
        return list(with_tags[layer.kind](layer))
    return [Stored(count) for count in _floats_of(layer) if count]


def _floats_of(layer: Layer) -> list[int]:
    get = layer.get
    match layer.kind:
        case "BatchNorm":
            return [get(0)] * 4
        case "Bias" | "PReLU":
            return [get(0)]
        case "Scale" if get(0) != _FROM_AN_INPUT:
            return [get(0)] * (2 if get(1) else 1)
        case "InstanceNorm" | "LayerNorm" if get(2, 1):
            return [get(0)] * 2
        case "RMSNorm" if get(2, 1):
            return [get(0)]
        case "GroupNorm" if get(3, 1):
            return [get(1)] * 2
        case "Normalize":
            return [get(3)]
        case "Padding":
            return [get(6)]
        case "Quantize":
            return [get(0, 1)]
        case "Dequantize":
            return [get(0, 1), get(1)]
        case "Requantize":
            return [get(0, 1), get(1, 1), get(2)]
    return []


def _of_a_convolution(layer: Layer) -> Iterator[Stored]:
    if layer.inputs[1:] and layer.kind != "DeformableConv2D":  # Its weights are inputs.
        return
    yield Stored(layer.get(6), is_tagged=True)
    if layer.get(5):
        yield Stored(layer.get(0))
    if layer.is_quantized:
        term, scales = layer.get(8), layer.get(0)
        if layer.kind == "ConvolutionDepthWise":
            scales = layer.get(7, 1) if term % 100 == 1 else 1
        yield from (Stored(scales), Stored(1))
        if layer.gives_int8:
            yield Stored(1)


def _of_an_inner_product(layer: Layer) -> Iterator[Stored]:
    yield Stored(layer.get(2), is_tagged=True)
    if layer.get(1):
        yield Stored(layer.get(0))
    if layer.is_quantized:
        yield from (Stored(layer.get(0)), Stored(1))


def _of_a_table(layer: Layer) -> Iterator[Stored]:
    yield Stored(layer.get(3), is_tagged=True)
    if layer.get(2):
        yield Stored(layer.get(0))
    if layer.is_quantized:
        yield Stored(1)


def _of_gemm(layer: Layer) -> Iterator[Stored]:
    has_a, has_b, has_c, m, n, k, broadcast = map(layer.get, range(4, 11))
    if has_a:
        yield Stored(m * k, is_tagged=True)
    if has_b:
        yield Stored(n * k, is_tagged=True)
    if has_c and 0 <= broadcast <= 4:
        yield Stored((1, m, m, m * n, n)[broadcast], is_tagged=True)
    if layer.is_quantized and has_a:
        yield Stored(m)
    if layer.is_quantized and has_b:
        yield Stored(1)


def _of_attention(layer: Layer) -> Iterator[Stored]:
    width = layer.get(0)
    query = layer.get(2) // max(1, width)
    for size in (query, layer.get(3, width), layer.get(4, width)):
        yield from (Stored(width * size, is_tagged=True), Stored(width))
    yield from (Stored(width * query, is_tagged=True), Stored(query))
    if layer.is_quantized:
        yield from map(Stored, (width, width, width, 1))


def _of_data(layer: Layer) -> Iterator[Stored]:
    if shape := declared_shape(layer):
        yield Stored(math.prod(shape), is_tagged=layer.get(21, 1) == 0)


def _of_a_recurrence(layer: Layer) -> Iterator[Stored]:
    gates, biases = _RECURRENT[layer.kind]
    outputs = layer.get(0)
    hidden = layer.get(3, outputs) if layer.kind == "LSTM" else outputs
    directions = 2 if layer.get(2) == 2 else 1
    rows = hidden * gates * directions
    for count in (layer.get(1), hidden * biases * directions, outputs * rows):
        yield Stored(count, is_tagged=True)
    if hidden != outputs:
        yield Stored(hidden * outputs * directions, is_tagged=True)
    if layer.is_quantized:
        yield from (Stored(rows), Stored(rows))


def declared_shape(layer: Layer) -> Shape:
    """Of an Input or a MemoryData. It is empty if the layer declares none."""
    return tuple(size for size in map(layer.get, (2, 11, 1, 0)) if size > 0)


def shape_wanted(layer: Layer) -> tuple[int | None, ...] | None:
    """Of its first input, where its weights tell the rank and a size. None stands for any size."""
    if layer.is_convolution and not layer.inputs[1:]:
        width = layer.get(1)
        kernel = [width, layer.get(11, width), layer.get(21, width)][: {"1D": 1, "3D": 3}.get(layer.kind[-2:], 2)]
        groups = layer.get(7, 1) if "DepthWise" in layer.kind else 1
        return layer.get(6) * groups // max(1, layer.get(0) * math.prod(kernel)), *[None] * len(kernel)
    if layer.kind == "InnerProduct":
        return (layer.get(2) // max(1, layer.get(0)),)
    if layer.kind == "Gemm" and layer.get(5) and not layer.get(4):
        return (layer.get(9), None) if layer.get(2) else (None, layer.get(9))
    if layer.kind == "MultiHeadAttention":
        return None, layer.get(2) // max(1, layer.get(0))
    if layer.kind in _RECURRENT:
        return None, layer.get(1) // max(1, stored_by(layer)[2].length // max(1, layer.get(0)))
    return None


def takes(layer: Layer, shapes: Sequence[Shape]) -> bool:
    """Whether inputs of these shapes fit it. ncnn does not check that, and reads beyond its memory."""
    if not shapes:
        return True
    first, kind = shapes[0], layer.kind
    if wanted := shape_wanted(layer):
        if kind == "InnerProduct":  # It flattens its input, unless that is a matrix of whole rows.
            return wanted[0] == math.prod(first) or (len(first) == 2 and wanted[0] == first[1])
        if kind == "Gemm" and len(first) == 3:
            first = first[0], first[2]
        if kind == "Convolution" and len(first) == 1:
            first = *first, 1, 1
        return len(first) == len(wanted) and all(size in (None, own) for size, own in zip(wanted, first, strict=True))
    if kind in ("BatchNorm", "Bias", "InstanceNorm", "GroupNorm", "PReLU", "Scale") and (stored := stored_by(layer)):
        return stored[0].length == first[0] or (kind == "PReLU" and stored[0].length == 1)
    if kind in ("LayerNorm", "RMSNorm") and stored_by(layer):
        return any(layer.get(0) == math.prod(first[start:]) for start in range(len(first)))
    if kind == "Eltwise":
        return len(set(shapes)) == 1
    if kind == "Concat":
        axis = layer.get(0) % len(first)
        return len({(*shape[:axis], *shape[axis + 1 :]) for shape in shapes}) == 1
    if kind == "BinaryOp" and len(shapes) == 2:
        return _broadcast(*sorted(shapes, key=len))
    if kind == "MatMul" and len(shapes) == 2 and len(shapes[1]) > 1:
        return first[-1] == shapes[1][-1 if layer.get(0) else -2]
    return True


def _broadcast(short: Shape, long: Shape) -> bool:
    """ncnn lines up the outermost dimensions, and a vector with the innermost if that does not fit."""
    fits = all(1 in pair or pair[0] == pair[1] for pair in zip(short, long, strict=False))
    return fits or short == long[-1:]
