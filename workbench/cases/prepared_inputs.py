"""A file's inputs from a prompt or a picture, by the tokenizer or the processor that was published with it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from workbench.cases.huggingface import hub, processors
from workbench.cases.made_inputs import GUESSES, first_sizes, index_limit, made_sample, open_sizes, tokens_index
from workbench.formats.protocol import ModelFile
from workbench.graph.ir import Tensors
from workbench.graph.sizes import each_size
from workbench.readers.checks import require
from workbench.readers.images import open_rgb
from workbench.results.errors import InputError

TOKENIZER, PROCESSOR = "tokenizer.json", "preprocessor_config.json"
Prepared = dict[int, torch.Tensor]  # by the position of the file's input


def home_of(path: Path) -> Path:
    """Where a model's other files lie. A repository keeps its exports one level below those, in a folder `onnx`."""
    folder = path.absolute().parent
    is_below = folder.name == "onnx" and not any((folder / name).exists() for name in (TOKENIZER, PROCESSOR))
    return folder.parent if is_below else folder


def tokenizer_beside(file: ModelFile) -> Any:
    path = home_of(file.path) / TOKENIZER
    if not path.is_file():
        raise InputError(f"No {TOKENIZER} lies beside {file.path.name}. Put it there, or pass token ids with --input.")
    tokenizers = require("tokenizers", "A prompt")
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises no narrower class.
        raise InputError(f"Cannot read {path}: {error}. Save or download it again.") from None


def from_prompt(file: ModelFile, tokenizer: Any, prompt: str) -> tuple[Prepared, str]:
    """With a note. The tokens are padded or cut only where the file takes one length."""
    at = tokens_index(file)
    if at is None:
        raise InputError(f"{file.path.name} takes no token ids, so it cannot read a prompt. Leave out prompt.")
    if not prompt.strip():
        raise InputError("The prompt is empty. Give some text, or leave out prompt for random tokens.")
    padding = tokenizer.padding or {}
    tokenizer.no_padding()
    tokenizer.no_truncation()
    note = f"The prompt is your text of {len(tokenizer.encode(prompt)):,} tokens"
    length = (file.inputs[at].shape or ())[-1]
    if isinstance(length, int):
        tokenizer.enable_truncation(length)
        tokenizer.enable_padding(length=length, pad_id=padding.get("pad_id", 0))
        note += f", padded or cut to the file's {length:,}"
    encoded = tokenizer.encode(prompt)
    limit = index_limit(file, at)
    if not encoded.ids or (limit and max(encoded.ids) >= limit):
        raise InputError(f"{TOKENIZER} gives no tokens that {file.path.name} has. Put the model's own beside it.")

    prepared = {at: torch.tensor([encoded.ids])}
    for index, port in enumerate(file.inputs):
        if port.name == "attention_mask" and port.takes((1, len(encoded))):
            prepared[index] = torch.tensor([encoded.attention_mask])
        elif port.name == "token_type_ids":
            prepared[index] = torch.tensor([encoded.type_ids])
    return prepared, f"{note}."


def processor_beside(file: ModelFile) -> Any | None:
    home = home_of(file.path)
    return processors.image_processor(str(home)) if (home / PROCESSOR).is_file() else None


def from_image(file: ModelFile, processor: Any, path: Path) -> Prepared:
    image = open_rgb(path)
    with hub.loading(PROCESSOR):
        processed = dict(processor(images=image, return_tensors="pt"))
    pixels = processed.get("pixel_values")
    takers = [index for index, port in enumerate(file.inputs) if pixels is not None and port.takes(pixels.shape)]
    if pixels is None or not takers:
        raise InputError(
            f"No input of {file.path.name} takes what its {PROCESSOR} makes of {path.name}. Prepare the picture as "
            "your application does, and save it as .npy."
        )
    prepared = {
        index: processed[port.name]
        for index, port in enumerate(file.inputs)
        if isinstance(processed.get(port.name), torch.Tensor) and port.takes(processed[port.name].shape)
    }
    if not any(tensor is pixels for tensor in prepared.values()):
        prepared[takers[0]] = pixels
    return prepared


def completed(file: ModelFile, prepared: Mapping[int, torch.Tensor]) -> Tensors:
    """A whole sample. The other inputs are made, in sizes that go with these."""
    values = first_sizes(file, GUESSES[0])
    for index, size in each_size(open_sizes(file)):
        if index in prepared:
            values[size.name] = (prepared[index].shape[size.dim] - size.offset) // size.scale
    made = made_sample(file, values, GUESSES[0])
    return tuple(
        prepared[index].to(tensor.dtype).contiguous() if index in prepared else tensor
        for index, tensor in enumerate(made)
    )
