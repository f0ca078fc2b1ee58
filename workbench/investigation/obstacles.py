"""Names the operators that stop an engine from building, loading or running a model.

On an eager device, the model's own run is watched for the call that raises. Then, and on any other engine:

1. Give the engine the model's graph. If it takes that, no operator is the cause.
2. Halve the graph until one operator is left that the engine does not take alone. That costs at most two builds of the
   model, and less when the engine's error already holds the operator's name.
3. Take every call of that operator out, and start again, until the engine takes the rest.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Collection, Sequence

from workbench.backends.protocol import Watchable
from workbench.backends.pytorch.call_log import LoggedCall
from workbench.execution.clock import OutOfTime
from workbench.execution.plan.call import StageCall
from workbench.execution.plan.run_plan import RunPlan
from workbench.execution.reference.sources import Parts
from workbench.execution.sessions.job import Job, MayOnlyBeSlow
from workbench.execution.sessions.target import Target
from workbench.graph import cut, ops
from workbench.graph.ir import Node, Site, name_sites
from workbench.graph.programs.source import source_line
from workbench.probes.locating.call_logs import find_raising_call
from workbench.probes.locating.plugins import without_plugin
from workbench.probes.locating.search import first_where
from workbench.results.errors import Crashed, Hung, UnavailableError
from workbench.worker.process import RaisedInWorker

# These bound the time and the length of the answer.
_MOST_OBSTACLES, _MOST_GUESSES = 4, 3
_FIRST = "The operator that stops it is"


def explain_obstacles(plan: RunPlan, error: UnavailableError, deadline: float) -> str:
    """Sentences on which operators are behind this error. Empty if it is not about the model, or none was found."""
    sentences: list[str] = []
    if not _is_about_the_model(error):
        return ""
    with contextlib.suppress(OutOfTime, UnavailableError), plan.clock.until(deadline):
        found = _watch_it_raise(plan, sentences) if plan.target.can(Watchable) else None
        if found and _runs_without_the_plugin(plan):
            return " ".join([*sentences, "That is the plugin's doing: without it, the model runs on this device."])
        if found and not found.op:
            return " ".join(sentences)
        # What stops our graph says nothing of a file that the user exported, nor of a model whose twin was traced.
        calls = list({call.job.key: call for call in plan.calls if plan.parts_of(call) is Parts.OPERATORS}.values())
        stopped = (call for call in calls if len(calls) == 1 or _complaint(plan.target, call.job))
        if call := next(stopped, None):
            _ObstacleSearch(plan, call, blocked={found.op} if found else set()).explain(sentences)
    return " ".join(sentences)


def _watch_it_raise(plan: RunPlan, sentences: list[str]) -> LoggedCall | None:
    """This takes one run, and also sees the calls that our graph lacks, such as those on the device's own branch."""
    plan.progress("looking for the operator that raises")
    found = find_raising_call(plan.target, plan.calls)
    if found is None:
        return None
    call, raising = found
    line = source_line(raising.source)
    if raising.op:
        where = f"{Site(raising.op, raising.module)}{_of_stage(plan, call)}, on {raising.arguments}"
        sentences.append(f"{_FIRST} {where} ({line})." if line else f"{_FIRST} {where}.")
    elif line:
        sentences.append(f"The error comes from no operator of torch's, but from {line}")
    return raising


def _runs_without_the_plugin(plan: RunPlan) -> bool:
    bare = without_plugin(plan.target)
    if bare is None:
        return False
    with bare, contextlib.suppress(UnavailableError):  # The plugin may be what provides the device.
        return not any(_complaint(bare, call.job) for call in plan.calls)
    return False


def _of_stage(plan: RunPlan, call: StageCall) -> str:
    return f" of {call.stage}" if len(plan.stages) > 1 else ""


def _is_about_the_model(error: UnavailableError) -> bool:
    """The engine raised or died. Our own errors are about something that is missing, such as a device or time."""
    return isinstance(error.__context__, RaisedInWorker | Crashed | Hung) and not isinstance(error, MayOnlyBeSlow)


def _complaint(target: Target, job: Job) -> str:
    """What the engine says against this job. Empty if it takes it."""
    try:
        with target.session() as session:
            session.run(job)
    except UnavailableError as error:
        if not _is_about_the_model(error):
            raise
        return str(error.__context__)
    return ""


class _ObstacleSearch:
    def __init__(self, plan: RunPlan, call: StageCall, blocked: set[str]) -> None:
        self.plan = plan
        self.call = call
        self.graph = call.graph
        self.observable = cut.observable_nodes(self.graph)
        self.blocked = blocked  # operators that were found, and are left out from then on
        self.complaints: dict[str, str] = {}  # by job

    def explain(self, sentences: list[str]) -> None:
        """Adds each sentence as soon as it is known, so that running out of time loses only the rest."""
        while complaint := self._try(nodes := [n for n in self.observable if n.site.op not in self.blocked]):
            if len(self.blocked) == _MOST_OBSTACLES:
                sentences.append("There are more.")
                return
            stretch = self._guess(nodes, complaint) or self._halve(nodes)
            if len(stretch) > 1:
                names = name_sites([node.site for node in stretch])
                ends = f"from {stretch[0].site} to {stretch[-1].site}"
                sentences.append(f"The engine takes either half of this stretch, but not the whole: {names}, {ends}.")
                return
            node = self._within(stretch[0])
            self.blocked.add(node.site.op)
            sentences.append(self._name(node))
        if self.blocked:
            sentences.append(f"Without {'that' if len(self.blocked) == 1 else 'those'}, the engine takes the rest.")
        else:
            sentences.append("The engine takes every operator, once they are traced at fixed sizes.")

    def _name(self, node: Node) -> str:
        lead = _FIRST if len(self.blocked) == 1 else "So does"
        stage = _of_stage(self.plan, self.call)
        inputs = ", ".join(str(self.graph.layouts[name]) for name in node.inputs)
        sentence = f"{lead} {node.site}{stage}"
        if inputs:
            sentence += f", on {inputs}"
        if line := source_line(node.source):
            sentence += f" ({line})"
        return f"{sentence}."

    def _guess(self, nodes: Sequence[Node], complaint: str) -> list[Node]:
        words = set(re.findall(r"[a-z0-9_]+", complaint))
        named = {node.site.op: node for node in reversed(nodes) if node.site.short_op in words}
        return next(([node] for node in list(named.values())[:_MOST_GUESSES] if self._try([node])), [])

    def _halve(self, nodes: Sequence[Node]) -> Sequence[Node]:
        halves = (nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]) if len(nodes) > 1 else ()
        return next((self._halve(half) for half in halves if self._try(half)), nodes)

    def _within(self, node: Node) -> Node:
        """A node comes with those that compute its constants, and the obstacle may be one of them."""
        varying = self.graph.varying()
        feeding = [
            other
            for other in self._needed([node], ())
            if other is not node and other.outputs[0] not in varying and not ops.is_quantization(other.site)
        ]
        if not feeding or self._try([node], feeding):
            return node
        return feeding[first_where(0, len(feeding), lambda count: not self._try([node], feeding[:count])) - 1]

    def _needed(self, nodes: Collection[Node], folded: Collection[Node]) -> list[Node]:
        others = {*self.observable, *folded, *(n for n in self.graph.nodes if n.site.op in self.blocked)} - {*nodes}
        given = {name for node in others for name in node.outputs}
        return cut.needed_for(self.graph, [name for node in nodes for name in node.outputs], given)

    def _try(self, nodes: Sequence[Node], folded: Collection[Node] = ()) -> str:
        """The engine's complaint about these nodes. It gets the results of those that are `folded` as constants."""
        graph = self.graph
        needed = self._needed(nodes, folded)
        wanted = {*graph.outputs, *(name for node in {*graph.nodes} - {*needed} for name in node.inputs)}
        part = cut.subgraph_of(graph, needed, [name for node in nodes for name in node.outputs if name in wanted])
        if not part.outputs:
            return ""
        self.plan.progress(f"looking for the operator that stops it, among {len(nodes)}")
        values = dict(zip(part.inputs, cut.values_at(graph, self.call.job.inputs, part.inputs), strict=True))
        varying = graph.varying()
        constants = {name: value for name, value in values.items() if name not in varying}
        inputs = tuple(name for name in part.inputs if name in varying)
        part = dataclasses.replace(part, inputs=inputs, constants={**part.constants, **constants})
        job = self.plan.target.graph_job(part, tuple(values[name] for name in inputs), self.call.job.cpu_seconds)
        if job.key not in self.complaints:
            self.complaints[job.key] = _complaint(self.plan.target, job)
        return self.complaints[job.key]
