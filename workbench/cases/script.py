"""Calls a user's function, given as FILE.py:FUNC or as itself, to get a case.

Workers in other Python environments run this too, so it imports only torch and the standard library.
"""

from __future__ import annotations

import dataclasses
import hashlib
import importlib
import inspect
import random
import re
import sys
import sysconfig
import traceback
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import torch

from workbench.cases.case import Case
from workbench.cases.paths import split_source
from workbench.cases.torch_settings import TorchSettings
from workbench.numerics.formats import parse_dtype
from workbench.results.errors import InputError, WorkbenchError
from workbench.results.words import did_you_mean

MODULE_PREFIX = "_workbench_case_"
_DEFINED_TWICE = re.compile(r"Only a single TORCH_LIBRARY|overload name multiple times|already a kernel registered")
REGISTERED_BY: dict[str, str] = {}  # for each operator that a file added to torch as it was run, that file
_earlier_runs: dict[Path, tuple[bytes, ModuleType]] = {}  # of each file: its text, and the module that came of it
# Modules that a user's file imported from its own folder: that folder, their file, and its state at the time.
_neighbours: dict[str, tuple[Path, Path, tuple[int, int] | None]] = {}


def call_file(source: str, settings: Mapping[str, object]) -> Case:
    """Run FILE.py, call its FUNC with `settings`, and return the case."""
    path, _ = split_source(source)
    function = import_function(source)
    with _beside(path):
        return call_factory(function, settings, f"{path.name}:{source.rpartition(':')[2]}")


def call_factory(factory: Callable[..., object], settings: Mapping[str, object], name: str) -> Case:
    arguments = checked_settings(factory, settings, name)
    # What the function sets in torch belongs to its case, and must reach neither the caller nor the next case.
    with seeded(0), TorchSettings.current().applied(), users_code(name):
        made = factory(**arguments)
        torch_settings = TorchSettings.current()
    if isinstance(made, tuple) and len(made) == 2:
        made = Case(*made)
    if not isinstance(made, Case):
        raise InputError(f"{name} returned a {type(made).__name__}. Return (module, inputs) or a workbench.Case.")
    return dataclasses.replace(made, name=made.name or name, torch_settings=made.torch_settings or torch_settings)


def import_file(path: Path) -> ModuleType:
    try:
        text = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give the case as FILE.py:FUNC.") from None

    # Torch refuses to define an operator twice. If the file has changed, its earlier definitions go. If it has not,
    # and torch does refuse, its earlier module serves again.
    earlier_text, earlier = _earlier_runs.get(path, (None, None))
    if earlier and text != earlier_text:
        for library in vars(earlier).values():
            if isinstance(library, torch.library.Library):
                library._destroy()
    known = set(torch._C._dispatch_get_all_op_names())

    # Compiled from the text, since cached bytecode misses an edit made within the same second.
    module = ModuleType(MODULE_PREFIX + hashlib.sha256(bytes(path)).hexdigest()[:12])
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    try:
        with _beside(path), seeded(0), users_code(path.name):
            exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    except InputError as error:
        if not (earlier and text == earlier_text and _DEFINED_TWICE.search(str(error.__cause__))):
            raise
        module = sys.modules[module.__name__] = earlier
    _earlier_runs[path] = (text, module)
    added = set(torch._C._dispatch_get_all_op_names()) - known
    REGISTERED_BY.update({name.partition(".")[0]: str(path) for name in added})
    return module


def import_function(source: str) -> Callable[..., object]:
    path, name = split_source(source)
    module = import_file(path)
    function = getattr(module, name, None)
    if not callable(function):
        own = [
            key for key, item in vars(module).items() if inspect.isfunction(item) and item.__globals__ is vars(module)
        ]
        problem = (
            f"{path.name} has no function {name!r}.{did_you_mean(name, own)}" if name else "The case names no function."
        )
        raise InputError(f"{problem} Write {path.name}:FUNC. Its functions: {', '.join(own) or 'none'}.")
    return function


def defaults(factory: Callable[..., object]) -> dict[str, object]:
    """The keyword parameters and their defaults. One with no default has None."""
    return {p.name: None if p.default is p.empty else p.default for p in _keywords(factory)}


def choices(factory: Callable[..., object]) -> dict[str, tuple[object, ...]]:
    """The values that each parameter may take, for those that are annotated with a Literal."""
    try:
        hints = typing.get_type_hints(getattr(factory, "func", factory))
    except (NameError, TypeError):  # An annotation may name what is imported for type checkers only.
        return {}
    return {name: typing.get_args(hint) for name, hint in hints.items() if typing.get_origin(hint) is typing.Literal}


def checked_settings(factory: Callable[..., object], settings: Mapping[str, object], name: str) -> dict[str, object]:
    known = defaults(factory)
    if not any(p.kind is p.VAR_KEYWORD for p in inspect.signature(factory).parameters.values()):
        for key in settings:
            if key not in known:
                valid = f"Its settings: {', '.join(known)}." if known else "It has no settings."
                raise InputError(f"{name} has no setting {key!r}.{did_you_mean(key, known)} {valid}")
    for parameter in _keywords(factory):
        if parameter.default is parameter.empty and parameter.name not in settings:
            raise InputError(f"{name} needs a value for {parameter.name}. Pass --set {parameter.name}=VALUE.")
    return {key: _like_default(key, value, known.get(key)) for key, value in settings.items()}


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of torch, Python and NumPy, and put back their states afterwards."""
    numpy = sys.modules.get("numpy")  # torch has imported it, if it is installed
    python_state = random.getstate()
    numpy_state = numpy.random.get_state() if numpy else None
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices=gpus, device_type="cuda"):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            if numpy:
                numpy.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(python_state)
        if numpy:
            numpy.random.set_state(numpy_state)


def _keywords(factory: Callable[..., object]) -> list[inspect.Parameter]:
    parameters = inspect.signature(factory).parameters.values()
    return [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def _like_default(key: str, value: object, default: object) -> object:
    """A command line cannot spell a dtype, and the text "false" would count as true."""
    if isinstance(value, str) and isinstance(default, torch.dtype):
        return parse_dtype(value, key)
    if isinstance(value, str) and isinstance(default, bool):
        if value.lower() not in ("true", "false"):
            raise InputError(f"{key}={value!r} is neither True nor False. Use one of those.")
        return value.lower() == "true"
    return value


@contextmanager
def users_code(name: str) -> Iterator[None]:
    try:
        yield
    except WorkbenchError:
        raise
    except SyntaxError as error:
        where = f" at {error.filename}, line {error.lineno}" if error.filename else ". Save it as UTF-8 text"
        raise InputError(f"{name} failed{where}: {type(error).__name__}: {error.msg}") from error
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        libraries = (sysconfig.get_path("stdlib"), str(Path(torch.__file__).parents[1]), __file__, "<frozen")
        frame = ([frame for frame in frames if not frame.filename.startswith(libraries)] or frames)[-1]
        message = f"{name} failed at {frame.filename}, line {frame.lineno}: {type(error).__name__}: {error}"
        if frame.line:
            message += f"\n    {frame.line}"
        if isinstance(error, SystemExit):
            message += '\nPut the code that runs it as a script under `if __name__ == "__main__":`.'
        raise InputError(message) from error


@contextmanager
def _beside(path: Path) -> Iterator[None]:
    """Let the file import its neighbours, as they are now."""
    folder = path.resolve().parent
    if str(folder) in sys.path:
        sys.path.remove(str(folder))
    sys.path.insert(0, str(folder))  # It stays: a forward method may import, too.
    # One neighbour may hold names from another, so all go when one is stale.
    if any(_is_stale(name, folder) for name in _neighbours):
        for name in _neighbours:
            sys.modules.pop(name, None)
        _neighbours.clear()
    importlib.invalidate_caches()

    before = set(sys.modules)
    arguments = sys.argv
    no_bytecode = sys.dont_write_bytecode
    sys.argv = [str(path)]  # The file's own argparse must not see our arguments.
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.argv, sys.dont_write_bytecode = arguments, no_bytecode
        for name in set(sys.modules) - before:
            top = name.partition(".")[0]
            file = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
            if top != "workbench" and (file == folder / f"{top}.py" or folder / top in file.parents):
                _neighbours[name] = (folder, file, _state(file))


def _is_stale(name: str, folder: Path) -> bool:
    home, file, state = _neighbours[name]
    shadowed = home != folder and (folder / file.relative_to(home)).exists()
    return shadowed or _state(file) != state


def _state(file: Path) -> tuple[int, int] | None:
    return (file.stat().st_mtime_ns, file.stat().st_size) if file.exists() else None
