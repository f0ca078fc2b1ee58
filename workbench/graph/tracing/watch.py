"""Sees each operator that a running model calls, whole (`linear`, not `addmm`), and knows which module called it."""

from __future__ import annotations

import functools
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import fx, nn
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.graph.flat import Flat
from workbench.graph.ir import Site, leaves, replace
from workbench.graph.module import MODULE_PATH

Kwargs = dict[str, object]

CAST = torch.ops.aten.to.dtype  # as autocast calls it
# These change a tensor's shape and none of its values, so they are seen as the views that they stand for.
_VIEWS_IN_PLACE = ("squeeze_", "unsqueeze_", "transpose_", "t_", "swapdims_", "swapaxes_")
_MODULE_CALL = nn.Module._call_impl.__code__
_TORCH = str(Path(torch.__file__).parent) + os.sep
_OURS, _WORKER = (str(Path(__file__).parents[2] / name) + os.sep for name in ("graph", "worker"))
# These run an exported model's operators, so their lines say nothing of the model.
_RUNNERS = tuple(str(Path(__file__).parents[2] / name) for name in ("cases/exported", "formats"))


@dataclass(frozen=True)
class Call:
    op: torch._ops.OpOverload
    args: tuple[object, ...]
    kwargs: Kwargs
    site: Site
    source: tuple[str, int]
    reshapes: torch.Tensor | None = None  # The model called this view in place, so that tensor becomes its result.

    @property
    def tensors(self) -> list[torch.Tensor]:
        return list({id(t): t for t in leaves((self.args, self.kwargs), torch.Tensor)}.values())

    @property
    def named_arguments(self) -> Kwargs:
        names = (argument.name for argument in self.op._schema.arguments)
        return {**dict(zip(names, self.args, strict=False)), **self.kwargs}

    @property
    def written(self) -> list[torch.Tensor]:
        schema, given = self.op._schema.arguments, self.named_arguments
        targets = [given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
        return list(leaves(targets, torch.Tensor))

    @property
    def may_alias(self) -> bool:
        return any(result.alias_info and not result.alias_info.is_write for result in self.op._schema.returns)

    def run(self) -> object:
        return self.op(*self.args, **self.kwargs)

    def run_on(
        self, move: Callable[[torch.Tensor], torch.Tensor], back: Callable[[torch.Tensor], torch.Tensor]
    ) -> object:
        """Run on moved copies of the arguments, and bring back the result and what it changed in place."""
        moved = {id(tensor): move(tensor) for tensor in self.tensors}
        args, kwargs = replace((self.args, self.kwargs), torch.Tensor, lambda tensor: moved[id(tensor)])
        result = self.op(*args, **kwargs)
        changed = {id(moved[id(tensor)]): tensor.copy_(back(moved[id(tensor)])) for tensor in self.written}
        return replace(
            result, torch.Tensor, lambda tensor: changed[id(tensor)] if id(tensor) in changed else back(tensor)
        )


@contextmanager
def watching(model: nn.Module, handle: Callable[[Call], object]) -> Iterator[_Watcher]:
    """Let `handle` carry out each of the model's operator calls."""
    # With autograd's keys skipped, composite operators arrive whole.
    with torch.no_grad(), _Watcher(model, handle) as watcher, torch._C._AutoDispatchBelowADInplaceOrView():
        yield watcher


class _Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, handle: Callable[[Call], object]) -> None:
        super().__init__()
        self.paths = module_paths(model)
        self.handle = handle
        self.met_control_flow = False
        self.counts: Counter[tuple[str, str]] = Counter()
        self.plain_keys = (torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set())

    def __torch_dispatch__(
        self,
        op: torch._ops.OpOverload,
        types: Sequence[type],
        args: tuple[object, ...] = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if isinstance(op, torch._ops.HigherOrderOperator):
            return self._control_flow(op, args, kwargs)
        # A quantized weight turns one call into several on plain tensors, and those come back here.
        if any(kind.__module__.startswith("torchao") for kind in types):
            return NotImplemented
        module, source = caller_of(sys._getframe(1), self.paths)

        def handle(
            op: torch._ops.OpOverload, args: tuple[object, ...], kwargs: Kwargs, reshapes: torch.Tensor | None = None
        ) -> object:
            site = Site(str(op), module, self.counts[str(op), module])
            self.counts[str(op), module] += 1
            return self.handle(Call(op, args, kwargs, site, source, reshapes))

        def cast(tensor: torch.Tensor) -> object:
            is_eligible = tensor.is_floating_point() and tensor.dtype not in (dtype, torch.float64)
            return handle(CAST, (tensor, dtype), {}) if is_eligible else tensor

        autocast = _autocast_inside(op, args) if is_inside_autocast() else None
        # With the keys put back, the device gets the same kernels as in a run that nobody watches.
        with torch._C._ForceDispatchKeyGuard(*self.plain_keys):
            if (view := _as_a_view(op)) and isinstance(args[0], torch.Tensor):
                handle(view, args, kwargs, reshapes=args[0])
                return op(*args, **kwargs)
            if autocast and (dtype := _dtype_under(autocast, op, args, kwargs)):
                args, kwargs = replace((args, kwargs), torch.Tensor, cast)
            return handle(op, args, kwargs)

    def _control_flow(self, op: torch._ops.HigherOrderOperator, args: Sequence[Any], kwargs: Kwargs) -> object:
        """A branch or a loop is followed as it runs, so only the calls that it makes are seen."""
        self.met_control_flow = True
        follow = op.py_kernels.get(torch._C.DispatchKey.CompositeExplicitAutograd)
        # torch's own versions of these two refuse to run under a dispatch mode.
        if op.name() == "cond":
            predicate, if_true, if_false, operands = args
            follow = if_true if predicate else if_false
            args = operands
        elif op.name() == "scan":
            follow = import_module("torch._higher_order_ops.scan").generic_scan
            kwargs = {"additional_inputs": args[3]}
            args = args[:3]
        if follow is None:
            raise NotImplementedError(f"the control-flow operator {op.name()} cannot be followed")
        with self:
            return follow(*args, **kwargs)


@functools.cache
def _as_a_view(op: torch._ops.OpOverload) -> torch._ops.OpOverload | None:
    if op.namespace != "aten" or op._opname not in _VIEWS_IN_PLACE:
        return None
    views = getattr(torch.ops.aten, op._opname.removesuffix("_"))
    return getattr(views, op._overloadname if op._overloadname in views.overloads() else views.overloads()[0])


def is_inside_autocast() -> bool:
    """Whether the code that is running has entered one, be it switched on or off."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def _autocast_inside(op: torch._ops.OpOverload, args: Sequence[object]) -> torch.autocast | None:
    """The autocast that would act on the parts of a composite operator, as it does on the products inside an einsum."""
    first = next((tensor for tensor in leaves(args, torch.Tensor) if tensor.is_floating_point()), None)
    is_pure = not any(result.alias_info for result in op._schema.returns) and not op._schema.is_mutable
    if first is None or not is_pure or torch.Tag.nondeterministic_seeded in op.tags or not op._can_decompose():
        return None
    device = first.device.type
    with torch.overrides.enable_reentrant_dispatch():  # A dispatch mode runs with autocast held off.
        is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    key = f"Autocast{torch._C._dispatch_key_for_device(device)}"
    if not is_on or torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        return None
    return torch.autocast(device, torch.get_autocast_dtype(device))


def _dtype_under(
    autocast: torch.autocast, op: torch._ops.OpOverload, args: Sequence[object], kwargs: Kwargs
) -> torch.dtype | None:
    """The dtype that the operator gives under that autocast, if it is another than without."""

    def result_dtype() -> torch.dtype | None:
        return next((t.dtype for t in leaves(op(*args, **kwargs), torch.Tensor) if t.is_floating_point()), None)

    with autocast:
        dtype = result_dtype()
    try:
        return None if result_dtype() == dtype else dtype
    except RuntimeError:  # Its operands have different dtypes, which only autocast brings together.
        return dtype


def module_paths(model: nn.Module) -> dict[int, str]:
    """The path of each of the model's modules, by the module's id."""
    root = model.model if isinstance(model, Flat) else model
    return {id(module): path for path, module in root.named_modules()}


def caller_of(frame: FrameType | None, paths: Mapping[int, str]) -> tuple[str, tuple[str, int]]:
    """The module that made this call, and the user's line of source. A bare Sequential has none.

    Both come from the stack, since hooks would turn off torch's fused paths.
    """
    path, line = None, ("", 0)
    while frame is not None and not (frame.f_code is Flat.forward.__code__ or (path is not None and line[0])):
        file = frame.f_code.co_filename
        if path is None and frame.f_code is _MODULE_CALL:
            path = paths.get(id(frame.f_locals["self"]))
        elif path is None:
            path = _exported_module(frame) or None
        if not line[0] and is_users_file(file):
            line = (file, frame.f_lineno)
        frame = frame.f_back
    return path or "", line


def is_users_file(file: str) -> bool:
    is_machinery = file.startswith((_TORCH, _OURS, _WORKER, *_RUNNERS, "<eval_with_key>")) or "/torchao/" in file
    return bool(file) and not is_machinery


def _exported_module(frame: FrameType) -> str:
    """An exported program has one flat forward, but its nodes remember the modules that they came from."""
    if not frame.f_code.co_filename.startswith("<eval_with_key>"):
        return ""
    module = frame.f_locals.get("self")
    index = getattr(module, "_lineno_map", {}).get(frame.f_lineno - frame.f_code.co_firstlineno)
    meta = {} if index is None else _nodes(module)[index].meta
    return meta.get(MODULE_PATH) or next((path for path, _ in reversed(meta.get("nn_module_stack", {}).values())), "")


@functools.lru_cache(maxsize=4)
def _nodes(module: fx.GraphModule) -> list[fx.Node]:
    return list(module.graph.nodes)
