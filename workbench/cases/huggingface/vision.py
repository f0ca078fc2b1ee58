"""A transformers model that looks at a picture, or the vision tower of one that also reads text."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.cases.case import Case
from workbench.cases.catalogue.patches import patch_samples
from workbench.cases.catalogue.stand_in import RANDOM, DefaultCheckpoint, build_or_stand_in
from workbench.cases.huggingface import hub, processors
from workbench.cases.huggingface.encoder_decoder import NEW_TOKENS, whole_model
from workbench.cases.huggingface.forward import Outputs, head_outputs, task_of
from workbench.cases.huggingface.pretrained import (
    ATTENTIONS,
    Normalisation,
    arguments_of,
    load_transformer,
    normalisation,
)
from workbench.cases.huggingface.processors import Inputs
from workbench.cases.inputs import PHOTO_NOTE, image_samples
from workbench.readers.checks import one_of, require, whole_number
from workbench.readers.images import is_image, open_rgb, sample_photo
from workbench.results.errors import InputError

SMOLVLM = DefaultCheckpoint("HuggingFaceTB/SmolVLM-256M-Instruct")
# From the vision_config in that model's config.json.
_SMOLVLM_TOWER = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 512,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}


class FixedSizeTower(nn.Module):
    """SmolVLM's tower for whole images of one size.

    The original finds each patch's position with `bucketize`, which ExecuTorch cannot lower. For one size the
    positions are constant, so they are taken from it once.
    """

    position_ids: torch.Tensor

    def __init__(self, tower: Any, size: int) -> None:
        super().__init__()
        embeddings = tower.embeddings
        side = size // tower.patch_size
        seen: list[torch.Tensor] = []
        with embeddings.position_embedding.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            embeddings(torch.zeros(1, 3, size, size), torch.ones(1, side, side, dtype=torch.bool))
        self.register_buffer("position_ids", seen[0])
        self.embeddings = embeddings
        self.encoder = tower.encoder
        self.post_layernorm = tower.post_layernorm

    @staticmethod
    def fits(tower: nn.Module) -> bool:
        return type(tower).__name__ in ("Idefics3VisionTransformer", "SmolVLMVisionTransformer")

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        patches = self.embeddings.patch_embedding(pixel_values).flatten(2).transpose(1, 2)
        hidden = patches + self.embeddings.position_embedding(self.position_ids)
        return self.post_layernorm(self.encoder(inputs_embeds=hidden).last_hidden_state)


class Tower(nn.Module):
    """Any tower or vision model, giving what its heads give, or else its last hidden state."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, pixel_values: torch.Tensor, grid_thw: torch.Tensor | None = None, **more: torch.Tensor
    ) -> Outputs:
        return head_outputs(self.model(pixel_values, **more, **({} if grid_thw is None else {"grid_thw": grid_thw})))


def smolvlm_vision(
    paths: Sequence[Path], /, *, size: int = 256, attention: str = "sdpa", checkpoint: str = SMOLVLM
) -> Case:
    whole_number("size", size, least=16, most=4096)
    one_of("attention", attention, ATTENTIONS)

    def build(source: str) -> Case:
        if source != RANDOM:
            return vision_tower(source, paths, size=size, attention=attention)
        idefics3 = require("transformers.models.idefics3.modeling_idefics3", "smolvlm-vision")
        config = idefics3.Idefics3VisionConfig(**_SMOLVLM_TOWER, attn_implementation=attention)
        note = "The weights are random, in the architecture of SmolVLM's tower. They lack the outliers of trained ones."
        tower = idefics3.Idefics3VisionTransformer(config)
        return _tower_case(tower, source, *_fitted_samples(tower, paths, size, Normalisation(notes=[note])))

    return build_or_stand_in(build, checkpoint)


def vision_tower(
    source: str,
    paths: Sequence[Path],
    /,
    *,
    size: int | None = None,
    tokens: int = NEW_TOKENS,
    attention: str | None = None,
) -> Case:
    whole_number("tokens", tokens, most=4096)
    if size is not None:
        whole_number("size", size, least=8, most=4096)
    tower = load_transformer(source, attention, lambda model: find_tower(model, source))
    writes = tower.config.is_encoder_decoder and tower.can_generate()
    # The processor of a vision-language model lays out its pictures for the whole model, and not for the tower.
    is_whole = "vision_config" not in hub.read_config(source)[0] and not packed_side(tower, size)
    if is_whole and size is None and all(map(is_image, paths)) and (processor := processors.image_processor(source)):
        samples, notes = _processed_samples(tower, source, paths, processor)
    else:
        samples, notes = _fitted_samples(tower.get_encoder() if writes else tower, paths, size, normalisation(source))
    if writes:
        return whole_model(source, tower, samples, notes, tokens, first="tower")
    return _tower_case(tower, source, samples, [*hub.provenance(source), *notes])


def find_tower(model: Any, source: str) -> Any:
    """The outermost part that is configured as the vision model; for a plain vision model, itself."""
    wanted = getattr(model.config, "vision_config", None)
    if wanted is None:
        return model
    for module in model.modules():
        if type(getattr(module, "config", None)) is type(wanted):
            return module
    raise InputError(f"Found no vision tower in {source}. Pick it out yourself in FILE.py:FUNC.")


def packed_side(tower: Any, size: int | None) -> int | None:
    """A picture's side in pixels, for a tower such as Qwen's that has no size of its own. None for any other."""
    if "grid_thw" not in arguments_of(type(tower)):
        return None
    block = tower.config.patch_size * tower.config.spatial_merge_size
    return whole_number("size", size or 8 * block, multiple=block)


def _processed_samples(
    model: Any, source: str, paths: Sequence[Path], processor: Any
) -> tuple[list[Inputs], list[str]]:
    with hub.loading(source):
        processed = [processor(images=open_rgb(path), return_tensors="pt") for path in paths or [sample_photo()]]
    samples = [processors.taken_by(model, each) for each in processed]
    for sample in samples:
        if "pixel_mask" in sample and sample["pixel_mask"].all():  # One picture alone has no padding to mask.
            del sample["pixel_mask"]
    note = f"The model's own processor made pixel_values of shape {tuple(samples[0]['pixel_values'].shape)}."
    return samples, [note] if paths else [PHOTO_NOTE, note]


def _fitted_samples(
    tower: Any, paths: Sequence[Path], size: int | None, scaling: Normalisation
) -> tuple[list[Inputs], list[str]]:
    """Pictures are cropped to the middle, resized and normalised."""
    config = tower.config
    mean = scaling.mean
    std = scaling.std
    if side := packed_side(tower, size):
        grid = [[1, side // config.patch_size, side // config.patch_size]]
        samples, notes = patch_samples(paths, config, grid, mean=mean, std=std)
    else:
        wanted: Any = size or getattr(config, "image_size", 224)
        sides = (wanted, wanted) if size or isinstance(wanted, int) else (wanted[0], wanted[1])
        samples, notes = image_samples(paths, sides, channels=getattr(config, "num_channels", 3), mean=mean, std=std)
    named = [dict(zip(("pixel_values", "grid_thw"), sample, strict=False)) for sample in samples]
    return named, [*scaling.notes, *notes]


@torch.no_grad()
def _tower_case(tower: Any, source: str, samples: Sequence[Inputs], notes: Sequence[str]) -> Case:
    module: nn.Module
    if FixedSizeTower.fits(tower):
        side = whole_number("size", samples[0]["pixel_values"].shape[-1], multiple=tower.patch_size)
        module = FixedSizeTower(tower, side).eval()
    else:
        module = Tower(tower).eval()
        with hub.loading(source):  # Some towers take one size only, or further arguments.
            module(**samples[0])
    is_plain = samples[0].keys() <= {"pixel_values", "grid_thw"}
    inputs = [tuple(sample.values()) if is_plain else sample for sample in samples]
    return Case({"tower": module}, inputs, notes=tuple(notes), freeze=len(samples[0]) > 1, task=task_of(tower))
