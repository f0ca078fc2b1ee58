"""An encoder-decoder model in two stages, whether it reads text, sound or a picture."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from workbench.cases.case import Case
from workbench.cases.huggingface import hub
from workbench.cases.huggingface.forward import Forward, task_of, without_layers
from workbench.cases.huggingface.pretrained import arguments_of, quietly
from workbench.cases.huggingface.processors import Inputs
from workbench.results.words import count

NEW_TOKENS = 16  # the default of `tokens`: about one sentence


class EncoderStage(Forward):
    """With padded inputs, the decoder needs the attention mask too."""

    def forward(self, **inputs: torch.Tensor) -> torch.Tensor | dict[str, torch.Tensor]:
        hidden = self.model(**inputs)[0]
        mask = inputs.get("attention_mask")
        return hidden if mask is None else {"last_hidden_state": hidden, "attention_mask": mask.clone()}


class DecoderStage(nn.Module):
    """The encoder's output to the logits of every token of a text, in one pass."""

    tokens: torch.Tensor

    def __init__(self, model: Any, tokens: torch.Tensor, wrap: type) -> None:
        super().__init__()
        self.model = without_layers(model, model.get_encoder())
        self.wrap = wrap  # the class of what its encoder returns
        self.register_buffer("tokens", tokens)

    def forward(self, hidden: torch.Tensor, attention_mask: torch.Tensor | None = None) -> torch.Tensor:
        mask = {} if attention_mask is None else {"attention_mask": attention_mask}
        encoded = self.wrap(last_hidden_state=hidden)
        return self.model(encoder_outputs=encoded, decoder_input_ids=self.tokens, use_cache=False, **mask).logits


@torch.no_grad()
def whole_model(
    source: str, model: Any, samples: Sequence[Inputs], notes: Sequence[str], tokens: int, first: str = "encoder"
) -> Case:
    """Two stages if the model writes text from what it has encoded. Any other model is one stage."""
    notes = [*hub.provenance(source), *notes]
    has_decoder = model.config.is_encoder_decoder and "decoder_input_ids" in arguments_of(type(model))
    if has_decoder and model.can_generate():
        return _in_stages(source, model, samples, notes, tokens, first)
    if has_decoder and model.base_model is model:
        model = model.get_encoder()
        notes.append("Only the encoder runs: the model has no head, so it cannot write a text for its decoder.")
    stage = Forward(model).eval()
    with hub.loading(source):  # Some models need further arguments, or longer inputs.
        for sample in samples:
            stage(**sample)
    return Case({"model": stage}, list(samples), notes=notes, task=task_of(model))


def _in_stages(source: str, model: Any, samples: Sequence[Inputs], notes: list[str], tokens: int, first: str) -> Case:
    if all(sample["attention_mask"].all() for sample in samples if "attention_mask" in sample):
        samples = [{name: value for name, value in sample.items() if name != "attention_mask"} for sample in samples]
    greedy = copy.deepcopy(model.generation_config)
    greedy.update(max_new_tokens=tokens, min_length=0, do_sample=False, num_beams=1, return_dict_in_generate=True)
    with hub.loading(source), quietly():
        written = model.generate(**samples[0], generation_config=greedy).sequences[:, :-1].contiguous()
        encoder = model.get_encoder()
        decoder = DecoderStage(model, written, type(encoded := encoder(**samples[0]))).eval()
        decoder(encoded[0], samples[0].get("attention_mask"))  # Some decoders need further arguments.
    note = (
        f"The decoder reads {count(written.shape[1], 'token')} in one pass, with no cache: what the model writes for "
        "the first sample on the CPU. The token ids are constants of that stage."
    )
    return Case(
        {first: EncoderStage(encoder).eval(), "decoder": decoder}, list(samples), notes=(*notes, note), task="language"
    )
