"""Runs a suspect away from the model: by itself, and failing that with its neighbours."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from workbench.backends.protocol import NeedsNoBuild, Watchable
from workbench.execution.plan.call import StageCall
from workbench.graph import cut
from workbench.graph.ir import Graph, Node, Ref, Site, Tensors
from workbench.judging.replay import Replay
from workbench.judging.taps.operators import Suspect
from workbench.numerics.layout import restride
from workbench.probes.locating.search import first_where
from workbench.probes.locating.subgraph import FailingSubgraph, replay_of
from workbench.results.errors import UnavailableError
from workbench.results.words import first_few

_MOST_NAMED = 6  # of the engine's own operators


def fails_alone(replay: Replay, suspect: Suspect) -> FailingSubgraph | None:
    """First on the inputs that it really got. If the fault needs earlier calls, then also after those."""
    replay.plan.progress(f"running {suspect.site} alone")
    if suspect.seen:
        graph = suspect.seen.graph
        inputs = tuple(map(restride, suspect.seen.inputs, (graph.layouts[name].stride for name in graph.inputs)))
        subgraph = FailingSubgraph(graph, inputs, replay.conditions.status, subtle=suspect.judgement.subtle)
        found = _if_it_fails(replay, subgraph)
        if found or not replay.earlier:
            return found
    node = node_at(replay.call.graph, suspect.site)
    return _try_nodes(replay, [node]) if node else None


def fails_with_neighbours(replay: Replay, site: Site, most: int) -> FailingSubgraph | None:
    """The operator with as few of those before it as will fail, and no more than `most` in all."""
    graph = replay.call.graph
    node = node_at(graph, site)
    if node is None:
        return None
    feeding = set(cut.needed_for(graph, node.outputs))
    leading_up = [other for other in cut.observable_nodes(graph) if other in feeding]
    found: dict[int, FailingSubgraph | None] = {}

    def fails(length: int) -> bool:
        replay.plan.progress(f"running {site} with the {length - 1} before it")
        found[length] = _try_nodes(replay, leading_up[-length:])
        return found[length] is not None

    # Engines mostly fuse two or three operators, so those lengths are tried first, and then they double.
    clean = 1
    limit = min(most, len(leading_up))
    while clean < limit:
        length = min(limit, clean + 1 if clean < 3 else clean * 2)
        if fails(length):
            return found[first_where(clean, length, fails)]
        clean = length
    return None


def without_bystanders(replay: Replay, subgraph: FailingSubgraph) -> FailingSubgraph:
    """A stretch of the graph may hold side branches that only feed the pattern. Its first operator is needed."""
    sites = {node.site for node in subgraph.graph.nodes}
    nodes = [node for node in cut.observable_nodes(replay.call.graph) if node.site in sites]
    for node in nodes[1:-1]:
        made = {name for other in nodes for name in other.outputs}
        if made.isdisjoint(node.inputs):
            rest = [other for other in nodes if other is not node]
            if smaller := _try_nodes(replay, rest):
                nodes, subgraph = rest, smaller
    return subgraph


def name_pattern(ops: Sequence[str], *, is_fused: bool) -> str:
    """`is_fused` is for operators that are right once each one's result is read, which keeps an engine from fusing."""
    names = " → ".join(op.split(".")[1] for op in ops)
    return f"the {'fused pattern' if is_fused else 'sequence'} {names}"


def fails_with_its_reader(replay: Replay, site: Site) -> FailingSubgraph | None:
    """A result that lands late is right by the time that it is copied to the CPU, and wrong for the next operator."""
    graph = replay.call.graph
    node = node_at(graph, site)
    if node is None:
        return None
    chosen, held = [node], set(node.outputs)
    for other in cut.observable_nodes(graph):
        if not held.isdisjoint(other.inputs):
            chosen.append(other)
            held.update(other.outputs)
            if not other.is_view:
                replay.plan.progress(f"running {site} with {other.site}")
                return _try_nodes(replay, chosen)
    return None


def fails_with_a_stand_in(replay: Replay, subgraph: FailingSubgraph, site: Site) -> bool:
    """Whether any operator would do in the place of this one, which then has no part in the fault."""
    graph = subgraph.graph
    node = node_at(subgraph.graph, site)
    if node is None or len(node.inputs) != 1 or graph.layouts[node.inputs[0]] != graph.layouts[node.outputs[0]]:
        return False
    stand_in = Node(dataclasses.replace(site, op="aten.neg.default"), (Ref(node.inputs[0]),), {}, node.outputs)
    nodes = tuple(stand_in if other is node else other for other in graph.nodes)
    changed = dataclasses.replace(subgraph, graph=dataclasses.replace(graph, nodes=nodes))
    return site.short_op != "neg" and _if_it_fails(replay, changed) is not None


def engine_operators(replay: Replay, subgraph: FailingSubgraph) -> str | None:
    """What the engine itself calls the subgraph's operators."""
    if replay.target.can(Watchable):  # It runs torch's own.
        return None
    with replay.session() as session:
        on_engine, fell_back = session.inspect(replay.job_for(subgraph.graph, subgraph.inputs)).placement or ({}, {})
    return first_few(list(on_engine or fell_back), _MOST_NAMED) or None


def node_at(graph: Graph, site: Site) -> Node | None:
    return next((node for node in graph.nodes if node.site == site), None)


def _try_nodes(replay: Replay, nodes: Sequence[Node]) -> FailingSubgraph | None:
    def cut_out(call: StageCall) -> tuple[Graph, Tensors] | None:
        graph = call.graph
        chosen = [own for node in nodes if (own := node_at(graph, node.site))]
        if len(chosen) < len(nodes):
            return None
        read = cut.readable_nodes(graph)
        given = {name for node, names in read.items() if node not in chosen for name in names}
        wanted = read.get(chosen[-1], chosen[-1].outputs)
        part = cut.subgraph_of(graph, cut.needed_for(graph, wanted, given), wanted)
        return part, cut.values_at(graph, call.job.inputs, part.inputs)

    failing = cut_out(replay.call)
    assert failing is not None
    graph, inputs = failing
    history = filter(None, map(cut_out, replay.earlier))
    earlier = tuple(given for other, given in history if _outline(replay, other) == _outline(replay, graph))
    return _if_it_fails(replay, FailingSubgraph(graph, inputs, replay.conditions.status, earlier))


def _outline(replay: Replay, graph: Graph) -> list[object]:
    """Equal for two graphs when one loaded program can make the calls of both."""
    arguments = [node.bind(lambda _: None) for node in graph.nodes]
    layouts = [] if replay.target.can(NeedsNoBuild) else [graph.layouts[name] for name in graph.inputs]
    return [len(graph.inputs), arguments, layouts]


def _if_it_fails(replay: Replay, subgraph: FailingSubgraph) -> FailingSubgraph | None:
    try:
        result = replay_of(subgraph, replay).run()
    except UnavailableError:  # The engine takes the model, but not this part of it.
        return None
    return dataclasses.replace(subgraph, status=result.failure, attempts=result.attempts) if result.failure else None
