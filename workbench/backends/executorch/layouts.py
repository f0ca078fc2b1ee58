"""Copies inputs into the layout that an engine takes, and says so: a fault of the user's layout cannot show then."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from workbench.numerics.layout import Layout, restride


class InputLayouts:
    """`orders` are the dim orders that a program takes, None for contiguous. `why` ends the sentence on a change."""

    def __init__(self, orders: Sequence[Sequence[int] | None], why: str) -> None:
        self._orders, self._why = orders, why
        self._changed: dict[int, Layout] = {}

    def fit(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        fitted = []
        for index, (tensor, order) in enumerate(zip(inputs, self._orders, strict=True)):
            wanted = Layout.dense(tensor.shape, tensor.dtype, order).stride
            strides = zip(tensor.shape, tensor.stride(), wanted, strict=True)
            if tensor.numel() and any(size > 1 and given != taken for size, given, taken in strides):
                self._changed.setdefault(index, Layout.of(tensor))
                fitted.append(restride(tensor, wanted))
            else:  # the same memory, so that the caller sees a write to it
                fitted.append(tensor.as_strided(tensor.shape, wanted))
        return fitted

    def not_checked(self) -> list[str]:
        return [
            f"The layout of input {index} ({layout}): the engine got a copy in another, since {self._why}."
            for index, layout in self._changed.items()
        ]
