"""Names the code on disk that some files or modules import, at any depth and also inside their functions."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from workbench.worker.user_code.dependency_walk import is_users_file


def imports_digest(files: Iterable[str | Path], modules: Iterable[str] = ()) -> str:
    """Of the user's files by their contents, and of installed packages by their releases. No path is part of it."""
    seen: set[Path] = set()
    parts: set[str] = set()
    names = set(modules)
    pending = [*map(Path, files), *(file for name in names for file in _files_of(name, None))]
    while pending:
        file = pending.pop().resolve()
        if file in seen or not file.is_file():
            continue
        seen.add(file)
        content = file.read_bytes()
        parts.add(hashlib.sha256(content).hexdigest())
        if file.suffix != ".py":
            continue
        for level, name in _imports_in(content):
            if level:
                pending += _under(file.parents[level - 1], name)
            else:
                names.add(name)
                pending += _files_of(name, file.parent)
    for top in {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"", "workbench"}:
        parts.update(f"{top} {found.version}" for found in importlib.metadata.distributions(name=top))
    return hashlib.sha256(repr(sorted(parts)).encode()).hexdigest()[:16]


def _imports_in(source: bytes) -> Iterator[tuple[int, str]]:
    """Each with its number of leading dots. `from a import b` gives a.b, since b may be a module."""
    with contextlib.suppress(SyntaxError, ValueError):  # Whoever imports the file reports that, with its line.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from ((0, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names)


def _files_of(name: str, beside: Path | None) -> list[Path]:
    """The user's files that importing this name may run."""
    top, _, rest = name.partition(".")
    found = _under(beside, name) if beside else []
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return found
    if spec and spec.has_location and spec.origin:
        found.append(Path(spec.origin))
    for folder in (spec and spec.submodule_search_locations) or ():
        found += _under(Path(folder), rest)
    return [file for file in found if is_users_file(str(file))]


def _under(folder: Path, name: str) -> list[Path]:
    found = []
    for part in filter(None, name.split(".")):
        found += [folder / f"{part}.py", folder / part / "__init__.py"]
        folder /= part
    return found
