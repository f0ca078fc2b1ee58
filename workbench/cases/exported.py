"""Models that are already exported: a .pt2 program, or the module of such a program."""

from __future__ import annotations

import dataclasses
import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

from workbench.cases.case import Case
from workbench.cases.inputs import with_inputs
from workbench.graph.exported_module import ExportedModule, as_module
from workbench.graph.ir import DEFINED_IN
from workbench.graph.sizes import bounds_of, input_shapes
from workbench.readers.checks import first_line, require
from workbench.results.errors import InputError, UnavailableError


def exported_program(path: Path, paths: Sequence[Path], /) -> Case:
    try:
        _import_operators(path)
        program = torch.export.load(path)
    except UnavailableError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot read {path.name}: {first_line(error)}. Write it with torch.export.save, from a torch no newer "
            f"than this one ({torch.__version__})."
        ) from error
    names = [spec.arg.name for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    if program.example_inputs is not None:
        args, kwargs = program.example_inputs
        order = program.call_spec.in_spec.child(1).context
        example = tuple(pytree.tree_leaves((args, {key: kwargs[key] for key in order})))
    elif paths:
        declared = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
        example = tuple(_blank(declared[name]) for name in names)
    else:
        raise InputError(f"{path.name} was saved without example inputs. Pass a file for each with --input.")
    case = Case(as_module(program.module()), example)
    case = with_inputs(case, paths, exact=not program.range_constraints, names=names)
    if paths and program.range_constraints:
        for sample in case.inputs:
            _check_dynamic_shapes(program, sample, path)
    return dataclasses.replace(case, dynamic_shapes=_dynamic_shapes(program))


def _dynamic_shapes(program: torch.export.ExportedProgram) -> object:
    """For the program's replay, which takes its inputs in order. An export of that relates the sizes once more."""

    def hint(size: torch.SymInt) -> object:
        low, high = bounds_of(program, size.node.expr)
        # A lower bound of two is what an export says where it was given none, and it then takes 1 as well.
        return torch.export.Dim.AUTO(min=None if low == 2 else max(low, 1), max=high)

    dims = tuple(
        {dim: hint(size) for dim, size in enumerate(shape) if isinstance(size, torch.SymInt)} or None
        for shape in input_shapes(program)
    )
    return (dims,) if any(dims) else None


class _ReplayWithSignature(ExportedModule):
    """Takes and returns what the exported module does, where a plain replay has flat lists."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__()
        vars(self).update(vars(as_module(module)))
        self.keywords = vars(module)["_in_spec"].child(1).context
        self.returns = vars(module)["_out_spec"]

    def forward(self, *args: object, **kwargs: object) -> object:
        inputs = pytree.tree_leaves((args, [kwargs[key] for key in self.keywords]))
        return pytree.tree_unflatten(pytree.tree_leaves(super().forward(*inputs)), self.returns)


def picklable_copy(module: fx.GraphModule) -> nn.Module | None:
    """A copy of `torch.export.export(...).module()` that can be pickled. None for any other graph module."""
    calls_layers = any(
        node.op in ("call_module", "call_method") and node.target != "_guards_fn" for node in module.graph.nodes
    )
    return None if calls_layers or not vars(module).get("_in_spec") else _ReplayWithSignature(module)


def _check_dynamic_shapes(program: torch.export.ExportedProgram, sample: tuple[object, ...], path: Path) -> None:
    args, kwargs = pytree.tree_unflatten(sample, program.call_spec.in_spec)
    try:
        with torch.no_grad():
            program.module()(*args, **kwargs)
    except Exception as error:
        raise InputError(f"{path.name} was not exported for these inputs: {first_line(error)}") from error


def _import_operators(path: Path) -> None:
    """A quantized program loads only once its operators are registered."""
    with zipfile.ZipFile(path) as archive:
        text = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".json"))
    for namespace, module in DEFINED_IN.items():
        if f"torch.ops.{namespace}.".encode() in text:
            require(module, path.name)


def _blank(fake: object) -> object:
    if not isinstance(fake, torch.Tensor):
        return fake
    return torch.empty_permuted([int(size) for size in fake.shape], fake.dim_order(), dtype=fake.dtype)
