"""The `soft-mask` case: a network small enough to investigate in a minute, which XNNPACK really gets wrong."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from workbench.cases.case import Case
from workbench.cases.inputs import image_samples
from workbench.readers.checks import whole_number


def soft_mask(paths: Sequence[Path], /, *, size: int = 32, divisor: int | None = 9) -> Case:
    """ExecuTorch 1.6.0's XNNPACK delegate takes the pooling and ignores its divisor, so the mask's border is wrong."""
    whole_number("size", size, least=4, most=4096)
    if divisor is not None:
        whole_number("divisor", divisor)
    layers = OrderedDict[str, nn.Module](
        stem=nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()),
        blur=nn.AvgPool2d(3, stride=1, padding=1, count_include_pad=False, divisor_override=divisor),
        head=nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, 4, 1), nn.Sigmoid()),
    )
    samples, notes = image_samples(paths, (size, size))
    return Case(nn.Sequential(layers).eval(), samples, notes=("The weights are random.", *notes), task="image")
