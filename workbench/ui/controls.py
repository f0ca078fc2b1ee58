"""Controls whose range depends on the result. A value that no longer fits falls back to the default."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.plots.planes import named_axes
from workbench.ui.desk import Desk


@dataclass(frozen=True)
class Choice:
    """The browser sends back a position, so an option may be any text at all."""

    name: str
    label: str
    options: Sequence[Any]
    position: int

    @property
    def value(self) -> Any:
        return self.options[self.position]


def choice(desk: Desk, name: str, label: str, options: Iterable[Any], default: Any = None) -> Choice:
    distinct, text = list(dict.fromkeys(options)), desk.text(name)
    if text.isdecimal() and int(text) < len(distinct):
        return Choice(name, label, distinct, int(text))
    return Choice(name, label, distinct, distinct.index(default) if default in distinct else 0)


def slices(desk: Desk, prefix: str, shape: Sequence[int]) -> list[Choice]:
    """A slider for each named axis. Its first place, None, leaves the axis whole or cuts it at the worst element."""
    axes = {name: shape[axis] for name, axis in named_axes(shape).items() if shape[axis] > 1}
    return [choice(desk, f"{prefix}.{name}", name, [None, *range(size)]) for name, size in axes.items()]
