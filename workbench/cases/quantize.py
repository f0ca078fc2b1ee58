"""torchao's 8da4w quantization of any case, and the one-layer case `linear-8da4w`."""

from __future__ import annotations

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.cases.case import Case, stages_of
from workbench.cases.inputs import read_samples
from workbench.cases.script import seeded
from workbench.numerics.formats import dtype_name
from workbench.readers.checks import first_line, float_dtype, one_of, require, whole
from workbench.results.errors import InputError


def quantize(
    case: Case, scheme: str = "8da4w", group_size: int = 32, scale_dtype: str | torch.dtype | None = None
) -> Case:
    """A copy of the case whose linear layers take 8-bit dynamic activations and hold 4-bit weights.

    Scales have the weights' dtype unless `scale_dtype` says otherwise. bfloat16 scales in a model of another dtype are
    rounded to bfloat16 and held as float32, which is the only form in which ExecuTorch lowers them.
    """
    one_of("quantize", scheme, ("8da4w",))
    group_size = whole("group_size", group_size)
    scales = None if scale_dtype is None else float_dtype("scale_dtype", scale_dtype)
    plain = _plain_layers(case.model)
    if not any(layer.in_features % group_size == 0 for layer in plain):
        widths = ", ".join(map(str, sorted({layer.in_features for layer in plain})))
        raise InputError(
            f"group_size={group_size} divides no linear layer's input width ({widths}). Choose one that does."
            if plain
            else "The model has no unquantized torch.nn.Linear layer. Leave out quantize."
        )

    ao = require("torchao.quantization", "8da4w quantization")
    int4 = torch.int4  # type: ignore[attr-defined]
    config = ao.Int8DynamicActivationIntxWeightConfig(
        weight_dtype=int4, weight_granularity=ao.PerGroup(group_size), weight_scale_dtype=scales
    )
    try:
        model = copy.deepcopy(dict(case.model) if isinstance(case.model, Mapping) else case.model)
    except Exception as error:
        raise InputError(f"Cannot copy the model to quantize it: {first_line(error)}. Quantize it yourself.") from error
    layers = [layer for layer in _plain_layers(model) if layer.in_features % group_size == 0]
    for layer in layers:
        ao.quantize_(layer, config)
        if scales == torch.bfloat16 != layer.weight.dtype:
            layer.weight.scale = layer.weight.scale.float()

    note = f"Quantized to 8da4w in groups of {group_size}: {len(layers)} of {len(plain)} linear layers"
    if scales is not None:
        held = layers[0].weight.scale.dtype
        note += f", with {dtype_name(scales)} scales" + (f" held as {dtype_name(held)}" if held != scales else "")
    return dataclasses.replace(case, model=model, unquantized=case.model, notes=(*case.notes, f"{note}."))


def linear_8da4w(
    paths: Sequence[Path],
    /,
    *,
    M: int = 256,
    K: int = 128,
    N: int = 128,
    group_size: int = 32,
    dtype: str = "float32",
    scale_dtype: str | None = None,
    bias: bool = False,
    seed: int = 0,
) -> Case:
    rows, outputs, kind = whole("M", M), whole("N", N), float_dtype("dtype", dtype)
    width = whole("K", K, multiple=whole("group_size", group_size))
    if max(rows * width, width * outputs, rows * outputs) > 2**31:
        raise InputError(f"M={M}, K={K} and N={N} give a tensor of over 2**31 elements. Use smaller sizes.")
    with seeded(whole("seed", seed, least=0)):
        # Named, since ExecuTorch's Vulkan passes fail on a parameter whose name starts with a digit.
        model = nn.Sequential(OrderedDict(linear=nn.Linear(width, outputs, bias=bias))).to(kind).eval()
        x = torch.randn(rows, width).to(kind)
    samples, notes = read_samples(paths, {"input": x}, exact=True) if paths else ([(x,)], [])
    case = Case(model, samples, notes=(f"The weights are random (seed {seed}).", *notes))
    return quantize(case, group_size=group_size, scale_dtype=scale_dtype)


def _plain_layers(model: nn.Module | Mapping[str, nn.Module]) -> list[Any]:
    # MultiheadAttention reads its output layer's weight directly, past the quantized kernel.
    direct = nn.modules.linear.NonDynamicallyQuantizableLinear
    return [
        module
        for module in nn.ModuleList(stages_of(model).values()).modules()
        if isinstance(module, nn.Linear) and not isinstance(module, direct) and type(module.weight) is nn.Parameter
    ]
