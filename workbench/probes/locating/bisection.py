"""Finds the first operator after which the untouched graph is wrong, for a fault that taps make vanish."""

from __future__ import annotations

from workbench.execution.plan.call import StageCall
from workbench.graph import cut
from workbench.graph.arithmetic.reference import measure_floors
from workbench.graph.ir import Node
from workbench.judging.replay import Replay
from workbench.probes.locating.search import first_where
from workbench.results.errors import UnavailableError

_NEARBY = 3  # An engine may refuse a graph that ends at an odd place. So many of the next places are tried instead.


def bisect(replay: Replay, rows: list[dict[str, object]], start: int = 0) -> Node | None:
    """Searches from the observable node at `start`, feeding it exact values. Each step is added to `rows`."""
    plan = replay.plan
    nodes = cut.observable_nodes(replay.call.graph)

    def prefix(call: StageCall, length: int) -> StageCall:
        sites = {node.site for node in nodes[start:length]}
        ordered = cut.observable_nodes(call.graph)
        end = max((index for index, node in enumerate(ordered) if node.site in sites), default=len(ordered)) + 1
        part = cut.split(call.graph, [[node for node in ordered if node.site in sites], ordered[end:]])[0]
        inputs = cut.values_at(call.graph, call.job.inputs, part.inputs)
        is_judged = call is replay.call and not replay.dies
        floors = measure_floors(part, inputs, plan.narrow, check=plan.clock.check)[0] if is_judged else None
        return StageCall(call.stage, call.sample, replay.job_for(part, inputs), floors, trace=lambda: part)

    def is_wrong(length: int) -> bool:
        plan.progress(f"bisecting: the first {length} of {len(nodes)} operators")
        result = replay.on_our_graph().with_each_call(lambda call: prefix(call, length)).run()
        last = nodes[length - 1].site
        rows.append(
            {"operators": length, "op": last.op, "module": last.module, "wrong": result.failed, "runs": result.attempts}
        )
        return result.failed

    def is_wrong_near(length: int) -> bool:
        for end in range(length, min(length + _NEARBY, len(nodes))):
            try:
                return is_wrong(end)
            except UnavailableError:
                continue
        return is_wrong(min(length + _NEARBY, len(nodes)))

    if start >= len(nodes) or not is_wrong(len(nodes)):
        return None
    return nodes[first_where(start, len(nodes), is_wrong_near) - 1]
