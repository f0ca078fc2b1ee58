"""Moves chosen operators to the CPU, or to fp32, and sees whether the model heals."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import astuple
from typing import Any

import torch

from workbench.backends.protocol import Watchable
from workbench.execution.call import StageCall
from workbench.execution.target import CallResult, Session
from workbench.graph import cut
from workbench.graph.ir import Graph, Site
from workbench.numerics.formats import is_narrow
from workbench.numerics.layout import restride
from workbench.probes.fault import Attempt, Fault, Showing
from workbench.probes.tools.question import Question, table
from workbench.probes.tools.search import smallest
from workbench.results.errors import InputError
from workbench.results.records import Record
from workbench.results.words import count

_PLACES = {"cpu": "to the CPU", "float32": "to fp32"}


def pin(
    fault: Fault, *, ops: Sequence[str] = (), modules: Sequence[str] = (), layers: Sequence[int] = (), to: str = "cpu"
) -> Iterator[Record]:
    """Pin these operator types, modules and rows of the layer table. With none, search for the fewest that heal."""
    if to not in _PLACES:
        raise InputError(f"to={to!r} is unknown. Use one of: {', '.join(_PLACES)}.")
    pins = Pins(fault, to)
    ops, modules = ([names] if isinstance(names, str) else list(names) for names in (ops, modules))
    if ops or modules or layers:
        chosen = _choose(fault, ops, modules, layers)
        what = ", ".join([*ops, *modules, *(f"layer {index}" for index in layers)])
        question = Question("pin", f"Does pinning {what} {_PLACES[to]} heal the model?")
        healed = pins.heal(chosen)
        evidence = f"With {count(len(chosen), 'call')} pinned, the output is {pins.last}."
    else:
        question = Question("pin", f"Does pinning a few operators {_PLACES[to]} heal the model?")
        found = pins.search(fault.healing or [node.site for node in cut.observable(fault.subject.graph)])
        healed = bool(found)
        evidence = (
            f"The smallest set that heals it: {name_sites(found)}."
            if found
            else f"With every operator pinned it is {pins.last}."
        )
    yield table(fault.prepared, fault.stage, "pins", pins.rows)
    if fault.status == "ok":
        yield question.answer(fault.prepared, fault.stage, "not tested", f"There is no fault to heal. {evidence}")
    else:
        yield question.answer(fault.prepared, fault.stage, "confirmed" if healed else "ruled out", evidence)


class Pins:
    def __init__(self, fault: Fault, to: str = "cpu") -> None:
        self.fault, self.to = fault, to
        self.rows: list[dict[str, Any]] = []
        self.last = Showing(0)
        self._tried: dict[frozenset[Site], Showing] = {}

    def heal(self, sites: Collection[Site]) -> bool:
        key = frozenset(sites)
        if key not in self._tried:
            self.fault.prepared.progress(f"pinning {name_sites(sites)} {_PLACES[self.to]}")
            showing = self._tried[key] = self.fault.shows(self._attempt(key))
            self.rows.append({"pinned": name_sites(sites), "to": self.to, "healed": not showing, "runs": showing.tries})
        self.last = self._tried[key]
        return not self.last

    def search(self, sites: Collection[Site]) -> list[Site]:
        """By type first, since a few types cover a model's many calls."""
        if not self.heal(sites):
            return []
        kinds = list(dict.fromkeys(site.op for site in sites))
        kinds = smallest(kinds, lambda some: self.heal([site for site in sites if site.op in some]))
        calls = sorted((site for site in sites if site.op in kinds), key=astuple)
        # When both halves are needed the fault is the operator's own, and finding so call by call would take long.
        halves = (calls[: len(calls) // 2], calls[len(calls) // 2 :])
        if len(calls) > 8 and len(kinds) == 1 and not any(map(self.heal, halves)):
            return calls
        return smallest(calls, self.heal)

    def _attempt(self, sites: frozenset[Site]) -> Attempt:
        if self.fault.target.can(Watchable):
            return self.fault.plainly(pins=tuple(sites), pin_to=self.to)
        parts = functools.cache(lambda subject: _parts(subject.graph, sites))
        return lambda session, subject, _: self._run_in_parts(session, subject, parts(subject))

    def _run_in_parts(self, session: Session, subject: StageCall, parts: list[tuple[Graph, bool]]) -> CallResult:
        """The engine runs the stretches between pinned operators, so together they cost one build of the model."""
        graph = subject.graph
        values = {**graph.constants, **dict(zip(graph.inputs, subject.job.inputs, strict=True))}
        for part, pinned in parts:
            inputs = tuple(values[name] for name in part.inputs)
            if (pinned and self.to == "cpu") or all(node.is_view for node in part.nodes):
                outputs = cut.run_exactly(part, inputs)
            else:
                if pinned:
                    part, inputs = cut.in_float32(part), tuple(t.float() if is_narrow(t.dtype) else t for t in inputs)
                outcome = session.run(self.fault.job_for(part, inputs), inputs)
                if outcome.failure:
                    return outcome
                outputs = outcome.outputs
            for name, tensor in zip(part.outputs, outputs, strict=True):
                layout = graph.layouts[name]
                if tensor.shape != torch.Size(layout.shape):
                    return CallResult()
                values[name] = restride(tensor.to(layout.dtype), layout.stride)
        return CallResult(tuple(values[name] for name in graph.outputs))


def name_sites(sites: Collection[Site]) -> str:
    names = []
    for op, group in itertools.groupby(sorted(sites, key=astuple), key=lambda site: site.op):
        alike = list(group)
        names.append(" and ".join(map(str, alike)) if len(alike) <= 2 else f"{count(len(alike), 'call')} of {op}")
    return ", ".join(names) if len(names) <= 4 else f"{count(len(sites), 'call')} of {len(names)} operators"


def _parts(graph: Graph, sites: Collection[Site]) -> list[tuple[Graph, bool]]:
    stretches = [(p, list(g)) for p, g in itertools.groupby(cut.observable(graph), key=lambda node: node.site in sites)]
    graphs = cut.split(graph, [nodes for _, nodes in stretches])
    return [(part, pinned) for part, (pinned, _) in zip(graphs, stretches, strict=True) if part.outputs]


def _choose(fault: Fault, ops: Sequence[str], modules: Sequence[str], layers: Sequence[int]) -> list[Site]:
    sites = [node.site for node in cut.observable(fault.subject.graph)]
    order = fault.reading.sites if fault.reading else []
    tests = [(op, lambda site, op=op: op in (site.op, site.short_op, site.op.rpartition(".")[0])) for op in ops]
    tests += [(path, lambda site, path=path: f"{site.module}.".startswith(f"{path}.")) for path in modules]
    tests += [(f"layer {i}", lambda site, i=i: order[i : i + 1] == [site]) for i in layers]
    chosen: list[Site] = []
    for name, matches in tests:
        if not (found := list(filter(matches, sites))):
            known = ", ".join(dict.fromkeys(site.short_op for site in sites))
            raise InputError(
                f"Nothing in {fault.stage} matches {name!r}. See table('layers'); its operators are {known}."
            )
        chosen += found
    return chosen
