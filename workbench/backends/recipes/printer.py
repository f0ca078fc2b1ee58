"""Prints a backend's own `load` method as a recipe: source that needs only torch and the engine.

An engine is thus written once, and a reproducer holds the very lines that ran. Printing follows four rules:

1. What is known beforehand becomes a literal: `self.option`, properties, keyword-only parameters and the module's
   constants. An `if` on such a value leaves only the branch that is taken.
2. A method or a function of the same module or of the workbench is printed too. It is written in place when its
   arguments have the names of its parameters.
3. Imports at the start of a function move to the top, and the workbench's errors become RuntimeError.
4. Comments on lines of their own stay. Other comments, docstrings and annotations go.
"""

from __future__ import annotations

import ast
import inspect
import itertools
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any

import torch

from workbench.results.errors import WorkbenchError

_SCOPES = (ast.FunctionDef, ast.ClassDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_IMPORTS = (ast.Import, ast.ImportFrom)


class NotPrintable(Exception):
    """The code needs something that a script cannot hold, such as an object that the backend keeps."""


class OperatorName(str):
    """A name such as "aten.gelu.default" that is printed as the operator itself, which this process may not have."""


def print_recipe(load: Callable[..., object], name: str = "load", /, **keywords: object) -> str:
    """Source that defines the function as `name`. `keywords` are the values of its keyword-only parameters."""
    script = _Script()
    definition = _Function(script, load, keywords).printed()
    script.define(name, definition)
    info = getattr(getattr(load, "__self__", None), "engine_info", None)
    return script.text(info.no_telemetry if info else {})


class _Script:
    def __init__(self) -> None:
        self.imports = ["import torch"]
        self.definitions: dict[str, str] = {}

    def define(self, name: str, definition: ast.FunctionDef) -> None:
        definition.name = name
        for node in ast.walk(definition):
            match node:
                case ast.Call(args=[ast.GeneratorExp() as only], keywords=[]):  # it needs no brackets of its own
                    node.args = [ast.Name(ast.unparse(only)[1:-1])]
        text = ast.unparse(ast.fix_missing_locations(definition))
        if self.definitions.setdefault(name, text) != text:
            raise NotPrintable(f"two functions are called {name}")

    def text(self, variables: Mapping[str, str]) -> str:
        """The variables are set before the engine is imported."""
        imports = dict.fromkeys([*self.imports, "import os"] if variables else self.imports)
        standard = sorted(line for line in imports if line.split()[1].split(".")[0] in sys.stdlib_module_names)
        standard.sort(key=lambda line: line.startswith("from"))
        settings = [f"os.environ[{name!r}] = {value!r}" for name, value in variables.items()]
        others = [line for line in imports if line not in standard]
        head = "\n\n".join("\n".join(lines) for lines in (standard, [*settings, *others]) if lines)
        return "\n\n\n".join([head, *self.definitions.values()]) + "\n"


class _Function(ast.NodeTransformer):
    """Rewrites one function by the rules above."""

    def __init__(self, script: _Script, function: Callable[..., object], keywords: Mapping[str, object]) -> None:
        plain = getattr(function, "__func__", function)
        if not isinstance(plain, FunctionType) or plain.__closure__:
            raise NotPrintable(f"{function} is no plain function")
        self.script, self.function = script, plain
        source = textwrap.dedent(inspect.getsource(plain))
        self.lines = source.splitlines()
        (tree,) = ast.parse(source).body
        assert isinstance(tree, ast.FunctionDef)
        self.tree = tree
        self.known = {**(plain.__kwdefaults__ or {}), **keywords}
        if inspect.ismethod(function):
            self.known[tree.args.args.pop(0).arg] = function.__self__
        tree.args.kwonlyargs, tree.args.kw_defaults = [], []
        self.locals = _assigned([tree.args, *tree.body])
        if self.locals & self.known.keys():
            raise NotPrintable(f"{plain.__name__} assigns to a name whose value is bound")

    def printed(self) -> ast.FunctionDef:
        read_before = _read(self.tree.body)
        self.visit(self.tree)
        unused = read_before - _read(self.tree.body)
        while isinstance(self.tree.body[0], _IMPORTS):
            self._import(self.tree.body.pop(0), lambda name: name not in unused)
        return self.tree

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr) and self._is_known(node):
            return _literal(self._value(node))
        if isinstance(node, ast.Attribute | ast.Subscript) and self._is_known(node.value):
            changes_it = isinstance(node, ast.Attribute) or not isinstance(node.ctx, ast.Load)
            if changes_it and isinstance(self._value(node.value), list | dict | set):
                raise NotPrintable(f"{ast.unparse(node)} may keep state between calls")
        if not isinstance(node, ast.stmt):
            return super().visit(node)
        above = (line.strip() for line in reversed(self.lines[: node.lineno - 1]))
        comments = reversed(list(itertools.takewhile(lambda line: line.startswith("#"), above)))
        result = self._in_place(node)
        result = super().visit(node) if result is None else result
        statements = result if isinstance(result, list) else [result]
        # A syntax tree has no comments, but a name is printed just as it is spelled.
        return [*(ast.Expr(ast.Name(line)) for line in comments if statements), *statements]

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns, node.args = None, self.visit(node.args)
        node.body = self._block(node.body[ast.get_docstring(node) is not None :]) or [ast.Pass()]
        return node

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return self.generic_visit(ast.Assign([node.target], node.value or ast.Constant(None)))

    def visit_Global(self, node: ast.Global) -> ast.AST:
        raise NotPrintable(f"{node.names[0]} keeps state between calls")

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        if not self._is_known(node.test):
            return self.generic_visit(node)
        return self._block(node.body if self._value(node.test) else node.orelse)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST | list[ast.stmt]:
        if not self._is_known(node.test):
            return self.generic_visit(node)
        return self.visit(node.body if self._value(node.test) else node.orelse)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if callee := self._callee(node):
            return self._call(node, callee.printed())
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name))]):
                return ast.Attribute(owner, name)
        keywords = []
        for keyword in node.keywords:
            if keyword.arg is None and isinstance(keyword.value, ast.Dict):  # **{"mode": "x"} reads better as mode="x"
                keywords += [ast.keyword(key, _literal(v)) for key, v in ast.literal_eval(keyword.value).items()]
            else:
                keywords.append(keyword)
        node.keywords = keywords
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in self.locals or node.id not in self.function.__globals__:
            return node
        value = self.function.__globals__[node.id]
        if isinstance(value, type) and issubclass(value, WorkbenchError):
            return ast.Name("RuntimeError")
        if isinstance(value, str | int | float | tuple):
            return _literal(value)
        if self._is_printed_too(value):
            return self._defined(_Function(self.script, value, {}).printed())
        module = ast.parse(inspect.getsource(sys.modules[self.function.__module__]))
        imports = [line for line in module.body if isinstance(line, _IMPORTS) and node.id in _assigned([line])]
        if not imports:
            raise NotPrintable(f"{node.id} is neither a function, a constant nor an import")
        for line in imports:
            self._import(line, lambda name: name == node.id)
        return node

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Up to the first `return` that is sure to be reached."""
        block: list[ast.stmt] = []
        for statement in statements:
            if not block or not isinstance(block[-1], ast.Return):
                block += self.visit(statement)
        return block

    def _is_known(self, node: ast.expr) -> bool:
        """Whether it can be worked out now, with no call that might have an effect."""
        names = _read([node])
        changes = any(isinstance(part, ast.Call | ast.Starred | ast.Store | ast.Del) for part in ast.walk(node))
        return bool(names) and names <= self.known.keys() and not changes

    def _value(self, node: ast.expr) -> object:
        return eval(ast.unparse(node), dict(self.known))  # the backend's own source, never a saved text

    def _is_printed_too(self, value: object) -> bool:
        home = value.__module__ if inspect.isfunction(value) else ""
        return home == self.function.__module__ or home.startswith("workbench.")

    def _callee(self, call: ast.Call) -> _Function | None:
        if self._is_known(call.func):
            function = self._value(call.func)
        elif isinstance(call.func, ast.Name) and call.func.id not in self.locals:
            function = self.function.__globals__.get(call.func.id)
            function = function if self._is_printed_too(function) else None
        else:
            return None
        if not (inspect.isfunction(function) or inspect.ismethod(function)):
            return None
        if not all(keyword.arg and self._is_known(keyword.value) for keyword in call.keywords):
            raise NotPrintable(f"{ast.unparse(call)} passes a keyword that is not known beforehand")
        return _Function(self.script, function, {str(k.arg): self._value(k.value) for k in call.keywords})

    def _call(self, call: ast.Call, definition: ast.FunctionDef) -> ast.expr:
        match definition.body:
            case [ast.Return(ast.expr() as value)] if _passes_own_names(call, definition):
                return value
        call.keywords = []
        call.func = ast.Constant(None)
        self.generic_visit(call)
        call.func = self._defined(definition)
        return call

    def _in_place(self, statement: ast.stmt) -> list[ast.stmt] | None:
        """The body of the function that this statement calls, if it can stand here."""
        if not isinstance(statement, ast.Assign | ast.Expr | ast.Return) or not isinstance(statement.value, ast.Call):
            return None
        if (callee := self._callee(statement.value)) is None:
            return None
        definition = callee.printed()
        *body, last = definition.body
        body, result = (body, last.value) if isinstance(last, ast.Return) else (definition.body, None)
        targets = _assigned(statement.targets) if isinstance(statement, ast.Assign) else set()
        own = list(_same_scope(body))
        clashes = ({_target(part) for part in own} & self.locals) - targets
        leaves_early = any(isinstance(part, ast.Return | ast.Yield) for part in own)
        if clashes or leaves_early or not _passes_own_names(statement.value, definition):
            statement.value = self._call(statement.value, definition)
            return [statement]
        self.locals |= _assigned(body)
        statement.value = result or ast.Constant(None)
        if isinstance(statement, ast.Expr) and result is None:
            return [line for line in body if not isinstance(line, ast.Pass)]
        return body if isinstance(result, ast.Name) and targets == {result.id} else [*body, statement]

    def _defined(self, definition: ast.FunctionDef) -> ast.Name:
        name = definition.name.lstrip("_")
        if name in (*self.locals, "load"):
            name = f"{name}_in_engine"
        self.script.define(name, definition)
        return ast.Name(name)

    def _import(self, line: ast.stmt, is_needed: Callable[[str], bool]) -> None:
        assert isinstance(line, _IMPORTS)
        for alias in line.names:
            if not is_needed(_target(alias)):
                continue
            origin = f"from {'.' * line.level}{line.module or ''} " if isinstance(line, ast.ImportFrom) else ""
            text = f"{origin}import {ast.unparse(alias)}"
            if text.split()[1].split(".")[0] in ("", "workbench"):
                raise NotPrintable(f"a script cannot run {text}")
            self.script.imports.append(text)


def _literal(value: object) -> ast.expr:
    if isinstance(value, OperatorName):
        return ast.Name(f"torch.ops.{value}")
    if isinstance(value, torch.dtype):
        return ast.Name(str(value))
    if type(value) in (list, tuple):
        assert isinstance(value, list | tuple)
        return (ast.List if isinstance(value, list) else ast.Tuple)([_literal(item) for item in value])
    if isinstance(value, dict):
        return ast.Dict([_literal(key) for key in value], [_literal(item) for item in value.values()])
    if value is None or type(value) in (str, bytes, bool, int, float):
        return ast.parse(repr(value), mode="eval").body
    raise NotPrintable(f"a {type(value).__name__} has no literal")


def _passes_own_names(call: ast.Call, definition: ast.FunctionDef) -> bool:
    return ", ".join(map(ast.unparse, call.args)) == ast.unparse(definition.args)


def _same_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES):
            yield from _same_scope(ast.iter_child_nodes(node))


def _read(nodes: Iterable[ast.AST]) -> set[str]:
    return {part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)}


def _assigned(nodes: Iterable[ast.AST]) -> set[str]:
    return {name for node in nodes for part in ast.walk(node) if (name := _target(part))}


def _target(node: ast.AST) -> str:
    """The name that this node assigns to, if any."""
    match node:
        case ast.Name(name, ast.Store()) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
            return name
        case ast.alias(name, asname):
            return asname or name.partition(".")[0]
    return ""
