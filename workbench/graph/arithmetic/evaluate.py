"""Runs a graph in float64, which stands for exact arithmetic."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from workbench.graph import ops
from workbench.graph.arithmetic import products
from workbench.graph.arithmetic.contractions import contracted
from workbench.graph.ir import Graph, Node, Tensors, leaves, named_arguments, replace, resolve_op
from workbench.graph.quantized import qdq
from workbench.numerics import gpu
from workbench.numerics.formats import Narrow, is_inexact, roundoff
from workbench.numerics.layout import restride

Values = dict[str, torch.Tensor]
_Arguments = tuple[tuple[object, ...], dict[str, object]]

_CPU = torch.device("cpu")
_MEDIAN_SAMPLE = 1 << 14  # elements


def _histc(values: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.histc(values.double(), *args, **kwargs).to(values.dtype)


# For calls that a GPU takes and the CPU does not: counting integers, and a product with a wider result.
_EQUIVALENTS: dict[str, Callable[..., torch.Tensor]] = {
    "aten.histc.default": _histc,
    "aten.mm.dtype": lambda left, right, _: left @ right,
    "aten.bmm.dtype": lambda left, right, _: left @ right,
    "aten.addmm.dtype": lambda bias, left, right, _, **scales: torch.addmm(bias, left, right, **scales),
    "aten.baddbmm.dtype": lambda bias, left, right, _, **scales: torch.baddbmm(bias, left, right, **scales),
}


class Arithmetic:
    """Computes in float64. Weights are widened one operator at a time, so no float64 copy of the model exists.

    `narrow` is set for an engine that computes an fp32 model in less. If it is a dtype, weights and inputs are rounded
    to that. An operator runs on a GPU if one of its operands is there. One that has no kernel in float64 runs in
    the widest dtype that it takes, which `without_float64` then has.
    """

    undefined = 0.0  # stands for what an operator leaves unwritten

    def __init__(self, graph: Graph, narrow: Narrow | None = None) -> None:
        self.graph = contracted(graph)
        self.narrow = narrow
        self.without_float64: dict[Node, torch.dtype] = {}
        # Engines hold the scales of their integer kernels in fp32, whatever else they narrow.
        nodes = graph.nodes if narrow and any(map(qdq.is_added, graph.nodes)) else ()
        self._scales = {name for node in nodes if ops.is_quantization(node.site) for name in node.inputs[1:]}

    def claimed(self, name: str) -> torch.dtype:
        dtype = self.graph.layouts[name].dtype
        is_narrowed = dtype == torch.float32 and name not in self._scales
        return self.narrow if isinstance(self.narrow, torch.dtype) and is_narrowed else dtype

    def run(self, inputs: Tensors, check: Callable[[], None] = lambda: None) -> Tensors:
        values = self.start(inputs)
        for _ in self.walk(values):
            check()
        return tuple(values[name] for name in self.graph.outputs)

    def start(self, inputs: Tensors) -> Values:
        written = self.graph.written()
        values = {**self.graph.constants, **dict(zip(self.graph.inputs, inputs, strict=True))}
        for name, tensor in values.items():
            if is_inexact(tensor.dtype):
                tensor = tensor.to(self.claimed(name)) if self.narrow else tensor
            if name in written:
                tensor = _widen(tensor, torch.float64).clone()
            values[name] = restride(tensor, self.graph.layouts[name].stride) if name in written else tensor
        return values

    def walk(self, values: Values) -> Iterator[Node]:
        """Yields each node when its outputs are in `values`, and then drops what is no longer needed."""
        dropped, written = self.graph.last_uses(), self.graph.written()
        for node in self.graph.nodes:
            with torch.no_grad():
                outputs = self._view(node, values) if node.is_view else self.compute(node, values)
                if node.results_in_place:
                    outputs = [values[name].copy_(new) for name, new in zip(node.writes, outputs, strict=False)]
                elif node.writes:
                    for name, new in zip(node.writes, outputs[len(node.outputs) :], strict=True):
                        values[name].copy_(new)
            for name, tensor in zip(node.outputs, outputs, strict=False):
                if name in written and not node.is_view and not node.results_in_place:
                    # Later views must alias it just as they did when it was traced.
                    tensor = _widen(tensor, torch.float64)
                    tensor = restride(tensor, self.graph.layouts[name].stride)
                values[name] = tensor
            yield node
            for name in dropped[node]:
                values.pop(name, None)

    def compute(self, node: Node, values: Values) -> list[torch.Tensor]:
        return self.call(node, {name: values[name] for name in node.inputs}, torch.float64)

    def call(self, node: Node, arguments: Values, work: torch.dtype) -> list[torch.Tensor]:
        """One operator in the dtype `work`, on copies of whatever it would change. Those follow its own outputs."""
        device = next((tensor.device for tensor in arguments.values() if tensor.device != _CPU), _CPU)
        on_gpu = self._call_on_gpu(node, arguments, device) if device != _CPU else None
        return on_gpu or [tensor.to(device) for tensor in self._call_on_cpu(node, arguments, work)]

    def _call_on_cpu(self, node: Node, arguments: Values, work: torch.dtype) -> list[torch.Tensor]:
        if ops.is_quantization(node.site):
            return self._call(node, arguments, torch.float32, _CPU)  # torchao refuses float64
        if ops.holds_products(node.site) and _fp32_products_are_lowered():
            work = torch.float64
        try:
            return self._call(node, arguments, work, _CPU)
        except Exception as refusal:  # A user's own operator may refuse a dtype in any way.
            floats = [name for name in (*node.inputs, *node.outputs) if is_inexact(self.graph.layouts[name].dtype)]
            if not floats:
                raise
            traced = max((self.graph.layouts[name].dtype for name in floats), key=roundoff)
            attempts = [
                (torch.float32, functools.partial(self._call, node, arguments, torch.float32, _CPU)),
                (traced, functools.partial(self._call_as_traced, node, arguments)),
            ]
            for dtype, attempt in attempts:
                with contextlib.suppress(Exception):
                    results = [_widen(tensor, work) for tensor in attempt()]
                    self.without_float64[node] = dtype
                    return results
            raise refusal from None

    def _call_as_traced(self, node: Node, arguments: Values) -> list[torch.Tensor]:
        """With the very dtypes and strides that it is known to take."""
        layouts = self.graph.layouts
        given = {name: tensor.to(_CPU, layouts[name].dtype, copy=True) for name, tensor in arguments.items()}
        for name, tensor in given.items():
            if tuple(tensor.shape) == layouts[name].shape:
                given[name] = restride(tensor, layouts[name].stride)
        args, kwargs = node.bind(given.__getitem__)
        return _results(node, resolve_op(node.site.op)(*args, **kwargs), given)

    def _call(self, node: Node, arguments: Values, work: torch.dtype, device: torch.device) -> list[torch.Tensor]:
        wide = {name: tensor.to(device) for name, tensor in arguments.items()}
        if not ops.only_picks(node.site):  # A table of embeddings is far larger than what is read from it.
            wide = {name: _widen(tensor, work) for name, tensor in wide.items()}
        wide.update({name: wide[name].clone() for name in node.writes})
        args, kwargs = replace(node.bind(wide.__getitem__), torch.dtype, lambda dtype: _wider(dtype, work))
        args, kwargs = self._spell_out_defaults(node, (args, kwargs), work)
        op: Callable[..., object] = resolve_op(node.site.op)
        if device != _CPU:
            args, kwargs = replace((args, kwargs), torch.device, lambda _: device)
        elif node.site.op == products.CONV2D and work == torch.float64 and not kwargs:
            op = products.conv2d_in_bands
        elif node.site.op == products.GROUPED_MM:
            op = functools.partial(products.grouped_mm, undefined=self.undefined)
        elif node.site.op in _EQUIVALENTS:
            op = _EQUIVALENTS[node.site.op]
        return [_widen(tensor, work) for tensor in _results(node, op(*args, **kwargs), wide)]

    def _call_on_gpu(self, node: Node, arguments: Values, device: torch.device) -> list[torch.Tensor] | None:
        """None if the CPU must do it. The first call of each kind is checked there, since the GPU is the suspect."""
        helper = gpu.current()
        if helper is None or ops.is_quantization(node.site):
            return None
        # An index out of range would end all use of CUDA in this process.
        if not all(t.is_floating_point() or t.dtype == torch.bool for t in arguments.values()):
            return None
        kind = node.site.op, repr(node.bind(lambda name: (arguments[name].shape, arguments[name].stride())))
        with contextlib.suppress(Exception):  # It has no such kernel in float64, or no memory.
            if helper.agrees.get(kind, True):
                results = self._call(node, arguments, torch.float64, device)
                if kind not in helper.agrees:
                    helper.agrees[kind] = self._is_as_on_the_cpu(node, arguments, results)
                return results if helper.agrees[kind] else None
        return None

    def _is_as_on_the_cpu(self, node: Node, arguments: Values, results: list[torch.Tensor]) -> bool:
        if products.can_be_checked(node, arguments) and products.is_right(
            node, arguments, results[0], products.SAME_IN_FLOAT64
        ):
            return True
        pairs = zip(results, self._call(node, arguments, torch.float64, _CPU), strict=True)
        return all(_is_same(got, want.to(got.device)) for got, want in pairs)

    def _spell_out_defaults(self, node: Node, arguments: _Arguments, work: torch.dtype) -> _Arguments:
        """Some defaults depend on the dtype, and must not change with it."""
        args, kwargs = arguments
        op = resolve_op(node.site.op)
        dtype = self.graph.layouts[node.outputs[0]].dtype
        if ops.has_default_epsilon(node):
            computes_in = torch.promote_types(dtype, torch.float32)
            return args[:3], {**kwargs, "eps": torch.finfo(computes_in).eps}
        if node.site.short_op == "nan_to_num" and is_inexact(dtype):
            given, info = named_arguments(node), torch.finfo(dtype)
            limits = {"nan": 0.0, "posinf": info.max, "neginf": info.min}
            return args[:1], {key: limit if given.get(key) is None else given[key] for key, limit in limits.items()}
        if not node.inputs and is_inexact(dtype) and any(a.name == "dtype" for a in op._schema.arguments):
            return args, {**kwargs, "dtype": _wider(dtype, work)}
        return args, kwargs

    def _view(self, node: Node, values: Values) -> list[torch.Tensor]:
        source = node.inputs[0]
        layout, base = self.graph.layouts[source], values[source]
        if node.site.op == "aten.view.dtype":  # reads the bits, so they must be the traced dtype's
            base = base.to(layout.dtype)
        if node.site.short_op not in ("as_strided", "view", "view_as", "_unsafe_view", "view_as_complex"):
            args, kwargs = node.bind(lambda name: base if name == source else values[name])
            return list(leaves(resolve_op(node.site.op)(*args, **kwargs), torch.Tensor))
        if tuple(base.shape) == layout.shape:
            base = restride(base, layout.stride)
        args, kwargs = node.bind(lambda name: base if name == source else values[name])
        return [resolve_op(node.site.op)(*args, **kwargs)]


def _results(node: Node, returned: object, arguments: Values) -> list[torch.Tensor]:
    """What the operator returned, and then what else it changed."""
    written = [arguments[name] for name in node.writes]
    results = list(leaves(returned, torch.Tensor)) or written
    return results if node.results_in_place else [*results, *written]


def _fp32_products_are_lowered() -> bool:
    """Whether the user lets this process's CPU compute them in TF32 or bfloat16."""
    flags = (getattr(torch.backends.mkldnn, name) for name in ("matmul", "conv", "rnn"))
    return any(flag.fp32_precision in ("tf32", "bf16") for flag in flags)


def _is_same(got: torch.Tensor, want: torch.Tensor) -> bool:
    if got.shape != want.shape or not got.is_floating_point() or not got.numel():
        return torch.equal(got, want)
    # The median is the scale, so that a mask of huge values does not raise it for the rest.
    typical = want.flatten()[:: want.numel() // _MEDIAN_SAMPLE | 1].abs().nan_to_num_(0.0, 0.0, 0.0).median().item()
    return torch.allclose(
        got, want, rtol=products.SAME_IN_FLOAT64, atol=products.SAME_IN_FLOAT64 * typical, equal_nan=True
    )


def _wider(dtype: torch.dtype, work: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return work.to_complex()
    return work if dtype.is_floating_point else dtype


def _widen(tensor: torch.Tensor, work: torch.dtype) -> torch.Tensor:
    return tensor.to(_wider(tensor.dtype, work))
