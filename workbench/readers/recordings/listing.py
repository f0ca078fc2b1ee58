"""Finds a recording's files and facts, and never leaves its folder."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path

from workbench.readers.tensors.read import natural_key
from workbench.readers.tensors.stored import checked_size, reading
from workbench.results.errors import InputError

FACTS_FILE = "recording.json"
MAX_FILES = 20_000
MAX_DEPTH = 3
MAX_FACTS_BYTES = 64 * 1024


def list_files(root: Path) -> list[Path]:
    """In natural order. Hidden files, and those that macOS and Windows leave behind, are passed over."""
    files = []
    folders = [(root, 0)]
    seen = 0
    while folders:
        folder, depth = folders.pop()
        with reading(folder, "a folder"), os.scandir(folder) as entries:
            for entry in entries:
                if (seen := seen + 1) > MAX_FILES:
                    raise InputError(f"{root} holds over {MAX_FILES:,} files. Give a folder with the runs alone.")
                if entry.name.startswith(".") or entry.name in ("__MACOSX", "Thumbs.db", "desktop.ini"):
                    continue
                path = Path(entry.path)
                _refuse_link(path)
                if not entry.is_dir():
                    files.append(path)
                elif depth < MAX_DEPTH:
                    folders.append((path, depth + 1))
                else:
                    raise InputError(f"{root} has folders over {MAX_DEPTH} deep. Give the one that holds the runs.")
    return sorted(files, key=lambda path: (natural_key(path.relative_to(root).as_posix()), path))


def read_facts(folder: Path) -> dict[str, str]:
    path = folder / FACTS_FILE
    _refuse_link(path)
    if not path.exists():
        return {}
    checked_size(path, MAX_FACTS_BYTES, "Keep only short facts in it")
    with reading(path, "JSON"):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise InputError(f'{FACTS_FILE} must be one object, such as {{"device": "Pixel 8"}}.')
        facts = {_printable(key): _printable(_text(value)) for key, value in content.items() if value is not None}
    # Reports label a recording as simulated whenever that fact is there.
    if facts.get("simulated", "").lower() in ("", "false", "no", "0"):
        facts.pop("simulated", None)
    return facts


def listed(names: Iterable[str], limit: int = 4) -> str:
    """A few names for a message, safe to print."""
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - limit:,} more" if len(unique) > limit else ""
    return ", ".join(_printable(name)[:80] for name in unique[:limit]) + more


def _refuse_link(path: Path) -> None:
    if path.is_symlink():
        raise InputError(f"{path} is a link, and a recording may read nothing outside itself. Copy the file in.")


def _text(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}={_text(item)}" for key, item in value.items())
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text).strip()
