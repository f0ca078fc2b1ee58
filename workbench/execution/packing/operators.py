"""Finds out how a worker can get the operators that were added to torch in the user's process.

A pickle names an operator but does not define it, and torch does not record who did. So we look for its definition.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterator
from types import ModuleType

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef

from workbench.cases.script import REGISTERED_BY
from workbench.execution.packing.pickling import is_importable, pack
from workbench.graph.ir import DEFINED_IN, Graph
from workbench.worker.fingerprint import VERSIONED
from workbench.worker.protocol.blobs import Blobs
from workbench.worker.protocol.forms import Operators
from workbench.worker.user_code.dependency_walk import is_users_module
from workbench.worker.user_code.operators import define_custom_op

_BUILT_IN = ("aten", "prim", "prims")
_CALL = re.compile(rb"\bops\.(\w+)\.(\w+)")


def mentioned_in(pickled: bytes, sources: bytes) -> set[str]:
    """The added operators, as "namespace::name", that a model's pickle or the user's source files name.

    Every worker must import what defines each of them, which can take seconds, so a stray word must not count.
    """
    names = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    added = {name for name in names if name.partition("::")[0] not in _BUILT_IN}
    # Compiled code holds the two parts of a name apart.
    occurs = functools.cache(lambda word: word.encode() in pickled)
    spelled_out = {b"::".join(parts).decode() for parts in _CALL.findall(sources)}
    # Some quantized operators are called add, as aten's is. An exported model holds their names whole.
    whole = {name for name in added if name.split("::")[0] in DEFINED_IN and f"aten::{name.split('::')[1]}" in names}
    parts = {name: [name.replace("::", ".")] if name in whole else name.split("::") for name in added}
    return {name for name in added if name in spelled_out or all(map(occurs, parts[name]))}


def how_to_register(names: Collection[str], blobs: Blobs) -> Operators:
    added = sorted(name for name in names if name.partition("::")[0] not in _BUILT_IN)
    # ExecuTorch adds overloads to torch's quantized operators, and takes far longer to import than their own module.
    definitions = sorted(_library_definitions() if added else (), key=lambda d: d[1].__name__ in DEFINED_IN.values())
    defined_in = dict(definitions)
    modules = []
    files = []
    copies = []
    code: list[object] = []
    for name in added:
        namespace = name.partition("::")[0]
        custom = OPDEFS.get(name)
        home = sys.modules.get(custom._init_fn.__module__) if custom else defined_in.get(name)
        if custom and (home is None or home.__name__ == "__main__" or "<locals>" in custom._init_fn.__qualname__):
            copies.append(_copy_of(custom))
        elif home and is_importable(home.__name__):
            modules.append(home.__name__)
            if is_users_module(home):
                code += [custom] if custom else filter(inspect.isfunction, vars(home).values())
        elif file := (home and home.__file__) or REGISTERED_BY.get(name):
            files.append(file)
        elif namespace in sys.modules:  # an extension, such as torchvision, that defines its operators in C++
            modules.append(namespace)
    return Operators(
        tuple(dict.fromkeys(modules)),
        tuple(dict.fromkeys(files)),
        pack(copies, blobs) if copies else None,
        pack(code, blobs) if code else None,
    )


def calls_only_known_operators(graph: Graph) -> bool:
    """A graph names any other, but does not hold its code, so nothing that is made of it may be cached."""
    return all(node.site.op.partition(".")[0] in VERSIONED for node in graph.nodes)


def _library_definitions() -> Iterator[tuple[str, ModuleType]]:
    """Each operator that a module's own `torch.library.Library` defines. A notebook cannot be run again."""
    library = torch.library.Library
    for name, module in list(sys.modules.items()):
        if name == "__main__" or not isinstance(module, ModuleType):
            continue
        for value in list(vars(module).values()):
            if type(value) is library:
                yield from ((operator.partition(".")[0], module) for operator in value._op_defs)


def _copy_of(custom: CustomOpDef) -> Callable[[], object]:
    """A call that defines the operator again, from its own functions."""
    kernels = {
        device: inspect.getclosurevars(inspect.unwrap(wrapped)).nonlocals["fn"]
        for device, wrapped in custom._backend_fns.items()
    }
    return functools.partial(define_custom_op, custom._qualname, custom._schema, kernels, custom._abstract_fn)
