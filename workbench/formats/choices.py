"""What the path of a file leaves open, and a backend's options settle."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from workbench.formats.protocol import ModelFile


@dataclass(frozen=True)
class Choices:
    method: str | None = None  # which of the file's programs to run
    data: Path | None = None  # the file that holds its weights
    is_alone: bool = False  # No model tells what a call should give after others have changed the file's state.

    @classmethod
    def of(cls, options: Mapping[str, object], *, is_alone: bool) -> Choices:
        method, data = options.get("method"), options.get("data")
        return cls(str(method) if method else None, Path(str(data)).absolute() if data else None, is_alone)


@runtime_checkable
class OffersChoices(Protocol):
    def read_with(self, path: Path, choices: Choices) -> ModelFile:
        """Like `FileFormat.read`."""


NO_CHOICES = Choices()
_chosen = ContextVar("chosen", default=NO_CHOICES)


@contextmanager
def choosing(choices: Choices) -> Iterator[None]:
    """For loading a case, which knows nothing of the backends whose options these are."""
    token = _chosen.set(choices)
    try:
        yield
    finally:
        _chosen.reset(token)


def chosen() -> Choices:
    return _chosen.get()
