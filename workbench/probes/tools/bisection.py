"""Finds the first operator after which the untouched graph is wrong, for a fault that taps make vanish."""

from __future__ import annotations

import dataclasses
from typing import Any

from workbench.execution.call import StageCall
from workbench.graph import cut
from workbench.graph.ir import Graph, Node
from workbench.graph.reference import measure_floors
from workbench.probes.fault import Fault
from workbench.probes.tools.search import first
from workbench.results.errors import UnavailableError


def bisect(fault: Fault, rows: list[dict[str, Any]], start: int = 0) -> Node | None:
    """Searches from the observable node at `start`, feeding it exact values. Each step is added to `rows`."""
    graph = fault.subject.graph
    nodes = cut.observable(graph)

    def prefix(subject: StageCall, length: int, judged: bool) -> StageCall:
        own = subject.graph
        sites = {node.site for node in nodes[start:length]}
        ordered = cut.observable(own)
        rest = ordered[max((i for i, node in enumerate(ordered) if node.site in sites), default=len(ordered)) + 1 :]
        part: Graph = cut.split(own, [[node for node in ordered if node.site in sites], rest])[0]
        inputs = cut.values_at(own, subject.job.inputs, part.inputs)
        floors = (
            measure_floors(part, inputs, fault.prepared.narrow, check=fault.prepared.clock.check)[0] if judged else None
        )
        return StageCall(fault.stage, subject.sample, fault.job_for(part, inputs), floors, trace=lambda: part)

    def is_wrong(length: int) -> bool:
        fault.prepared.progress(f"bisecting: the first {length} of {len(nodes)} operators")
        before = tuple(prefix(subject, length, False) for subject in fault.before)
        showing = dataclasses.replace(
            fault, subject=prefix(fault.subject, length, not fault.dies), before=before
        ).shows()
        last = nodes[length - 1].site
        rows.append(
            {"operators": length, "op": last.op, "module": last.module, "wrong": bool(showing), "runs": showing.tries}
        )
        return bool(showing)

    def is_wrong_near(length: int) -> bool:
        """An engine may refuse a graph that ends at an odd place; the next operator is then nearly as good."""
        for end in range(length, min(length + 3, len(nodes))):
            try:
                return is_wrong(end)
            except UnavailableError:
                continue
        return is_wrong(min(length + 3, len(nodes)))

    if start >= len(nodes) or not is_wrong(len(nodes)):
        return None
    return nodes[first(start, len(nodes), is_wrong_near) - 1]
