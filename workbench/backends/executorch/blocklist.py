"""The option `blocklist=` of ExecuTorch's own delegates, and what a delegate really took."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from workbench.backends.pytorch.exported import edge_names, name_list
from workbench.backends.recipes.keeping_off import KeepsOff, Variables
from workbench.results.errors import InputError
from workbench.results.words import did_you_mean

if TYPE_CHECKING:
    from executorch.exir import ExecutorchProgramManager
    from torch.fx.traceback import NodeSource

KEPT_OFF = "KeptOff"  # the name of a module that the blocked calls are said to come from
# ExecuTorch has no such ATen operators, but its partitioners know these by name.
_OTHERS = ("_to_dim_order_copy", "_clone_dim_order", "quantize_per_tensor", "dequantize_per_tensor")


def check_names(blocklist: str | Sequence[str]) -> None:
    for name in name_list(blocklist):
        if not (hasattr(torch.ops.aten, name) or name in _OTHERS or name.endswith("_affine")):
            raise InputError(
                f"blocklist names {name}, which is no ATen operator.{did_you_mean(name, dir(torch.ops.aten))} "
                "Write names such as gelu+linear."
            )


def mark_blocked(program: ExportedProgram, *, names: Sequence[str]) -> ExportedProgram:
    """Marks the calls of these operators as coming from the module `KEPT_OFF`, with their quantization."""
    from torch._inductor.decomposition import decompositions

    blocked = [node for node in program.graph.nodes if str(node.target).rpartition(".")[0].partition(".")[2] in names]
    for node in blocked:
        # Whatever a call is split into inherits this.
        node.meta["nn_module_stack"] = {**node.meta.get("nn_module_stack", {}), KEPT_OFF: ("", KEPT_OFF)}
        blocked += [x for x in node.all_input_nodes if x.target is operator.getitem or "torchao." in str(x.target)]
    # ExecuTorch has no CPU kernels for torchao's operators, so they are spelled out, as torchao does for Inductor.
    for node in {node for node in blocked if str(node.target).startswith("torchao.")}:
        node.target = decompositions[node.target]
    program.graph_module.recompile()
    return program.run_decompositions({})


def blocklist_workarounds(backend: Any, blocked: Sequence[str], ops: Sequence[str]) -> list[tuple[str, str]]:
    """The workaround that adds these operators to those that the backend has `blocked` already."""
    if not ops:
        return []
    names = list(dict.fromkeys(name_list(ops)))
    recipe = dataclasses.replace(backend, blocklist=[*blocked, *names]).recipe()
    return [(f"Keep {', '.join(names)} out of {backend.kernels}", KeepsOff(recipe, ops, still_delegated))]


def still_delegated(variables: Variables, ops: Sequence[str]) -> list[str]:
    """The check of a recipe that keeps operators out of a delegate."""
    taken = taken_anyway(variables["lowered"], name_list(ops))
    return [op for op, name in zip(ops, name_list(ops), strict=True) if name in taken]


def taken_anyway(lowered: ExecutorchProgramManager, names: Sequence[str]) -> list[str]:
    """Those of these operators of which a delegate computes some part."""
    from executorch.exir.lowered_backend_module import get_lowered_backend_modules

    taken: set[str] = set()
    for part in get_lowered_backend_modules(lowered.exported_program().graph_module):
        for node in part.original_module.graph.nodes:
            if node.op == "call_function" and node.target is not operator.getitem:
                taken |= _stands_for(node)
    return [name for name in names if name in taken]


def _stands_for(node: Node) -> set[str]:
    """The node's own name, and that of the model's operator which it came from."""
    own = getattr(node.target, "__name__", "").partition(".")[2].partition(".")[0]
    origins = name_list([target for target in _origins(node.meta.get("from_node", ())) if target.startswith("aten.")])
    # A linear layer leaves a transpose of its weights behind, which computes nothing of it.
    return {own, *(name for name in origins if not own.endswith("_copy") or own in edge_names([name]))}


def _origins(sources: Sequence[NodeSource]) -> Iterator[str]:
    for source in sources:
        yield from _origins(source.from_node) if source.from_node else [source.target]
