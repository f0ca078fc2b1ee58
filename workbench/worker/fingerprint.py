"""Names what torch.export makes of a model.

Under export a model can take other branches than on the CPU, and read anything there: an attribute, a global, a
variable of the environment, a file. Only the exported program shows what came of that.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

import torch
from torch import fx, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from workbench.graph.ir import DEFINED_IN, Tensors
from workbench.numerics.layout import Layout, digest

# A release's number stands for the code of the operators in these namespaces.
VERSIONED = ("aten", "prim", "prims", *DEFINED_IN)


def export_fingerprint(model: nn.Module, inputs: Tensors) -> str:
    with torch.no_grad():
        program = torch.export.export(model, inputs, dynamic_shapes=getattr(model, "dynamic_shapes", None))
    graphs = [part.graph for part in program.graph_module.modules() if isinstance(part, fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        if isinstance(node.target, torch._ops.OpOverload) and node.target.namespace not in VERSIONED:
            raise TypeError(f"{node.target} is only named, and its code may change")
    parts = [str(graph) for graph in graphs]
    parts += [str(program.graph_signature), str(program.range_constraints)]
    parts += [str(Layout.of(tensor)) for tensor in inputs]
    for name, tensor in {**program.state_dict, **program.constants}.items():
        parts += [name, *_contents(tensor)]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _contents(tensor: object) -> Iterator[str]:
    if is_traceable_wrapper_subclass(tensor):  # a quantized weight, which holds plain tensors
        names, settings = tensor.__tensor_flatten__()
        yield f"{type(tensor).__name__} {settings}"
        for name in names:
            yield from _contents(getattr(tensor, name))
    elif isinstance(tensor, torch.Tensor):
        yield f"{Layout.of(tensor)} {digest(tensor.cpu())}"
    else:
        raise TypeError(f"a {type(tensor).__name__} has no contents that can be hashed")
