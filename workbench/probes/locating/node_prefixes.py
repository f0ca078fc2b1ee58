"""Bisects over the beginnings of a file, for an engine that does not take it with its nodes tapped."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

import numpy as np

from workbench.execution.reference.nodes import NodeReferences
from workbench.execution.reference.plain_paths import file_job
from workbench.formats.arrays import to_array
from workbench.formats.graph import FileGraph, FileNode, Values
from workbench.judging.replay import Replay
from workbench.judging.taps.nodes import file_inputs
from workbench.results.errors import UnavailableError

_MOST_OF_IT = 0.1  # The error has arrived once it is this share of what the whole file shows.


def stretch_where_it_goes_wrong(replay: Replay, references: NodeReferences, borders: Sequence[str]) -> list[FileNode]:
    """The nodes between the last value that is right and the first that is wrong. Empty if that cannot be told.

    A file with `borders` is cut only there, so that its integer kernels stay whole.
    """
    graph = references.graph
    tappable = (node.outputs[0] for node in graph.nodes if node.can_be_tapped)
    cuts = [_past_its_levels(graph, name) for name in borders or tappable if name in graph.varying]
    inputs = file_inputs(replay.call)
    fed = dict(zip(graph.inputs, map(to_array, inputs), strict=True))

    def error_at(name: str) -> float:
        replay.plan.progress(f"running the file as far as {name}")
        right = Values(graph, list(fed.values()), [name]).computed(references, [name], replay.plan.clock.check)[name]
        job = file_job(graph.write(graph.leading_to([name]), fed, [name]), inputs, replay.call.job.cpu_seconds)
        try:
            with replay.session() as session:
                result = session.run(job, inputs)
        except UnavailableError:  # The engine takes the file, but not this part of it.
            return 0.0
        return 0.0 if result.failure else _error(to_array(result.outputs[0]), np.asarray(right))

    whole = max(map(error_at, graph.outputs))
    if not whole:
        return []
    first = bisect.bisect_left(cuts, True, key=lambda name: error_at(name) >= _MOST_OF_IT * whole)
    ends = cuts[first : first + 1] or graph.outputs
    return graph.leading_to(ends, known=cuts[:first])


def _past_its_levels(graph: FileGraph, name: str) -> str:
    """For a quantizer's integers, what the next node makes of them. Some engines cannot return the integers."""
    if any(node.gives_levels and name in node.outputs for node in graph.nodes):
        return next((node.outputs[0] for node in graph.nodes if name in node.inputs and node.can_be_tapped), name)
    return name


def _error(got: np.ndarray, right: np.ndarray) -> float:
    """As a share of the values' spread, which a zero point does not change. It is at most 1."""
    if got.shape != right.shape:
        return 1.0
    with np.errstate(all="ignore"):
        gaps = np.where(got == right, 0.0, got.astype(np.float64) - right)
        if not gaps.any():
            return 0.0
        return float(np.fmin(1.0, np.sqrt(np.mean(gaps**2)) / right[np.isfinite(right)].astype(np.float64).std()))
