"""Prints a user's function with all that it needs, and nothing else of its file or notebook.

The rest may be the user's private model, and a reproducer is attached to public issues.
"""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import inspect
import linecache
import symtable
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from types import FunctionType, ModuleType

import torch

from workbench.results.errors import UnavailableError

DEFINES = "own_export"  # the function that the source defines, which returns the user's
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib"))


def function_source(function: Callable[..., object]) -> str:
    """Raises UnavailableError if it needs something that source cannot hold."""
    printer = _Printer()
    result = printer.expression(function, "export")
    # One function holds it all, so that the user's names cannot clash with those of a script.
    (wrapper,) = ast.parse(f"def {DEFINES}():\n    return {result}").body
    assert isinstance(wrapper, ast.FunctionDef)
    wrapper.body[:0] = [statement for text in (*printer.imports, *printer.lines) for statement in ast.parse(text).body]
    return ast.unparse(wrapper) + "\n"


class _Printer:
    def __init__(self) -> None:
        self.imports: dict[str, None] = {}
        self.lines: list[str] = []
        self.bound: dict[str, object] = {}

    def expression(self, value: object, hint: str) -> str:
        """Source for the value. `hint` is what the user calls it."""
        if isinstance(value, enum.Enum):
            return f"{self.expression(type(value), hint)}.{value.name}"
        if isinstance(value, torch.dtype | torch.memory_format):
            self.imports["import torch"] = None
            return str(value)
        if isinstance(value, PurePath):
            self.imports["import pathlib"] = None
            return f"pathlib.Path({str(value)!r})"
        if isinstance(value, functools.partial):
            self.imports["import functools"] = None
            arguments = [self.expression(item, hint) for item in (value.func, *value.args)]
            arguments += [f"{key}={self.expression(item, key)}" for key, item in value.keywords.items()]
            return f"functools.partial({', '.join(arguments)})"
        if isinstance(value, type) or inspect.isroutine(value):
            return self._definition(value, hint)
        with contextlib.suppress(ValueError, SyntaxError, RuntimeError):
            if type(same := ast.literal_eval(repr(value))) is type(value) and same == value:
                return repr(value)
        raise UnavailableError(f"{hint} is a {type(value).__name__}, which a script cannot hold")

    def _definition(self, value: type | Callable[..., object], hint: str) -> str:
        name = value.__name__
        home = sys.modules.get(getattr(value, "__module__", None) or "")
        if home and _is_installed(home):
            module, name = _import_of(value, home, hint)
            if self._claim(name, value):
                self.imports[f"from {module} import {name}"] = None
            return name
        tree, scope = _source_of(value, hint)
        if isinstance(tree, ast.Lambda):
            self._needs(tree, scope)
            return ast.unparse(tree)
        if self._claim(name, value):
            self._needs(tree, scope)
            self.lines.append(ast.unparse(tree))
        return name

    def _needs(self, tree: ast.AST, scope: Mapping[str, object]) -> None:
        """Print whatever this code reads from outside."""
        for name in _free_names(tree):
            if name in scope and not name.startswith("__"):
                self._bind(name, scope)
        for node in ast.walk(tree):  # A package's modules are there only once something has imported them.
            top, _, rest = ast.unparse(node).partition(".") if isinstance(node, ast.Attribute) else ("", "", "")
            if isinstance(module := scope.get(top), ModuleType) and module.__name__ == top and top != "torch":
                self.imports.update({f"import {top}.{rest}": None} if f"{top}.{rest}" in sys.modules else {})

    def _bind(self, name: str, scope: Mapping[str, object]) -> None:
        value = scope[name]
        if isinstance(value, ModuleType):
            if not _is_installed(value):
                raise UnavailableError(f"it uses your module {name}. Write `from {name} import ...` instead")
            if self._claim(name, value):
                alias = "" if name == value.__name__ else f" as {name}"
                self.imports[f"import {value.__name__}{alias}"] = None
            return
        if name in self.bound and not self._claim(name, value):
            return
        try:
            if (text := self.expression(value, name)) != name and self._claim(name, value):
                self.lines.append(f"{name} = {text}")
        except UnavailableError:
            if isinstance(value, torch.nn.Module | torch.Tensor) or not (statement := _origin(name, scope)):
                raise
            if self._claim(name, value):
                self._needs(statement, scope)
                self.lines.append(ast.unparse(statement))

    def _claim(self, name: str, value: object) -> bool:
        """Whether the name is new."""
        if name in self.bound and self.bound[name] is not value:
            raise UnavailableError(f"it uses two things that are both called {name}")
        is_new = name not in self.bound
        self.bound[name] = value
        return is_new


def _is_installed(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    if not file:  # It is built in, or a package of no file, or else a notebook.
        return module.__name__ != "__main__"
    return module.__name__ != "__main__" and (file.startswith(_INSTALLED) or "site-packages" in file)


def _import_of(value: object, home: ModuleType, hint: str) -> tuple[str, str]:
    """The shortest module of its package that has it, and its name there. A decorator may have given it another."""
    package = home.__name__.partition(".")[0]
    names = (getattr(value, "__name__", hint), hint)
    modules = sorted((name for name in list(sys.modules) if name.partition(".")[0] == package), key=len)
    for name in names:
        for module in modules:
            if getattr(sys.modules[module], "__dict__", {}).get(name) is value:
                return module, name
    raise UnavailableError(f"{hint} cannot be imported from {package} by any name")


def _source_of(value: object, hint: str) -> tuple[ast.AST, Mapping[str, object]]:
    """The definition of a function or a class, and what its names stand for."""
    parts = vars(value).values() if isinstance(value, type) else [value]
    members = [getattr(each, "__func__", each) for each in parts]
    plain = (inspect.unwrap(member) for member in members if callable(member))
    functions = [each for each in plain if isinstance(each, FunctionType) and linecache.getlines(_file(each))]
    if inspect.ismethod(value) or not functions:
        with contextlib.suppress(OSError, TypeError):
            if isinstance(value, type):
                return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0], vars(sys.modules[value.__module__])
        raise UnavailableError(f"the source of {hint} cannot be found")
    scope = dict(functions[0].__globals__)
    for function in functions:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            scope[name] = cell.cell_contents
    # A class of a notebook has no file of its own, so it is found by the line of a method.
    line = functions[0].__code__.co_firstlineno
    name = getattr(value, "__name__", "")
    found = [
        node
        for node in ast.walk(ast.parse("".join(linecache.getlines(_file(functions[0])))))
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == name
        and min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) <= line <= (node.end_lineno or 0)
    ]
    if len(found) != 1:
        raise UnavailableError(f"the source of {hint} cannot be found")
    return found[0], scope


def _file(function: FunctionType) -> str:
    return function.__code__.co_filename


def _free_names(tree: ast.AST) -> Iterator[str]:
    """The names that this code takes from outside. Python's own compiler tells them from its local ones."""

    def outside(table: symtable.SymbolTable) -> Iterator[str]:
        yield from (each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced())
        for child in table.get_children():
            yield from outside(child)

    return iter(sorted(set(outside(symtable.symtable(ast.unparse(tree), "<export>", "exec")))))


def _origin(name: str, scope: Mapping[str, object]) -> ast.stmt | None:
    """The last import or assignment that made this global, in its file or in the cells that a notebook has run."""
    cells = scope.get("_ih") or ["".join(linecache.getlines(str(scope.get("__file__"))))]
    assert isinstance(cells, list)
    found: ast.stmt | None = None
    for cell in cells:
        with contextlib.suppress(SyntaxError):
            for statement in ast.parse(cell).body:
                match statement:
                    case ast.Assign(targets=[ast.Name(target)]) | ast.AnnAssign(ast.Name(target)) if target == name:
                        found = statement
                    case ast.ImportFrom(module, aliases, 0):
                        if own := [alias for alias in aliases if (alias.asname or alias.name) == name]:
                            found = ast.ImportFrom(module, own, 0)
    return found
