"""The prefill of a causal language model: one pass over a whole prompt."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from workbench.cases import hub
from workbench.cases.case import Case
from workbench.cases.inputs import read_samples
from workbench.cases.pretrained import ATTENTIONS, load_transformer
from workbench.readers.checks import one_of, require, whole
from workbench.results.errors import InputError

_PROMPT = (
    "The ferry left at seven, an hour before the fog lifted. By noon its 212 passengers could see the island, "
    "and the captain, who had made the crossing since 1998, asked whether anyone knew the way to the lighthouse. "
)


class Prefill(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, use_cache=False).logits


def prefill(
    source: str,
    paths: Sequence[Path],
    /,
    *,
    length: int = 32,
    prompt: str | None = None,
    attention: str | None = None,
    seed: int = 0,
) -> Case:
    config, _ = hub.read_config(source)
    length = whole("length", length, most=config.get("max_position_embeddings") or config.get("n_positions") or 2**20)
    whole("seed", seed, least=0)
    model = load_transformer(source, attention and one_of("attention", attention, ATTENTIONS))
    vocabulary = model.get_input_embeddings().num_embeddings

    if paths:
        samples, notes = read_samples(paths, {"input_ids": torch.zeros(1, length, dtype=torch.int64)})
    elif tokens := _tokens(source, _PROMPT if prompt is None else str(prompt)):
        samples = [(torch.tensor([(tokens * length)[:length]]),)]
        notes = [f"The prompt is {'a sample' if prompt is None else 'your'} text, repeated or cut to {length} tokens."]
    elif prompt is not None:
        raise InputError(
            f"The prompt is empty, or no tokenizer.json of {source} was found. Pass token ids with --input."
        )
    else:
        samples = [(torch.randint(vocabulary, (1, length), generator=torch.Generator().manual_seed(seed)),)]
        notes = [f"No tokenizer.json was found, so the prompt is {length} random tokens (seed {seed})."]
    if any(((ids < 0) | (ids >= vocabulary)).any() for (ids,) in samples):
        raise InputError(f"Token ids for {source} must be from 0 to {vocabulary - 1}. Use its own tokenizer.")
    return Case({"prefill": Prefill(model).eval()}, samples, notes=(*hub.provenance(source), *notes))


def _tokens(source: str, text: str) -> list[int]:
    path = hub.find_optional_file(source, "tokenizer.json")
    if path is None:
        return []
    with hub.loading(source):
        return require("tokenizers", "A prompt").Tokenizer.from_file(str(path)).encode(text).ids
