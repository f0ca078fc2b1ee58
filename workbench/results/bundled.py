"""Finds the `data` and `notebooks` folders, which sit inside an installed package and beside a checked-out one."""

from pathlib import Path

from workbench.results.errors import InputError


def bundled(*parts: str) -> Path:
    package = Path(__file__).resolve().parents[1]
    installed = package / "_bundled"
    return (installed if installed.is_dir() else package.parent).joinpath(*parts)


def sample_data(*parts: str) -> Path:
    """The path of a recording, sweep or plugin that comes with the package. README.md there lists them."""
    path = bundled("data", *parts)
    if not path.exists():
        folder = next(parent for parent in path.parents if parent.is_dir())
        names = sorted(item.name for item in folder.iterdir() if not item.name.startswith(("_", ".")))
        raise InputError(f"There is no sample {'/'.join(parts)}. {folder.name} holds: {', '.join(names)}.")
    return path
