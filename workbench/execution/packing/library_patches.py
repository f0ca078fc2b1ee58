"""Finds what has been patched into the installed modules that define a model, as libraries of fused kernels do.

A worker imports those modules afresh, and without the patches it would run another model than the user's.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from types import FunctionType

from workbench.worker.models import Patch
from workbench.worker.user_code.dependency_walk import file_of, is_users_module

_IMPORT = re.compile(r"^\s*(?:import|from) (\w+)", re.MULTILINE)


def library_patches(kinds: Collection[type]) -> list[Patch]:
    """The functions and classes in these classes, and in their modules, that come from a package foreign to them."""
    patches: list[Patch] = []
    for name in sorted({kind.__module__ for kind in kinds}):
        module = sys.modules.get(name)
        package = name.partition(".")[0]
        if package == "torch" or not file_of(module).endswith(".py") or is_users_module(module):
            continue
        usual = {"", package, "torch", *sys.stdlib_module_names, *_imported_near(vars(module), package)}
        # A class that has itself been replaced there travels whole.
        own = [kind for kind in kinds if kind.__module__ == name and vars(module).get(kind.__name__) is kind]
        for owner in (module, *sorted(own, key=lambda kind: kind.__name__)):
            patches += [(owner, key, item) for key, item in vars(owner).items() if _package_of(item) not in usual]
    return patches


def _home_of(value: object) -> str:
    """The module that defines it. A wrapper takes the name of what it wraps, so a function goes by its globals."""
    if isinstance(value, FunctionType):
        return value.__globals__.get("__name__", "")
    return value.__module__ if isinstance(value, type) else ""


def _package_of(value: object) -> str:
    return _home_of(value).partition(".")[0]


def _imported_near(scope: Mapping[str, object], package: str) -> set[str]:
    """The packages that a module imports, or that those of its own package do from which it takes something."""
    homes = {_home_of(item) for item in scope.values() if _package_of(item) == package} | {str(scope["__name__"])}
    return {name for home in homes for name in _imports_of(file_of(sys.modules.get(home)))}


@functools.cache
def _imports_of(file: str) -> list[str]:
    return _IMPORT.findall(Path(file).read_text(encoding="utf-8", errors="replace")) if Path(file).is_file() else []
