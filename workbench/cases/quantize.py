"""torchao's quantization of any case's linear layers, and the one-layer case `linear-8da4w`."""

from __future__ import annotations

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from workbench.cases.case import Case, Samples, stages_of
from workbench.cases.inputs import read_samples
from workbench.cases.script import seeded
from workbench.numerics.formats import dtype_name
from workbench.readers.checks import first_line, float_dtype, one_of, require, whole_number
from workbench.results.errors import InputError

SCHEMES = ("8da4w", "4w", "8w")


@dataclass(frozen=True)
class LinearQuantizer:
    """torchao's schemes for linear layers, which need no calibration. A group size of 0 gives each row one scale."""

    title: str
    dynamic: bool  # It also rounds each token's activations to 8 bits.
    weight_dtype: torch.dtype
    group_size: int
    scale_dtype: torch.dtype | None = None
    wider: Sequence[str] = ()

    widens_to: ClassVar = "float"

    def quantize(self, model: nn.Module, samples: Samples = ()) -> nn.Module:
        import torchao.quantization as ao

        options = {"weight_dtype": self.weight_dtype}
        granularity = ao.PerGroup(self.group_size) if self.group_size else ao.PerAxis(0)
        if self.dynamic:
            config = ao.Int8DynamicActivationIntxWeightConfig(
                **options, weight_granularity=granularity, weight_scale_dtype=self.scale_dtype
            )
        else:
            config = ao.IntxWeightOnlyConfig(**options, granularity=granularity, scale_dtype=self.scale_dtype)
        model = copy.deepcopy(model)
        for name, layer in model.named_modules():
            if is_plain_linear(layer) and layer.in_features % self._divisor == 0 and name not in self.wider:
                ao.quantize_(layer, config)
                if self._rounds_scales:
                    weight = layer.weight
                    weight.scale = weight.scale if weight.dtype == torch.bfloat16 else weight.scale.float()
        return model

    @property
    def _divisor(self) -> int:
        return self.group_size or 1

    @property
    def _rounds_scales(self) -> bool:
        return self.scale_dtype == torch.bfloat16


def linear_quantizer(scheme: str, group_size: int, scale_dtype: str | torch.dtype | None) -> LinearQuantizer:
    one_of("quantize", scheme, SCHEMES)
    group_size = 0 if scheme == "8w" else whole_number("group_size", group_size)
    return LinearQuantizer(
        f"{scheme} in groups of {group_size}" if group_size else scheme,
        dynamic=scheme == "8da4w",
        weight_dtype=torch.int8 if scheme == "8w" else torch.int4,  # type: ignore[attr-defined]
        group_size=group_size,
        scale_dtype=None if scale_dtype is None else float_dtype("scale_dtype", scale_dtype),
    )


def quantize(
    case: Case, scheme: str = "8da4w", group_size: int = 32, scale_dtype: str | torch.dtype | None = None
) -> Case:
    """A copy of the case whose linear layers hold 4-bit or 8-bit weights, and for 8da4w take 8-bit activations.

    Scales have the weights' dtype unless `scale_dtype` says otherwise. bfloat16 scales in a model of another dtype are
    rounded to bfloat16 and held as float32, which is the only form in which ExecuTorch lowers them.
    """
    quantizer = linear_quantizer(scheme, group_size, scale_dtype)
    stages = stages_of(case.model)
    together = nn.ModuleList(stages.values())  # Stages that share a layer go on sharing it.
    plain: list[Any] = list(filter(is_plain_linear, together.modules()))
    if not any(layer.in_features % (quantizer.group_size or 1) == 0 for layer in plain):
        widths = ", ".join(map(str, sorted({layer.in_features for layer in plain})))
        raise InputError(
            f"group_size={group_size} divides no linear layer's input width ({widths}). Choose one that does."
            if plain
            else "The model has no unquantized torch.nn.Linear layer. Leave out quantize."
        )

    require("torchao.quantization", f"{scheme} quantization")
    try:
        copies = quantizer.quantize(together)
    except Exception as error:
        raise InputError(f"Cannot quantize a copy of the model: {first_line(error)}. Quantize it yourself.") from error
    pairs = zip(together.modules(), copies.modules(), strict=True)
    layers: list[Any] = [new for old, new in pairs if is_plain_linear(old) and not is_plain_linear(new)]
    note = f"Quantized to {quantizer.title}: {len(layers)} of {len(plain)} linear layers"
    if (scales := quantizer.scale_dtype) is not None:
        held = layers[0].weight.scale.dtype
        note += f", with {dtype_name(scales)} scales" + (f" held as {dtype_name(held)}" if held != scales else "")
    named = {name: copies.get_submodule(str(index)) for index, name in enumerate(stages)}
    model = named if isinstance(case.model, Mapping) else named["model"]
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
    rows = whole_number("M", M)
    outputs = whole_number("N", N)
    kind = float_dtype("dtype", dtype)
    width = whole_number("K", K, multiple=whole_number("group_size", group_size))
    if max(rows * width, width * outputs, rows * outputs) > 2**31:
        raise InputError(f"M={M}, K={K} and N={N} give a tensor of over 2**31 elements. Use smaller sizes.")
    with seeded(whole_number("seed", seed, least=0)):
        # Named, since ExecuTorch's Vulkan passes fail on a parameter whose name starts with a digit.
        model = nn.Sequential(OrderedDict(linear=nn.Linear(width, outputs, bias=bias))).to(kind).eval()
        x = torch.randn(rows, width).to(kind)
    samples, notes = read_samples(paths, {"input": x}, exact=True) if paths else ([(x,)], [])
    case = Case(model, samples, notes=(f"The weights are random (seed {seed}).", *notes))
    return quantize(case, group_size=group_size, scale_dtype=scale_dtype)


def is_plain_linear(module: nn.Module) -> bool:
    # MultiheadAttention reads its output layer's weight directly, past the quantized kernel.
    direct = torch.nn.modules.linear.NonDynamicallyQuantizableLinear
    is_linear = isinstance(module, torch.nn.Linear) and not isinstance(module, direct)
    return is_linear and type(module.weight) is torch.nn.Parameter
