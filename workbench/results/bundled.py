"""Finds the `data` and `notebooks` folders, which sit inside an installed package and beside a checked-out one."""

from pathlib import Path


def bundled(*parts: str) -> Path:
    package = Path(__file__).resolve().parents[1]
    installed = package / "_bundled"
    return (installed if installed.is_dir() else package.parent).joinpath(*parts)
