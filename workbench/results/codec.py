"""Converts records to strict JSON and back. Types are checked on the way in, as a folder may come from a stranger."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import msgspec

Json = dict[str, "Json"] | list["Json"] | str | int | float | bool | None
T = TypeVar("T")

MAX_DEPTH = 32  # Our records nest about a quarter as deep, and reports walk them by recursion.


def map_leaves(value: Any, change: Callable[[object], object], skipping: Collection[str]) -> Any:
    """A copy of records, with `change` applied to each value in them, apart from those under the names to skip."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value)(**map_leaves(vars(value), change, skipping))
    if isinstance(value, dict):
        return {key: item if key in skipping else map_leaves(item, change, skipping) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_leaves(item, change, skipping) for item in value)
    return change(value)


def to_json(value: object, *, tagged: bool = False) -> Json:
    """Strict JSON has no NaN or infinities, so they become strings.

    With `tagged` they become objects such as {"$float": "NaN"}, which cannot be mistaken for a user's text.
    """
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): to_json(item, tagged=tagged) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item, tagged=tagged) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        text = json.dumps(value)  # "NaN", "Infinity" or "-Infinity"
        return {"$float": text} if tagged else text
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):  # It is a scalar of NumPy or torch.
        return to_json(value.item(), tagged=tagged)
    return str(value)


def from_json(data: Json, kind: type[T]) -> T:
    """Rebuild a record from tagged JSON. Raises ValueError, naming the field, where the data does not fit."""
    return msgspec.convert(_untagged(data, 0), kind)


def _untagged(data: Json, depth: int) -> Json:
    if depth > MAX_DEPTH:
        raise ValueError(f"values nest more than {MAX_DEPTH} deep")
    if isinstance(data, list):
        return [_untagged(item, depth + 1) for item in data]
    if not isinstance(data, dict):
        return data
    if data.get("$float") in ("NaN", "Infinity", "-Infinity"):
        return float(str(data["$float"]))
    return {key: _untagged(item, depth + 1) for key, item in data.items()}
