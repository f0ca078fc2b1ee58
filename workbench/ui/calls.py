"""A Python call as a value. The panel runs the same object that it prints, so "Show code" cannot drift from it."""

from __future__ import annotations

import keyword
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T", covariant=True)
U = TypeVar("U")

_WIDTH = 100  # A longer call is printed with one argument a line.


@dataclass(frozen=True, eq=False)
class Variable(Generic[T]):
    """An object, and the name by which the printed code refers to it."""

    text: str
    value: T


class PythonCall(Generic[T]):
    """Keywords that are None are left out, as defaults."""

    def __init__(self, name: str, function: Callable[..., T], /, *args: object, **keywords: object) -> None:
        self.name = name
        self.function = function
        self.args = args
        self.keywords = {key: value for key, value in keywords.items() if value is not None}

    def run(self, **unprinted: object) -> T:
        keywords = {key: _value(value) for key, value in self.keywords.items()}
        return self.function(*map(_value, self.args), **keywords, **unprinted)

    def through(self, caller: Callable[..., U]) -> U:
        """Give the function and the values of its arguments to `caller`, in place of calling it."""
        return PythonCall(self.name, caller, self.function, *self.args, **self.keywords).run()

    def source(self, target: str = "") -> str:
        parts = [_source(argument) for argument in self.args]
        for key, value in self.keywords.items():
            plain = key.isascii() and key.isidentifier() and not keyword.iskeyword(key)
            parts.append(f"{key}={_source(value)}" if plain else f"**{_source({key: value})}")
        start = f"{target} = {self.name}(" if target else f"{self.name}("
        line = f"{start}{', '.join(parts)})"
        return line if len(line) <= _WIDTH else "\n".join([start, *(f"    {part}," for part in parts), ")"])


def _value(argument: object) -> object:
    if isinstance(argument, Variable):
        return argument.value
    if isinstance(argument, PythonCall):
        return argument.run()
    return tuple(map(_value, argument)) if type(argument) is tuple else argument


def _source(value: object) -> str:
    if isinstance(value, Variable):
        return value.text
    if isinstance(value, PythonCall):
        return value.source()
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_source(key)}: {_source(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_source, value))}]"
    if isinstance(value, tuple):
        items = ", ".join(map(_source, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    return repr(value)
