"""Which of ONNX Runtime's providers each node of a model went to."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from workbench.backends.recipes.keeping_off import Variables

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

CPU = "CPUExecutionProvider"
RECORD_PLACEMENT = "session.record_ep_graph_assignment_info"  # the setting that `assigned_nodes` needs


class PlacedNode(NamedTuple):
    name: str
    op_type: str
    provider: str


def assigned_nodes(session: InferenceSession) -> list[PlacedNode]:
    parts = session.get_provider_graph_assignment_info()
    return [PlacedNode(node.name, node.op_type, part.ep_name) for part in parts for node in part.get_nodes()]


def profiled_nodes(options: SessionOptions, start_and_run: Callable[[], InferenceSession]) -> list[PlacedNode]:
    """For a vendor's build that is too old for `assigned_nodes`: what a profile of one call shows."""
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling = True
        options.profile_file_prefix = f"{folder}/profile"
        events = json.loads(Path(start_and_run().end_profiling()).read_bytes())
    kernels = (event for event in events if "provider" in event.get("args", {}))
    return [PlacedNode(event["name"], event["args"]["op_name"], event["args"]["provider"]) for event in kernels]


def still_on_provider(variables: Variables, ops: Sequence[str]) -> list[str]:
    """The check of a recipe that pins nodes to the CPU. A node that was fused with others has lost its name."""
    providers = {node.name: node.provider for node in assigned_nodes(variables["session"])}

    def places(op: str) -> set[str]:
        nodes = (node for node in variables["proto"].graph.node if op in str(node.metadata_props))
        return {providers[node.name] for node in nodes if node.name in providers}

    return [op for op in ops if places(op) != {CPU}]
