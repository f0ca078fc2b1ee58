"""A causal language model as it generates: a prefill, and then one token a step, through a static KV cache."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from workbench.cases.case import Case
from workbench.cases.huggingface import hub
from workbench.graph.ir import Tensors
from workbench.readers.checks import require

Spell = Callable[[Sequence[int]], str]  # token ids as text
# The cache has a few places to spare, since torch.export takes a size that can only be 1 or 2 for a constant.
_SPARE_PLACES = 4


def as_numbers(tokens: Sequence[int]) -> str:
    return " ".join(map(str, tokens))


@dataclass(frozen=True, eq=False)
class Decoding(Case):
    """Sample 0 is the prompt. Each later sample's token only holds a place: `next_inputs` gives the real one.

    Both sides are fed the reference's tokens. If each took its own, one near tie would part them for good.
    """

    spell: Spell = field(default=as_numbers, repr=False)

    @staticmethod
    def next_inputs(sample: Tensors, logits: torch.Tensor) -> Tensors:
        """`sample` with the token that the reference's `logits` of the step before pick."""
        return logits[:, -1:].argmax(-1), *sample[1:]


def decoding(
    model: Any, prompt: torch.Tensor, steps: int, name: str, notes: Sequence[str] = (), spell: Spell = as_numbers
) -> Decoding:
    """`model` is one of transformers' causal models, and `prompt` its token ids, of shape (1, length)."""
    length = prompt.shape[1]
    places = length + steps + _SPARE_PLACES
    with hub.loading(name):
        model.generation_config = copy.deepcopy(model.generation_config)
        model.generation_config.use_cache = True
        model.generation_config.cache_implementation = "static"
        wrappers = require("transformers.integrations.executorch", "decode")
        cached = wrappers.TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=places)
    samples = [{"input_ids": prompt, "cache_position": torch.arange(length)}]
    samples += [
        {"input_ids": prompt[:, -1:].clone(), "cache_position": torch.tensor([length + step])} for step in range(steps)
    ]
    tokens = torch.export.Dim("tokens", min=1, max=places - 1)
    note = f"Sample 0 is the prefill, and sample k decodes step k of {steps} from the reference's token."
    return Decoding(
        {"decode": cached.eval()},
        samples,
        notes=(*notes, note),
        task="language",
        dynamic_shapes={"input_ids": {1: tokens}, "cache_position": {0: tokens}} if length > 1 else None,
        spell=spell,
    )
