"""A vision-language model in two stages: the tower, and then the language model on what the tower saw."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from PIL import Image, ImageOps
from torch import nn
from torch.utils import _pytree as pytree

from workbench.cases.case import Case
from workbench.cases.huggingface import hub, processors
from workbench.cases.huggingface.forward import Forward, without_layers
from workbench.cases.huggingface.pretrained import arguments_of, load_transformer, model_class, quietly
from workbench.cases.huggingface.processors import Inputs
from workbench.cases.huggingface.vision import FixedSizeTower, find_tower, packed_side, vision_tower
from workbench.cases.inputs import PHOTO_NOTE
from workbench.readers.checks import one_of, whole_number
from workbench.readers.images import is_image, open_rgb, sample_photo
from workbench.results.errors import InputError

_PROMPT = "What is in this picture?"
_TILING = ("do_image_splitting", "do_pan_and_scan", "crop_to_patches")  # what image processors call it
# transformers asserts that the prompt has a token for each feature, with an operator that ONNX lacks. Loading the case
# has checked that already, and the prompt cannot change.
_NO_ASSERTIONS = {"TRANSFORMERS_DISABLE_TORCH_CHECK": "1"}
_FOR_INSPECTION = ("last_hidden_state", "hidden_states", "attentions")  # No language model reads these of a tower.


class WithConstants(nn.Module):
    """Holds some of a model's arguments as buffers, which move and export with it."""

    def __init__(self, model: Any, constants: Inputs) -> None:
        super().__init__()
        self.model = model
        self.names = list(constants)
        for name, tensor in constants.items():
            self.register_buffer(name, tensor)

    def constants(self) -> Inputs:
        return {name: getattr(self, name) for name in self.names}


class Features(WithConstants):
    """A picture to what the language model gets of it: the tower, and the layers that connect the two."""

    def forward(self, **pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        seen = self.model.get_image_features(**pixels, **self.constants(), return_dict=True)
        return tuple(pytree.tree_leaves(_passed_on(seen)))


class FixedSizeFeatures(nn.Module):
    """The same for SmolVLM, whose own method drops blank pictures by their values, which no export can follow."""

    def __init__(self, tower: FixedSizeTower, connector: nn.Module) -> None:
        super().__init__()
        self.vision_model, self.connector = tower, connector

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (self.connector(self.vision_model(pixel_values.flatten(0, 1))).flatten(0, 1),)


class Language(WithConstants):
    """A picture's features to the logits of the whole prompt, with no cache."""

    def __init__(self, model: Any, prompt: Inputs, seen: Any) -> None:
        super().__init__(model, prompt)
        self.wrap = type(seen)
        self.layout = pytree.tree_map(lambda _: 0, _passed_on(seen))

    def forward(self, *features: torch.Tensor) -> torch.Tensor:
        seen = self.wrap(**pytree.tree_unflatten(features, pytree.tree_structure(self.layout)))
        with mock.patch.dict(os.environ, _NO_ASSERTIONS) if torch.compiler.is_exporting() else nullcontext():
            return self.model(**self.constants(), mm_encoder_outputs={"image": seen}, use_cache=False).logits


def vision_language_model(
    source: str,
    paths: Sequence[Path],
    /,
    *,
    prompt: str | None = None,
    size: int | None = None,
    part: str = "all",
    attention: str | None = None,
) -> Case:
    if size is not None:
        whole_number("size", size, least=8, most=4096)
    if prompt is not None and not str(prompt).strip():
        raise InputError("The prompt is empty. Give some text, or leave out prompt for a sample question.")
    processor, why_not = None, "part=tower is set"
    if one_of("part", part, ("all", "tower")) == "all":
        processor, why_not = _processor(source, paths, prompt)
    if processor is None:
        if prompt is not None:
            raise InputError(f"Only the tower of {source} can run, since {why_not}. Leave out prompt.")
        case = vision_tower(source, paths, size=size, attention=attention)
        return replace(case, notes=(*case.notes, f"Only the vision tower runs, since {why_not}."))

    model = load_transformer(source, attention)
    text = _PROMPT if prompt is None else str(prompt)
    pictures = [open_rgb(path) for path in paths or [sample_photo()]]
    notes = list(hub.provenance(source))
    if not paths:
        notes.append(PHOTO_NOTE)
    with hub.loading(source), quietly(), torch.no_grad():
        pictures = _one_tile_each(processor.image_processor, find_tower(model, source), pictures, size, notes)
        if model.can_generate():
            return _in_stages(source, model, processor, pictures, text, notes)
        # A model such as CLIP scores a text against a picture. Neither of its encoders feeds the other.
        samples = [
            processors.taken_by(model, processor(text=[text], images=[p], return_tensors="pt")) for p in pictures
        ]
        (stage := Forward(model).eval())(**samples[0])
        return Case({"model": stage}, samples, notes=notes)


def _processor(source: str, paths: Sequence[Path], prompt: str | None) -> tuple[Any | None, str]:
    """The processor, if the whole model can run. If not, the reason."""
    declared = model_class(source)
    config = hub.read_config(source)[0]
    if not all(map(is_image, paths)):
        return None, "a tensor file is the tower's own input"
    if not declared.can_generate():
        if prompt is None and "vision_config" in config:
            return None, "no prompt is set"
    elif "mm_encoder_outputs" not in arguments_of(declared) or config.get("is_encoder_decoder"):
        return None, "this transformers cannot call its language model on what the tower gave"
    processor = processors.image_and_text_processor(source)
    return processor if hasattr(processor, "image_processor") else None, "its processor's files were not found"


def _one_tile_each(
    processor: Any, tower: Any, pictures: list[Image.Image], size: int | None, notes: list[str]
) -> list[Image.Image]:
    """Tiles repeat the same work up to 17 times. And one prompt must fit all pictures, so they need one size."""
    if tiled := [name for name in _TILING if getattr(processor, name, False)]:
        vars(processor).update(dict.fromkeys(tiled, False))
        notes.append("The processor's tiling is off, so each picture is one tile.")
    side = packed_side(tower, size) or size
    if side is None:
        return [ImageOps.fit(picture, pictures[0].size, Image.Resampling.LANCZOS) for picture in pictures]
    processor.do_resize = processor.do_center_crop = False
    if hasattr(processor, "max_image_size"):
        processor.max_image_size = {"longest_edge": side}
    notes.append(f"Pictures were cropped and resized to {side} × {side} for the model's processor.")
    return [ImageOps.fit(picture, (side, side), Image.Resampling.LANCZOS) for picture in pictures]


def _in_stages(
    source: str, model: Any, processor: Any, pictures: Sequence[Image.Image], text: str, notes: list[str]
) -> Case:
    chat = _with_a_place_for_the_picture(processor, text)
    # A chat template may have put in the first token already.
    starts = bool(processor.tokenizer.bos_token) and chat.startswith(processor.tokenizer.bos_token)
    processed = [
        processors.taken_by(
            model, processor(text=[chat], images=[[p]], add_special_tokens=not starts, return_tensors="pt")
        )
        for p in pictures
    ]
    tower = find_tower(model, source)
    base = model.base_model
    seeing = inspect.signature(base.get_image_features).parameters
    picture = {name: value for name, value in processed[0].items() if name in seeing}
    # Whole numbers are sizes and masks. They are the same for all pictures, and a tower reads them as Python numbers.
    sizes = {name: value for name, value in picture.items() if not value.is_floating_point()}
    samples = [{name: each[name] for name in picture if name not in sizes} for each in processed]
    first: nn.Module
    if FixedSizeTower.fits(tower):
        step = tower.patch_size * model.config.scale_factor
        side = whole_number("size", picture["pixel_values"].shape[-1], multiple=step)
        first = FixedSizeFeatures(FixedSizeTower(tower, side), base.connector)
        sizes = {}
    else:
        first = Features(without_layers(base, model.get_decoder()), sizes)
    seen = base.get_image_features(**picture, return_dict=True)

    prompt = {name: value for name, value in processed[0].items() if "pixel" not in name and name != "attention_mask"}
    features = pytree.tree_leaves(seen.pooler_output)
    prompt = _with_picture_tokens(prompt, model.config.image_token_id, sum(f.shape[:-1].numel() for f in features))
    second = Language(without_layers(model, tower), prompt, seen).eval()
    length = second(*pytree.tree_leaves(_passed_on(seen))).shape[1]
    note = (
        f"The language model reads {'a sample question' if text == _PROMPT else 'your prompt'} and the picture, as "
        f"{length} tokens in one pass, with no cache. The token ids are constants of that stage."
    )
    stages = {"tower": first.eval(), "language": second}
    return Case(stages, samples, notes=(*notes, note), freeze=bool(sizes), task="language")


def _with_a_place_for_the_picture(processor: Any, text: str) -> str:
    marker = str(getattr(processor, "image_token", ""))
    if marker and marker in text:  # The user has written the whole prompt.
        return text
    if not processor.chat_template:
        return marker + text
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}
    return processor.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)


def _with_picture_tokens(prompt: Inputs, token: int, count: int) -> Inputs:
    """The prompt with `count` tokens for the picture. Some processors give those of the usual size, at any size."""
    ids = prompt["input_ids"]
    places = (ids[0] == token).nonzero().flatten()
    repeats = torch.ones_like(ids[0])
    if len(places) != count:
        repeats[places], repeats[places[0]] = 0, count
    return {name: t.repeat_interleave(repeats, dim=1) if t.shape == ids.shape else t for name, t in prompt.items()}


def _passed_on(seen: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in seen.items() if name not in _FOR_INSPECTION}
