"""The rows of the layer table: each operator's own error, and the error that has built up by then."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch

from workbench.execution.plan.call import StageCall
from workbench.execution.plan.run_plan import RunPlan
from workbench.execution.runs.worst_part import PART_ELEMENTS, part_of, worst_part
from workbench.graph.arithmetic import cost
from workbench.graph.arithmetic.contractions import contracted
from workbench.graph.arithmetic.evaluate import Arithmetic, Values
from workbench.graph.arithmetic.ideal_engine import IdealEngine
from workbench.graph.ir import Graph, Node, Site
from workbench.graph.programs.source import source_line
from workbench.graph.tracing.tap import Observation, on_gpu_if_helping
from workbench.graph.weights import revealing_values
from workbench.judging.operators.check import Judgement
from workbench.numerics.formats import dtype_name
from workbench.numerics.layout import digest
from workbench.numerics.metrics import difference, statistics
from workbench.results.errors import UnavailableError
from workbench.results.words import index_of

Row = dict[str, object]

# The panel can show a layer that is not a suspect if it was small enough to save. These keep the folder near 32 MB.
_MOST_ELEMENTS_OF_A_LAYER, _MOST_ELEMENTS_IN_ALL = 1 << 18, 1 << 23
_MOST_PLOTTED, _WORST_PLOTTED = 4000, 200  # elements of a suspect. The worst are added, as they may be rare.


def with_edges(rows: Sequence[Row], sites: Sequence[Site], graph: Graph) -> list[Row]:
    """Each row gains `reads`: the rows whose outputs it takes, directly or through operators that have no row."""
    index = {site: position for position, site in enumerate(sites)}
    made_by: dict[str, set[int]] = {}
    reads: dict[Site, set[int]] = {}
    for node in graph.nodes:
        reads[node.site] = {position for name in node.inputs for position in made_by.get(name, ())}
        made_by |= dict.fromkeys(node.outputs, {index[node.site]} if node.site in index else reads[node.site])
    return [{**row, "reads": sorted(reads.get(site, ()))} for row, site in zip(rows, sites, strict=True)]


class LayerRows:
    def __init__(self, plan: RunPlan) -> None:
        self.plan = plan
        self.saved_elements = 0
        self.walks: list[tuple[Values, Iterator[Node]]] = []
        self.ahead: set[Site] = set()
        self.nodes: dict[Site, Node] = {}
        self.revealing: frozenset[str] = frozenset()

    def begin(self, graph: Graph) -> None:
        """The rows that follow are of this graph, which tells the tensors that may be saved from the weights."""
        self.nodes = {node.site: node for node in graph.nodes}
        self.revealing = revealing_values(graph)

    def follow(self, call: StageCall) -> None:
        """Walk the reference and one ideal engine in step with the taps, holding only the values still needed."""
        graph, narrow = call.graph, self.plan.narrow
        self.ahead = {node.site for node in contracted(graph).nodes}
        self.walks = []
        inputs = tuple(tensor.to(cost.gpu_for(graph) or "cpu") for tensor in call.job.inputs)
        for arithmetic in (Arithmetic(graph, narrow), IdealEngine(graph, narrow, 0)):
            values = arithmetic.start(inputs)
            self.walks.append((values, arithmetic.walk(values)))

    def row(self, seen: Observation, judgement: Judgement, *, always_save: bool) -> Row:
        node, output = seen.node, seen.outputs[0]
        figures = statistics(output)
        row: Row = {
            "op": node.site.op,
            "module": node.site.module,
            "source": source_line(node.source),
            "shape": str(list(output.shape)),
            "dtype": dtype_name(output.dtype),
            **{key: getattr(figures, key) for key in ("min", "max", "mean", "std", "absmax", "nan_count")},
            "own_error": judgement.error,
            "own_ratio": judgement.ratio,
            "error": math.nan,
            "floor": math.nan,
            "suspect": judgement.status not in ("ok", "inherited", "unjudged"),
            "tensor": "",
            "expected": "",
            "by_input": "",
        }
        # An operator that only this device calls may have been given anything.
        own = self.nodes.get(seen.graph.nodes[-1].site)
        reveals = own is None or not self.revealing.isdisjoint(own.outputs)
        if own and reveals:
            row |= {key: float(f"{getattr(figures, key):.2g}") for key in ("min", "max", "absmax")}
        if (
            always_save
            and not reveals
            and (pairs := on_gpu_if_helping(lambda calls: self._error_by_input(calls[0]), [seen])) is not None
        ):
            row["by_input"] = self._save(pairs)
        exact, ideal = self._values_at(seen.graph.nodes[-1].site)
        if exact is None or ideal is None or not exact.shape == ideal.shape == output.shape:
            return row
        # The error is measured on the finite elements, which would keep a layer with a few NaNs inside the floor.
        is_spoiled = (figures.nan_count or figures.inf_count) and (exact.isfinite().cpu() & ~output.isfinite()).any()
        row.update(
            error=math.inf if is_spoiled else difference(output, exact).error, floor=difference(ideal, exact).error
        )
        if reveals:
            return row
        has_room = output.numel() <= _MOST_ELEMENTS_OF_A_LAYER and self.saved_elements < _MOST_ELEMENTS_IN_ALL
        if always_save and output.numel() > PART_ELEMENTS:
            part = worst_part(output, exact)
            output = part_of(output, part)
            exact = part_of(exact, part)
            row["part"] = index_of(part)
        if always_save or (has_room and not node.is_view):
            row.update(
                tensor=self._save(output), expected=self._save(exact.float() if exact.is_floating_point() else exact)
            )
        return row

    def _error_by_input(self, seen: Observation) -> torch.Tensor | None:
        """For some elements, evenly spread: the input if it has the output's shape, the exact output, and the error."""
        output = seen.outputs[0]
        try:
            exact = Arithmetic(seen.graph, self.plan.narrow).run(seen.inputs)[0]
        except (RuntimeError, IndexError, ValueError, UnavailableError):
            return None
        if not output.is_floating_point() or exact.shape != output.shape or not output.numel():
            return None
        alike = [tensor for tensor in seen.inputs[:1] if tensor.shape == output.shape and tensor.is_floating_point()]
        weights = self.revealing.intersection(self.nodes[seen.graph.nodes[-1].site].inputs)
        if len(weights) > len(seen.graph.constants):  # One of them is among the inputs that were seen.
            alike = []
        error = (output.double() - exact).flatten()
        chosen = torch.linspace(0, len(error) - 1, min(len(error), _MOST_PLOTTED), dtype=torch.float64).long()
        worst = error.abs().nan_to_num(math.inf).topk(min(len(error), _WORST_PLOTTED)).indices
        chosen = torch.cat([chosen, worst.cpu()])
        return torch.stack([each.flatten()[chosen].double() for each in (*alike, exact, error)])

    def _save(self, tensor: torch.Tensor) -> str:
        self.saved_elements += tensor.numel()
        self.plan.kept.put(name := digest(tensor := tensor.cpu()), tensor)
        return name

    def _values_at(self, site: Site) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        try:
            while site in self.ahead:
                (exact, exact_walk), (ideal, ideal_walk) = self.walks
                node, _ = next(exact_walk), next(ideal_walk)
                self.ahead.discard(node.site)
                if node.site == site:
                    return exact[node.outputs[0]], ideal[node.outputs[0]]
        except (RuntimeError, IndexError):  # Rounding changed a size that depends on values.
            self.ahead.clear()
        return None, None
