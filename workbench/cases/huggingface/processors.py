"""Loads a model's own tokenizer and processors, from data files only and with transformers' own classes."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from workbench.cases.huggingface import hub
from workbench.cases.huggingface.pretrained import arguments_of
from workbench.readers.checks import require

Inputs = dict[str, torch.Tensor]  # one call's tensors, by the names of the model's arguments

_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
# What a tokenizer is built from, if the model has no tokenizer.json.
_VOCABULARIES = (
    *("vocab.txt", "vocab.json", "merges.txt"),
    *("spiece.model", "tokenizer.model", "sentencepiece.bpe.model", "spm.model", "source.spm", "target.spm"),
)
_PROCESSOR_SETTINGS = ("preprocessor_config.json", "processor_config.json")
_CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json")


def tokenizer(source: str) -> Any | None:
    folder = _tokenizer_folder(source)
    loaded = _load("AutoTokenizer", source, folder) if folder else None
    # Without its vocabulary a tokenizer still loads, and then reads every word as unknown.
    return loaded if loaded is not None and loaded.vocab_size > len(loaded.all_special_ids) else None


def feature_extractor(source: str) -> Any | None:
    folder = _fetch(source, *_PROCESSOR_SETTINGS)
    return _load("AutoFeatureExtractor", source, folder) if folder else None


def image_processor(source: str) -> Any | None:
    """None unless the model's files name one. transformers would else make one up, for another size."""
    path = hub.find_optional_file(source, *_PROCESSOR_SETTINGS)
    settings = hub.read_json(path) if path else {}
    if path is None or not settings.keys() & {"image_processor_type", "feature_extractor_type", "image_processor"}:
        return None
    return _load("AutoImageProcessor", source, path.parent)


def image_and_text_processor(source: str) -> Any | None:
    if not (_fetch(source, *_PROCESSOR_SETTINGS) and (folder := _tokenizer_folder(source))):
        return None
    hub.find_optional_file(source, *_CHAT_TEMPLATES)
    transformers = require("transformers", source)
    with hub.loading(source):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        own = transformers.PROCESSOR_MAPPING.get(type(config), None)
        if own is None or "video_processor" not in own.get_attributes():
            return _load("AutoProcessor", source, folder)
        # A video processor needs torchvision, and no video is run.
        parts = [name for name in own.get_attributes() if name != "video_processor"]
        for_images: Any = type(own.__name__, (own,), {"get_attributes": classmethod(lambda _: parts)})
        return for_images.from_pretrained(folder, trust_remote_code=False)


def taken_by(model: torch.nn.Module, processed: Mapping[str, object]) -> Inputs:
    """A processor also gives what is only for reading the result, such as a picture's first size."""
    taken = arguments_of(type(model))
    return {
        name: (value.float() if value.is_floating_point() else value).contiguous()
        for name, value in processed.items()
        if name in taken and isinstance(value, torch.Tensor)
    }


def _tokenizer_folder(source: str) -> Path | None:
    vocabulary = _fetch(source, "tokenizer.json") or _fetch(source, *_VOCABULARIES)
    return _fetch(source, *_TOKENIZER_SETTINGS) or vocabulary


def _fetch(source: str, *names: str) -> Path | None:
    """The folder that holds those of these files that the model has, or None if it has none."""
    paths = [hub.find_optional_file(source, name) for name in names]
    return next((path.parent for path in paths if path), None)


def _load(auto_class: str, source: str, folder: Path) -> Any:
    with hub.loading(source):
        return getattr(require("transformers", source), auto_class).from_pretrained(folder, trust_remote_code=False)
