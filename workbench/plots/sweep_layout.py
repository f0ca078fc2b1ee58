"""How a sweep's points are laid out on a map, drawn or in text: two parameters across, and a panel for the rest."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from workbench.results.sweep import Point, Sweep, label, points_of, request_of

FEW_VALUES = 8  # up to this many get a labelled place each
MAX_PANELS = 6


@dataclass(frozen=True)
class Scale:
    """One parameter along one side of the map."""

    name: str  # empty for the missing side of a sweep over one parameter
    values: tuple[Any, ...]  # those tried
    continuous: bool

    def place(self, point: Point) -> float:
        if not self.name:
            return 0
        value = point.values[self.name]
        return value if self.continuous else list(map(repr, self.values)).index(repr(value))


@dataclass(frozen=True)
class MapLayout:
    x: Scale
    y: Scale
    panels: dict[str, list[Point]]  # by title
    hidden: tuple[str, ...]  # parameters that vary within a panel


def layout(sweep: Sweep) -> MapLayout:
    points = points_of(sweep)
    names = list(request_of(sweep).params)
    scales = sorted((_scale(name, points) for name in names), key=lambda scale: -len(scale.values))
    varying = [scale for scale in scales if len(scale.values) > 1] or scales[:1]
    # Sides keep the order in which the parameters were given, so that the map does not flip while points arrive.
    x, y = [*sorted(varying[:2], key=lambda scale: names.index(scale.name)), Scale("", ("",), False)][:2]
    if y.continuous and not x.continuous:
        x, y = y, x
    split: list[str] = []
    count = 1
    for scale in reversed(varying[2:]):
        if count * len(scale.values) <= MAX_PANELS:
            split.append(scale.name)
            count *= len(scale.values)
    panels: dict[str, list[Point]] = {}
    for point in points:
        panels.setdefault(label({name: point.values[name] for name in split}), []).append(point)
    hidden = tuple(scale.name for scale in varying[2:] if scale.name not in split)
    return MapLayout(x, y, dict(sorted(panels.items())), hidden)


def _scale(name: str, points: list[Point]) -> Scale:
    values = list({repr(point.values[name]): point.values[name] for point in points}.values())
    numeric = all(type(value) in (int, float) and abs(value) < 1e150 for value in values)
    return Scale(name, tuple(sorted(values, key=None if numeric else str)), numeric and len(values) > FEW_VALUES)
