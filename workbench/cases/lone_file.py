"""A case that is an exported file, with no torch model behind it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path

import torch

from workbench.cases.case import Prebuilt
from workbench.cases.file_decoding import CacheLoop
from workbench.cases.inputs import read_samples
from workbench.cases.made_inputs import GUESSES, MOST_ELEMENTS, Guess, first_sizes, is_cache, made_sample
from workbench.cases.prepared_inputs import (
    PROCESSOR,
    Prepared,
    completed,
    from_image,
    from_prompt,
    processor_beside,
    tokenizer_beside,
)
from workbench.formats.protocol import ModelFile, Port
from workbench.formats.registry import read_file
from workbench.readers.checks import whole_number
from workbench.readers.images import is_image
from workbench.results.errors import InputError
from workbench.results.words import MADE_INPUTS

_MOST_STEPS = 1024


def lone_file(path: Path, paths: Sequence[Path], /, *, prompt: str | None = None, decode: int = 0) -> Prebuilt:
    whole_number("decode", decode, least=0, most=_MOST_STEPS)
    file = read_file(path)
    case = _with_inputs(file, paths, None if prompt is None else str(prompt))
    if decode:
        CacheLoop.of(file)  # This raises at once for a file that is no decoder.
        if len(case.inputs) > 1:
            raise InputError(f"decode goes on from one sample, but the input files hold {len(case.inputs)}. Give one.")
    return dataclasses.replace(case, decode=decode)


def _with_inputs(file: ModelFile, paths: Sequence[Path], prompt: str | None) -> Prebuilt:
    example = {port.name or f"input{index}": _blank(file, port) for index, port in enumerate(file.inputs)}
    are_images = bool(paths) and all(map(is_image, paths))
    processor = processor_beside(file) if are_images else None
    if prompt is not None and paths and processor is None:
        raise InputError(f"With a prompt, --input takes only pictures, and needs a {PROCESSOR} beside the file.")
    if prompt is not None or processor is not None:
        return _prepared(file, paths, prompt, processor)
    if not example and not paths:
        return Prebuilt(file, [()])
    if not paths:
        return with_made_inputs(file, GUESSES[0])
    if are_images and file.is_dynamic:  # A picture is fitted to its example, whose open sizes are 1.
        example = dict(zip(example, with_made_inputs(file, GUESSES[1]).inputs[0], strict=True))
    return Prebuilt(file, *read_samples(paths, example, exact=not file.is_dynamic))


def _prepared(file: ModelFile, pictures: Sequence[Path], prompt: str | None, processor: object) -> Prebuilt:
    """A sample for each picture, all with the same prompt."""
    text: Prepared = {}
    notes, spell = [], None
    if prompt is not None:
        tokenizer = tokenizer_beside(file)
        text, note = from_prompt(file, tokenizer, prompt)
        notes.append(note)
        spell = functools.partial(tokenizer.decode, skip_special_tokens=False)
    samples = [text | from_image(file, processor, path) for path in pictures] or [text]
    if pictures:
        notes.append(f"Pictures were prepared as the {PROCESSOR} beside the file says.")
    if made := [port.name for index, port in enumerate(file.inputs) if index not in samples[0] and not is_cache(port)]:
        notes.append(f"These inputs are made from what the file declares: {', '.join(made)}.")
    return Prebuilt(file, [completed(file, sample) for sample in samples], notes, spell=spell)


def with_made_inputs(file: ModelFile, guess: Guess) -> Prebuilt:
    return Prebuilt(file, [made_sample(file, first_sizes(file, guess), guess)], [MADE_INPUTS], guess)


def ask_for_inputs(file: ModelFile, why: str) -> InputError:
    wanted = ", ".join(f"{port.name} {port}".strip() for port in file.inputs)
    return InputError(f"{why} Pass a file with --input for each of: {wanted}.")


def _blank(file: ModelFile, port: Port) -> torch.Tensor:
    name = file.path.name
    dtype = getattr(torch, port.dtype, None)
    if not port.is_tensor:
        raise InputError(f"{name} takes an input that is no tensor ({port.dtype}). Export it with tensors only.")
    if not isinstance(dtype, torch.dtype) or port.shape is None:
        raise InputError(f"{name} takes {port.name} as {port}. Export it with tensors of a known rank only.")
    shape = [1 if isinstance(size, str) else size for size in port.shape]
    if math.prod(max(1, size) for size in shape) > MOST_ELEMENTS:
        raise InputError(f"{name} takes {port.name or 'an input'} as {port}, which is too large. Check the file.")
    return torch.empty_permuted(shape, port.dim_order or list(range(len(shape))), dtype=dtype)
