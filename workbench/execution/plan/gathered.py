"""What grows while a plan is carried out. A plan points to these, and its copies share them."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from workbench.numerics.blocks import HUGE
from workbench.results.store import Store


@dataclass
class ReportNotes:
    """What the report will say of one backend, beyond what the backend says of itself."""

    facts: dict[str, str] = field(default_factory=dict)  # by the heading that the report gives each
    not_checked: list[str] = field(default_factory=list)  # sentences on what the verdict leaves out


class KeptTensors:
    """Outputs and references by their hash. Those that may not be saved last only as long as this process."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsaved: dict[str, torch.Tensor] = {}

    def put(self, name: str, tensor: torch.Tensor, *, holds_weights: bool = False) -> None:
        if holds_weights or tensor.numel() > HUGE:
            self._unsaved[name] = tensor
        else:
            self._store.put(name, tensor)

    def get(self, name: str) -> torch.Tensor | None:
        if self._store.has(name):
            return self._store.get(name)
        return self._unsaved.get(name)
