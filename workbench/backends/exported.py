"""The steps between a model and an engine, run by eager torch, and the rewrites that can keep an operator from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version

import torch
from torch import nn

from workbench.backends.protocol import LoweringStep, Program, Tensors
from workbench.results.errors import UnavailableError

EXPORT = "    program = torch.export.export(model, inputs)\n"
_DECOMPOSE = """\
    ops = [{ops}]
    table = {{op: how for op, how in torch.export.default_decompositions().items() if op in ops}}
    program = program.run_decompositions({{**table, **torch._decomp.get_decompositions(ops)}})
"""
# Norms decompose to var_mean, which is not in the core set that engines take.
_SPLIT_VAR_MEAN = """\
    split = lambda x, dim, unbiased=True, keepdim=False: (x.var(dim, unbiased, keepdim), x.mean(dim, keepdim))
    program = program.run_decompositions({torch.ops.aten.var_mean.dim: split})
"""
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


@dataclass(frozen=True)
class Exported:
    upto: str = "exported"  # or "decomposed", or ExecuTorch's "edge"

    def describe(self) -> Mapping[str, str]:
        return {"engine": f"torch {torch.__version__}, {self.upto} program", "device": "CPU"}

    def load(self, model: nn.Module, inputs: Tensors) -> Program:
        with torch.no_grad():
            program = torch.export.export(model, inputs)
            if self.upto == "decomposed":
                program = program.run_decompositions()
            elif self.upto == "edge":
                program = import_module("executorch.exir").to_edge_transform_and_lower(program).exported_program()
        return program.module()


def export_steps() -> list[LoweringStep]:
    return [
        LoweringStep("the exported program", "pytorch/pytorch", Exported),
        LoweringStep("torch's decompositions", "pytorch/pytorch", Exported, {"upto": "decomposed"}),
    ]


def rewrites(ops: Sequence[str]) -> list[tuple[str, str]]:
    """Titles, and lines to stand in place of EXPORT."""
    if not ops:
        return []
    short = [op.split(".")[1] for op in ops]
    inner = [f"aten.{name}.default" for op in short for name in _INNER.get(op, ())]
    lines = EXPORT + _DECOMPOSE.format(ops=", ".join(f"torch.ops.{op}" for op in (*ops, *inner)))
    lines += _SPLIT_VAR_MEAN * any("norm" in name for name in short)
    return [(f"Decompose {', '.join(short)} into simpler operators", lines)]


def installed(package: str, backend: str) -> str:
    """The package's version."""
    try:
        return version(package)
    except PackageNotFoundError:
        raise UnavailableError(f"The {backend} backend needs {package}. Install it: pip install {package}") from None


def edge_names(ops: Sequence[str]) -> list[str]:
    """What these operators are called once ExecuTorch has lowered them, without namespace or overload."""
    short = [op.split(".")[1].rstrip("_") for op in ops]
    lowered = ["convolution" if name.startswith("conv") else _INNER.get(name, [name])[0] for name in short]
    return list(dict.fromkeys("scaled_dot_product_attention" if name == "_safe_softmax" else name for name in lowered))


def name_list(names: str | Sequence[str]) -> list[str]:
    """From "gelu+aten.linear.default", or a list of such names."""
    parts = names.split("+") if isinstance(names, str) else names
    return [part.removeprefix("aten.").partition(".")[0] for part in parts]
