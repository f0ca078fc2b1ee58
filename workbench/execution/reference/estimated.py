"""A noise floor for a reference that can only be called, and not looked into."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator

import torch

from workbench.graph.ir import Tensors
from workbench.numerics import gpu
from workbench.numerics.floor import Floor
from workbench.numerics.formats import is_inexact, is_narrow, roundoff
from workbench.numerics.layout import as_real, restride

# The RMS error of whole models on sound engines, in roundings. It is an estimate: on an H100, a VAE decoder and a
# vision tower were off by 3 to 6 roundings in fp16 and bf16, and by 23 to 96 in fp32.
_USUAL_ROUNDINGS_NARROW, _USUAL_ROUNDINGS_WIDE = 4.0, 40.0
_WORST_OVER_USUAL = 3  # a normal error stays within three standard deviations nearly always
_TRIALS = 3  # each costs a run on the reference backend
_BLOCK = 128  # activations that share a scale. Kernels take from 32 to this many.
_SEED = 0x5EED_0000  # far from the seeds that people use, so that the noise does not follow their inputs


def floors_of_function(
    run: Callable[[Tensors], Tensors], inputs: Tensors, least_precise: torch.dtype | None, *, are_taps: bool = False
) -> tuple[tuple[Floor, ...], Tensors]:
    """The usual error of the dtype, or what moving the inputs by an ulp does to the output, whichever is more.

    Args:
        are_taps: An engine may have had more bits of them, so a whole number in half precision is moved too.
    """
    outputs = run(inputs)
    shaken = (tuple(_shaken(inputs, least_precise, seed, are_taps)) for seed in range(_TRIALS))
    # Token ids cannot be moved, and one more run shows how much the reference varies by itself.
    trials = [run(each) for n, each in enumerate(shaken) if not n or any(map(operator.is_not, each, inputs))]
    floors = []
    for index, output in enumerate(outputs):
        if not is_inexact(output.dtype):
            floors.append(Floor.from_trials(output, (trial[index] for trial in trials), output.dtype))
            continue
        dtype = max(output.dtype, least_precise or output.dtype, key=roundoff)
        device = gpu.device_for(output.numel()) or output.device
        floor = Floor.from_trials(as_real(output).to(device).double(), (trial[index] for trial in trials), dtype)
        size = floor.expected.abs().nan_to_num(0.0, 0.0, 0.0)
        roundings = _USUAL_ROUNDINGS_NARROW if is_narrow(dtype) else _USUAL_ROUNDINGS_WIDE
        signal = torch.zeros_like(size)
        for scale in floor.scales:
            signal.masked_fill_(size < scale.below, scale.signal)
        usual = signal.add_(size).mul_(roundings * roundoff(dtype) / 2)
        worst = max(floor.worst, _WORST_OVER_USUAL * usual.max().item()) if usual.numel() else 0.0
        floors.append(Floor(floor.expected, torch.maximum(floor.spread, usual), worst, dtype).compact().to("cpu"))
    return tuple(floors), outputs


def with_ten_bits(floor: Floor) -> Floor:
    """An estimated floor in fp32, as it would be with TF32's mantissa."""
    if floor.dtype != torch.float32:
        return floor
    factor = _USUAL_ROUNDINGS_NARROW * roundoff(torch.float16) / (_USUAL_ROUNDINGS_WIDE * roundoff(torch.float32))
    return Floor(floor.expected, floor.spread * factor, floor.worst * factor, floor.dtype)


def as_if_in_8_bits(tensor: torch.Tensor, random: torch.Generator) -> torch.Tensor:
    """With as much noise as rounding it to 8 bits gives, where each stretch of a row has a scale of its own."""
    blocks = []
    for block in tensor.double().split(_BLOCK, -1):
        level = block.abs().amax(-1, keepdim=True) / 127
        blocks.append(block + level * (torch.rand(block.shape, generator=random) - 0.5))
    return torch.cat(blocks, -1).to(tensor.dtype)


def _shaken(inputs: Tensors, dtype: torch.dtype | None, seed: int, are_taps: bool) -> Iterator[torch.Tensor]:
    """The inputs, each moved at random by up to an ulp. Whole numbers are counts or masks, and stay."""
    random = torch.Generator().manual_seed(_SEED + seed)
    for tensor in inputs:
        may_be_rounded = are_taps and is_narrow(tensor.dtype)
        if not tensor.is_floating_point() or (not may_be_rounded and (tensor == tensor.round()).all()):
            yield tensor
            continue
        ulp = 2 * max(roundoff(tensor.dtype), roundoff(dtype or tensor.dtype))
        noise = torch.rand(tensor.shape, generator=random, dtype=torch.float64) * 2 - 1
        moved = tensor.double() * (1 + ulp * noise)
        if tensor.dtype == torch.float16:  # Below its normal range, an ulp is a larger share of a value.
            least = torch.finfo(torch.float16).tiny
            moved += (tensor.abs() < least) * tensor.sign().double() * least * ulp * noise.abs()
        yield restride(moved.to(tensor.dtype), tensor.stride())
