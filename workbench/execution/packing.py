"""Packs a user's model for workers in the same Python environment."""

from __future__ import annotations

import hashlib
import importlib.machinery
import io
import marshal
import sys
import sysconfig
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, ModuleType

import cloudpickle
import torch
from torch import nn

from workbench.cases.case import Sample
from workbench.results.errors import InputError, UnavailableError
from workbench.worker.blobs import Blob, Blobs
from workbench.worker.forms import Pickled

# Importing these takes seconds and opens no device, so the launcher does it once.
_LIBRARIES = ("diffusers", "transformers", "torchao", "timm")
_registry_lock = threading.Lock()


def pack(stages: Mapping[str, nn.Module], samples: list[Sample], blobs: Blobs) -> Pickled:
    """The pickle is named by its hash. It refers to tensors by theirs, so its name covers them too."""
    buffer = io.BytesIO()
    try:
        with _by_value(_unimportable(stages)):
            _Pickler(buffer, blobs).dump((dict(stages), samples))
        name = hashlib.sha256(buffer.getbuffer()).hexdigest()[:32]
        (blobs.folder / name).write_bytes(buffer.getbuffer())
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


def libraries_of(stages: Mapping[str, nn.Module]) -> list[str]:
    return sorted(name for name in _defining_modules(stages) if name.partition(".")[0] in _LIBRARIES)


def code_digest(stages: Mapping[str, nn.Module]) -> str:
    """Covers code that runs only under export, which a trace does not see."""
    hasher = hashlib.sha256()
    for name in sorted(_defining_modules(stages)):
        file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
        hasher.update(file.read_bytes() if file.is_file() else b"")
    for kind in dict.fromkeys(type(module) for stage in stages.values() for module in stage.modules()):
        code = getattr(kind.forward, "__code__", None)
        if code and kind.__module__ == "__main__":
            hasher.update(code.co_code + repr([c for c in code.co_consts if not hasattr(c, "co_code")]).encode())
    return hasher.hexdigest()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, blobs: Blobs) -> None:
        super().__init__(file)
        self.blobs = blobs
        self.seen: dict[int, tuple[torch.Tensor, tuple[int, Blob]]] = {}

    def reducer_override(self, item: object) -> object:
        # cloudpickle drops a function's file name, which a culprit's source line needs.
        return (marshal.loads, (marshal.dumps(item),)) if isinstance(item, CodeType) else super().reducer_override(item)

    def persistent_id(self, item: object) -> tuple[int, Blob] | None:
        if type(item) is not torch.Tensor or item.layout != torch.strided or item.is_quantized:
            return None
        if id(item) not in self.seen:
            self.seen[id(item)] = (item, (len(self.seen), self.blobs.put(item.detach().cpu())))
        return self.seen[id(item)][1]


def _defining_modules(stages: Mapping[str, nn.Module]) -> set[str]:
    parts = [part for stage in stages.values() for part in (*stage.modules(), *stage.parameters())]
    return {kind.__module__ for part in parts for kind in type(part).__mro__}


def _unimportable(stages: Mapping[str, nn.Module]) -> list[ModuleType]:
    """Modules that a worker would not find by their name, such as a file that was loaded by its path."""
    installed = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), sysconfig.get_path("stdlib"))
    found = []
    for name in _defining_modules(stages):
        module, top = sys.modules.get(name), name.partition(".")[0]
        file = getattr(module, "__file__", None) or ""
        if module is None or top in ("__main__", "builtins", "workbench", "torch") or file.startswith(installed):
            continue
        spec = importlib.machinery.PathFinder.find_spec(top)
        is_package = spec is not None and spec.origin is not None and spec.submodule_search_locations is not None
        if not is_package and "site-packages" not in file and (spec is None or spec.origin != file):
            found.append(module)
    return found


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
