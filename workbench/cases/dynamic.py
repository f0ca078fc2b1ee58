"""Reads a case's `dynamic_shapes`, in any form that torch.export takes, and checks its samples against them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from workbench.cases.case import Case, Sample, samples_of, stages_of
from workbench.graph.flat import children, input_structure, named_tensors, with_tensors
from workbench.graph.ir import Tensors
from workbench.graph.sizes import Size, Sizes, why_inputs_do_not_fit
from workbench.results.errors import InputError

_ADVICE = "Give it as torch.export takes it, such as {'x': {0: torch.export.Dim('batch', max=64)}}."


def declared_sizes(case: Case) -> Sizes:
    """For each tensor of a sample. Raises InputError if the samples do not fit them."""
    if case.dynamic_shapes is None:
        return ()
    if case.freeze:
        raise InputError("freeze=True fixes every size, so it cannot go with dynamic_shapes. Leave one of them out.")
    model = _first_stage(case)
    samples = samples_of(case.inputs)
    shapes = case.dynamic_shapes
    if hasattr(shapes, "dynamic_shapes"):  # torch.export.ShapesCollection, or AdditionalInputs
        shapes = shapes.dynamic_shapes(model, *samples[0])
    # One tensor may be passed twice, so each place gets an object of its own.
    sample = with_tensors(samples[0], torch.Tensor.detach)
    arguments = _by_name(model, sample)
    given = shapes if isinstance(shapes, Mapping) else _in_order(arguments, shapes, "the arguments")
    dims = dict(_dims(arguments, given, "the arguments"))
    calls = [_tensors(each) for each in samples]
    names = input_names(case)

    hints: dict[tuple[int, ...], str] = {}  # Hints that are equal in every sample are taken to be one size.
    sizes = []
    for index, tensor in enumerate(_tensors(sample)):
        own = []
        for dim, declared in dims.get(id(tensor), {}).items():
            lengths = tuple(n for call in calls for t in call[index : index + 1] for n in t.shape[dim : dim + 1])
            if size := _size(dim, declared, hints.get(lengths, f"n{len(hints) or ''}"), names[index]):
                own.append(size)
                if size.hint:
                    hints[lengths] = size.name
        sizes.append(tuple(own))
    if any(sizes):
        check_samples(case, tuple(sizes))
    return tuple(sizes) if any(sizes) else ()


def check_samples(case: Case, sizes: Sizes, what: str = "dynamic_shapes") -> None:
    samples, names = samples_of(case.inputs), input_names(case)
    for number, sample in enumerate(samples):
        why = why_inputs_do_not_fit(sizes, _tensors(samples[0]), _tensors(sample), names)
        if why or input_structure(sample) != input_structure(samples[0]):
            why = why or "the arguments that are no tensors differ from the first sample's"
            raise InputError(f"Sample {number} does not fit {what}: {why}. Change the sample, or the dynamic shapes.")


def input_names(case: Case) -> list[str]:
    """Of the tensors of a sample, as the model's `forward` calls them."""
    sample = with_tensors(samples_of(case.inputs)[0], torch.Tensor.detach)
    arguments = _by_name(_first_stage(case), sample)
    names = {id(tensor): name for name, tensor in named_tensors(arguments)}
    return [names[id(tensor)] for tensor in _tensors(sample)]


def _first_stage(case: Case) -> nn.Module:
    """A quantizer's module may take only `*args`, so the names come from the float model where there is one."""
    model = case.model if case.unquantized is None else case.unquantized
    return next(iter(stages_of(model).values()))


def _tensors(sample: Sample) -> Tensors:
    return tuple(tensor for _, tensor in named_tensors(sample))


def _by_name(model: nn.Module, sample: Sample) -> dict[str, object]:
    try:
        return dict(inspect.signature(model.forward).bind(*sample[0], **sample[1]).arguments)
    except TypeError as error:
        raise InputError(f"The model does not take these inputs: {error}. Check them against its forward.") from None


def _in_order(tree: object, shapes: object, where: str) -> dict[object, object]:
    keys = [key for key, _ in children(tree)]
    if not isinstance(shapes, Sequence) or isinstance(shapes, str) or len(shapes) != len(keys):
        raise InputError(f"dynamic_shapes needs one entry for each of the {len(keys)} in {where}. {_ADVICE}")
    return dict(zip(keys, shapes, strict=True))


def _dims(tree: object, shapes: Any, where: str) -> Iterator[tuple[int, dict[int, object]]]:
    """For each tensor, by its id, what is declared of its dimensions."""
    if shapes is None:
        return
    if isinstance(tree, torch.Tensor):
        dims = dict(enumerate(shapes)) if isinstance(shapes, list | tuple) else shapes
        if not isinstance(dims, dict) or not all(type(d) is int and -tree.dim() <= d < tree.dim() for d in dims):
            raise InputError(f"dynamic_shapes has {shapes!r:.60} for {where}, of shape {list(tree.shape)}. {_ADVICE}")
        yield id(tree), {dim % tree.dim(): declared for dim, declared in dims.items()}
        return
    items = dict(children(tree))
    if not items:
        raise InputError(f"Only the sizes of tensors can be dynamic here, and {where} is none. Pass it as a tensor.")
    for key, own in (shapes if isinstance(shapes, Mapping) else _in_order(tree, shapes, where)).items():
        if key not in items:
            known = ", ".join(map(str, items))
            raise InputError(f"dynamic_shapes names {key!r}, which is not among {where} ({known}). {_ADVICE}")
        yield from _dims(items[key], own, str(key))


def _size(dim: int, declared: Any, name_if_hint: str, where: str) -> Size | None:
    """None for a static dimension."""
    hint = getattr(getattr(declared, "type", None), "name", "")
    if declared is None or isinstance(declared, int) or hint == "STATIC":
        return None
    if hint in ("AUTO", "DYNAMIC"):
        return Size(dim, name_if_hint, declared.min or 0, declared.max, hint=hint)  # type: ignore[arg-type]
    if not isinstance(declared, torch.export.Dim):
        raise InputError(f"dynamic_shapes has {declared!r:.60} for dimension {dim} of {where}. {_ADVICE}")
    root = getattr(declared, "root", declared)
    of_root = getattr(declared, "fn", int)
    high = int(root.max) if root.max < sys.maxsize - 1 else None
    return Size(dim, root.__name__, int(root.min), high, of_root(1) - of_root(0), of_root(0))
