"""Chooses how to run a Hugging Face model, from what its configuration and its class declare."""

from __future__ import annotations

from collections.abc import Callable

from workbench.cases.case import Case
from workbench.cases.catalogue.autoencoder import autoencoder
from workbench.cases.huggingface import hub
from workbench.cases.huggingface.language import prefill
from workbench.cases.huggingface.pretrained import arguments_of, model_class
from workbench.cases.huggingface.speech import speech_model
from workbench.cases.huggingface.text import text_model
from workbench.cases.huggingface.vision import vision_tower
from workbench.cases.huggingface.vision_language import vision_language_model
from workbench.results.errors import InputError

# transformers' names for the arguments that carry a picture or its packed patches' sizes; a spectrogram or a waveform.
_PICTURE = {"pixel_values", "grid_thw"}
_SOUND = {"input_features", "input_values"}


def loader_for(source: str) -> Callable[..., Case]:
    """It takes the source and the input files, and then its settings as keywords."""
    config, _ = hub.read_config(source)
    if "_class_name" in config:
        return autoencoder
    # This much can be told without importing transformers, which takes seconds.
    causal = any(str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in config.get("architectures") or ())
    if causal and "vision_config" not in config:
        return prefill

    declared = model_class(source)
    arguments = arguments_of(declared)
    if "vision_config" in config or arguments & _PICTURE:
        return vision_language_model if "input_ids" in arguments else vision_tower
    if arguments & _SOUND or "audio" in declared.input_modalities:
        if "input_ids" not in arguments:
            return speech_model
    elif "input_ids" in arguments:
        return text_model
    raise InputError(
        f"{source} is a {declared.__name__}, whose inputs cannot be made from a prompt, an image or a sound alone. "
        "Build the model and its inputs yourself in FILE.py:FUNC."
    )
