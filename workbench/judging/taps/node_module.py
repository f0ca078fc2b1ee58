"""Some nodes of a file as a torch module, so that they can be traced and judged as a model's operators are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from workbench.formats.arrays import to_tensor
from workbench.formats.graph import FileGraph, FileNode, Value


class NodesAsModule(nn.Module):
    """It takes the values named in `varying`, holds the `constants`, and returns the results of the last node."""

    def __init__(
        self, graph: FileGraph, nodes: Sequence[FileNode], varying: Sequence[str], constants: Mapping[str, Value]
    ) -> None:
        super().__init__()
        self.steps = [(node.outputs, graph.as_torch(node)) for node in nodes]
        self.varying = varying
        self.held = {name: to_tensor(value) for name, value in constants.items()}

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        values = self.held | dict(zip(self.varying, inputs, strict=True))
        for names, run in self.steps[:-1]:
            values.update(zip(names, run(values), strict=True))
        _, last = self.steps[-1]
        return last(values)
