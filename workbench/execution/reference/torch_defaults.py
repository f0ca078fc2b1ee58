"""Shields our own arithmetic, in the user's process, from the default dtype and the autocast that the user has set."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch.overrides import TorchFunctionMode

# These give the default dtype whatever their arguments are.
_FACTORIES = {torch.empty, torch.eye, torch.linspace, torch.ones, torch.rand, torch.randn, torch.zeros}
# These give it if their arguments are floats.
_FROM_NUMBERS = {torch.arange, torch.as_tensor, torch.full, torch.tensor}


@contextlib.contextmanager
def own_arithmetic() -> Iterator[None]:
    """It holds for this thread only. The default dtype is the whole process's, and a notebook may be using it."""
    is_usual = torch.get_default_dtype() == torch.float32
    with torch._C._DisableAutocast(), contextlib.nullcontext() if is_usual else _InFloat32():
        yield


class _InFloat32(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., torch.Tensor],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = dict(kwargs or {})
        if kwargs.get("dtype") is None and (func in _FACTORIES or (func in _FROM_NUMBERS and _has_float(args))):
            kwargs["dtype"] = torch.float32
        return func(*args, **kwargs)


def _has_float(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, list | tuple) and any(map(_has_float, value)))
