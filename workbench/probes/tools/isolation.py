"""Runs a suspect away from the model: by itself, and failing that with its neighbours."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from workbench.backends.protocol import Watchable
from workbench.graph import cut
from workbench.graph.ir import Graph, Node, Ref, Site, Tensors
from workbench.numerics.layout import Layout, restride
from workbench.probes.fault import Fault, Piece, Suspect
from workbench.probes.tools.search import first
from workbench.results.errors import UnavailableError


def fails_alone(fault: Fault, suspect: Suspect) -> Piece | None:
    fault.prepared.progress(f"running {suspect.site} alone")
    if suspect.seen:
        graph = suspect.seen.graph
        strides = (graph.layouts[name].stride for name in graph.inputs)
        if found := _try(fault, Piece(graph, tuple(map(restride, suspect.seen.inputs, strides)), fault.status)):
            return found
        if not fault.before:
            return None
    node = node_at(fault.subject.graph, suspect.site)
    return _try_nodes(fault, [node]) if node else None


def fails_with_neighbours(fault: Fault, site: Site, most: int) -> Piece | None:
    """The operator with as few of those before it as will fail, and no more than `most` in all."""
    graph = fault.subject.graph
    node = node_at(graph, site)
    if node is None:
        return None
    feeding = set(cut.needed_for(graph, node.outputs))
    earlier = [other for other in cut.observable(graph) if other in feeding]
    found: dict[int, Piece | None] = {}

    def fails(length: int) -> bool:
        fault.prepared.progress(f"running {site} with the {length - 1} before it")
        found[length] = _try_nodes(fault, earlier[-length:])
        return found[length] is not None

    clean, limit = 1, min(most, len(earlier))
    while clean < limit:
        length = min(limit, clean + 1 if clean < 3 else clean * 2)
        if fails(length):
            return found[first(clean, length, fails)]
        clean = length
    return None


def fails_with_its_reader(fault: Fault, site: Site) -> Piece | None:
    """A result that lands late is right by the time that it is copied to the CPU, and wrong for the next operator."""
    graph = fault.subject.graph
    node = node_at(graph, site)
    if node is None:
        return None
    chosen, held = [node], set(node.outputs)
    for other in cut.observable(graph):
        if not held.isdisjoint(other.inputs):
            chosen.append(other)
            held.update(other.outputs)
            if not other.is_view:
                fault.prepared.progress(f"running {site} with {other.site}")
                return _try_nodes(fault, chosen)
    return None


def fails_with_a_stand_in(fault: Fault, piece: Piece, site: Site) -> bool:
    """Whether any operator would do in the place of this one, which then has no part in the fault."""
    graph, node = piece.graph, node_at(piece.graph, site)
    if node is None or len(node.inputs) != 1 or graph.layouts[node.inputs[0]] != graph.layouts[node.outputs[0]]:
        return False
    stand_in = Node(dataclasses.replace(site, op="aten.neg.default"), (Ref(node.inputs[0]),), {}, node.outputs)
    nodes = tuple(stand_in if other is node else other for other in graph.nodes)
    changed = dataclasses.replace(piece, graph=dataclasses.replace(graph, nodes=nodes))
    return site.short_op != "neg" and _try(fault, changed) is not None


def engine_operators(fault: Fault, piece: Piece) -> str | None:
    """What the engine itself calls the piece's operators."""
    if fault.target.can(Watchable):
        return None
    with fault.target.session() as session:
        placement = session.inspect(fault.job_for(piece.graph, piece.inputs)).placement or ({}, {})
    names = list(placement[0] or placement[1])
    return ", ".join(names[:6]) + ", ..." * (len(names) > 6) or None


def node_at(graph: Graph, site: Site) -> Node | None:
    return next((node for node in graph.nodes if node.site == site), None)


def _try_nodes(fault: Fault, nodes: Sequence[Node]) -> Piece | None:
    def cut_out(graph: Graph, inputs: Tensors) -> tuple[Graph, Tensors] | None:
        own = [node_at(graph, node.site) for node in nodes]
        if None in own:
            return None
        chosen = [node for node in own if node]
        given = {name for node in cut.observable(graph) if node not in chosen for name in node.outputs}
        part = cut.piece(graph, cut.needed_for(graph, chosen[-1].outputs, given), chosen[-1].outputs)
        return part, cut.values_at(graph, inputs, part.inputs)

    whole = cut_out(fault.subject.graph, fault.subject.job.inputs)
    assert whole is not None
    history = [cut_out(subject.graph, subject.job.inputs) for subject in fault.before]
    before = tuple(call[1] for call in history if call and _can_share(fault, call[0], whole[0]))
    return _try(fault, Piece(*whole, fault.status, before))


def _can_share(fault: Fault, other: Graph, graph: Graph) -> bool:
    """Whether `graph` can make the call that `other` stands for."""

    def outline(part: Graph) -> list[object]:
        arguments = [node.bind(lambda _: None) for node in part.nodes]
        layouts: list[Layout] = [] if fault.target.can(Watchable) else [part.layouts[name] for name in part.inputs]
        return [len(part.inputs), arguments, layouts]

    return outline(other) == outline(graph)


def _try(fault: Fault, piece: Piece) -> Piece | None:
    try:
        showing = fault.of_piece(piece).shows()
    except UnavailableError:  # the engine takes the model, but not this part of it
        return None
    return dataclasses.replace(piece, status=showing.failure, repeats=showing.tries) if showing.failure else None
