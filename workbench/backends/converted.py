"""What the engines share that convert a whole model into a format of their own, and exchange NumPy arrays."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from workbench.backends.executorch.layouts import InputLayouts
from workbench.backends.protocol import Program, Tensors
from workbench.results.errors import UnavailableError

STATE_IS_RESET = "The state that the file keeps between calls, which is reset before each."
ArrayProgram = Callable[..., list[np.ndarray]]
Placement = tuple[Counter[str], Counter[str]]  # the operators on the engine, and those that fell back


class ConvertedProgram:
    """A loaded model that takes only contiguous tensors. Its `placement` is asked for after a call."""

    def __init__(
        self,
        run: Program,
        placement: Callable[[], Placement],
        facts: Mapping[str, str] = {},
        not_checked: Sequence[str] = (),
    ) -> None:
        self._run, self._facts, self._not_checked = run, facts, not_checked
        self.placement = functools.cache(placement)
        self._layouts: InputLayouts | None = None

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        self._layouts = self._layouts or InputLayouts([None] * len(inputs), "it takes only contiguous tensors")
        return self._run(*self._layouts.fit(inputs))

    def facts(self) -> Mapping[str, str]:
        return self._facts

    def not_checked(self) -> Sequence[str]:
        return [*self._not_checked, *(self._layouts.not_checked() if self._layouts else ())]


def on_tensors(run: ArrayProgram) -> Program:
    return lambda *inputs: [torch.tensor(y) for y in run(*(x.contiguous().numpy() for x in inputs))]


def without_converter(facts: Mapping[str, str]) -> Mapping[str, str]:
    """An engine's facts for a file of the user's, which the converter that is installed here had no part in."""
    return {**facts, "engine": re.sub(r", through [^,]+", "", facts["engine"])}


def refuse_float64(inputs: Tensors, engine: str) -> None:
    """For an engine that documents narrowing it. Held to float64, such an engine would be called faulty."""
    if any(tensor.dtype == torch.float64 for tensor in inputs):
        raise UnavailableError(f"{engine} computes float64 in float32. Add dtype=float32 to the backend.")
