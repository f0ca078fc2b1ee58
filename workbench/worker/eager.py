"""The commands that call the user's own module on the engine's device, to see what it does there."""

from __future__ import annotations

from collections.abc import Collection

import torch

from workbench.graph.flat import Flat
from workbench.graph.ir import Tensors
from workbench.graph.tracing.device_casts import CastRecorder, DeviceCasts
from workbench.graph.tracing.module_calls import ModuleCall, module_calls
from workbench.graph.tracing.tap import to_host
from workbench.numerics.layout import Layout, digest
from workbench.worker.device import DeviceProgram
from workbench.worker.models import Models
from workbench.worker.protocol.forms import StageForm


class EagerCommands:
    def __init__(self, models: Models, backend: object) -> None:
        self.models, self.backend = models, backend

    def casts(self, model: StageForm, inputs: Tensors) -> DeviceCasts:
        recorder = CastRecorder()
        self._on_device(self.models.stage(model)).run(inputs, recorder)
        return recorder.casts

    def module_calls(
        self, model: StageForm, inputs: Tensors, paths: Collection[str]
    ) -> tuple[list[ModuleCall[int]], list[torch.Tensor]]:
        """The calls of these modules, with each tensor as its place in the list that follows."""
        numbers: dict[tuple[Layout, str], int] = {}
        tensors: list[torch.Tensor] = []

        def keep(tensor: torch.Tensor) -> int:
            copy = to_host(tensor)
            if (key := (Layout.of(copy), digest(copy))) not in numbers:
                numbers[key] = len(tensors)
                tensors.append(copy)
            return numbers[key]

        flat = self.models.stage(model)
        with module_calls(flat.model, keep, paths) as calls:
            self._on_device(flat).run(inputs)
        return calls, tensors

    def _on_device(self, model: Flat) -> DeviceProgram:
        getattr(self.backend, "configure", lambda: None)()
        return DeviceProgram(model, self.models.device)
