"""Rebuilds a model inside a worker, from the form in which it was sent."""

from __future__ import annotations

import functools
import inspect
import pickle
import sys
import typing

import torch
from torch import nn
from torch.nn.utils import parametrize

from workbench.cases.case import Sample, samples_of, stages_of
from workbench.cases.script import call_file
from workbench.graph.flat import Flat, cast
from workbench.graph.ir import identifier
from workbench.graph.module import to_module
from workbench.graph.serialization import graph_from_json
from workbench.graph.sizes import dynamic_shapes
from workbench.graph.state import buffers_stay_shared, cast_attributes
from workbench.graph.tracing.device_casts import as_on_the_device
from workbench.numerics.formats import parse_dtype
from workbench.worker.protocol.blobs import Blob, Blobs
from workbench.worker.protocol.forms import CaseFile, GraphForm, ModelForm, Pickled, StageForm
from workbench.worker.user_code.module_matching import match_modules

Bundle = tuple[dict[str, nn.Module], list[Sample]]  # a case's stages, and its samples, which may lack their tensors
Patch = tuple[object, str, object]  # a module or class, a name in it, and what that is set to


class Models:
    """Keeps what it has rebuilt, so that all samples of a case meet the same modules and whatever state those hold."""

    def __init__(self, blobs: Blobs, device: str = "cpu") -> None:
        self.blobs, self.device = blobs, device
        self._bundles: dict[tuple[object, ...], Bundle] = {}

    def get(self, form: ModelForm) -> nn.Module:
        if isinstance(form, GraphForm):
            return to_module(graph_from_json(form.graph, self.blobs.get), self.device)
        return self.stage(form)

    def stage(self, form: StageForm) -> Flat:
        case = form.case
        name = case.name if isinstance(case, Pickled) else repr((case.source, case.settings))
        key = (name, form.casts, form.casts_attributes, form.from_twin, form.mend and (form.stage, form.mend))
        if key not in self._bundles:
            stages, _ = self._bundles[key] = (
                typing.cast(Bundle, unpickle(case, self.blobs)) if isinstance(case, Pickled) else self._rerun(case)
            )
            if form.twin:
                twin = typing.cast(Bundle, unpickle(form.twin, self.blobs))[0][form.stage]
                for path in form.from_twin:
                    stages[form.stage].set_submodule(path, twin.get_submodule(path))
            for stage in stages.values():
                _keep_padding(stage)
                _forget_lost_modules(stage)
                _mend_module_names(stage)
                for dtype in form.casts:
                    with buffers_stay_shared(stage):
                        cast(stage, parse_dtype(dtype))
                    if form.casts_attributes:
                        cast_attributes(stage, parse_dtype(dtype))
            if form.mend:
                scope: dict[str, typing.Any] = {}
                exec(compile(form.mend, "<mend>", "exec"), scope)
                stages[form.stage] = scope["mend"](stages[form.stage])
        stages, samples = self._bundles[key]
        flat = Flat(stages[form.stage], None if form.sample is None else samples[form.sample], form.parts)
        flat.dynamic_shapes = (dynamic_shapes(form.sizes),) if form.sizes else None
        flat.sizes_are_ours = form.sizes_are_ours
        if form.device_casts is not None and self.device == "cpu":
            flat.contexts = [functools.partial(as_on_the_device, flat.model, form.device_casts)]
        else:
            autocasts = [(device, parse_dtype(dtype)) for device, dtype in form.autocasts if _is_known(device)]
            flat.contexts = [functools.partial(torch.autocast, *each) for each in autocasts]
        return flat

    def _rerun(self, file: CaseFile) -> Bundle:
        """Another torch may draw other random weights from the same seed, so ours replace them."""
        case = call_file(file.source, file.settings)
        stages = stages_of(case.model)
        for stage, tensors in file.weights.items():
            own = held_tensors(stages[stage])
            if own.keys() != tensors.keys():
                raise ValueError("the file builds another model in this environment")
            for path, blob in tensors.items():
                own[path].data = self.blobs.get(blob)
        return stages, samples_of(case.inputs)


def unpickle(pickled: Pickled, blobs: Blobs) -> object:
    """This is safe: the process that started this one wrote the file, in a folder that only its user can read."""
    tensors: dict[int, torch.Tensor] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: tuple[int, Blob]) -> torch.Tensor:
            number, blob = key  # two tensors of equal values share a blob, but not a number
            if number not in tensors:
                tensors[number] = blobs.get(blob)
            return tensors[number]

    with (blobs.folder / pickled.name).open("rb") as file:
        held, started = pickle.load(file)
        match_modules(held, started, lambda value: unpickle(value, blobs))
        return Unpickler(file).load()


def with_patches(patches: list[Patch], bundle: Bundle) -> Bundle:
    for owner, name, value in patches:
        setattr(owner, name, value)
    return bundle


def restore_parametrized(module: nn.Module, state: dict[str, object]) -> None:
    """Give an unpickled module its state, and then the class whose properties compute its parametrized weights."""
    vars(module).update(state)
    parametrize._inject_new_class(module)
    for name in typing.cast(nn.ModuleDict, module.parametrizations):
        parametrize._inject_property(module, name)


def held_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers and plain tensor attributes, by path."""
    return {
        f"{path}.{name}": value
        for path, module in model.named_modules()
        for name, value in (*module._parameters.items(), *module._buffers.items(), *vars(module).items())
        if isinstance(value, torch.Tensor)
    }


def _is_known(device: str) -> bool:
    """A vendor's device is unknown where its plugin has not been imported, and no tensor is on it there."""
    return device in (*torch._C._autocast_supported_devices(), torch._C._get_privateuse1_backend_name())


def _forget_lost_modules(model: nn.Module) -> None:
    """torch.compile finds a function's globals by its module's name, but code pickled by value has no module here."""
    for kind in {kind for module in model.modules() for kind in type(module).__mro__}:
        for function in filter(inspect.isfunction, vars(kind).values()):
            scope = function.__globals__
            if getattr(sys.modules.get(scope.get("__name__", "")), "__dict__", None) is not scope:
                scope.pop("__name__", None)


def _mend_module_names(model: nn.Module) -> None:
    """A saved trace names each class by its module, and cannot be read again with a name like runpy's "<run_path>"."""
    for kind in {type(module) for module in model.modules()}:
        if not all(part.isidentifier() for part in kind.__module__.split(".")):
            kind.__module__ = f"module_{identifier(kind.__module__)}"


def _keep_padding(model: nn.Module) -> None:
    """torch's nested-tensor path gives zeros for padded tokens by design, which no reference would match."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
