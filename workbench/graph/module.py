"""A graph as a torch module, which any engine can take like a user's model."""

from __future__ import annotations

import operator
from typing import cast

import torch
from torch import fx, nn
from torch.fx.node import Argument

from workbench.graph.ir import Graph, replace, resolve_op
from workbench.graph.quantized.qdq import without_detours

MODULE_PATH = "workbench_module"  # the key under which a node remembers where it came from
# Strides can differ from those that were traced, and reshape is a view whenever a view is possible.
_STRIDE_PROOF = {"aten.view.default": "aten.reshape.default", "aten._unsafe_view.default": "aten.reshape.default"}
_CONTIGUOUS: dict[str, Argument] = {"memory_format": torch.contiguous_format}
_FxArguments = tuple[tuple[Argument, ...], dict[str, Argument]]


def to_module(graph: Graph, device: str = "cpu") -> nn.Module:
    graph = without_detours(graph)
    root = nn.Module()
    code = fx.Graph()
    values: dict[str, fx.Node] = {name: code.placeholder(name) for name in graph.inputs}
    written = graph.written()
    outputs = set(graph.outputs)
    for name, tensor in graph.constants.items():
        # Delegates take only parameters and buffers as weights.
        if tensor.is_floating_point() and name not in written:
            root.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        else:
            root.register_buffer(name, tensor)
        values[name] = code.get_attr(name)

    def snapshot(name: str) -> fx.Node:
        """The value as it is now, which later writes will not change."""
        return code.call_function(torch.ops.aten.clone.default, (values[name],)) if name in written else values[name]

    values = {name: snapshot(name) for name in values}
    results = dict(values)
    attended = {node.outputs[0] for node in graph.nodes if "attention" in node.site.op} - written
    for node in graph.nodes:
        op = resolve_op(_STRIDE_PROOF.get(node.site.op, node.site.op))
        args, kwargs = replace(node.bind(values.__getitem__), torch.device, lambda _: torch.device(device))
        if op is torch.ops.aten.reshape.default and node.inputs[0] in attended:
            # An export takes this for a view, and then decomposes the attention into a result with other strides.
            copy = code.call_function(torch.ops.aten.clone.default, cast(tuple[Argument, ...], args[:1]), _CONTIGUOUS)
            args = (copy, *args[1:])
        call = code.call_function(op, *cast(_FxArguments, (args, kwargs)))
        call.meta[MODULE_PATH] = node.site.module
        returns = op._schema.returns
        for index, name in enumerate(node.outputs):
            if not returns:
                values[name] = values[node.writes[index]]
            elif len(returns) == 1 and isinstance(returns[0].type, torch.TensorType):
                values[name] = call
            else:
                values[name] = code.call_function(operator.getitem, (call, index))
            if name in outputs:
                results[name] = snapshot(name)
    code.output(tuple(results[name] for name in graph.outputs))
    return fx.GraphModule(root, code).eval()
