"""A table of layers made readable: folded by module, and with one layer among its neighbours in the graph."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from workbench.plots import depth
from workbench.plots.canvas import floats
from workbench.plots.charts import ROLE_MARKS
from workbench.results.investigation import Investigation
from workbench.results.records import Table

_MOST_UNFOLDED = 24  # A model with no more layers than this fits on a screen.
_DEEPEST = 12  # levels of folds
_MOST_NEIGHBOURS = 6  # on each side


@dataclass(frozen=True)
class LayerEntry:
    position: int  # in its table
    row: Mapping[str, object]
    role: str  # "culprit", "suspect" or nothing

    @property
    def index(self) -> object:
        return self.row.get("index", self.position)


@dataclass(frozen=True)
class Fold:
    """Consecutive layers of one module."""

    module: str
    layers: Sequence[LayerEntry]
    parts: Sequence[Fold | LayerEntry]

    @property
    def role(self) -> str:
        return next((role for role in ROLE_MARKS if any(layer.role == role for layer in self.layers)), "")

    @property
    def row(self) -> dict[str, object]:
        """The worst of its layers' own errors, and the error that has built up by its end."""
        ratios = [
            ratio for ratio in floats(layer.row.get("own_ratio") for layer in self.layers) if not math.isnan(ratio)
        ]
        return {**self.layers[-1].row, "own_ratio": max(ratios, default=None)}


@dataclass(frozen=True)
class Neighbourhood:
    before: Sequence[LayerEntry]
    layer: LayerEntry
    after: Sequence[LayerEntry]
    is_by_data: bool  # The first release saved no edges, so its neighbours are those in order of execution.


def layers_of(inv: Investigation, table: Table) -> list[LayerEntry]:
    return list(map(LayerEntry, range(len(table.rows)), table.rows, depth.roles(inv, table)))


def first_to_look_at(layers: Sequence[LayerEntry]) -> LayerEntry:
    return next((layer for role in ROLE_MARKS for layer in layers if layer.role == role), layers[-1])


def nearest(layers: Iterable[LayerEntry], centre: LayerEntry, most: int) -> list[LayerEntry]:
    kept = sorted(layers, key=lambda layer: abs(layer.position - centre.position))[:most]
    return sorted(kept, key=lambda layer: layer.position)


def folded(layers: Sequence[LayerEntry]) -> Sequence[Fold | LayerEntry]:
    return layers if len(layers) <= _MOST_UNFOLDED else _parts(layers, 0)


def _parts(layers: Sequence[LayerEntry], level: int) -> Sequence[Fold | LayerEntry]:
    if level == _DEEPEST:
        return layers
    parts: list[Fold | LayerEntry] = []
    for path, group in groupby(layers, lambda layer: str(layer.row.get("module") or "").split(".")[: level + 1]):
        members = list(group)
        if len(members) == 1 or len(path) <= level or not path[level]:  # The enclosing module calls these itself.
            parts += members
        elif len(members) == len(layers):  # A fold that holds everything would only cost a click.
            parts += _parts(members, level + 1)
        else:
            parts.append(Fold(".".join(path), members, _parts(members, level + 1)))
    return parts


def neighbourhood(layers: Sequence[LayerEntry], layer: LayerEntry) -> Neighbourhood:
    if not isinstance(layer.row.get("reads"), list | tuple):
        at = layer.position
        return Neighbourhood(layers[max(at - 1, 0) : at], layer, layers[at + 1 : at + 2], is_by_data=False)
    before = [other for other in layers if other.index in _reads(layer)]
    after = [other for other in layers if layer.index in _reads(other)]
    return Neighbourhood(before[:_MOST_NEIGHBOURS], layer, after[:_MOST_NEIGHBOURS], is_by_data=True)


def _reads(layer: LayerEntry) -> Sequence[object]:
    reads = layer.row.get("reads")
    return reads if isinstance(reads, list | tuple) else ()
