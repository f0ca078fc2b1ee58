"""Instruments for a model that runs eagerly on a device: read every operator, or run some of them elsewhere."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

import torch
from torch.utils.weak import WeakIdKeyDictionary

from workbench.graph.arithmetic import contractions
from workbench.graph.arithmetic.cost import gpu_for
from workbench.graph.ir import Graph, Node, Ref, Site, Tensors, leaves, replace
from workbench.graph.quantized.qdq import main_node
from workbench.graph.tracing.watch import Call
from workbench.numerics import gpu
from workbench.numerics.layout import Layout, have_same_bits

Result = TypeVar("Result")

# What these give depends on chance, or on memory that a copy of their inputs does not hold.
_UNINITIALISED = re.compile(r"as_strided|set_|resize_|(new_)?empty(_strided)?|empty_like|uniform_|normal_")


@dataclass(frozen=True, eq=False)
class Observation:
    """One operator as an engine ran it: the inputs that it really got, and what it gave."""

    graph: Graph  # the operator, with the calls that an engine fuses with it
    inputs: Tensors
    outputs: Tensors
    overwrote: str = ""  # a tensor that it changed and had no right to

    @property
    def node(self) -> Node:
        return main_node(self.graph)

    def to(self, device: torch.device | str) -> Observation:
        inputs, outputs = (tuple(gpu.kept_on(device, t) for t in side) for side in (self.inputs, self.outputs))
        return dataclasses.replace(self, inputs=inputs, outputs=outputs)


def on_gpu_if_helping(work: Callable[[Sequence[Observation]], Result], calls: Sequence[Observation]) -> Result:
    """Does work on calls of one graph with the GPU, if one is helping. What that cannot do is left to the CPU."""
    if device := gpu_for(calls[0].graph):
        with contextlib.suppress(RuntimeError, TypeError):  # It has no memory, or the work needs NumPy.
            return work([seen.to(device) for seen in calls])
    return work(calls)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.device.type == "cpu" else to_host(tensor)


class _Copy(NamedTuple):
    on_host: torch.Tensor
    to_compare: torch.Tensor  # On CUDA it stays on the device, where comparing takes next to no time.

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Copy:
        on_host = to_host(tensor)
        return cls(on_host, tensor.clone() if tensor.is_cuda else on_host)

    def is_of(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor still has these values."""
        return have_same_bits(tensor.to(self.to_compare.device), self.to_compare)


class Tap:
    """Reports each call with copies of its inputs and outputs.

    Copying to the CPU makes the device wait, which hides races. With `deferred`, the copies stay on the device until
    `flush`. `kept` names tensors that no operator may change, such as the model's inputs.
    """

    def __init__(
        self,
        report: Callable[[Observation], None],
        announce: Callable[[Site], None],
        weights: Collection[torch.Tensor],
        *,
        deferred: bool = False,
        kept: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        self.report = report
        self.announce = announce
        self.deferred = deferred
        self.weights = {id(tensor) for tensor in weights}
        self.pending: list[Observation] = []
        self.copies = WeakIdKeyDictionary()  # of each tensor that is alive, so that it goes to the CPU only once
        self.watched = WeakIdKeyDictionary()  # what to call each tensor that owns its memory
        self.product: tuple[Call, Tensors, torch.Tensor] | None = None  # a huge one that waits for its sum
        if kept and not deferred:
            for name, tensor in kept.items():
                self.copies[tensor] = _Copy.of(tensor)
                self.watched[tensor] = name

    def __call__(self, call: Call) -> object:
        self.announce(call.site)
        if self.product and call.site.op == contractions.SUM and call.args[0] is self.product[2]:
            return self._sum_of_product(call)
        self._observe_product()
        tensors = call.tensors
        before = tuple(map(self._input, tensors))
        result = call.run()
        outputs = list(leaves(result, torch.Tensor)) or call.written
        unchanged = not call.written and any(result is tensor for tensor in tensors)
        if not outputs or unchanged or _UNINITIALISED.fullmatch(call.site.short_op):
            return result
        shapes = [tensor.shape for tensor in tensors]
        if call.site.op == contractions.PRODUCT and contractions.is_huge_product(shapes, outputs[0].shape):
            self.product = call, before, outputs[0]
        else:
            self._observe(call, self._graph(call, outputs), before, outputs)
        if call.reshapes is not None:  # Its copy has the old shape.
            self.copies.pop(call.reshapes, None)
            self.watched.pop(call.reshapes, None)
        return result

    def _sum_of_product(self, call: Call) -> object:
        """The two are observed as one, so that the product is never copied."""
        assert self.product
        (first, before, product), self.product = self.product, None
        result = cast(torch.Tensor, call.run())
        graph = self._graph(first, [product])
        args, kwargs = replace((call.args, call.kwargs), torch.Tensor, lambda _: Ref(graph.outputs[0]))
        total = Node(call.site, args, kwargs, ("sum",), call.source)
        both = Graph(graph.inputs, (*graph.nodes, total), total.outputs, {**graph.layouts, "sum": Layout.of(result)})
        self._observe(call, both, before, [result])
        return result

    def _observe_product(self) -> None:
        """By itself, since no sum has followed."""
        if self.product:
            (call, before, product), self.product = self.product, None
            self._observe(call, self._graph(call, [product]), before, [product])

    def _observe(self, call: Call, graph: Graph, before: Tensors, outputs: list[torch.Tensor]) -> None:
        if self.deferred:
            self.pending.append(Observation(graph, before, tuple(map(torch.clone, outputs))))
            return
        copies = list(map(_Copy.of, outputs))
        overwrote = self._overwritten(call)
        for tensor, copy in zip(outputs, copies, strict=True):
            self.copies[tensor] = copy
            if not call.may_alias:
                self.watched[tensor] = f"the output of {call.site}"
        self.report(Observation(graph, before, tuple(copy.on_host for copy in copies), overwrote))

    def _input(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.deferred:
            return tensor if id(tensor) in self.weights else tensor.clone()
        known = self.copies.get(tensor)
        return known.on_host if known and known.is_of(tensor) else to_host(tensor)

    def flush(self) -> None:
        self._observe_product()
        while self.pending:
            seen = self.pending.pop(0)
            self.report(Observation(seen.graph, tuple(map(to_host, seen.inputs)), tuple(map(to_host, seen.outputs))))

    def _graph(self, call: Call, outputs: list[torch.Tensor]) -> Graph:
        tensors = call.tensors
        names = {id(t): f"{'w' if id(t) in self.weights else 'x'}_{index}" for index, t in enumerate(tensors)}
        results = {f"y_{index}": tensor for index, tensor in enumerate(outputs)}
        args, kwargs = replace((call.args, call.kwargs), torch.Tensor, lambda tensor: Ref(names[id(tensor)]))
        writes = tuple(names[id(tensor)] for tensor in call.written)
        node = Node(call.site, args, kwargs, tuple(results), call.source, call.site.op == "aten.view.dtype", writes)
        layouts = {name: Layout.of(t) for name, t in (*zip(names.values(), tensors, strict=True), *results.items())}
        return Graph(tuple(names.values()), (node,), node.outputs, layouts)

    def _overwritten(self, call: Call) -> str:
        """A write out of bounds leaves the writer's own output right, so watch what else is alive."""
        victim = ""
        for tensor, name in list(self.watched.items()):
            if not self.copies[tensor].is_of(tensor):
                self.copies[tensor] = _Copy.of(tensor)
                victim = name
        return "" if call.written else victim


class Pin:
    """Runs the chosen operators on the CPU, or on their device in fp32."""

    def __init__(self, sites: Collection[Site], device: str, to: str = "cpu") -> None:
        self.sites = sites
        self.device = device
        self.to = to

    def __call__(self, call: Call) -> object:
        if call.site not in self.sites or (call.may_alias and not call.site.short_op.startswith(("to", "contig"))):
            return call.run()
        if self.to == "cpu" and self.device != "cpu":
            args, kwargs = replace((call.args, call.kwargs), torch.device, lambda _: torch.device("cpu"))
            return dataclasses.replace(call, args=args, kwargs=kwargs).run_on(to_host, lambda t: t.to(self.device))
        dtype = next((tensor.dtype for tensor in call.tensors if tensor.is_floating_point()), torch.float32)
        wide = torch.float64 if self.to == "cpu" else torch.float32  # on the CPU already: use its other kernels
        return call.run_on(
            lambda tensor: tensor.to(wide) if tensor.is_floating_point() else tensor,
            lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor,
        )
