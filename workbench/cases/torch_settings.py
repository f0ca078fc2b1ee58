"""The state of torch that changes what a model computes: its default dtype, its precision flags and any autocast.

A worker starts with torch's defaults, so what the caller has changed is part of the case.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from workbench.numerics.formats import dtype_name, parse_dtype

Value = bool | str
DEFAULT_DTYPE = "default_dtype"
_MATMUL = "float32_matmul_precision"
_CUDNN_TF32 = "cudnn.allow_tf32"
_AUTOCAST = "autocast."  # followed by a type of device


class _Flag(NamedTuple):
    default: Value
    read: Callable[[], Any]
    write: Callable[[Any], object]
    line: str  # Python that sets it, with {} for the value


def _function(default: Value, getter: str, setter: str) -> _Flag:
    return _Flag(
        default, lambda: _in_torch(getter)(), lambda value: _in_torch(setter)(value), f"torch.{setter}({{!r}})"
    )


def _attribute(default: Value, name: str) -> _Flag:
    owner, _, leaf = f"backends.{name}".rpartition(".")

    def read() -> Value:
        value = getattr(_in_torch(owner), leaf)
        return "ieee" if value == "none" else value  # That is what an fp32_precision means when nothing sets it.

    return _Flag(default, read, lambda value: setattr(_in_torch(owner), leaf, value), f"torch.{owner}.{leaf} = {{!r}}")


def _attributes(defaults: Mapping[str, Value]) -> dict[str, _Flag]:
    return {name: _attribute(default, name) for name, default in defaults.items()}


def _in_torch(path: str) -> Any:
    return functools.reduce(getattr, path.split("."), torch)


# They are set in this order, since torch's two older flags for TF32 also set the newer fp32_precision.
_FLAGS = {
    DEFAULT_DTYPE: _Flag(
        "float32",
        lambda: dtype_name(torch.get_default_dtype()),
        lambda name: torch.set_default_dtype(parse_dtype(name)),
        "torch.set_default_dtype(torch.{})",
    ),
    _MATMUL: _function("highest", "get_float32_matmul_precision", "set_float32_matmul_precision"),
    **_attributes(
        {
            _CUDNN_TF32: True,
            "cuda.matmul.fp32_precision": "ieee",
            "cudnn.conv.fp32_precision": "tf32",
            "cudnn.rnn.fp32_precision": "tf32",
            "mkldnn.matmul.fp32_precision": "ieee",
            "mkldnn.conv.fp32_precision": "ieee",
            "mkldnn.rnn.fp32_precision": "ieee",
            "cuda.matmul.allow_fp16_reduced_precision_reduction": True,
            "cuda.matmul.allow_bf16_reduced_precision_reduction": True,
            "cuda.matmul.allow_fp16_accumulation": False,
            "cudnn.enabled": True,
            "cudnn.benchmark": False,
            "cudnn.deterministic": False,
            "mkldnn.enabled": True,
        }
    ),
    **{
        f"{kernel}_sdp": _function(True, f"backends.cuda.{kernel}_sdp_enabled", f"backends.cuda.enable_{kernel}_sdp")
        for kernel in ("flash", "mem_efficient", "cudnn", "math")
    },
    "fp16_bf16_reduction_math_sdp": _function(
        False, "backends.cuda.fp16_bf16_reduction_math_sdp_allowed", "backends.cuda.allow_fp16_bf16_reduction_math_sdp"
    ),
    "mha_fastpath": _function(True, "backends.mha.get_fastpath_enabled", "backends.mha.set_fastpath_enabled"),
    "deterministic_debug_mode": _Flag(
        "default",
        lambda: ("default", "warn", "error")[torch.get_deterministic_debug_mode()],
        torch.set_deterministic_debug_mode,
        "torch.set_deterministic_debug_mode({!r})",
    ),
}


@dataclass(frozen=True)
class TorchSettings:
    """What differs from torch's defaults, by name. Its repr is the same in every process, so a key can hold it."""

    changed: tuple[tuple[str, Value], ...] = ()

    @classmethod
    def current(cls) -> TorchSettings:
        """Those of this process, and the autocast of this thread."""
        values = _read()
        implied = _implied_by(values)
        changed = [(name, value) for name, value in values.items() if value != implied[name]]
        return cls((*changed, *((_AUTOCAST + device, dtype) for device, dtype in _autocasts())))

    @property
    def autocasts(self) -> tuple[tuple[str, str], ...]:
        """The type of device and the dtype of each autocast that encloses the model's calls."""
        own = ((name, value) for name, value in self.changed if name.startswith(_AUTOCAST))
        return tuple((name.removeprefix(_AUTOCAST), str(dtype)) for name, dtype in own)

    def without_autocast(self) -> TorchSettings:
        return TorchSettings(tuple((name, value) for name, value in self.changed if name in _FLAGS))

    def with_autocast_of(self, other: TorchSettings) -> TorchSettings:
        autocasts = (pair for pair in other.changed if pair[0].startswith(_AUTOCAST))
        return TorchSettings((*self.without_autocast().changed, *autocasts))

    def apply(self) -> None:
        """Sets what has been changed, for good. The other flags stay as they are, since a plugin may have set them."""
        for name, value in self.without_autocast().changed:
            _FLAGS[name].write(value)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Sets every flag, and afterwards puts back what was there. Autocast is left alone."""
        before, own = _read(), dict(self.changed)
        _write({name: own.get(name, implied) for name, implied in _implied_by(own).items()})
        try:
            yield
        finally:
            _write(before)

    def lines(self) -> dict[str, str]:
        """By name, the Python that sets each flag."""
        return {name: _FLAGS[name].line.format(value) for name, value in self.without_autocast().changed}

    def __str__(self) -> str:
        autocasts = [f"torch.autocast({device!r}, torch.{dtype})" for device, dtype in self.autocasts]
        return "; ".join([*self.lines().values(), *autocasts])


def _read() -> dict[str, Value]:
    values = {}
    for name, flag in _FLAGS.items():
        # Another release may lack one, and torch refuses to read an older flag once a newer one contradicts it.
        with contextlib.suppress(AttributeError, RuntimeError):
            values[name] = flag.read()
    return values


def _write(values: Mapping[str, Value]) -> None:
    now = _read()
    for name, value in values.items():
        if now.get(name, _FLAGS[name].default) != value:
            _FLAGS[name].write(value)
            now = _read()


def _implied_by(values: Mapping[str, Value]) -> dict[str, Value]:
    """Torch's defaults, but for the newer flags that follow from these values of the older ones."""
    implied = {name: flag.default for name, flag in _FLAGS.items()}
    if (matmul := values.get(_MATMUL, "highest")) != "highest":
        implied["cuda.matmul.fp32_precision"] = "tf32"
        implied["mkldnn.matmul.fp32_precision"] = "tf32" if matmul == "high" else "bf16"
    if not values.get(_CUDNN_TF32, True):
        implied["cudnn.conv.fp32_precision"] = implied["cudnn.rnn.fp32_precision"] = "ieee"
    return implied


def _autocasts() -> Iterator[tuple[str, str]]:
    for device in dict.fromkeys(("cpu", "cuda", "mps", "xpu", "hpu", "xla", torch._C._get_privateuse1_backend_name())):
        if torch.is_autocast_enabled(device):
            yield device, dtype_name(torch.get_autocast_dtype(device))
