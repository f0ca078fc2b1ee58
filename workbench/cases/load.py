"""Turns a CASE, in any of its forms, into something to run."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from workbench.cases import script
from workbench.cases.case import Case, Prebuilt
from workbench.cases.catalogue.autoencoder import sd_vae
from workbench.cases.catalogue.qwen import qwen_vision
from workbench.cases.catalogue.soft_mask import soft_mask
from workbench.cases.exported import exported_program
from workbench.cases.huggingface.exported_file import file_on_the_hub, is_on_the_hub
from workbench.cases.huggingface.kinds import loader_for
from workbench.cases.huggingface.vision import smolvlm_vision
from workbench.cases.inputs import with_inputs
from workbench.cases.lone_file import lone_file
from workbench.cases.paths import check_paths, is_script
from workbench.cases.quantize import linear_8da4w
from workbench.formats.registry import any_suffix, format_of
from workbench.results.errors import InputError
from workbench.results.words import did_you_mean

Source = str | os.PathLike[str] | Callable[..., Any]
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?")  # owner/model, and perhaps @revision

# A built-in loader takes the input files, and then its settings as keywords.
_BUILT_IN: dict[str, tuple[Callable[..., Case], str]] = {
    "sd-vae": (sd_vae, "Stable Diffusion's VAE on a photo: encoder, seeded latent sampling, decoder"),
    "smolvlm-vision": (smolvlm_vision, "The vision tower of SmolVLM-256M on a photo"),
    "qwen3.5-vision": (qwen_vision, "Qwen3.5's 24-block vision tower, with random weights or your checkpoint"),
    "linear-8da4w": (linear_8da4w, "One linear layer with 8-bit dynamic activations and 4-bit weights"),
    "soft-mask": (soft_mask, "A small convolutional network that shows a real bug of ExecuTorch's XNNPACK delegate"),
}
CATALOGUE: dict[str, str] = {name: description for name, (_, description) in _BUILT_IN.items()}
# What workers must import to unpickle these. It takes seconds, which can pass while the case itself loads.
SLOW_IMPORTS = {
    "sd-vae": ("diffusers.models.autoencoders.autoencoder_kl",),
    "smolvlm-vision": ("transformers.modeling_utils",),
    "qwen3.5-vision": ("transformers.models.qwen3_5.modeling_qwen3_5",),
    "linear-8da4w": ("torchao.quantization",),
}
# The defaults that have changed since a release, by its version.
_EARLIER_DEFAULTS = {"0.1.0": {"sd-vae": {"size": 64}, "smolvlm-vision": {"size": 128}}}


def earlier_defaults(source: object, version: str) -> dict[str, object]:
    """The settings with which this release builds the case that the release of that version built by default."""
    return dict(_EARLIER_DEFAULTS.get(version, {}).get(source, {})) if isinstance(source, str) else {}


def load_case(
    source: Source,
    settings: Mapping[str, Any] | None = None,
    input_paths: Sequence[str | os.PathLike[str]] = (),
) -> Case | Prebuilt:
    """Load a catalogue name, a Hugging Face id or folder, FILE.py:FUNC, an exported file, or a function like FUNC.

    Args:
        settings: Values for the case's `parameters`.
        input_paths: Image, audio or tensor files to use in place of the case's own inputs.
    """
    settings = settings or {}
    paths = [Path(path).expanduser() for path in input_paths]
    check_paths("" if callable(source) else os.fspath(source), paths)

    if callable(source):
        return with_inputs(script.call_factory(source, settings, getattr(source, "__name__", "the factory")), paths)
    source = os.fspath(source)
    if is_script(source):
        case = script.call_file(source, settings)
        _carry_by_value()
        return with_inputs(case, paths)

    loader, name = _loader(source), _name(source)
    arguments = script.checked_settings(loader, settings, name)
    with script.seeded(0):
        loaded = loader(paths, **arguments)
    return dataclasses.replace(loaded, name=name, notes=tuple(loaded.notes)) if isinstance(loaded, Case) else loaded


def parameters(source: Source) -> dict[str, Any]:
    """The case's settings and their defaults. No model is built, but a FILE.py is run."""
    return script.defaults(factory_of(source))


def factory_of(source: Source) -> Callable[..., object]:
    """The function whose keyword parameters are the case's settings."""
    if callable(source):
        return source
    source = os.fspath(source)
    return script.import_function(source) if is_script(source) else _loader(source)


def _loader(source: str) -> Callable[..., Case | Prebuilt]:
    if source in _BUILT_IN:
        return _BUILT_IN[source][0]
    path = Path(source).expanduser()
    if format_of(source) and is_on_the_hub(source):
        return functools.partial(file_on_the_hub, source)
    if source.lower().endswith(".pt2") or format_of(source):
        if not os.path.isfile(path):
            raise InputError(f"There is no file {path}. Check the path.")
        return functools.partial(lone_file if format_of(source) else exported_program, path)
    if source and (os.path.isdir(path) or (_HUB_ID.fullmatch(source) and not os.path.exists(path))):
        return functools.partial(loader_for(source), source)
    raise InputError(
        f"{source!r} is not a case.{did_you_mean(source, CATALOGUE)} Use one of {', '.join(CATALOGUE)}; a Hugging Face "
        f"id (owner/model) or folder; FILE.py:FUNC; or an exported file: .pt2, {any_suffix()}."
    )


def _name(source: str) -> str:
    """A local path is cut to its last part, since reports are published."""
    path = Path(source).expanduser()
    return path.resolve().name if source not in _BUILT_IN and path.exists() else source


def _carry_by_value() -> None:
    """A worker cannot import a user's file under the name that we gave it, so its classes travel whole."""
    for name, module in list(sys.modules.items()):
        if name.startswith(script.MODULE_PREFIX):
            cloudpickle.register_pickle_by_value(module)
