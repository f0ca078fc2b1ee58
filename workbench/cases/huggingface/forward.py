"""One pass through a transformers model, as a stage that takes and gives only tensors."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from workbench.cases.huggingface.pretrained import arguments_of
from workbench.numerics.tasks import TaskName

Outputs = torch.Tensor | dict[str, torch.Tensor]


class Forward(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.options = {"use_cache": False} if "use_cache" in arguments_of(type(model)) else {}

    def forward(self, **inputs: torch.Tensor) -> Outputs:
        return head_outputs(self.model(**inputs, **self.options))


def head_outputs(output: Any) -> Outputs:
    """All that a model's heads give, such as logits and boxes. For a model with no head, its last hidden state."""
    if not isinstance(output, Mapping):
        return output if isinstance(output, torch.Tensor) else output[0]
    tensors = {name: value for name, value in output.items() if isinstance(value, torch.Tensor)}
    if not tensors:  # A backbone gives a tuple of feature maps.
        return {str(index): level for index, level in enumerate(next(iter(output.values())))}
    first = next(iter(tensors))
    heads = {name: value for name, value in tensors.items() if "hidden_state" not in name}
    return heads if first in heads and len(heads) > 1 else tensors[first]


def task_of(model: Any) -> TaskName | None:
    """What the model's first output is for, by the ending that transformers gives the name of each kind of head."""
    name = type(model).__name__
    if name.endswith(("Classification", "ClassificationWithTeacher", "ForObjectDetection")):
        return "classification"
    if name.endswith(("ForMaskedLM", "ForCTC")):
        return "language"
    return None if "For" in name.removesuffix("Model").replace("Former", "") else "embedding"


def without_layers(model: nn.Module, *parts: nn.Module) -> Any:
    """A copy that shares the model's weights, less the layers of these parts, so that no export of it holds them."""
    copies: dict[int, Any] = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    rest = copy.deepcopy(model, copies)
    for part in parts:
        for name, _ in part.named_children():
            delattr(copies[id(part)], name)
    return rest
