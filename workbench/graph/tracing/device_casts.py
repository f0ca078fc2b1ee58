"""The casts that autocast makes on a device, recorded there and repeated on the CPU.

Each kind of device has its own lists of what autocast narrows and widens, and `torch.autocast("cuda")` does nothing to
a tensor on the CPU. So only the device can tell in which dtypes the model asks to be computed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast
from unittest import mock

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from workbench.graph.ir import leaves, replace
from workbench.graph.tracing.watch import CAST, Call, is_inside_autocast, watching
from workbench.numerics.formats import dtype_name, parse_dtype


@dataclass(frozen=True)
class CallCasts:
    """What was cast for one call."""

    operands: tuple[tuple[int, str], ...] = ()  # the position among its tensors and the dtype, in the order of casting
    result: str = ""  # its argument `dtype`, which autocast fills in for a softmax or a sum


# For each operator and module of which some call had casts: those of each of its calls, in order.
DeviceCasts = tuple[tuple[str, str, tuple[CallCasts, ...]], ...]


class CastRecorder:
    """Carries out a watched model's calls on its device."""

    def __init__(self) -> None:
        self._calls: dict[tuple[str, str], list[CallCasts]] = defaultdict(list)
        # When each tensor was cast. Autocast keeps a weight that it has cast, so a later call may get it with no cast.
        self._cast_at, self._time = WeakIdKeyDictionary(), itertools.count()

    def __call__(self, call: Call) -> object:
        result = call.run()
        if call.op is CAST:
            self._cast_at[result] = next(self._time)
            return result
        self._calls[call.site.op, call.site.module].append(self._of(call) if is_inside_autocast() else CallCasts())
        return result

    @property
    def casts(self) -> DeviceCasts:
        return tuple((*key, tuple(calls)) for key, calls in self._calls.items() if set(calls) != {CallCasts()})

    def _of(self, call: Call) -> CallCasts:
        given = list(leaves((call.args, call.kwargs), torch.Tensor))
        times = {i: self._cast_at[t] for i, t in enumerate(given) if t in self._cast_at and t.is_floating_point()}
        operands = [(index, dtype_name(given[index].dtype)) for index in sorted(times, key=times.__getitem__)]
        result = call.named_arguments.get("dtype")
        is_float = isinstance(result, torch.dtype) and result.is_floating_point and call.op._schema.name != "aten::to"
        return CallCasts(tuple(operands), dtype_name(cast(torch.dtype, result)) if is_float and given else "")


def dtypes_of(casts: DeviceCasts) -> set[torch.dtype]:
    return {parse_dtype(name) for _, _, calls in casts for call in calls for _, name in call.operands}


@contextlib.contextmanager
def as_on_the_device(model: nn.Module, casts: DeviceCasts) -> Iterator[None]:
    """The model, which is on the CPU, gets these casts in place of any autocast of its own."""
    known = {(op, module): calls for op, module, calls in casts}

    def handle(call: Call) -> object:
        calls = known.get((call.site.op, call.site.module))
        # A loop whose length depends on values, such as one over experts, may have been shorter on the device.
        return _with_casts(call, calls[min(call.site.occurrence, len(calls) - 1)]).run() if calls else call.run()

    def nothing(*_: object, **__: object) -> None:
        pass

    # Even making one would raise for a vendor's device, which this process does not know.
    switched_off = mock.patch.multiple(torch.autocast, __init__=nothing, __enter__=nothing, __exit__=nothing)
    with switched_off, watching(model, handle):
        yield


def _with_casts(call: Call, casts: CallCasts) -> Call:
    given = list(leaves((call.args, call.kwargs), torch.Tensor))
    for index, name in casts.operands:
        dtype = parse_dtype(name)
        if index < len(given) and given[index].is_floating_point() and given[index].dtype != dtype and not call.written:
            given[index] = given[index].to(dtype)
    remaining = iter(given)
    args, kwargs = replace((call.args, call.kwargs), torch.Tensor, lambda _: next(remaining))
    if casts.result and call.named_arguments.get("dtype") is None:
        place = [argument.name for argument in call.op._schema.arguments].index("dtype")
        args = args[:place]
        kwargs = {**kwargs, "dtype": parse_dtype(casts.result)}
    return dataclasses.replace(call, args=args, kwargs=kwargs)
