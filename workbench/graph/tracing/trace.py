"""Records a model's run on the CPU as a graph. It works where torch.export does not, by taking values as they come."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from workbench.graph.arithmetic import products
from workbench.graph.ir import Graph, Node, Ref, Site, Tensors, identifier, leaves, replace
from workbench.graph.ops import accumulates
from workbench.graph.quantized.qdq import with_readings
from workbench.graph.tracing.watch import Call, watching
from workbench.numerics import gpu
from workbench.numerics.formats import is_narrow
from workbench.numerics.layout import Layout

# These only wrap or flag a tensor that Python code has made, which the graph keeps as a constant.
_LITERALS = ("lift_fresh", "detach_", "requires_grad_")


def trace(model: nn.Module, inputs: Tensors) -> tuple[Graph, Tensors]:
    """The graph, and the outputs of the run that was recorded."""
    tracer = Tracer(tuple(tensor.clone() for tensor in inputs))
    outputs = tracer.run(model)
    return tracer.finish(outputs), outputs


class Tracer:
    def __init__(self, inputs: Tensors) -> None:
        self.given = inputs
        self.names = WeakIdKeyDictionary()
        self.counts: Counter[str] = Counter()
        self.layouts: dict[str, Layout] = {}
        self.constants: dict[str, torch.Tensor] = {}
        self.nodes: list[Node] = []
        self.writers: dict[StorageWeakRef, list[str]] = defaultdict(list)
        self.born: dict[str, int] = {}  # how many nodes there were when each value was made
        self.inputs = tuple(self._define(tensor, "x") for tensor in inputs)

    def run(self, model: nn.Module) -> Tensors:
        fused = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)  # as torch.export does
        try:
            with watching(model, self.record):
                return model(*self.given)
        finally:
            torch.backends.mha.set_fastpath_enabled(fused)

    def wrote_to(self, tensor: torch.Tensor) -> bool:
        """Whether an operator changed its memory, through whichever view."""
        return memory_of(tensor) in self.writers

    def record(self, call: Call) -> object:
        if call.site.short_op in _LITERALS:
            return call.run()
        args, kwargs = replace((call.args, call.kwargs), torch.Tensor, lambda tensor: Ref(self._name(tensor)))
        after = tuple(dict.fromkeys(name for tensor in call.tensors for name in self._later_writes(tensor)))
        written = call.written
        for tensor in written:
            self._preserve_constants(tensor)
        writes = tuple(self.names[tensor] for tensor in written)

        result: object = self._linear_on_gpu(call, Node(call.site, args, kwargs, (), call.source))
        if result is None:
            result = _run_quickly(call)
        outputs = list(leaves(result, torch.Tensor)) or written
        unchanged = not written and isinstance(result, torch.Tensor) and any(result is t for t in call.tensors)
        if not outputs or unchanged:
            return result
        is_view = not written and any(memory_of(outputs[0]) == memory_of(tensor) for tensor in call.tensors[:1])
        names = tuple(self._define(tensor, identifier(call.site.short_op)) for tensor in outputs)
        if call.reshapes is not None:
            self.names[call.reshapes] = names[0]
        for tensor in written:
            self.writers[memory_of(tensor)].append(names[0])
        self.nodes.append(Node(call.site, args, kwargs, names, call.source, is_view, writes, after))
        return result

    def finish(self, outputs: Tensors) -> Graph:
        with watching(nn.Module(), self.record):
            # An output that was written to through a view needs a node that waits for those writes.
            outputs = tuple(tensor.clone() if self._later_writes(tensor) else tensor for tensor in outputs)
        names = tuple(map(self._name, outputs))
        return with_readings(Graph(self.inputs, tuple(self.nodes), names, self.layouts, self.constants))

    def _linear_on_gpu(self, call: Call, node: Node) -> torch.Tensor | None:
        """Large linear layers are nearly all of a large model's trace. None if the CPU must compute this call."""
        if gpu.current() is None or call.site.op != products.LINEAR:
            return None
        return products.large_linear_on_gpu(node, {self._name(tensor): tensor for tensor in call.tensors})

    def _define(self, tensor: torch.Tensor, stem: str) -> str:
        name = self.names[tensor] = f"{stem}_{self.counts[stem]}"
        self.counts[stem] += 1
        self.layouts[name] = Layout.of(tensor)
        self.born[name] = len(self.nodes)
        return name

    def _name(self, tensor: torch.Tensor) -> str:
        if tensor not in self.names:
            self.constants[self._define(tensor, "w")] = tensor.detach()
        return self.names[tensor]

    def _later_writes(self, tensor: torch.Tensor) -> list[str]:
        born = self.born[self._name(tensor)]
        return [
            name
            for name in self.writers.get(memory_of(tensor), ())
            if self.born[name] >= born and name != self.names[tensor]
        ]

    def _preserve_constants(self, target: torch.Tensor) -> None:
        """The graph needs a buffer's values from before the model changes it."""
        if memory_of(target) not in self.writers:
            for name, constant in self.constants.items():
                if memory_of(constant) == memory_of(target):
                    self.constants[name] = constant.clone()


class SteeredTracer(Tracer):
    """Some calls give these results in place of their own, so that the model takes the path that an engine took."""

    def __init__(self, inputs: Tensors, results: Mapping[Site, Tensors]) -> None:
        super().__init__(inputs)
        self.results = results

    def record(self, call: Call) -> object:
        result = super().record(call)
        for own, given in zip(leaves(result, torch.Tensor), self.results.get(call.site, ()), strict=False):
            if own.shape == given.shape:
                own.copy_(given)
        return result


def memory_of(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _run_quickly(call: Call) -> object:
    """Half-precision products can be 50 times slower on a CPU than fp32 ones."""
    dtypes = {tensor.dtype for tensor in call.tensors if tensor.is_floating_point()}
    typed = any(leaves((call.args, call.kwargs), torch.dtype))
    if len(dtypes) != 1 or not is_narrow(*dtypes) or typed or not accumulates(call.site) or "norm" in call.site.op:
        return call.run()
    return call.run_on(
        lambda tensor: tensor.float() if tensor.is_floating_point() else tensor,
        lambda tensor: tensor.to(next(iter(dtypes))) if tensor.is_floating_point() else tensor,
    )
