"""What the user's process and a worker say to each other: a command one way, and its reply or failure back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Concatenate, Generic, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Service = TypeVar("Service")


@dataclass(frozen=True)
class Command(Generic[Result]):
    """A call of a method of the worker's `Server`, or of a class such as `EngineCommands`. Make one with `command`."""

    method: str  # "EngineCommands.run"
    args: tuple[object, ...]
    kwargs: dict[str, object]


def command(
    method: Callable[Concatenate[Service, Arguments], Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Command[Result]:
    """As in `command(EngineCommands.take, index)`. The method's signature types the arguments and the reply."""
    return Command(method.__qualname__, args, kwargs)


@dataclass(frozen=True)
class Reply:
    """The end of a command. Whatever the worker sends before it is a notice."""

    imported: list[str]  # the modules that the command loaded, which later workers could inherit
    result: object = None
    error: str | None = None  # what it raised, if it did
    error_class: str = ""  # set when that was one of the workbench's own errors


@dataclass(frozen=True)
class Count:
    """How far a long command has got."""

    done: int
    total: int
