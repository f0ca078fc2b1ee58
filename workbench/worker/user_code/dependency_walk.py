"""Walks from a model or a function through the user's own code, and describes all that it reads there.

It looks at the objects in memory, not at their files, and two processes that hold the same give the same descriptions.
An installed package is only named.
"""

from __future__ import annotations

import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch._library.custom_ops import CustomOpDef
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from workbench.numerics.layout import quick_digest

_NOT_THE_USERS = (
    *(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib")),
    *(str(package) + os.sep for package in (Path(torch.__file__).parent, Path(__file__).parents[2])),
    "<frozen",
)
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, PurePath, torch.dtype, torch.device)
_WRAPPERS = (staticmethod, classmethod, MethodType)
# Libraries keep these about a model's origin, and they differ from process to process.
_UNSTEADY = ("name_or_path", "_hash", "_use_default_values")
_LONGEST_PATH = 1024  # characters


def is_users_file(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS) and "site-packages" not in file and "dist-packages" not in file


def file_of(module: object) -> str:
    """Empty for a module that has none. It asks no lazy module to load."""
    return (vars(module).get("__file__") or "") if isinstance(module, ModuleType) else ""


def is_users_module(module: object) -> bool:
    return bool(file_of(module)) and is_users_file(file_of(module))


@dataclass(frozen=True, eq=False)
class Definition:
    """A global of a module, or an attribute of a class."""

    module: str
    path: str  # "SCALE", or "Block.forward"
    value: object
    description: str


class DependencyWalk:
    """Whatever `describe` meets of the user's code is followed by `definitions`.

    Args:
        into_imports: Also follow an import inside a function, if this process has made it.
    """

    def __init__(self, *, into_imports: bool = False) -> None:
        self.texts: set[str] = set()  # every short string that was met, which may name a file
        self.imports: set[str] = set()  # the modules that functions import as they run
        self.modules: dict[str, ModuleType] = {}  # those of the user's that were reached
        self.has_tensors = False
        self._into_imports = into_imports
        self._attributes: set[str] = set()  # every name that the code might look up in one of those
        self._described: dict[int, tuple[object, str]] = {}
        self._found: dict[tuple[str, str, int], Definition] = {}
        self._pending: list[tuple[str, str, object]] = []

    def describe(self, value: object) -> str:
        if isinstance(value, str | PurePath) and len(str(value)) < _LONGEST_PATH:
            self.texts.add(str(value))
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) not in self._described:
            self._described[id(value)] = value, "itself"  # The value is kept, so that its id is not used again.
            text = f"{type(value).__name__} {self._parts(value)}"
            self._described[id(value)] = value, hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
        return self._described[id(value)][1]

    def definitions(self) -> list[Definition]:
        found = self._found
        while True:
            for name, module in list(self.modules.items()):
                self._pending += [(name, key, vars(module)[key]) for key in self._attributes & vars(module).keys()]
            fresh = {(name, path, id(value)): value for name, path, value in self._pending}
            fresh = {key: value for key, value in fresh.items() if key not in found and key[1][:2] != "__"}
            self._pending = []
            if not fresh:
                return list(found.values())
            for key in sorted(fresh):
                found[key] = Definition(*key[:2], fresh[key], self.describe(fresh[key]))

    def digest(self) -> str:
        """Of the definitions, whatever their modules are called."""
        described = sorted((each.path, each.description) for each in self.definitions())
        return hashlib.sha256(repr(described).encode()).hexdigest()[:16]

    def named_files(self) -> list[Path]:
        """The files that its strings name: as they stand, beside its code, or in a folder that another names."""
        self.definitions()
        texts = [os.path.expanduser(text) for text in self.texts if text and text.isprintable()]
        folders = {
            "",
            *filter(os.path.isdir, texts),
            *(os.path.dirname(text) for text in texts if text.endswith(".py")),
        }
        paths = {os.path.abspath(os.path.join(folder, text)) for folder in folders for text in texts}
        return sorted(map(Path, filter(os.path.isfile, paths)))

    def _parts(self, value: Any) -> object:
        if isinstance(value, torch.Tensor):
            self.has_tensors = True
            return _contents(value)
        if isinstance(value, ModuleType):
            if is_users_module(value):
                self.modules[value.__name__] = value
            return value.__name__
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, FunctionType | CustomOpDef):
            named = value._init_fn if isinstance(value, CustomOpDef) else value
            if is_users_module(sys.modules.get(named.__module__)):
                self._pending.append((named.__module__, named.__qualname__, value))
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, self.describe(value.co_consts)
        if isinstance(value, dict):
            items = [(key, item) for key, item in list(value.items()) if not str(key).endswith(_UNSTEADY)]
            pairs = [(self.describe(key), self.describe(item)) for key, item in items]
            # The order of layers counts. That of other keys may come from a set, which each process orders anew.
            return pairs if any(isinstance(item, nn.Module) for item in value.values()) else sorted(pairs)
        if isinstance(value, list | tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(self.describe(item) for item in value)
        if isinstance(value, enum.Enum):
            return value.name, self.describe(value.value)
        if type(value).__module__ == "numpy" and hasattr(value, "tobytes") and not value.dtype.hasobject:
            return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if inspect.isbuiltin(value) or isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return value.__name__
        return self.describe(type(value)), self.describe(_held_by(value))

    def _class(self, kind: type) -> object:
        home = sys.modules.get(kind.__module__)
        if home and kind.__module__ != "__main__" and not is_users_module(home):
            return kind.__qualname__
        # Python adds such names to a class as it goes, as when it first pickles an instance.
        own = {key: item for key, item in vars(kind).items() if not key.startswith("__") or inspect.isfunction(item)}
        self._pending.append((kind.__module__, kind.__qualname__, kind))
        self._pending += [(kind.__module__, f"{kind.__qualname__}.{key}", item) for key, item in own.items()]
        return kind.__qualname__, sorted(own), self.describe(kind.__bases__)

    def _function(self, function: FunctionType) -> object:
        code, scope = function.__code__, function.__globals__
        if not is_users_file(code.co_filename):
            return code.co_name, self.describe(vars(function).get("__wrapped__"))
        self.texts.add(code.co_filename)
        for part in _nested(code):
            self._attributes.update(part.co_names, (text for text in part.co_consts if isinstance(text, str)))
            for instruction in dis.get_instructions(part):
                name = instruction.argval
                if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in scope:
                    self._pending.append((scope.get("__name__", ""), name, scope[name]))
                elif instruction.opname == "IMPORT_NAME":
                    self._note_import(name, scope.get("__package__") or "")
        cells = [_in_cell(cell) for cell in function.__closure__ or ()]
        return self.describe((code, function.__defaults__, function.__kwdefaults__, cells))

    def _note_import(self, name: str, package: str) -> None:
        for each in filter(None, (name, f"{package}.{name}".strip("."))):
            self.imports.add(each)
            if self._into_imports:
                self.describe(sys.modules.get(each))


def _held_by(value: Any) -> object:
    """What is inside an object that holds settings or code. Of any other, such as a lock or a logger, nothing."""
    if isinstance(value, _WRAPPERS):
        return value.__func__, getattr(value, "__self__", None)
    if isinstance(value, property):
        return value.fget
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, CustomOpDef):
        return value._init_fn, [
            inspect.getclosurevars(inspect.unwrap(f)).nonlocals for f in value._backend_fns.values()
        ]
    kind = type(value)
    state = getattr(value, "__dict__", {})
    is_users = kind.__module__ == "__main__" or is_users_module(sys.modules.get(kind.__module__))
    is_settings = dataclasses.is_dataclass(value) or kind.__name__.endswith(("Config", "Namespace"))
    if not (is_users or is_settings or isinstance(value, nn.Module | SimpleNamespace)):
        return state.get("__wrapped__")
    if isinstance(value, torch.jit.ScriptModule):
        return value.state_dict()
    if isinstance(value, nn.Module) and "_orig_mod" in value._modules:  # torch.compile has wrapped it.
        return value._orig_mod
    # Hooks are numbered through the whole process.
    hooks = {key: list(item.values()) for key, item in state.items() if "_hooks" in key and isinstance(item, dict)}
    return dict(state) | hooks


def _contents(tensor: torch.Tensor) -> object:
    if is_traceable_wrapper_subclass(tensor):  # a quantized weight, which holds plain tensors
        return [_contents(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.is_meta or tensor.is_nested:
        return str(tensor.dtype)
    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return quick_digest(plain.cpu())


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _in_cell(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # Its variable has not been assigned yet.
        return None
