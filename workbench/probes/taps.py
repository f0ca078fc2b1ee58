"""Reads every operator's inputs and outputs in one run, and judges each as it arrives."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import astuple, dataclass, field
from typing import Any

import torch

from workbench.backends.protocol import Watchable
from workbench.execution.call import StageCall
from workbench.execution.target import CallResult, Session
from workbench.graph import cut
from workbench.graph.evaluate import Arithmetic, Rounding, Values
from workbench.graph.ir import Graph, Node, Site
from workbench.graph.replay import replay, tapped
from workbench.graph.source import source_line
from workbench.graph.tap import Observation
from workbench.judging.operator_check import Judgement, judge_operator
from workbench.numerics.formats import dtype_name
from workbench.numerics.layout import digest
from workbench.numerics.metrics import difference, statistics
from workbench.probes.fault import Fault, Suspect, judge
from workbench.results.errors import UnavailableError

_KEPT_OF_EACH_OPERATOR, _KEPT_IN_ALL = 6, 16  # suspects whose tensors are held, for proofs
_SAVED_ELEMENTS, _SAVED_IN_ALL = 1 << 18, 1 << 23  # of innocent layers, for the notebook's layer view


@dataclass
class Reading:
    """What the taps saw."""

    runs: int = 0
    shown: bool = False  # the model's output was still wrong
    ratio: float = 0.0  # of that output to the floor, in the last run
    suspects: dict[Site, Suspect] = field(default_factory=dict)
    layers: list[dict[str, Any]] = field(default_factory=list)  # of the last run
    sites: list[Site] = field(default_factory=list)  # of those layers
    excused: dict[Site, str] = field(default_factory=dict)
    unjudged: set[str] = field(default_factory=set)  # operators that have no reference
    died_in: Site | None = None


def read_taps(
    fault: Fault,
    *,
    deferred: bool = False,
    follow: bool = True,
    tries: int | None = None,
    pinned: Collection[Site] = (),
) -> Reading:
    """Stops at the first run that shows the fault. `follow` adds each layer's accumulated error.

    The `pinned` operators are computed on the CPU, which uncovers a fault that their garbage was hiding.
    """
    tapper = _Tapper(fault, deferred, follow, pinned)
    reading = tapper.reading
    for outcome in fault.attempts(tapper.attempt, tries=tries):
        reading.runs += 1
        if outcome.failure and not fault.dies:
            raise UnavailableError(f"a {outcome.failure} of its own: {outcome.detail}")
        status, reading.ratio = judge(outcome, fault.subject.floors, fault.bar)
        if status:
            reading.shown = True
            reading.died_in = tapper.started if outcome.failure else None
        if reading.shown or (reading.suspects and fault.status == "ok"):
            break
    return reading


class _Tapper:
    def __init__(self, fault: Fault, deferred: bool, follow: bool, pinned: Collection[Site]) -> None:
        self.fault, self.prepared, self.deferred, self.follow = fault, fault.prepared, deferred, follow
        self.reading = Reading()
        self.started: Site | None = None
        self.rows: dict[tuple[Any, ...], dict[str, Any]] = {}  # by fingerprint: most calls repeat bit for bit
        self.pinned = pinned
        self.saved = 0

    def attempt(self, session: Session, subject: StageCall, is_last: bool) -> CallResult:
        fault = self.fault
        eager = session.target.can(Watchable)
        if not is_last and (eager or subject.job.key != fault.subject.job.key):
            return fault.plainly()(session, subject, is_last)
        graph = fault.subject.graph
        self.reading.layers, self.reading.sites = [], []
        self.depth = _Depth(graph, subject.job.inputs, self.prepared.narrow) if self.follow else None
        self.total = len(graph.nodes)
        if eager:
            how, pins = "deferred" if self.deferred else "now", tuple(self.pinned)
            return fault.plainly(tap=how, pins=pins, listener=self)(session, subject, is_last)

        fed = [name for node in graph.nodes if node.site in self.pinned for name in node.outputs]
        inputs = subject.job.inputs + (cut.values_at(graph, subject.job.inputs, fed) if fed else ())
        kept = tuple(node for node in graph.nodes if node.site not in self.pinned)
        graph = dataclasses.replace(graph, inputs=(*graph.inputs, *fed), nodes=kept)
        everything = tapped(graph)
        self.prepared.progress("building the model with every operator tapped")
        outcome = session.run(fault.job_for(everything, inputs), keep=True)
        if outcome.failure or not is_last:
            return outcome
        finals = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
        for seen in replay(everything, inputs, session.kept_outputs(len(everything.outputs))):
            self._take((*astuple(seen.node.site), *map(digest, seen.inputs + seen.outputs)), seen)
            finals.update((n, t) for n, t in zip(seen.graph.outputs, seen.outputs, strict=True) if n in graph.outputs)
        return CallResult(tuple(finals[name] for name in graph.outputs))

    def starting(self, site: Site) -> None:
        self.started = site

    def observed(self, site: Site, contents: tuple[str, ...], seen: Observation | None) -> None:
        self._take((*astuple(site), *contents), seen)

    def _take(self, fingerprint: tuple[Any, ...], seen: Observation | None) -> None:
        layers = self.reading.layers
        self.prepared.progress("checking each operator", min(len(layers), self.total), self.total)
        if fingerprint not in self.rows:
            assert seen is not None
            self.rows[fingerprint] = self._row(seen, self._judge(seen))
        self.reading.sites.append(Site(*fingerprint[:3]))
        layers.append({"index": len(layers), **self.rows[fingerprint]})

    def _judge(self, seen: Observation) -> Judgement:
        reading, site = self.reading, seen.node.site
        after_a_suspect = any(row["suspect"] for row in reading.layers) if reading.suspects else False
        if after_a_suspect and any(t.is_floating_point() and _is_garbage(t) for t in seen.inputs):
            return Judgement("inherited", math.nan)  # engines owe nothing to inputs like these
        if seen.overwrote:
            judgement, how = Judgement("wrong"), f"It changed {seen.overwrote}, which it has no right to write"
        else:
            try:
                judgement = judge_operator(seen, self.prepared.narrow)
            except (RuntimeError, IndexError, ValueError, UnavailableError):
                reading.unjudged.add(site.op)
                return Judgement("unjudged", math.nan)
            how = _how(judgement)
        if judgement.excuse:
            reading.excused[site] = judgement.excuse
        if judgement.status != "ok" and site not in reading.suspects:
            held = Counter(s.site.op for s in reading.suspects.values() if s.seen)
            keep = held[site.op] < _KEPT_OF_EACH_OPERATOR and (held.total() < _KEPT_IN_ALL or not held[site.op])
            reading.suspects[site] = Suspect(site, seen if keep else None, judgement, how)
        return judgement

    def _row(self, seen: Observation, judgement: Judgement) -> dict[str, Any]:
        node, output = seen.node, seen.outputs[0]
        suspect = judgement.status not in ("ok", "inherited", "unjudged")
        figures = statistics(output)
        row = {
            "op": node.site.op, "module": node.site.module, "source": source_line(node),
            "shape": str(list(output.shape)), "dtype": dtype_name(output.dtype),
            **{key: getattr(figures, key) for key in ("min", "max", "mean", "std", "absmax", "nan_count")},
            "own_error": judgement.error, "own_ratio": judgement.ratio, "error": math.nan, "floor": math.nan,
            "suspect": suspect, "tensor": "", "expected": "",
        }  # fmt: skip
        exact, ideal = self.depth.at(node.site) if self.depth else (None, None)
        if exact is None or ideal is None or not exact.shape == ideal.shape == output.shape:
            return row
        row.update(error=difference(output, exact).error, floor=difference(ideal, exact).error)
        is_held = suspect and self.reading.suspects[node.site].seen is seen
        if is_held or (output.numel() <= _SAVED_ELEMENTS and self.saved < _SAVED_IN_ALL and not node.is_view):
            self.saved += 2 * output.numel()
            for column, tensor in (
                ("tensor", output),
                ("expected", exact.float() if exact.is_floating_point() else exact),
            ):
                row[column] = digest(tensor)
                self.prepared.keep(row[column], tensor)
        return row


class _Depth:
    """Walks the reference and one ideal engine in step with the taps, holding only the values still needed."""

    def __init__(self, graph: Graph, inputs: tuple[torch.Tensor, ...], narrow: torch.dtype | None) -> None:
        self.ahead = {node.site for node in graph.nodes}
        self.walks: list[tuple[Values, Iterator[Node]]] = []
        for arithmetic in (Arithmetic(graph, narrow), Rounding(graph, narrow, 0)):
            values = arithmetic.start(inputs)
            self.walks.append((values, arithmetic.steps(values)))

    def at(self, site: Site) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        (exact, exact_steps), (ideal, ideal_steps) = self.walks
        try:
            while site in self.ahead:
                node, _ = next(exact_steps), next(ideal_steps)
                self.ahead.discard(node.site)
                if node.site == site:
                    return exact[node.outputs[0]], ideal[node.outputs[0]]
        except (RuntimeError, IndexError):  # rounding changed a size that depends on values
            self.ahead.clear()
        return None, None


def _is_garbage(tensor: torch.Tensor) -> bool:
    figures = statistics(tensor)
    # Masks hold -inf or the lowest number on purpose, so only the positive side counts.
    return bool(figures.nan_count or figures.max > 1e15 or (figures.inf_count and tensor.isposinf().any()))


def _how(judgement: Judgement) -> str:
    if judgement.status == "non-finite":
        return "Given the inputs that it really got, it gives NaN or infinity where the exact result is finite"
    size = f" ({judgement.ratio:,.0f} times what rounding allows)" if math.isfinite(judgement.ratio) else ""
    amount = f"off by {judgement.error:.2g} of its RMS{size}" if math.isfinite(judgement.error) else "wrong"
    return f"Given the inputs that it really got, its output is {amount}"
