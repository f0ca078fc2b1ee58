"""Records to strict JSON and back, checking every type on the way in: a folder may come from a stranger."""

from __future__ import annotations

import dataclasses
import functools
import math
import types
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

MAX_DEPTH = 32
_hints = functools.cache(get_type_hints)


def plain(value: Any, *, tagged: bool = False) -> Any:
    """JSON-ready data. NaN and infinities become strings, or with `tagged` objects that no text can be taken for."""
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name), tagged=tagged) for f in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): plain(item, tagged=tagged) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, tagged=tagged) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        text = "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
        return {"$float": text} if tagged else text
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return plain(value.item(), tagged=tagged) if getattr(value, "ndim", None) == 0 else str(value)


def typed(data: Any, hint: Any, depth: int = 0) -> Any:
    """Rebuild a value of type `hint` from tagged plain data. Raises ValueError where it does not fit."""
    if depth > MAX_DEPTH:
        raise ValueError(f"values nest more than {MAX_DEPTH} deep")
    if isinstance(data, dict) and data.get("$float") in ("NaN", "Infinity", "-Infinity"):
        data = float(data["$float"])
    origin, parts, depth = get_origin(hint), get_args(hint), depth + 1

    if hint is Any:
        if isinstance(data, dict):
            return {key: typed(item, Any, depth) for key, item in data.items()}
        return [typed(item, Any, depth) for item in data] if isinstance(data, list) else data
    if origin in (Union, types.UnionType):  # only ever "X | None"
        return None if data is None else typed(data, parts[0], depth)
    if origin is Literal and data in parts:
        return data
    if origin is tuple and isinstance(data, list) and (parts[-1] is ... or len(parts) == len(data)):
        return tuple(typed(item, parts[0 if parts[-1] is ... else i], depth) for i, item in enumerate(data))
    if origin is dict and isinstance(data, dict):
        return {key: typed(item, parts[1], depth) for key, item in data.items()}
    if isinstance(hint, type) and dataclasses.is_dataclass(hint) and isinstance(data, dict):
        fields = _hints(hint)
        try:
            return hint(**{key: typed(item, fields[key], depth) for key, item in data.items() if key in fields})
        except TypeError as error:
            raise ValueError(str(error)) from None
    if type(data) is hint or (hint is float and type(data) is int and abs(data) < 2**63):
        return hint(data)
    raise ValueError(f"expected {getattr(hint, '__name__', hint)}, found {str(data)[:40]!r}")
