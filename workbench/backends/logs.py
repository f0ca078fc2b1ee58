"""Reads what an engine's native code logs, where that is the only place in which it says something."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def captured_stderr() -> Iterator[list[str]]:
    """Yields a list that afterwards holds, as one text, what the process wrote there."""
    log: list[str] = []
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            file.seek(0)
            log.append(file.read().decode(errors="replace"))
