"""Packs a user's model for workers in the same Python environment."""

from __future__ import annotations

import functools
import hashlib
import importlib
import importlib.machinery
import io
import marshal
import operator
import pickle
import sys
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import cloudpickle
import psutil
import torch
from torch import fx, nn
from torch._library.custom_ops import CustomOpDef
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket, _OpNamespace
from torch.nn.utils import parametrize

from workbench.cases.case import Sample
from workbench.cases.exported import picklable_copy
from workbench.cases.script import MODULE_PREFIX
from workbench.execution.packing.library_patches import library_patches
from workbench.execution.resources import check_disk
from workbench.graph.flat import without_tensors
from workbench.graph.tracing.observables import is_plain
from workbench.results.errors import InputError, UnavailableError
from workbench.worker.models import Bundle, Patch, restore_parametrized, with_patches
from workbench.worker.protocol.blobs import Blob, Blobs
from workbench.worker.protocol.forms import Pickled
from workbench.worker.user_code.dependency_walk import (
    Definition,
    DependencyWalk,
    file_of,
    is_users_file,
    is_users_module,
)
from workbench.worker.user_code.module_matching import HeldValue, find

# Importing these takes seconds and opens no device, so the launcher does it once.
_LIBRARIES = ("diffusers", "transformers", "torchao", "timm")
_EVERYWHERE = ("builtins", "workbench", "torch")  # every worker has these
_registry_lock = threading.Lock()


def pack_case(
    stages: Mapping[str, nn.Module],
    samples: list[Sample],
    blobs: Blobs,
    dtype: torch.dtype | None = None,
    *,
    patched: bool = True,
) -> Pickled:
    """Parameters that workers will narrow to `dtype` are saved so, which spares each worker a copy of the model.

    Unless `patched`, workers get the model's libraries as they are installed.
    """
    parts = [part for stage in stages.values() for part in stage.modules()]
    parameters = {id(own): own for part in parts for own in part.parameters(recurse=False) if type(own) is nn.Parameter}
    casts_plainly = all(type(part)._apply is nn.Module._apply for part in parts)
    check_disk(blobs.folder, parameters.values(), dtype if casts_plainly else None)
    narrowed = {
        key: dtype
        for key, own in parameters.items()
        if casts_plainly and dtype and is_plain(own) and own.is_floating_point() and dtype.itemsize < own.element_size()
    }
    # Each call brings its own tensors. With them in here, every fresh copy of the model would read all the samples.
    bundle = dict(stages), without_tensors(samples)
    patches = library_patches({kind for part in parts for kind in type(part).__mro__}) if patched else []
    return pack(_Patched(patches, bundle) if patches else bundle, blobs, _defining_modules(stages), narrowed)


@dataclass(frozen=True)
class _Patched:
    """It unpickles as the bundle, once the patches are in place."""

    patches: list[Patch]
    bundle: Bundle

    def __reduce__(self) -> tuple[object, ...]:
        return with_patches, (self.patches, self.bundle)


def pack(
    value: object,
    blobs: Blobs,
    modules: Collection[str] = (),
    narrowed: Mapping[int, torch.dtype] | None = None,
    *,
    for_a_worker: bool = True,
) -> Pickled:
    """The code of those `modules` that a worker cannot import goes into the pickle.

    The pickle is named by its hash. It refers to tensors by theirs, so its name covers them too.
    `narrowed` has a dtype for some parameters, by their ids. A pickle `for_a_worker` begins with what it needs of the
    user's importable modules, as this process holds them.
    """
    buffer = io.BytesIO()
    case_files = [name for name in list(sys.modules) if name.startswith(MODULE_PREFIX)]
    unimportable = [sys.modules[name] for name in {*modules, *case_files} if not is_importable(name)]
    try:
        with _by_value(unimportable):
            pickler = _Pickler(buffer, blobs, narrowed or {})
            pickler.dump(value)
        held = _held(pickler.code, blobs) if for_a_worker else []
        content = pickle.dumps((held, _start_of_this_process())) + buffer.getvalue()
        name = hashlib.sha256(content).hexdigest()[:32]
        (blobs.folder / name).write_bytes(content)
    except OSError as error:
        raise UnavailableError(
            f"Cannot write to {blobs.folder}: {error.strerror}. Point TMPDIR at more space."
        ) from None
    except Exception as error:
        raise InputError(
            f"The model cannot be copied to a worker process ({type(error).__name__}: {error}). "
            "Take open files, locks and the like out of its attributes, and give it real weights."
        ) from None
    return Pickled(name)


def _held(code: Sequence[object], blobs: Blobs) -> list[HeldValue]:
    """What this code reads of the modules that a worker will import from the user's files."""
    reach = DependencyWalk(into_imports=True)
    found = []
    reach.describe(code)
    for each in reach.definitions():
        module = sys.modules.get(each.module)
        if not is_users_module(module) or each.module == "__main__" or not is_importable(each.module):
            continue
        if find(each.module, each.path.split(".")) is each.value:
            own = DependencyWalk()
            description = own.describe(each.value)
            value = _value_of(each, blobs)
            found.append(HeldValue(each.module, file_of(module), each.path, description, value, own.has_tensors))
    return found


def _value_of(definition: Definition, blobs: Blobs) -> Pickled | None:
    """None where a pickle would only name what the worker has imported already, or where none can be made."""
    value = definition.value
    if isinstance(value, type) and (value.__module__, value.__qualname__) == (definition.module, definition.path):
        return None
    scope = vars(sys.modules[definition.module])
    if isinstance(value, FunctionType) and value.__globals__ is scope and value.__qualname__ == definition.path:
        return None
    try:
        return pack(value, blobs, for_a_worker=False)
    except InputError:
        return None


def _start_of_this_process() -> float:
    return psutil.Process().create_time() - 1  # The system gives it to about a second.


def libraries_of(stages: Mapping[str, nn.Module]) -> list[str]:
    return sorted(name for name in _defining_modules(stages) if name.partition(".")[0] in _LIBRARIES)


def users_sources() -> bytes:
    """The text of every imported module that is not part of an installed package."""
    modules = (module for name, module in list(sys.modules.items()) if name.partition(".")[0] not in _EVERYWHERE)
    files = {vars(module).get("__file__") or "" for module in modules if isinstance(module, ModuleType)}
    own = (Path(file) for file in files if file.endswith(".py") and is_users_file(file))
    return b"".join(file.read_bytes() for file in own if file.is_file())


def is_importable(name: str) -> bool:
    """False for a module that a worker would not find by its name, such as a file that was loaded by its path."""
    module = sys.modules.get(name)
    top = name.partition(".")[0]
    file = getattr(module, "__file__", None) or ""
    if module is None or top in ("__main__", *_EVERYWHERE) or not is_users_file(file):
        return True  # cloudpickle sees to `__main__` by itself
    spec = importlib.machinery.PathFinder.find_spec(top)
    is_package = spec is not None and spec.origin is not None and spec.submodule_search_locations is not None
    return is_package or (spec is not None and spec.origin == file)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, blobs: Blobs, narrowed: Mapping[int, torch.dtype]) -> None:
        super().__init__(file)
        self.blobs, self.narrowed = blobs, narrowed
        self.code: list[object] = []  # the functions, classes and modules that it has met
        self.seen: dict[int, tuple[torch.Tensor, tuple[int, Blob]]] = {}

    def reducer_override(self, item: object) -> object:
        if isinstance(item, FunctionType | type | ModuleType | CustomOpDef):
            self.code.append(item)
        # A notebook's function that wraps a module's has taken its name, under which a worker would find the original.
        if isinstance(item, FunctionType) and _is_from_a_script(item) and hasattr(item, "__wrapped__"):
            return self._dynamic_function_reduce(item)
        if isinstance(item, CodeType):  # cloudpickle drops its file name, which a culprit's source line needs
            return marshal.loads, (marshal.dumps(item),)
        if isinstance(item, nn.Parameter) and id(item) in self.narrowed:
            rebuild, (values, *rest) = item.__reduce_ex__(cloudpickle.DEFAULT_PROTOCOL)
            self._put(values, self.narrowed[id(item)])
            return rebuild, (values, *rest)
        if path := _path_in_torch(item):
            return functools.reduce, (getattr, path.split("."), torch)
        # Some of torch's modules, such as its configurations, are of classes that cloudpickle takes for plain objects.
        if isinstance(item, ModuleType) and type(item) is not ModuleType and sys.modules.get(item.__name__) is item:
            return importlib.import_module, (item.__name__,)
        if isinstance(item, fx.GraphModule) and (copy := picklable_copy(item)):
            return operator.getitem, ([copy], 0)  # unpickles as the copy itself
        if isinstance(item, nn.Module) and parametrize.is_parametrized(item):  # as by weight_norm; torch refuses these
            kind = parametrize.type_before_parametrizations(item)
            return object.__new__, (kind,), vars(item), None, None, restore_parametrized
        return super().reducer_override(item)

    def persistent_id(self, item: object) -> tuple[int, Blob] | None:
        if type(item) is not torch.Tensor or item.layout != torch.strided or item.is_quantized:
            return None
        return self._put(item, item.dtype)

    def _put(self, tensor: torch.Tensor, dtype: torch.dtype) -> tuple[int, Blob]:
        if id(tensor) not in self.seen:
            self.seen[id(tensor)] = (tensor, (len(self.seen), self.blobs.put(tensor.detach().to("cpu", dtype))))
        return self.seen[id(tensor)][1]


def _is_from_a_script(function: FunctionType) -> bool:
    return function.__globals__.get("__name__", "__main__").startswith(("__main__", MODULE_PREFIX))


def _defining_modules(stages: Mapping[str, nn.Module]) -> set[str]:
    parts = [part for stage in stages.values() for part in (*stage.modules(), *stage.parameters())]
    return {kind.__module__ for part in parts for kind in type(part).__mro__}


def _path_in_torch(item: object) -> str:
    """Where a worker finds this operator, namespace of operators or memory format; empty for anything else."""
    if isinstance(item, torch.memory_format):  # pickle would look for it in whichever module has imported torch
        return str(item).removeprefix("torch.")
    if isinstance(item, CustomOpDef):
        item = item._opoverload
    if isinstance(item, OpOverload | OpOverloadPacket):
        return f"ops.{item}"
    if isinstance(item, HigherOrderOperator):
        return f"ops.higher_order.{item.name()}"
    if isinstance(item, _OpNamespace):
        return f"ops.{item.name}"
    return "ops" if item is torch.ops else ""


@contextmanager
def _by_value(modules: list[ModuleType]) -> Iterator[None]:
    with _registry_lock:
        added = [module for module in modules if module.__name__ not in cloudpickle.list_registry_pickle_by_value()]
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)
