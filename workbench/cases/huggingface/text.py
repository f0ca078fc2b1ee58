"""A transformers model that reads text and is not causal: an encoder, a classifier, or an encoder with a decoder."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from workbench.cases.case import Case
from workbench.cases.huggingface import hub, processors
from workbench.cases.huggingface.encoder_decoder import NEW_TOKENS, whole_model
from workbench.cases.huggingface.pretrained import load_transformer
from workbench.cases.huggingface.processors import Inputs
from workbench.cases.inputs import named_samples
from workbench.readers.checks import whole_number
from workbench.results.errors import InputError

_PROMPT = "The ferry left at seven, an hour before the fog lifted, and by noon its 212 passengers could see the island."
_RANDOM_TOKENS = 32
_LONGEST = 2**20  # for a model that declares no limit


def text_model(
    source: str,
    paths: Sequence[Path],
    /,
    *,
    prompt: str | None = None,
    length: int | None = None,
    tokens: int = NEW_TOKENS,
    attention: str | None = None,
) -> Case:
    whole_number("tokens", tokens, most=4096)
    if paths and (prompt is not None or length is not None):
        raise InputError("An input file gives the token ids, so prompt and length cannot. Leave out one or the other.")
    if prompt is not None and not str(prompt).strip():
        raise InputError("The prompt is empty. Give some text, or leave out prompt for a sample text.")
    # sentence-transformers leaves out the head that the configuration may still name.
    embeds = hub.find_optional_file(source, "1_Pooling/config.json") is not None
    model = load_transformer(source, attention, lambda model: model.base_model if embeds else model)
    tokenizer = processors.tokenizer(source)
    vocabulary = model.config.get_text_config().vocab_size

    positions = getattr(model.config, "max_position_embeddings", 0)
    limit = min(positions if positions > 0 else _LONGEST, tokenizer.model_max_length if tokenizer else _LONGEST)
    if length is not None:
        whole_number("length", length, least=tokenizer.num_special_tokens_to_add() + 1 if tokenizer else 1, most=limit)

    if tokenizer is not None:
        sample, notes = _tokenized(model, tokenizer, prompt, length, limit)
    elif prompt is not None:
        raise InputError(
            f"No tokenizer of {source} was found, so it cannot read a prompt. Pass token ids with --input."
        )
    else:
        ids = torch.randint(vocabulary, (1, length or min(_RANDOM_TOKENS, limit)))
        sample = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        notes = [f"No tokenizer was found, so the input is {ids.shape[1]} random tokens."]
    samples, notes = named_samples(paths, sample, "token ids") if paths else ([sample], notes)

    for ids in (sample["input_ids"] for sample in samples):
        if ids.shape[-1] > limit:
            raise InputError(f"The input has {ids.shape[-1]:,} tokens, but {source} takes {limit:,}. Shorten it.")
        if ((ids < 0) | (ids >= vocabulary)).any():
            raise InputError(f"Token ids for {source} must be from 0 to {vocabulary - 1}. Use its own tokenizer.")
    if embeds:
        notes.append("The embedding of each token is judged. The pooling that follows it is not run.")
    return whole_model(source, model, samples, notes, tokens)


def _tokenized(
    model: Any, tokenizer: Any, prompt: str | None, length: int | None, limit: int
) -> tuple[Inputs, list[str]]:
    text = _PROMPT if prompt is None else str(prompt)
    own = len(tokenizer(text, verbose=False)["input_ids"])
    wanted = length or min(own, limit)
    if wanted > own and tokenizer.pad_token is None:
        raise InputError(f"The prompt has {own} tokens, and its tokenizer cannot pad to {length}. Leave out length.")
    padding = "max_length" if wanted > own else False
    encoded = tokenizer(text, max_length=wanted, truncation=True, padding=padding, return_tensors="pt")
    change = ""
    if wanted != own:
        change = f", {'padded' if wanted > own else 'cut'} to {wanted:,}"
    note = f"The prompt is {'a sample' if prompt is None else 'your'} text of {own:,} tokens{change}."
    return processors.taken_by(model, encoded), [note]
