"""Transformers' mixtures of experts, in the form that exports."""

from __future__ import annotations

import copy
import itertools
from typing import Any

from torch import nn

_GROUPED = ("grouped_mm", "auto")
_NOTE = (
    'Its experts run as after set_experts_implementation("batched_mm"), since their grouped product does not export.'
)


def with_batched_experts(model: nn.Module) -> tuple[nn.Module, str] | None:
    """A copy that shares the model's weights, and a sentence that says what it is. None if there are no such experts.

    Transformers' own exporter for ExecuTorch makes the same change.
    """
    if not any(map(_has_grouped_experts, model.modules())):
        return None
    shared = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
    model = copy.deepcopy(model, shared)
    module: Any
    for module in filter(_has_grouped_experts, model.modules()):
        module.config._experts_implementation = "batched_mm"
    return model, _NOTE


def _has_grouped_experts(module: nn.Module) -> bool:
    # Transformers gives `is_transposed` to each module whose forward it picks by that setting.
    implementation = getattr(getattr(module, "config", None), "_experts_implementation", None)
    return implementation in _GROUPED and hasattr(module, "is_transposed")
