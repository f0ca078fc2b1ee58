"""Qwen3.5's vision tower as a stage. Importing this imports transformers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers.initialization import no_init_weights
from transformers.models.qwen3_5.configuration_qwen3_5 import Qwen3_5VisionConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionModel

from workbench.results.errors import InputError


class QwenTower(Qwen3_5VisionModel):
    """The last block's output, without the merger. A subclass, so that layers keep their names (`blocks.7.mlp`)."""

    def forward(self, pixel_values: torch.Tensor, grid_thw: torch.Tensor) -> torch.Tensor:
        return super().forward(pixel_values, grid_thw).last_hidden_state

    @classmethod
    def empty(cls, shape: Mapping[str, Any], attention: str) -> QwenTower:
        config = Qwen3_5VisionConfig(**shape)
        config._attn_implementation = attention
        with no_init_weights():  # The usual initialisation draws every weight twice.
            tower = cls(config)
        tower.merger = nn.Identity()
        return tower.eval()

    @torch.no_grad()
    def randomize(self, seed: int) -> None:
        """Give every parameter the usual standard deviation: biases and gains too, so that dropping one shows."""
        generator = torch.Generator().manual_seed(seed)
        bound = self.config.initializer_range * 3**0.5
        for module in self.modules():
            for name, parameter in module.named_parameters(recurse=False):
                centre = 1.0 if isinstance(module, nn.LayerNorm) and name == "weight" else 0.0
                parameter.uniform_(centre - bound, centre + bound, generator=generator)

    def fill(self, weights: Mapping[str, torch.Tensor]) -> None:
        own = self.state_dict()
        if unfit := [
            name for name, tensor in own.items() if name not in weights or weights[name].shape != tensor.shape
        ]:
            raise InputError(
                f"{len(unfit)} of the tower's weights, such as {unfit[0]}, are missing from the checkpoint or have "
                "another shape than its config.json gives. Save or download it again."
            )
        self.load_state_dict({name: weights[name] for name in own})
