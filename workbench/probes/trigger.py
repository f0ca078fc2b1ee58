"""A short sweep around the reduced case: which arguments, layouts and sizes does the fault need?"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from workbench.backends.protocol import Watchable
from workbench.graph import cut, ops, resize
from workbench.graph.ir import Graph, Ref, leaves, resolve
from workbench.graph.reference import working_dtype
from workbench.numerics.formats import dtype_name, is_narrow
from workbench.numerics.layout import Layout
from workbench.probes.fault import Fault
from workbench.probes.tools.question import Question, table
from workbench.probes.tools.shrinking import Reduced, Synthetic, at_sizes, shows_in
from workbench.results.records import Record, Trigger
from workbench.rules.search import Outcome, find_rule

QUESTION = Question("trigger", "Is there a rule for when it happens?")
_MOST_POINTS = {True: 100, False: 24}  # by whether the engine is eager; elsewhere each costs a build
_LEAST_RANGE, _MOST_ELEMENTS = 40, 1 << 22
_VALUES = {
    "same spread": "values with the real ones' mean and spread; standard normal ones do not show it",
    "same range": "values over the real ones' range; normally distributed ones do not show it",
    "special values": "special values, such as an extreme or a constant row",
}


def trigger(fault: Fault) -> Iterator[Record]:
    prepared, stage = fault.prepared, fault.stage
    reduced = fault.reduced
    if reduced is None:
        yield QUESTION.answer(prepared, stage, "not tested", "It needs a reduced case with random values.")
        return
    rows: list[dict[str, Any]] = []
    conditions = []
    for condition, change, graph in _variations(reduced.case.graph):
        prepared.progress(f"trying the reduced case with {change}")
        showing = graph and shows_in(fault, dataclasses.replace(reduced.case, graph=graph))
        if showing is not None:
            rows.append({"change": change, "fails": bool(showing)})
            if not showing and _heals_at_full_size(fault, reduced, condition):
                conditions.append(condition)
    clauses = [f"It needs {' and '.join(conditions)}"] if conditions else []
    if reduced.case.likeness in _VALUES:
        clauses.append(f"It needs {_VALUES[reduced.case.likeness]}")

    if reduced.dimensions:
        outcome = _sweep_sizes(fault, reduced, rows)
        conditions += (
            [f"({outcome.expression})" if " or " in outcome.expression else outcome.expression]
            if outcome.expression
            else []
        )
        shapes = ", ".join(f"{name}={size}" for name, size in reduced.sizes.items())
        clauses.append(f"Over sizes (the reduced case has {shapes}): {outcome.words.rstrip('.')}")
    summary = ". ".join(clauses or ["No argument, layout or size that was tried changes it"]) + "."
    yield table(prepared, stage, "trigger", rows)
    yield QUESTION.answer(
        prepared, stage, "confirmed" if conditions or reduced.case.likeness in _VALUES else "undecided", summary
    )
    yield Trigger(prepared.label, stage, " and ".join(conditions) or None, summary)


def _heals_at_full_size(fault: Fault, reduced: Reduced, condition: str) -> bool:
    """A change may only move the boundary in size, past the reduced case that sits right at it."""
    if reduced.case is reduced.original:
        return True
    graph = next((graph for name, _, graph in _variations(reduced.original.graph) if name == condition), None)
    return not (graph and shows_in(fault, dataclasses.replace(reduced.original, graph=graph)))


def _variations(graph: Graph) -> Iterator[tuple[str, str, Graph | None]]:
    """The condition that holds now, a change that ends it, and the changed graph."""
    for position, node in enumerate(graph.nodes):
        for index, parameter in enumerate(
            () if ops.is_quantization(node.site) else resolve(node.site.op)._schema.arguments
        ):
            value = (
                node.args[index] if index < len(node.args) else node.kwargs.get(parameter.name, parameter.default_value)
            )
            if (
                not parameter.has_default_value()
                or value == parameter.default_value
                or _is_all(value, parameter.default_value)
            ):
                continue
            args = tuple(parameter.default_value if i == index else item for i, item in enumerate(node.args))
            kwargs = {key: item for key, item in node.kwargs.items() if key != parameter.name}
            nodes = (
                *graph.nodes[:position],
                dataclasses.replace(node, args=args, kwargs=kwargs),
                *graph.nodes[position + 1 :],
            )
            is_optional = parameter.default_value is None or any(leaves(value, Ref))
            condition = f"{parameter.name} is not None" if is_optional else f"{parameter.name} == {value!r}"
            yield (
                condition,
                f"{parameter.name}={parameter.default_value!r}",
                resize.relaid(dataclasses.replace(graph, nodes=nodes), {}),
            )

    given = {name: graph.layouts[name] for name in graph.inputs}
    if not all(layout.is_contiguous for layout in given.values()):
        dense = {name: Layout.dense(layout.shape, layout.dtype) for name, layout in given.items()}
        yield "not contiguous", "contiguous inputs", resize.relaid(graph, dense)
    if is_narrow(dtype := working_dtype(graph)):
        yield f"dtype == {dtype_name(dtype)!r}", "float32", cut.in_float32(graph)


def _is_all(value: Any, default: Any) -> bool:
    """stride=[1, 1] is the default 1."""
    single = default[0] if isinstance(default, list) and default else default
    return isinstance(value, list | tuple) and all(item == single for item in value)


def _sweep_sizes(fault: Fault, reduced: Reduced, rows: list[dict[str, Any]]) -> Outcome:
    dims: Sequence[resize.Dimension] = [dim for dim in reduced.dimensions if not dim.name.startswith("kernel")][:4]
    space = {}
    for dim in dims:
        top = max(min(dim.size, 512), _LEAST_RANGE, 4 * dim.step, 2 * reduced.sizes[dim.name])
        space[dim.name] = list(range(dim.step * (2 if dim.step == 1 else 1), top + 1, dim.step))

    def fails(points: list[dict[str, Any]]) -> Iterator[bool | None]:
        for point in points:
            fault.prepared.progress("sweeping sizes around the reduced case", len(rows), most)
            case: Synthetic | None = at_sizes(reduced.original, reduced.dimensions, {**reduced.sizes, **point})
            is_small = case and max(layout.numel for layout in case.graph.layouts.values()) <= _MOST_ELEMENTS
            showing = shows_in(fault, case) if case and is_small else None
            if showing is not None:
                rows.append(
                    {"change": ", ".join(f"{name}={size}" for name, size in point.items()), "fails": bool(showing)}
                )
            yield None if showing is None else bool(showing)

    most = _MOST_POINTS[fault.target.can(Watchable)]
    known: list[tuple[dict[str, Any], bool | None]] = [({name: reduced.sizes[name] for name in space}, True)]
    # Most faults do not depend on size at all, and a few points spread over the space are enough to say so.
    outcome = find_rule(space, fails, known=known, max_points=most // 4, batch=1)
    results = [point.failed for point in outcome.points]
    if False not in results and results.count(True) > most // 5:
        return outcome
    known = [(point.values, point.failed) for point in outcome.points]
    return find_rule(space, fails, known=known, max_points=most - most // 4, batch=1, seed=1)
