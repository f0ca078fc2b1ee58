"""The command of the reference's worker that traces a model's twin, module by module."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from workbench.graph.ir import Tensors
from workbench.graph.serialization import GraphJson, graph_to_json
from workbench.graph.tracing.module_calls import ModuleCall, module_calls
from workbench.graph.tracing.trace import Tracer
from workbench.worker.models import Models
from workbench.worker.protocol.blobs import Blobs
from workbench.worker.protocol.forms import StageForm


class TwinCommands:
    def __init__(self, blobs: Blobs) -> None:
        self.blobs = blobs

    def trace(self, calls: Sequence[tuple[StageForm, Tensors]]) -> tuple[GraphJson, list[ModuleCall[str]]]:
        """The graph of the last call, and its modules' calls by the graph's names. One that it lacks is empty."""
        models = Models(self.blobs)
        *earlier, (form, inputs) = calls
        with torch.no_grad():
            for each, given in earlier:
                models.stage(each)(*given)
        flat = models.stage(form)
        tracer = Tracer(tuple(tensor.clone() for tensor in inputs))
        with module_calls(flat.model, lambda tensor: tracer.names.get(tensor, "")) as modules:
            outputs = tracer.run(flat)
        return graph_to_json(tracer.finish(outputs), self.blobs.put), modules
