"""Models that are already exported: a .pt2 program, or a .pte file."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from workbench.cases.case import Case, Prebuilt
from workbench.cases.checks import first_line
from workbench.cases.inputs import read_samples, with_inputs
from workbench.cases.script import dtype_named
from workbench.results.errors import InputError


class Exported(nn.Module):
    """An exported program as an ordinary module, which takes its tensors in order and gives a tuple.

    The program's own module refuses `.eval()`, and pickling it traces its code again, which loses the names of layers
    and fails on control flow. So this holds the weights under their first names, and the graph as plain steps.
    """

    def __init__(self, module: torch.fx.GraphModule) -> None:
        super().__init__()
        for name, child in module.named_children():
            if name != "_guards_fn":
                self.add_module(name, Exported(child) if isinstance(child, torch.fx.GraphModule) else child)
        for name, parameter in module.named_parameters(recurse=False):
            self.register_parameter(name, parameter)
        for name, buffer in module.named_buffers(recurse=False):
            self.register_buffer(name, buffer)
        self._steps = []
        for node in module.graph.nodes:
            if node.op == "call_module" and node.target == "_guards_fn":
                continue
            if node.op == "get_attr":
                self._adopt_constant(module, node.target)
            arguments = torch.fx.node.map_aggregate((node.args, node.kwargs), _refer)
            self._steps.append((node.name, node.op, _portable(node.target), arguments))

    def forward(self, *inputs: Any) -> Any:
        values: dict[str, Any] = {}
        pending = iter(inputs)
        for name, kind, target, arguments in self._steps:
            args, kwargs = torch.fx.node.map_aggregate(
                arguments, lambda item: values[item.name] if isinstance(item, _Value) else item
            )
            if kind == "placeholder":
                values[name] = next(pending)
            elif kind == "get_attr":
                values[name] = _follow(self, target)
            elif kind == "output":
                return tuple(args[0]) if isinstance(args[0], list | tuple) else args[0]
            else:
                values[name] = (_follow(torch.ops, target) if isinstance(target, str) else target)(*args, **kwargs)
        raise AssertionError("every graph ends with its output")

    def _adopt_constant(self, module: nn.Module, target: str) -> None:
        """Make a constant a buffer, so that it moves to a device with the weights."""
        owner_name, _, name = target.rpartition(".")
        owner, value = self.get_submodule(owner_name), _follow(module, target)
        if isinstance(value, torch.Tensor) and name not in owner._parameters and name not in owner._buffers:
            vars(owner).pop(name, None)
            owner.register_buffer(name, value)


class _Value:
    """An earlier step's result."""

    def __init__(self, name: str) -> None:
        self.name = name


def exported_program(path: Path, paths: Sequence[Path], /) -> Case:
    try:
        _import_operators(path)
        program = torch.export.load(path)
    except Exception as error:
        raise InputError(
            f"Cannot read {path.name}: {first_line(error)}. Write it with torch.export.save, from a torch no newer "
            f"than this one ({torch.__version__})."
        ) from error
    placeholders = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    declared = [
        placeholders[spec.arg.name] for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"
    ]
    if program.example_inputs is not None:
        args, kwargs = program.example_inputs
        order = program.call_spec.in_spec.child(1).context
        example = tuple(pytree.tree_leaves((args, {key: kwargs[key] for key in order})))
    elif paths:
        example = tuple(_blank(value) if isinstance(value, torch.Tensor) else value for value in declared)
    else:
        raise InputError(f"{path.name} was saved without example inputs. Pass a file for each with --input.")
    case = Case(Exported(program.module()).eval(), example)
    names = [str(spec.arg.name) for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    case = with_inputs(case, paths, exact=not program.range_constraints, names=names)
    if paths and program.range_constraints:
        for sample in case.inputs:
            _check_dynamic_shapes(program, sample, path)
    return case


def prebuilt(path: Path, signature: Any, paths: Sequence[Path], /) -> Prebuilt:
    if signature is None:
        raise TypeError("A .pte needs signature=workbench.audit.read_signature(path).")
    if scalars := [spec.dtype for spec in signature.inputs if not spec.is_tensor]:
        raise InputError(f"{path.name} takes an input that is no tensor ({scalars[0]}). Export it with tensors only.")
    if not signature.inputs and not paths:
        return Prebuilt(path, [()])
    if not paths:
        wanted = ", ".join(f"{spec.dtype} {tuple(spec.shape)}" for spec in signature.inputs)
        raise InputError(f"{path.name} holds no inputs. Pass a file with --input for each of: {wanted}.")
    example = {
        f"input{index}": torch.empty_permuted(spec.shape, spec.dim_order, dtype=dtype_named(spec.dtype))
        for index, spec in enumerate(signature.inputs)
    }
    return Prebuilt(path, *read_samples(paths, example, exact=True))


def _check_dynamic_shapes(program: torch.export.ExportedProgram, sample: tuple[Any, ...], path: Path) -> None:
    args, kwargs = pytree.tree_unflatten(sample, program.call_spec.in_spec)
    try:
        with torch.no_grad():
            program.module()(*args, **kwargs)
    except Exception as error:
        raise InputError(f"{path.name} was not exported for these inputs: {first_line(error)}") from error


def _import_operators(path: Path) -> None:
    """A quantized program loads only once torchao has registered its operators."""
    with zipfile.ZipFile(path) as archive:
        if any(b"torch.ops.torchao." in archive.read(name) for name in archive.namelist() if name.endswith(".json")):
            import_module("torchao.quantization")


def _blank(fake: torch.Tensor) -> torch.Tensor:
    return torch.empty_permuted([int(size) for size in fake.shape], fake.dim_order(), dtype=fake.dtype)


def _refer(argument: Any) -> Any:
    return _Value(argument.name) if isinstance(argument, torch.fx.Node) else argument


def _portable(target: Any) -> Any:
    """Operators do not pickle, so they are kept by name."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return str(target) if isinstance(target, torch._ops.OpOverload) else target


def _follow(root: Any, dotted: str) -> Any:
    for name in dotted.split("."):
        root = getattr(root, name)
    return root
