"""The phases between a model and an engine, run by eager torch, and the rewrites that can keep an operator from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from workbench.backends.protocol import LoweringPhase, Program, Tensors
from workbench.backends.recipes.keeping_off import KeepsOff, Variables
from workbench.backends.recipes.printer import OperatorName, print_recipe
from workbench.results.errors import UnavailableError

# The kernels that these composite operators turn into, which must be decomposed in turn.
_INNER = {
    "group_norm": ["native_group_norm"],
    "layer_norm": ["native_layer_norm"],
    "batch_norm": ["_native_batch_norm_legit_no_training"],
    "softmax": ["_softmax"],
    "log_softmax": ["_log_softmax"],
    "log_sigmoid": ["log_sigmoid_forward"],
    "scaled_dot_product_attention": ["_safe_softmax", "_scaled_dot_product_flash_attention_for_cpu"],
}
# Further operators that ExecuTorch lowers to others.
_LOWERED = {
    "linear": ["addmm", "mm"],
    "matmul": ["mm", "bmm"],
    "transpose": ["permute_copy"],
    "t": ["permute_copy"],
    "reshape": ["view_copy"],
    "flatten": ["view_copy"],
    "pad": ["constant_pad_nd"],
    "relu6": ["hardtanh"],
    "adaptive_avg_pool2d": ["_adaptive_avg_pool2d", "mean"],
    "max_pool2d": ["max_pool2d_with_indices"],
}


@dataclass(frozen=True)
class Exported:
    upto: str = "exported"  # or "decomposed", or ExecuTorch's "edge"

    def describe(self) -> Mapping[str, str]:
        return {"engine": f"torch {torch.__version__}, {self.upto} program", "device": "CPU"}

    def load(self, model: nn.Module, inputs: Tensors) -> Program:
        with torch.no_grad():
            program = export(model, inputs)
            if self.upto == "decomposed":
                program = program.run_decompositions()
            elif self.upto == "edge":
                from executorch.exir import to_edge_transform_and_lower

                program = to_edge_transform_and_lower(program).exported_program()
        return program.module()


def export_phases() -> list[LoweringPhase]:
    return [
        LoweringPhase("the exported program", "pytorch/pytorch", Exported, party="exporter"),
        LoweringPhase("torch's decompositions", "pytorch/pytorch", Exported, {"upto": "decomposed"}, "exporter"),
    ]


@dataclass(frozen=True)
class Decomposition:
    """Splits operators into simpler ones, so that the engine never meets them."""

    ops: Sequence[str]

    def apply(self, program: ExportedProgram) -> ExportedProgram:
        split = self._with_kernels
        table = {op: how for op, how in torch.export.default_decompositions().items() if op in split}
        program = program.run_decompositions({**table, **torch._decomp.get_decompositions(split)})
        if self._has_norm:
            # Norms decompose to var_mean, which is not in the core set that engines take.
            program = program.run_decompositions({torch.ops.aten.var_mean.dim: _var_and_mean})
        return program

    @property
    def _with_kernels(self) -> list[Any]:
        inner = [f"aten.{name}.default" for op in short_names(self.ops) for name in _INNER.get(op, ())]
        return [OperatorName(op) for op in (*self.ops, *inner)]

    @property
    def _has_norm(self) -> bool:
        return any("norm" in name for name in short_names(self.ops))


def export(model: nn.Module, inputs: Tensors, *, decompose: Decomposition | None = None) -> ExportedProgram:
    program = torch.export.export(model, inputs, dynamic_shapes=getattr(model, "dynamic_shapes", None))
    if decompose:
        program = decompose.apply(program)
    return program


def _var_and_mean(x: torch.Tensor, dim: list[int], unbiased: bool = True, keepdim: bool = False) -> Tensors:
    return x.var(dim, unbiased, keepdim), x.mean(dim, keepdim)


def decomposition_workarounds(load: Callable[..., Program], ops: Sequence[str]) -> list[tuple[str, str]]:
    """The workaround that decomposes these operators, for a `load` that passes `decompose` on to `export`."""
    title = f"Decompose {', '.join(short_names(ops))} into simpler operators"
    return [(title, KeepsOff(print_recipe(load, decompose=Decomposition(ops)), ops, still_whole))] if ops else []


def still_whole(variables: Variables, ops: Sequence[str]) -> list[str]:
    """The check of that workaround. Torch may have no decomposition, or one that only calls the same kernel."""
    left = set(name_list([str(node.target).removeprefix("prims.") for node in variables["program"].graph.nodes]))
    return [
        op
        for op, name in zip(ops, name_list(ops), strict=True)
        if name in left or ("convolution" in left and name.startswith("conv"))
    ]


def short_names(ops: Sequence[str]) -> list[str]:
    """Without namespace and overload: gelu for aten.gelu.default."""
    return [op.split(".")[1] for op in ops]


def installed(package: str) -> str:
    """The version of a package that may be missing. It is empty then."""
    try:
        return version(package)
    except PackageNotFoundError:
        return ""


def installed_version(package: str, backend: str, extra: str = "") -> str:
    """The package's version. `extra` is the one of ours that brings all that the backend needs."""
    try:
        return version(package)
    except PackageNotFoundError:
        wanted = f'"numerics-workbench[{extra}]"' if extra else package
        raise UnavailableError(f"The {backend} backend needs {package}. Install it: pip install {wanted}") from None


def edge_names(ops: Sequence[str]) -> list[str]:
    """What may compute these operators once ExecuTorch has lowered them, without namespace or overload."""
    found: list[str] = []
    for name in (name.rstrip("_") for name in name_list(ops)):
        inner = ["convolution"] if name.startswith("conv") else _INNER.get(name) or _LOWERED.get(name, [])
        found += [name, *inner]
        if hasattr(torch.ops.aten, f"{name}_copy"):
            found.append(f"{name}_copy")
    return list(dict.fromkeys(found))


def name_list(names: str | Sequence[str]) -> list[str]:
    """From "gelu+aten.linear.default", or a list of such names."""
    parts = names.split("+") if isinstance(names, str) else names
    return [part.removeprefix("aten.").partition(".")[0] for part in parts]
