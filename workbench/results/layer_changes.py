"""Which layers differ between two "layers" tables, from investigations or from their JSON dumps."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from workbench.results.errors import InputError

Layer = Mapping[str, object]
MAX_DUMP_BYTES = 1 << 28
# Where a table has no floor, statistics count as equal within this share of the layer's absmax.
WITHOUT_FLOOR = 1e-5
FLOORS = 4  # A statistic has changed when it moves by more than this many noise floors.


@dataclass(frozen=True)
class LayerChange:
    stage: str
    op: str
    module: str
    what: str  # "absmax 3.1 → 410"


def layer_changes(before: Iterable[Layer], after: Iterable[Layer], stage: str = "") -> list[LayerChange]:
    """Layers are paired by operator, module and how often that pair came before, so an added one shifts no other."""
    old, new = _by_identity(before), _by_identity(after)
    position = {key: index for layers in (old, new) for index, key in enumerate(layers)}
    changes = []
    for key in sorted(position, key=position.__getitem__):
        if key in old and key in new:
            what = ", ".join(_differences(old[key], new[key]))
        else:
            what = "only before" if key in old else "only after"
        if what:
            changes.append(LayerChange(key[0] or stage, key[1], key[2], what))
    return changes


def read_dump(path: Path) -> list[Layer]:
    try:
        if path.stat().st_size > MAX_DUMP_BYTES:
            raise ValueError(f"it is larger than {MAX_DUMP_BYTES >> 20} MiB")
        data = json.loads(path.read_bytes())
        rows = data.get("layers") if isinstance(data, dict) else data
        if not isinstance(rows, list) or not rows or not all(isinstance(row, dict) and "op" in row for row in rows):
            raise ValueError('it holds no list of layers that each have an "op"')
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a layer dump: {error}. Pass an investigation's layers.json.") from None
    return rows


def _by_identity(layers: Iterable[Layer]) -> dict[tuple[str, str, str, int], Layer]:
    turns: Counter[tuple[str, str, str]] = Counter()
    found = {}
    for layer in layers:
        name = (str(layer.get("stage") or ""), str(layer.get("op")), str(layer.get("module") or ""))
        turns[name] += 1
        found[(*name, turns[name])] = layer
    return found


def _differences(old: Layer, new: Layer) -> Iterator[str]:
    if bool(old.get("suspect")) != bool(new.get("suspect")):
        yield "now a suspect" if new.get("suspect") else "no longer a suspect"
    if str(old.get("shape")) != str(new.get("shape")):
        yield f"shape {old.get('shape')} → {new.get('shape')}"
    if (counts := _pair(old, new, "nan_count")) and counts[0] != counts[1] and not math.isnan(sum(counts)):
        yield "NaN count {:.0f} → {:.0f}".format(*counts)

    # Rounding moves every statistic a little: only a change well above the noise floor is one.
    floor = max((value for value in _pair(old, new, "floor") if math.isfinite(value)), default=0) or WITHOUT_FLOOR
    size = min((value for value in _pair(old, new, "absmax") if math.isfinite(value)), default=0)
    gaps = {name: _gap(*_pair(old, new, name)) for name in ("absmax", "std", "mean", "min", "max")}
    if (widest := max(gaps, key=gaps.__getitem__)) and gaps[widest] > FLOORS * floor * size:
        yield "{} {:.6g} → {:.6g}".format(widest, *_pair(old, new, widest))
    errors = _pair(old, new, "error")
    if not math.isnan(sum(errors)) and max(errors) > FLOORS * max(min(errors), floor):
        yield "error {:.2g} → {:.2g}".format(*errors)


def _gap(old: float, new: float) -> float:
    if old == new or (math.isnan(old) and math.isnan(new)):
        return 0
    return abs(old - new) if math.isfinite(old - new) else math.inf


def _pair(old: Layer, new: Layer, name: str) -> tuple[float, float]:
    return _number(old.get(name)), _number(new.get(name))


def _number(value: object) -> float:
    try:
        return float(value) if isinstance(value, int | float | str) else math.nan  # NaN is saved as a string.
    except (ValueError, OverflowError):
        return math.nan
