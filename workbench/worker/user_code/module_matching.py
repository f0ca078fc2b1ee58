"""Makes the user's modules in a worker what they are in the user's process, or refuses.

A worker imports them from disk. The user's process may have imported them before an edit, or have changed them since.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workbench.results.errors import InputError
from workbench.worker.protocol.forms import Pickled
from workbench.worker.user_code.dependency_walk import DependencyWalk

_MISSING = object()
_done: set[tuple[str, str, str]] = set()  # From then on, what the model does to a global is its own state.


@dataclass(frozen=True)
class HeldValue:
    """A global or a class's attribute, as the user's process has it."""

    module: str
    file: str
    path: str  # "SCALE", or "Block.forward"
    description: str
    value: Pickled | None  # None if it cannot be pickled
    has_tensors: bool


def match_modules(held: Sequence[HeldValue], started: float, load: Callable[[Pickled], object]) -> None:
    """`started` is when the user's process did. A file that is older has the code that was imported there."""
    fresh = [each for each in held if (each.module, each.path, each.description) not in _done]
    differing = [each for each in fresh if _differs(each)]
    for each in differing:
        with contextlib.suppress(Exception):  # What could not be set still differs below.
            *owner, name = each.path.split(".")
            if each.value:
                setattr(find(each.module, owner), name, load(each.value))
    for each in differing:
        # Code can also differ for how it was imported, as when pytest rewrites its assertions.
        is_edited = not os.path.exists(each.file) or os.path.getmtime(each.file) > started
        if is_edited and _differs(each):
            raise InputError(
                f"{each.file} has changed since it was imported: {each.path} is not what this process holds. "
                f"Reload the module {each.module} and build the model again, or undo the edit."
            )
    _done.update((each.module, each.path, each.description) for each in fresh)


def _differs(held: HeldValue) -> bool:
    value = find(held.module, held.path.split("."))
    is_empty = value is None or (isinstance(value, dict | list | set) and not value)
    if is_empty and held.has_tensors:  # It is a cache that an earlier call has filled, perhaps for another device.
        return False
    return value is _MISSING or DependencyWalk().describe(value) != held.description


def find(module: str, names: Sequence[str]) -> object:
    try:
        start: object = sys.modules.get(module) or importlib.import_module(module)
        return functools.reduce(lambda owner, name: vars(owner)[name], names, start)
    except Exception:  # An edit can make a module raise anything.
        return _MISSING
