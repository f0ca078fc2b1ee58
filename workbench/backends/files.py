"""What the options `file=` and `export=` mean in a SPEC, and which format of file an engine runs."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from workbench.backends.protocol import OpensFiles
from workbench.cases.paths import split_source
from workbench.formats.protocol import FileFormat
from workbench.formats.registry import FORMATS, any_suffix, format_of
from workbench.results.errors import InputError


@dataclass(frozen=True)
class ExportFunction:
    """The value of `export=` or `quantize=` when it is the function itself. A SPEC's text can only name it."""

    function: Callable[..., object]

    def __str__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__).strip("<>")


def checked_file(value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"file= got a {type(value).__name__}. Pass the path of a model file: {any_suffix()}.")
    if not os.path.isfile(path := os.path.expanduser(value)):
        # A SPEC ends a value at a comma that is followed by "key=".
        hint = ' If it holds a comma, quote it within the SPEC: file="PATH".' if "=" in path else ""
        raise InputError(f"file={value} is not a file. Pass the path of a model file: {any_suffix()}.{hint}")
    return os.path.abspath(path)


def checked_export(value: object, option: str = "export") -> str | ExportFunction:
    if isinstance(value, ExportFunction):
        return value
    if callable(value):
        try:
            inspect.signature(value).bind("model", "inputs")
        except TypeError:
            raise InputError(f"{option}={ExportFunction(value)} must take two arguments: model and inputs.") from None
        return ExportFunction(value)
    path, name = split_source(str(value))
    if path.suffix != ".py" or not name:
        raise InputError(
            f"{option}={value} names no function. Write FILE.py:FUNC, or in Python pass {option}=FUNC itself."
        )
    if not path.is_file():
        raise InputError(f"{option}={value} names {path}, which does not exist. Check the path.")
    return f"{path}:{name}"


def formats_of(backend: object) -> Sequence[FileFormat]:
    """Those of the files that it runs. The first is the one that it exports to."""
    return backend.file_formats if isinstance(backend, OpensFiles) else ()


def format_for(backend: object, name: str, file: str | Path) -> FileFormat:
    """Raises unless the backend runs files such as this one. With an unknown suffix, the file's content decides."""
    named, own = format_of(file), formats_of(backend)
    if named and named not in own:
        raise InputError(f"{name} cannot run {Path(file).name}. Use {named.runs_on}.")
    if not own:
        raise InputError(f"{name} cannot run {Path(file).name}. Use {_any_that_opens()}.")
    return named or own[0]


def check_file_options(backend: object, name: str, options: Mapping[str, object]) -> None:
    if file := options.get("file"):
        format_for(backend, name, str(file))
    if options.get("export"):
        if not formats_of(backend):
            raise InputError(f"{name} runs no exported file, so it takes no export=. Use {_any_that_opens()}.")
        if ignored := changes_the_export(backend, options):
            raise InputError(
                f"{ignored[0]}= changes the workbench's own export, which export= replaces. Set it in your function. "
                "If the file then computes in half precision, say so with computes_in=float16."
            )


def changes_the_export(backend: object, options: Mapping[str, object]) -> list[str]:
    """Those of these options that act on the workbench's own export."""
    return [key for key in options if key in getattr(backend, "build_settings", ())]


def _any_that_opens() -> str:
    return ", ".join(each.runs_on for each in FORMATS)
