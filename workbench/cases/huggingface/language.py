"""A causal language model: one pass over a whole prompt, and with `decode` the steps that follow it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from workbench.cases.case import Case
from workbench.cases.decoding import as_numbers, decoding
from workbench.cases.huggingface import hub
from workbench.cases.huggingface.pretrained import ATTENTIONS, load_transformer
from workbench.cases.inputs import read_samples
from workbench.readers.checks import one_of, require, whole_number
from workbench.results.errors import InputError
from workbench.results.words import count

if TYPE_CHECKING:
    from tokenizers import Tokenizer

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
    decode: int = 0,
    attention: str | None = None,
    seed: int = 0,
) -> Case:
    config, _ = hub.read_config(source)
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 2**20
    length = whole_number("length", length, most=positions)
    decode = whole_number("decode", decode, least=0)
    whole_number("seed", seed, least=0)
    model = load_transformer(source, attention and one_of("attention", attention, ATTENTIONS))
    vocabulary = model.get_input_embeddings().num_embeddings
    tokenizer = _tokenizer(source)
    text = _PROMPT if prompt is None else str(prompt)
    tokens = tokenizer.encode(text).ids if tokenizer else []

    if paths:
        samples, notes = read_samples(paths, {"input_ids": torch.zeros(1, length, dtype=torch.int64)})
    elif tokens and prompt is None:
        samples = [(torch.tensor([(tokens * length)[:length]]),)]
        notes = [f"The prompt is a sample text, repeated or cut to {length} tokens."]
    elif tokens:
        samples = [(torch.tensor([tokens[:length]]),)]
        cut = f", cut to its first {length}; set length for more" if len(tokens) > length else ""
        notes = [f"The prompt is your text of {count(len(tokens), 'token')}{cut}."]
    elif prompt is not None:
        raise InputError(
            f"The prompt is empty, or no tokenizer.json of {source} was found. Pass token ids with --input."
        )
    else:
        samples = [(torch.randint(vocabulary, (1, length), generator=torch.Generator().manual_seed(seed)),)]
        notes = [f"No tokenizer.json was found, so the prompt is {length} random tokens (seed {seed})."]
    if any(((ids < 0) | (ids >= vocabulary)).any() for (ids,) in samples):
        raise InputError(f"Token ids for {source} must be from 0 to {vocabulary - 1}. Use its own tokenizer.")
    notes = [*hub.provenance(source), *notes]
    if not decode:
        return Case({"prefill": Prefill(model).eval()}, samples, notes=tuple(notes), task="language")

    (ids,) = samples[0]
    if len(samples) > 1 or len(ids) > 1:
        raise InputError("decode goes on from one prompt. Pass one input file, with one row of token ids.")
    if ids.shape[1] + decode > positions:
        raise InputError(
            f"A prompt of {ids.shape[1]} tokens and decode={decode} need more than the {positions} positions of "
            f"{source}. Lower length or decode."
        )
    spell = functools.partial(tokenizer.decode, skip_special_tokens=False) if tokenizer else as_numbers
    return decoding(model, ids, decode, source, notes, spell)


def _tokenizer(source: str) -> Tokenizer | None:
    path = hub.find_optional_file(source, "tokenizer.json")
    if path is None:
        return None
    with hub.loading(source):
        return require("tokenizers", "A prompt").Tokenizer.from_file(str(path))
