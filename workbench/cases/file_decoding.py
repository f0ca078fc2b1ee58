"""A decoder that was exported with its cache as inputs and outputs, and so keeps nothing between calls."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from workbench.cases.made_inputs import is_cache, tokens_index
from workbench.formats.protocol import ModelFile, Port
from workbench.graph.ir import Tensors
from workbench.results.errors import InputError

# The words by which exporters tell a cache that goes in from the one that comes out.
_DIRECTION = re.compile("key_values|past|present|(?<![a-z])(in|out|input|output|new|next|updated)(?![a-z])|[._/:]")


@dataclass(frozen=True)
class CacheLoop:
    """How one step's outputs become the next one's inputs."""

    file: ModelFile
    tokens: int  # the position among the inputs
    logits: int  # the position among the outputs
    caches: Mapping[int, int]  # for each input that is part of the cache, the output that holds its next value

    @classmethod
    def of(cls, file: ModelFile) -> CacheLoop:
        """Raises InputError if the file is no such decoder."""
        name, tokens = file.path.name, tokens_index(file)
        outputs = {_part(port): index for index, port in enumerate(file.outputs)}
        pasts = {index: port for index, port in enumerate(file.inputs) if is_cache(port)}
        if tokens is None or not pasts:
            raise InputError(
                f"decode needs a file that takes token ids and a cache, such as past_key_values.0.key, and {name} does "
                "not. Export the model with its cache, or leave out decode."
            )
        if unpaired := [port.name for port in pasts.values() if _part(port) not in outputs]:
            raise InputError(
                f"No output of {name} is named like its input {unpaired[0]}, as present.0.key is like "
                "past_key_values.0.key. Rename them so, or pass each step's inputs with --input."
            )
        caches = {index: outputs[_part(port)] for index, port in pasts.items()}
        others = [index for index in range(len(file.outputs)) if index not in caches.values()]
        if not others:
            raise InputError(f"{name} gives no logits from which to pick a token. Leave out decode.")
        logits = next((index for index in others if "logits" in file.outputs[index].name), others[0])
        return cls(file, tokens, logits, caches)

    def next_inputs(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        """With the likeliest token, and the cache that these outputs hold."""
        ids, logits = inputs[self.tokens], outputs[self.logits]
        following = []
        for index, (port, tensor) in enumerate(zip(self.file.inputs, inputs, strict=True)):
            if index == self.tokens:
                value = logits.reshape(len(ids), -1, logits.shape[-1])[:, -1:].argmax(-1)
            elif index in self.caches:
                # After its first step, a decoder leaves the cache of its encoder as it is, and gives an empty one.
                present = outputs[self.caches[index]]
                value = present if present.numel() else tensor
            else:
                value = _one_step_on(port, tensor, ids)
            following.append(value.to(tensor.dtype).contiguous())
        return tuple(following)


def _part(port: Port) -> str:
    return _DIRECTION.sub("", port.name.lower())


def _one_step_on(port: Port, tensor: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    name = port.name.lower()
    if "encoder" in name or not tensor.dim():
        return tensor
    if "mask" in name:
        longer = torch.cat([tensor, tensor[..., -1:]], -1)
        return longer if port.takes(longer.shape) else tensor
    if "position" in name and not tensor.is_floating_point():
        return tensor[..., -1:] + 1
    if name == "use_cache_branch":
        return torch.ones_like(tensor)
    return tensor[:, -1:] if tensor.shape == ids.shape else tensor
