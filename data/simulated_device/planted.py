"""A real PrivateUse1 device, `planted`, on which notebooks and tests plant faults. It is simulated, and says so.

It computes with the CPU's kernels, behind a caching allocator. A plugin file imports this one and calls `plant`:

    planted.plant("zero_last_row", op="gelu", module="blocks.1.act", rate=0.2)

The files beside this one are such plugins. `op` is the kernel that the device gets, so `addmm` and not `linear`.
"""

import os
import random
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "planted"
aten = torch.ops.aten
_random = random.Random()
_plants = []
_free = defaultdict(list)  # the allocator's blocks, by size
_in_flight = []  # results that have not landed in their buffers yet
_state = {"last": None}


class _Module(_DummyBackendModule):
    simulated = True

    def synchronize(self, device=None):
        while _in_flight:
            buffer, result = _in_flight.pop()
            buffer.copy_(result)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_device_name(self, index=0):
        return "a simulated test device"


_module = _Module()
_setup_privateuseone_for_python_backend(NAME, _module)


@dataclass
class Plant:
    effect: object  # a name in EFFECTS, or a function (output, call) -> output
    op: str
    module: str | None = None  # only inside this module
    width: int | None = None  # only when an argument has a dimension of this size
    rate: float = 1.0
    when: object = None  # a function of the Call, or its source with `call` in scope
    unless_set: str | None = None  # a variable that switches to a sound kernel
    options: dict = field(default_factory=dict)
    calls: int = 0
    memory: dict = field(default_factory=dict)


@dataclass
class Call:
    op: object
    args: tuple
    kwargs: dict
    plant: Plant
    number: int  # how many matching calls this process has made before
    previous_op: str | None

    def option(self, name, default):
        return self.plant.options.get(name, default)


def plant(effect, op, *, module=None, width=None, rate=1.0, launch_rate=1.0, when=None, unless_set=None, **options):
    """`launch_rate` is the share of processes in which the fault exists at all."""
    if _random.random() < launch_rate:
        _plants.append(Plant(effect, op, module, width, rate, when, unless_set, options))


class DeviceTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, host, block=None):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, strides=host.stride(), storage_offset=host.storage_offset(), dtype=host.dtype,
            device=torch.device(NAME, 0),
        )  # fmt: skip
        tensor.host, tensor.block = host, block
        return tensor

    def __repr__(self):
        return f"{NAME}:{self.host!r}"

    def tolist(self):
        return self.cpu().tolist()

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _dispatch(op, args, kwargs or {})


class _Block:
    """Memory that goes back to the allocator, contents and all, when its last tensor has gone."""

    def __init__(self, size):
        self.bytes = _free[size].pop() if _free[size] else torch.zeros(size, dtype=torch.uint8)

    def __del__(self):
        if _free is not None and len(_free[len(self.bytes)]) < 16:
            _free[len(self.bytes)].append(self.bytes)


def _allocate(shape, stride, dtype):
    span = 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    block = _Block(max(1, span) * dtype.itemsize)
    return DeviceTensor(block.bytes.view(dtype).as_strided(shape, stride), block)


def empty(size):
    """Scratch floats for an effect. They hold whatever the allocator's block held."""
    return _allocate((size,), (1,), torch.float32)


def _dispatch(op, args, kwargs):
    name = op.overloadpacket.__name__
    given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, DeviceTensor)]
    to_host = kwargs.get("device") is not None and kwargs["device"].type == "cpu"
    if to_host or name == "_local_scalar_dense" or (name == "copy_" and not isinstance(args[0], DeviceTensor)):
        _module.synchronize()
        _state["last"] = None
    op = aten.convolution.default if name == "convolution_overrideable" else op
    name = op.overloadpacket.__name__
    host_args, host_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.host, (args, kwargs))
    if "device" in host_kwargs:
        host_kwargs["device"] = torch.device("cpu")
    result = _compute(op, host_args, host_kwargs)
    if to_host:
        return result
    same = {id(tensor.host): tensor for tensor in given}
    if op._schema.is_mutable:
        if (
            given
            and getattr(result, "is_floating_point", bool)()
            and (call := _strikes(op, name, host_args, host_kwargs))
        ):
            result.copy_(_apply(call, result.clone()))
        return tree_map_only(torch.Tensor, lambda tensor: same.get(id(tensor), tensor), result)
    if op.is_view:
        return tree_map_only(torch.Tensor, lambda tensor: DeviceTensor(tensor, given[0].block), result)

    call = _strikes(op, name, host_args, host_kwargs)
    _state["last"] = name
    first = next((leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)), None)

    def store(tensor):
        buffer = _allocate(tensor.shape, tensor.stride(), tensor.dtype)
        if call and tensor is first and tensor.is_floating_point():
            call.buffer = buffer.host
            tensor = _apply(call, tensor)
        if tensor is not None and not name.startswith(("empty", "new_empty")):
            buffer.host.copy_(tensor)
        return buffer

    stored = tree_map_only(torch.Tensor, store, result)
    if len(_in_flight) and not call:  # the late result lands once the next operator has read its buffer
        _module.synchronize()
    return stored


def _compute(op, args, kwargs):
    """Half-precision products accumulate in fp32, as on an accelerator, and far quicker than a CPU's own."""
    if op is aten.histc.default:  # It counts integers too, as CUDA does.
        return op(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    narrow = args and isinstance(args[0], torch.Tensor) and args[0].dtype in (torch.float16, torch.bfloat16)
    if not narrow or op.overloadpacket not in (aten.mm, aten.addmm, aten.bmm, aten.convolution):
        return op(*args, **kwargs)
    return op(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs).to(args[0].dtype)


def _strikes(op, name, args, kwargs):
    for planted in _plants:
        if planted.op != name or (planted.unless_set and os.environ.get(planted.unless_set)):
            continue
        if planted.module is not None and not _is_inside(planted.module):
            continue
        if planted.width and not any(planted.width in getattr(leaf, "shape", ()) for leaf in tree_leaves(args)):
            continue
        call = Call(op, args, kwargs, planted, planted.calls, _state["last"])
        planted.calls += 1
        when = planted.when
        holds = when is None or (when(call) if callable(when) else eval(when, {"call": call, "torch": torch}))
        if holds and _random.random() < planted.rate:
            return call
    return None


def _is_inside(path):
    modules, frame = [], sys._getframe()
    while frame:
        if frame.f_code is torch.nn.Module._call_impl.__code__:
            modules.append(frame.f_locals["self"])
        frame = frame.f_back
    for root in modules:
        try:
            if root.get_submodule(path) is modules[0]:
                return True
        except AttributeError:
            continue
    return False


def _apply(call, output):
    effect = call.plant.effect
    return (effect if callable(effect) else EFFECTS[effect])(output, call)


def _rows(output):
    """A contiguous copy, and a two-dimensional view of it."""
    copy = output.clone(memory_format=torch.contiguous_format)
    return copy, copy.view(-1, copy.shape[-1] if copy.dim() else 1)


def _fill_rows(value, rows):
    def effect(output, call):
        copy, view = _rows(output)
        view[rows(len(view), call)] = value
        return copy

    return effect


def _tail(length, call):
    tile = call.option("tile", 4)
    return slice(length // tile * tile, None)


def _spike(output, call):
    copy, view = _rows(output)
    view[len(view) // 2, view.shape[1] // 3] += call.option("size", 20) * output.abs().max()
    return copy


def _noise(output, call):
    generator = torch.Generator().manual_seed(_random.getrandbits(32) if call.option("fresh", False) else 0)
    noise = torch.randn(output.shape, generator=generator) * call.option("size", 0.3)
    return output + (noise * output.float().square().mean().sqrt()).to(output.dtype)


def _last_bit(output, call):
    up = torch.rand(output.shape, generator=torch.Generator().manual_seed(_random.getrandbits(32))) < 0.1
    return torch.where(up, output.nextafter(output * 2), output)


def _narrow_inputs(output, call):
    dtype = getattr(torch, call.option("dtype", "float16"))
    args = tree_map_only(torch.Tensor, lambda t: t.to(dtype).to(t.dtype) if t.is_floating_point() else t, call.args)
    return tree_leaves(call.op(*args, **call.kwargs))[0]


def _in_float32(call, change=lambda args: args, **options):
    """The call's first result before it is rounded, on arguments that `change` may alter."""
    args = tree_map_only(torch.Tensor, lambda t: t.float().clone() if t.is_floating_point() else t, call.args)
    return tree_leaves(call.op(*change(list(args)), **{**call.kwargs, **options}))[0]


def _lost_terms(output, call):
    """A product leaves out its last terms, and a convolution its last input channels."""
    position, dim = {"addmm": (1, 1), "bmm": (0, 2)}.get(call.op.overloadpacket.__name__, (0, 1))

    def change(args):
        args[position].movedim(dim, 0)[-call.option("count", 1) :] = 0
        return args

    return _in_float32(call, change)


def _narrow_accumulator(output, call):
    """Sound, but each partial sum of a matrix product is rounded."""
    *bias, left, right = call.args
    total = torch.zeros_like(output)
    for column, row in zip(left.float().unbind(-1), right.float().unbind(-2), strict=True):
        total = (total + column.unsqueeze(-1) * row.unsqueeze(-2)).to(output.dtype)
    return sum(bias, total)


def _towards_zero(output, call):
    """Sound, but the last bits are cut off."""
    wide = _in_float32(call)
    rounded = wide.to(output.dtype)
    return torch.where(rounded.abs() > wide.abs(), rounded.nextafter(torch.zeros_like(rounded)), rounded)


def _steeper(output, call):
    """An activation whose gate has a wrong constant, as in x · sigmoid(1.03 x)."""
    factor = call.option("factor", 1.03)
    return _in_float32(call, lambda args: [args[0] * factor, *args[1:]]) / factor


def _other_gelu(output, call):
    return _in_float32(call, approximate="none" if call.kwargs.get("approximate") == "tanh" else "tanh")


def _offset(output, call):
    return output.float() + call.option("size", 0.01) * output.float().square().mean().sqrt()


def _unwritten(output, call):
    """The last rows keep what the allocator's block held."""
    copy, view = _rows(output)
    rows = max(1, len(view) // 4)
    view[-rows:] = _rows(call.buffer)[1][-rows:]
    return copy


def _leak(output, call):
    """A scratch buffer is sized by the longest input so far, and its old contents get into a shorter one's result."""
    longest = call.plant.memory.get("longest")
    if longest is None or output.numel() >= longest.numel():
        call.plant.memory["longest"] = output.flatten().clone()
        return output
    return output + longest[-output.numel() :].view(output.shape) * call.option("factor", 1.0)


def _previous(output, call):
    before, call.plant.memory["previous"] = call.plant.memory.get("previous"), output.clone()
    return before if before is not None and before.shape == output.shape else output


def _late(output, call):
    """A race: the next operator reads the buffer before the result lands, unless something waits first."""
    call.buffer.zero_()
    _in_flight.append((call.buffer, output))


def _overwrite_input(output, call):
    result = output.clone()
    next(leaf for leaf in call.args if isinstance(leaf, torch.Tensor)).mul_(0.5)
    return result


EFFECTS = {
    "zero": lambda output, call: torch.zeros_like(output),
    "zero_last_row": _fill_rows(0, lambda length, call: -1),
    "zero_band": _fill_rows(0, lambda length, call: slice(length // 2, length // 2 + max(1, length // 8))),
    "zero_tail": _fill_rows(0, _tail),
    "nan_row": _fill_rows(float("nan"), lambda length, call: length // 2),
    "inf_row": _fill_rows(float("inf"), lambda length, call: length // 2),
    "scale": lambda output, call: output * call.option("factor", 1.5),
    "roll": lambda output, call: output.roll(1, -1),
    "transpose": lambda output, call: torch.atleast_2d(output).transpose(-1, -2).reshape(output.shape),
    "spike": _spike,
    "noise": _noise,
    "last_bit": _last_bit,
    "narrow_output": lambda output, call: output.to(getattr(torch, call.option("dtype", "float16"))).to(output.dtype),
    "narrow_inputs": _narrow_inputs,
    "narrow_accumulator": _narrow_accumulator,
    "towards_zero": _towards_zero,
    "lost_terms": _lost_terms,
    "steeper": _steeper,
    "other_gelu": _other_gelu,
    "offset": _offset,
    "unwritten": _unwritten,
    "leak": _leak,
    "previous": _previous,
    "late": _late,
    "overwrite_input": _overwrite_input,
    "crash": lambda output, call: os.abort(),
    "hang": lambda output, call: time.sleep(3600),
}

_library = torch.library.Library("aten", "IMPL", "PrivateUse1")
_library.impl(
    "empty_strided", lambda size, stride, dtype=None, **_: _allocate(size, stride, dtype or torch.get_default_dtype())
)
_library.impl(
    "empty.memory_format",
    lambda size, dtype=None, memory_format=None, **_: _allocate(
        size, torch.empty(size, device="meta", memory_format=memory_format).stride(), dtype or torch.get_default_dtype()
    ),
)
_library.impl(
    "_copy_from", lambda source, target, non_blocking=False: _dispatch(aten.copy_.default, (target, source), {})
)
_library.impl("convolution_overrideable", lambda *args: _dispatch(aten.convolution.default, args, {}))
for _name in ("arange", "arange.start", "arange.start_step"):
    _packet, _, _overload = _name.partition(".")
    _op = getattr(getattr(aten, _packet), _overload or "default")
    _library.impl(_name, lambda *args, _op=_op, **kwargs: _dispatch(_op, args, kwargs))


def _below_autocast():
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1))


def _softmax_in_float32(tensor, dim, dtype=None):
    with _below_autocast():
        return aten.softmax.int(tensor, dim, dtype or torch.float32)


def _autocast(op, narrows):
    def kernel(*args, **kwargs):
        dtype = torch.get_autocast_dtype(NAME) if narrows else torch.float32

        def cast(tensor):
            return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != dtype else tensor

        with _below_autocast():
            args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
            return op(*args, **kwargs)

    return kernel


# As on CUDA, autocast narrows products and keeps some other operators in fp32, which the CPU's autocast does not.
_others = torch.library.Library("_", "IMPL")
_others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_autocasts = torch.library.Library("aten", "IMPL", "AutocastPrivateUse1")
for _op in (aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.conv2d, aten.scaled_dot_product_attention):
    _autocasts.impl(_op.default, _autocast(_op.default, narrows=True))
for _op in (aten.layer_norm.default, aten.exp.default):
    _autocasts.impl(_op, _autocast(_op, narrows=False))
_autocasts.impl(aten.softmax.int, _softmax_in_float32)
