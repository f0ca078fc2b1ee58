"""Controls whose range depends on the result. A value that no longer fits falls back to the default."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from workbench.plots.planes import named_axes
from workbench.ui.state import PanelState

T = TypeVar("T")


@dataclass(frozen=True)
class Choice(Generic[T]):
    """The browser sends back a position, so an option may be any text at all."""

    name: str
    label: str
    options: Sequence[T]
    position: int

    @property
    def value(self) -> T:
        return self.options[self.position]


def choice(state: PanelState, name: str, label: str, options: Iterable[T], default: T | None = None) -> Choice[T]:
    distinct = list(dict.fromkeys(options))
    text = state.text(name)
    if text.isdecimal() and int(text) < len(distinct):
        return Choice(name, label, distinct, int(text))
    return Choice(name, label, distinct, distinct.index(default) if default in distinct else 0)


def slices(state: PanelState, prefix: str, shape: Sequence[int]) -> list[Choice[int | None]]:
    """A slider for each named axis. Its first place, None, leaves the axis whole or cuts it at the worst element."""
    axes = {name: shape[axis] for name, axis in named_axes(shape).items() if shape[axis] > 1}
    return [choice(state, f"{prefix}.{name}", name, [None, *range(size)]) for name, size in axes.items()]
