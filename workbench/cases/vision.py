"""The vision tower of a transformers model: SmolVLM's, or any other's."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.cases import hub
from workbench.cases.case import Case
from workbench.cases.inputs import image_samples
from workbench.cases.patches import patch_samples
from workbench.cases.pretrained import ATTENTIONS, Normalisation, load_transformer, normalisation
from workbench.cases.stand_in import RANDOM, DefaultCheckpoint, build_or_stand_in
from workbench.readers.checks import one_of, require, whole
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
        embeddings, side = tower.embeddings, size // tower.patch_size
        seen: list[torch.Tensor] = []
        with embeddings.position_embedding.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            embeddings(torch.zeros(1, 3, size, size), torch.ones(1, side, side, dtype=torch.bool))
        self.register_buffer("position_ids", seen[0])
        self.embeddings, self.encoder, self.post_layernorm = embeddings, tower.encoder, tower.post_layernorm

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        patches = self.embeddings.patch_embedding(pixel_values).flatten(2).transpose(1, 2)
        hidden = patches + self.embeddings.position_embedding(self.position_ids)
        return self.post_layernorm(self.encoder(inputs_embeds=hidden).last_hidden_state)


class Tower(nn.Module):
    """Any tower, giving its main output alone: logits if it has a head, else its last hidden state."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor, grid_thw: torch.Tensor | None = None) -> torch.Tensor:
        output = self.model(pixel_values) if grid_thw is None else self.model(pixel_values, grid_thw=grid_thw)
        return output if isinstance(output, torch.Tensor) else output[0]


def smolvlm_vision(
    paths: Sequence[Path], /, *, size: int = 128, attention: str = "sdpa", checkpoint: str = SMOLVLM
) -> Case:
    whole("size", size, least=16, most=4096)
    one_of("attention", attention, ATTENTIONS)

    def build(source: str) -> Case:
        if source != RANDOM:
            return vision_tower(source, paths, size=size, attention=attention)
        idefics3 = require("transformers.models.idefics3.modeling_idefics3", "smolvlm-vision")
        config = idefics3.Idefics3VisionConfig(**_SMOLVLM_TOWER, attn_implementation=attention)
        note = "The weights are random, in the architecture of SmolVLM's tower. They lack the outliers of trained ones."
        return _tower_case(idefics3.Idefics3VisionTransformer(config), source, paths, size, Normalisation(), [note])

    return build_or_stand_in(build, checkpoint)


def vision_tower(
    source: str, paths: Sequence[Path], /, *, size: int | None = None, attention: str | None = None
) -> Case:
    if size is not None:
        whole("size", size, least=8, most=4096)
    if attention is not None:
        one_of("attention", attention, ATTENTIONS)
    tower = load_transformer(source, attention, lambda model: _find_tower(model, source))
    return _tower_case(tower, source, paths, size, normalisation(source), hub.provenance(source))


@torch.no_grad()
def _tower_case(
    tower: Any, source: str, paths: Sequence[Path], size: int | None, scaling: Normalisation, notes: Sequence[str]
) -> Case:
    config, mean, std = tower.config, scaling.mean, scaling.std
    notes = [*notes, *scaling.notes]

    module: nn.Module
    packed = "grid_thw" in inspect.signature(tower.forward).parameters
    if packed:
        side = config.patch_size * config.spatial_merge_size
        side = whole("size", size or 8 * side, multiple=side) // config.patch_size
        samples, input_notes = patch_samples(paths, config, [[1, side, side]], mean=mean, std=std)
        module = Tower(tower)
    else:
        native = getattr(config, "image_size", 224)
        sides = (size, size) if size else (native, native) if isinstance(native, int) else (native[0], native[1])
        channels = getattr(config, "num_channels", 3)
        samples, input_notes = image_samples(paths, sides, channels=channels, mean=mean, std=std)
        if type(tower).__name__ in ("Idefics3VisionTransformer", "SmolVLMVisionTransformer"):
            fixed = FixedSizeTower(tower, whole("size", sides[0], multiple=tower.patch_size))
            return Case({"tower": fixed.eval()}, samples, notes=(*notes, *input_notes))
        module = Tower(tower)

    with hub.loading(source):  # Some towers take one size only, or further arguments.
        module.eval()(*samples[0])
    return Case({"tower": module}, samples, notes=(*notes, *input_notes), freeze=packed)


def _find_tower(model: Any, source: str) -> Any:
    """The outermost part that is configured as the vision model; for a plain vision model, itself."""
    wanted = getattr(model.config, "vision_config", None)
    if wanted is None:
        if "pixel_values" not in inspect.signature(model.forward).parameters and not hasattr(model, "patch_embed"):
            raise InputError(f"{source} takes no images. Build the model and its inputs yourself in FILE.py:FUNC.")
        return model.encoder if model.config.is_encoder_decoder and hasattr(model.config, "encoder") else model
    for module in model.modules():
        if type(getattr(module, "config", None)) is type(wanted):
            return module
    raise InputError(f"Found no vision tower in {source}. Pick it out yourself in FILE.py:FUNC.")
