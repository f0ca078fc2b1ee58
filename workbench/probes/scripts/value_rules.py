"""Finds which values of an input a reduced case needs: a zero, an infinity, or values beyond some size.

Only inputs are changed, so one build of the case serves every trial.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from workbench.graph.programs.fills import LIKENESS, Fill, make_tensors, zeros_like
from workbench.graph.programs.source import variable_names
from workbench.probes.locating.search import first_where
from workbench.probes.scripts.shrinking import Synthetic

_MOST_INPUTS = 3
_ORDINARY_OCTAVES = 7  # Plain values within so many octaves of 1 need no rule.
_LARGEST_SPELT_OUT = 1024  # 8 reads better than 2**3, and 2**31 better than its ten digits.
_JUST_ABOVE = 1 + 1 / 64
_REFINEMENTS = 4  # They narrow a bound that is no power of two to a sixteenth of its octave.


@dataclass(frozen=True)
class ValueRule:
    expression: str  # Python, over one element of the input that the reproducer calls so
    sentence: str


class _CannotTell(Exception):
    """A trial could not be run or judged."""


def find_value_rule(case: Synthetic, fails: Callable[[Synthetic, str], bool | None]) -> ValueRule | None:
    """`fails` runs a changed case, and is told the change in words."""
    names = variable_names(case.graph)
    for name in case.graph.inputs[:_MOST_INPUTS]:
        dtype = case.graph.layouts[name].dtype
        if dtype == torch.bool or dtype.is_complex or not case.graph.layouts[name].numel:
            continue
        try:
            if rule := _ValueSearch(case, name, names[name], fails).find():
                return rule
        except _CannotTell:
            continue
    return None


class _ValueSearch:
    def __init__(self, case: Synthetic, name: str, x: str, fails: Callable[[Synthetic, str], bool | None]) -> None:
        self.case = case
        self.name = name
        self.x = x
        self.fails = fails
        self.values = make_tensors({name: case.fills[name]}, case.graph.layouts, torch.Generator().manual_seed(0))[name]
        self.is_float = self.values.is_floating_point()
        self.largest = (torch.finfo if self.is_float else torch.iinfo)(self.values.dtype).max

    def find(self) -> ValueRule | None:
        finite = self.values.double().nan_to_num(0.0, 0.0, 0.0)
        peak = finite.abs().max().item()
        is_ordinary = not peak or abs(math.log2(peak)) < _ORDINARY_OCTAVES
        if self.case.likeness == LIKENESS[0] and is_ordinary:
            return None
        ordinary = Fill("torch.randn({sizes})" if self.is_float else "torch.randint(1, 8, {shape})")
        words = "standard normal values" if self.is_float else "values from 1 to 7"
        if self._fails_with(ordinary, words):
            return None
        if rule := self._single_value(ordinary, words):
            return rule
        for extreme in sorted((finite.max().item(), finite.min().item()), key=abs, reverse=True):
            if abs(extreme) >= 4 and (rule := self._beyond(extreme)):
                return rule
        return self._below(finite.flatten()[finite.abs().argmax()].item()) if 0 < peak < 0.5 else None

    def _single_value(self, ordinary: Fill, words: str) -> ValueRule | None:
        x, values = self.x, self.values
        if (values == 0).any() and self._fails_with(zeros_like(values), "zeros"):
            return ValueRule(f"{x} == 0", f"It fails where {x} is 0, and not on {words}")
        for text, is_there in (("inf", values == math.inf), ("-inf", values == -math.inf), ("nan", values.isnan())):
            one = Fill(ordinary.expression, (f'{{name}}.view(-1)[-1] = float("{text}")',))
            if is_there.any() and self._fails_with(one, f"one {text}"):
                expression = f"{x} != {x}" if text == "nan" else f'{x} == float("{text}")'
                return ValueRule(expression, f"It fails where {x} holds one {text} among {words}, and not without it")
        return None

    def _beyond(self, extreme: float) -> ValueRule | None:
        sign = math.copysign(1, extreme)
        top = math.floor(math.log2(abs(extreme)))
        if not self._fails_in_octave(sign, top) or self._fails_in_octave(sign, 0):
            return None
        octave = first_where(0, top, lambda octave: self._fails_in_octave(sign, octave))
        start = 2.0**octave
        about = ""
        if self._fails_between(sign, start, start * _JUST_ABOVE):
            bound = f"2**{octave}" if start > _LARGEST_SPELT_OUT else f"{start:g}"
        else:
            about = ", roughly"
            steps = 2**_REFINEMENTS
            step = first_where(0, steps, lambda step: self._fails_between(sign, start, start * (1 + step / steps)))
            bound = f"{start * (1 + step / steps):.3g}"
        subject = self.x
        relation = f">= {bound}" if sign > 0 else f"<= -{bound}"
        if self.values.dtype.is_signed and self._is_the_same_for(-sign, octave):
            subject = f"abs({self.x})"
            relation = f">= {bound}"
        sentence = f"It fails where {subject} {relation}{about}, and not on the values nearer to 0 that were tried"
        return ValueRule(f"{subject} {relation}", sentence)

    def _is_the_same_for(self, sign: float, octave: int) -> bool:
        try:
            return self._fails_in_octave(sign, octave) and not self._fails_in_octave(sign, octave - 1)
        except _CannotTell:  # The operator takes no values of that sign.
            return False

    def _below(self, extreme: float) -> ValueRule | None:
        sign = math.copysign(1, extreme)
        depth = -math.floor(math.log2(abs(extreme)))
        if not self._fails_in_octave(sign, -depth) or self._fails_in_octave(sign, 0):
            return None
        bound = f"2**{1 - first_where(0, depth, lambda depth: self._fails_in_octave(sign, -depth))}"
        expression = f"0 < {self.x} < {bound}" if sign > 0 else f"-{bound} < {self.x} < 0"
        sentence = f"It fails where {expression}, roughly, and not on the larger values that were tried"
        return ValueRule(expression, sentence)

    def _fails_in_octave(self, sign: float, octave: int) -> bool:
        return self._fails_between(sign, 2.0**octave, 2.0 ** (octave + 1))

    def _fails_between(self, sign: float, start: float, stop: float) -> bool:
        """With values whose sizes are from `start` to just under `stop`. One of them is at that end."""
        stop = min(stop, self.largest)
        if self.is_float:
            last = start + (stop - start) * 0.98
            expression = f"(torch.rand({{sizes}}) * {last - start!r} + {start!r}) * {sign}"
        else:
            last = max(int(start), int(stop) - 1)
            expression = f"torch.randint({int(start)}, {last + 1}, {{shape}}) * {int(sign)}"
        fill = Fill(expression, (f"{{name}}.view(-1)[-1] = {'-' if sign < 0 else ''}{last!r}",))
        return self._fails_with(fill, f"values from {sign * start:.4g} to {sign * stop:.4g}")

    def _fails_with(self, fill: Fill, words: str) -> bool:
        changed = dataclasses.replace(self.case, fills={**self.case.fills, self.name: fill})
        if (failed := self.fails(changed, f"{self.x}: {words}")) is None:
            raise _CannotTell
        return failed
