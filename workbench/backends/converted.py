"""What the engines share that convert a whole model into a format of their own, and exchange NumPy arrays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import torch

from workbench.backends.executorch.layouts import InputLayouts
from workbench.backends.protocol import Program, Tensors
from workbench.results.errors import UnavailableError


class ConvertedProgram:
    """A loaded model that takes only contiguous tensors. `on_engine` and `fell_back` name its operators."""

    def __init__(
        self, run: Program, on_engine: Iterable[str], fell_back: Iterable[str] = (), facts: Mapping[str, str] = {}
    ) -> None:
        self._run, self._facts = run, facts
        self._placement = Counter(on_engine), Counter(fell_back)
        self._layouts: InputLayouts | None = None

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        self._layouts = self._layouts or InputLayouts([None] * len(inputs), "it takes only contiguous tensors")
        return self._run(*self._layouts.fit(inputs))

    def placement(self) -> tuple[Mapping[str, int], Mapping[str, int]]:
        return self._placement

    def facts(self) -> Mapping[str, str]:
        return self._facts

    def not_checked(self) -> Sequence[str]:
        return self._layouts.not_checked() if self._layouts else []


def refuse_float64(inputs: Tensors, engine: str) -> None:
    """For an engine that documents narrowing it. Held to float64, such an engine would be called faulty."""
    if any(tensor.dtype == torch.float64 for tensor in inputs):
        raise UnavailableError(f"{engine} computes float64 in float32. Add dtype=float32 to the backend.")
