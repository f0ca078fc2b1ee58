"""Linear layers and convolutions, which are nearly all of a model's arithmetic."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence

import torch
from torch.nn import functional

from workbench.graph.ir import Node, Ref, named_arguments, replace
from workbench.numerics import gpu
from workbench.numerics.metrics import rms

LINEAR = "aten.linear.default"
CONV2D = "aten.conv2d.default"
GROUPED_MM = "aten._grouped_mm.default"
# The C library reuses a block of up to 32 MiB, and gets a larger one from the system each time, which is slow.
_UNFOLDED_BYTES = 24 << 20
_SEED = 0x5EED_F2E1
# The worst of many sums that round at random is under this multiple of their RMS error.
_WORST_OVER_RMS = 16
# Two sound float64 results differ by far less than this share, and an fp32 one by far more.
SAME_IN_FLOAT64 = 1e-10
# With fewer multiplications, the CPU is done with a layer before its operands have been copied.
_WORTH_A_GPU = 2e9


def conv2d_in_bands(
    image: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
) -> torch.Tensor:
    """In float64, torch unfolds the whole image first, which takes 5 GB in a VAE at 512 px. This does a few rows."""
    step = stride[0]
    reach = dilation[0] * (weight.shape[2] - 1) + 1
    unfolded_row = image.nbytes // max(1, image.shape[-2]) * math.prod(weight.shape[2:]) // stride[-1]
    rows = max(1, _UNFOLDED_BYTES // max(1, unfolded_row))
    height = (image.shape[-2] + 2 * padding[0] - reach) // step + 1
    if rows >= height:
        return functional.conv2d(image, weight, bias, stride, padding, dilation, groups)
    padded = functional.pad(image, (0, 0, padding[0], padding[0]))
    bands = (padded[..., top * step : (top + rows - 1) * step + reach, :] for top in range(0, height, rows))
    return torch.cat(
        [functional.conv2d(x, weight, bias, stride, (0, padding[-1]), dilation, groups) for x in bands], -2
    )


def grouped_mm(
    left: torch.Tensor,
    right: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    undefined: float = 0.0,
) -> torch.Tensor:
    """The product of a mixture of experts, in any dtype. The groups end at `offs`, in each operand that is a matrix.

    Torch leaves what lies past the last group unwritten. Here that is `undefined`.
    """
    ends = [] if offs is None else offs.tolist()
    groups = list(map(slice, [0, *ends], ends))
    if offs is None:
        result = left @ right
    elif left.dim() == right.dim():
        result = torch.stack([left[:, group] @ right[group] for group in groups])
    else:
        result = left.new_full((left.shape[-2], right.shape[-1]), undefined)
        for index, group in enumerate(groups):
            if left.dim() == 2:
                result[group] = left[group] @ right[index]
            else:
                result[:, group] = left[index] @ right[:, group]
    return result if bias is None else result + bias


def large_linear_on_gpu(node: Node, arguments: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
    """What a linear layer gives on the CPU, to within rounding. None unless it is large, and a GPU gets it right.

    The GPU is the suspect, so the first layer of each shape is checked.
    """
    helper = gpu.current()
    is_plain = all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in arguments.values())
    dtypes = {tensor.dtype for tensor in arguments.values()}
    if helper is None or not is_plain or len(dtypes) != 1 or not can_be_checked(node, arguments):
        return None
    x, weight = (arguments[ref.name] for ref in node.args[:2] if isinstance(ref, Ref))
    kind = LINEAR, x.shape, weight.shape
    if x.numel() * len(weight) < _WORTH_A_GPU or not helper.agrees.get(kind, True):
        return None
    with contextlib.suppress(RuntimeError, AssertionError):  # It has no memory, or this torch cannot reach it.
        args, kwargs = node.bind(lambda name: arguments[name].to(helper.device).double())
        result = torch.ops.aten.linear.default(*args, **kwargs)
        if kind not in helper.agrees:
            helper.agrees[kind] = is_right(node, arguments, result, SAME_IN_FLOAT64)
        if helper.agrees[kind]:
            return result.to(x.dtype).cpu()
    return None


def can_be_checked(node: Node, arguments: Mapping[str, torch.Tensor]) -> bool:
    if node.site.op not in (LINEAR, CONV2D) or not all(tensor.is_floating_point() for tensor in arguments.values()):
        return False
    given = replace(named_arguments(node), Ref, lambda ref: arguments[ref.name])
    has_plain_bias = given.get("bias") is None or given["bias"].shape == given["weight"].shape[:1]
    return given.get("groups", 1) == 1 and given["weight"].dim() > 1 and has_plain_bias


def is_right(node: Node, arguments: Mapping[str, torch.Tensor], result: torch.Tensor, error: float) -> bool:
    """Whether a float64 `result` is within this share of its RMS of the exact one, for the cost of one output channel.

    This is Freivalds' check. The output's channels, added up with random signs, must equal the product with the
    weights added up in the same way. Every element counts, and the CPU computes that product in float64.
    """
    given = replace(named_arguments(node), Ref, lambda ref: arguments[ref.name])
    x = given["input"].cpu().double()
    weight = given["weight"]
    signs = torch.randint(2, weight.shape[:1], generator=torch.Generator().manual_seed(_SEED)).double() * 2 - 1
    merged = (signs.to(result.device) @ weight.to(result.device).double().flatten(1)).cpu()
    if node.site.op == LINEAR:
        got = result @ signs.to(result.device)
        want = x @ merged
    else:
        # Each place in the kernel gives a plane, and a kernel of ones and zeros then shifts and adds those.
        places = math.prod(weight.shape[2:])
        planes = (merged.view(-1, places).T @ x.flatten(-2)).unflatten(-1, x.shape[-2:])
        shifts = torch.eye(places, dtype=torch.float64).view(1, places, *weight.shape[2:])
        how = {name: given[name] for name in ("stride", "padding", "dilation") if name in given}
        got = signs.to(result.device) @ result.flatten(-2)
        want = functional.conv2d(planes, shifts, **how)
    if given.get("bias") is not None:
        want = want + signs @ given["bias"].cpu().double()
    gap = got.cpu().flatten() - want.flatten()
    allowed = error * rms(result) * math.sqrt(len(signs))
    return rms(gap) <= allowed and bool((gap.abs() <= _WORST_OVER_RMS * allowed).all())
