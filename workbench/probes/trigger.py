"""A short sweep around the reduced case: which arguments, layouts, values and sizes does the fault need?"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence

from workbench.backends.protocol import NeedsNoBuild
from workbench.graph import cut, ops, resize
from workbench.graph.arithmetic.reference import working_dtype
from workbench.graph.ir import Graph, Ref, leaves, resolve_op
from workbench.numerics.formats import dtype_name, is_narrow
from workbench.numerics.layout import Layout
from workbench.probes.base.fault import Fault, Probe, ProbeResults, Question
from workbench.probes.scripts.channel_fills import ONE_CHANNEL
from workbench.probes.scripts.shrinking import Reduced, Synthetic, all_fail_in_one_build, run_synthetic
from workbench.probes.scripts.value_rules import ValueRule, find_value_rule
from workbench.results.records import Trigger
from workbench.rules.search import find_rule

QUESTION = Question("trigger", "Is there a rule for when it happens?")
_SWEEPING = "trying the failing operators at other sizes"
_STRIDED = "not contiguous"
_MOST_POINTS, _MOST_BUILDS = 100, 24
_AT_ONCE = 6  # points that the first look asks for together
_MOST_DIMENSIONS = 4
_MOST_ELEMENTS = 1 << 22
_MOST_FOR_VALUES = 1 << 16
# Each size is varied up to the model's own within these bounds. The lower one is just past a tile of 32.
_LEAST_RANGE, _MOST_RANGE = 40, 512
_VALUES = {
    "same spread": "values with the mean and spread of the model's own; standard normal ones do not show it",
    "same range": "values over the range of the model's own; normally distributed ones do not show it",
    "zeros": "zeros; standard normal values do not show it",
    ONE_CHANNEL: "weights like those of the channel that fails; those of the whole layer do not show it",
    "special values": "special values, such as an extreme or a constant row",
}


def trigger(fault: Fault) -> ProbeResults:
    return fault.for_each_culprit(_trigger)


def _trigger(fault: Fault) -> ProbeResults:
    reduced = fault.diagnosis.reduced
    if reduced is None or not reduced.smallest.graph.nodes:
        yield fault.answer(QUESTION, "not tested", "It needs a reproducer of plain operators on random values.")
        return
    rows: list[dict[str, object]] = []
    terms = []
    for term, change, graph in _variations(reduced.smallest.graph):
        fault.plan.progress(f"trying the failing operators with {change}")
        fails = _fails(fault, dataclasses.replace(reduced.smallest, graph=graph) if graph else None)
        if fails is not None:
            rows.append({"change": change, "fails": fails})
            if not fails and _heals_at_full_size(fault, reduced, term):
                terms.append(term)
    needs = [f"an input is {term}" if term == _STRIDED else term for term in terms]
    clauses = [f"It fails only when {' and '.join(needs)}"] if needs else []
    values = _VALUES.get(reduced.smallest.likeness)
    if reduced.smallest.likeness != ONE_CHANNEL and (value_rule := _value_rule(fault, reduced, rows)):
        terms.append(value_rule.expression)
        clauses.append(value_rule.sentence)
    elif values:
        clauses.append(f"It needs {values}")

    if reduced.dimensions:
        rule, words = _sweep_sizes(fault, reduced, rows)
        if rule:
            terms.append(f"({rule})" if " or " in rule else rule)
        clauses.append(words)
    summary = ". ".join(clauses or ["No argument, layout or size that was tried changes it"]) + "."
    yield fault.table("trigger", rows)
    yield fault.answer(QUESTION, "confirmed" if terms or values else "undecided", summary)
    yield Trigger(*fault.place, " and ".join(terms) or None, summary, fault.culprit)


def _fails(fault: Fault, case: Synthetic | None) -> bool | None:
    """None when there is no such case, or it cannot be run or judged."""
    assert fault.diagnosis.subgraph is not None
    result = run_synthetic(fault.replay, fault.diagnosis.subgraph, case) if case else None
    return result.failed if result else None


def _value_rule(fault: Fault, reduced: Reduced, rows: list[dict[str, object]]) -> ValueRule | None:
    def fails(case: Synthetic, change: str) -> bool | None:
        fault.plan.progress(f"trying the failing operators with {change}")
        if (failed := _fails(fault, case)) is not None:
            rows.append({"change": change, "fails": failed})
        return failed

    # A handful of elements can all miss the fault by chance, so the model's own sizes are used where that is cheap.
    is_small = max(layout.numel for layout in reduced.original.graph.layouts.values()) <= _MOST_FOR_VALUES
    return find_value_rule(reduced.original if is_small else reduced.smallest, fails)


def _heals_at_full_size(fault: Fault, reduced: Reduced, term: str) -> bool:
    """A change may only move the boundary in size, past the reduced case that sits right at it."""
    if reduced.smallest is reduced.original:
        return True
    graph = next((graph for own, _, graph in _variations(reduced.original.graph) if own == term), None)
    return not _fails(fault, dataclasses.replace(reduced.original, graph=graph) if graph else None)


def _variations(graph: Graph) -> Iterator[tuple[str, str, Graph | None]]:
    """A term that holds now, a change that ends it, and the changed graph."""
    for position, node in enumerate(graph.nodes):
        for index, parameter in enumerate(
            () if ops.is_quantization(node.site) else resolve_op(node.site.op)._schema.arguments
        ):
            value = (
                node.args[index] if index < len(node.args) else node.kwargs.get(parameter.name, parameter.default_value)
            )
            other = parameter.default_value
            # In a pattern, an axis that is dropped or kept decides what the next operator broadcasts along.
            if parameter.name == "keepdim" and not value and node is not graph.nodes[-1]:
                other = True
            if not parameter.has_default_value() or value == other or _is_all(value, other):
                continue
            args = tuple(other if i == index else item for i, item in enumerate(node.args))
            kwargs = {key: item for key, item in node.kwargs.items() if key != parameter.name}
            if index >= len(args) and other != parameter.default_value:
                kwargs[parameter.name] = other
            nodes = (
                *graph.nodes[:position],
                dataclasses.replace(node, args=args, kwargs=kwargs),
                *graph.nodes[position + 1 :],
            )
            is_optional = parameter.default_value is None or any(leaves(value, Ref))
            condition = f"{parameter.name} is not None" if is_optional else f"{parameter.name} == {value!r}"
            yield (
                condition,
                f"{parameter.name}={other!r}",
                resize.with_layouts(dataclasses.replace(graph, nodes=nodes), {}),
            )

    given = {name: graph.layouts[name] for name in graph.inputs}
    if not all(layout.is_contiguous for layout in given.values()):
        dense = {name: Layout.dense(layout.shape, layout.dtype) for name, layout in given.items()}
        yield _STRIDED, "contiguous inputs", resize.with_layouts(graph, dense)
    if is_narrow(dtype := working_dtype(graph)):
        yield f"dtype == {dtype_name(dtype)!r}", "float32", cut.in_float32(graph)


def _is_all(value: object, default: object) -> bool:
    """stride=[1, 1] is the default 1."""
    single = default[0] if isinstance(default, list) and default else default
    return isinstance(value, list | tuple) and all(item == single for item in value)


def _sweep_sizes(fault: Fault, reduced: Reduced, rows: list[dict[str, object]]) -> tuple[str | None, str]:
    """The rule for the sizes that fail, as Python and in words. Each point that was tried is added to `rows`."""
    most = _MOST_POINTS if fault.replay.target.can(NeedsNoBuild) else _MOST_BUILDS
    space = {}
    for dim in [dim for dim in reduced.dimensions if not dim.name.startswith("kernel")][:_MOST_DIMENSIONS]:
        top = max(min(dim.size, _MOST_RANGE), _LEAST_RANGE, 4 * dim.step, 2 * reduced.sizes[dim.name])
        space[dim.name] = list(range(max(2, dim.step), top + 1, dim.step))

    def case_at(point: Mapping[str, int]) -> Synthetic | None:
        case = reduced.at(point)
        is_small = case and max(layout.numel for layout in case.graph.layouts.values()) <= _MOST_ELEMENTS
        return case if is_small else None

    def fails(points: Sequence[Mapping[str, int]]) -> Iterator[bool | None]:
        for point in points:
            fault.plan.progress(_SWEEPING, len(rows), most)
            if (failed := _fails(fault, case_at(point))) is not None:
                rows.append({"change": _spell(point), "fails": failed})
            yield failed

    def probably_fails(points: Sequence[Mapping[str, int]]) -> Iterable[bool | None]:
        assert fault.diagnosis.subgraph is not None
        fault.plan.progress(_SWEEPING, len(rows), most)
        cases = [case for point in points if (case := case_at(point))]
        if len(cases) == len(points) > 1 and all_fail_in_one_build(fault.replay, fault.diagnosis.subgraph, cases):
            rows.extend({"change": _spell(point), "fails": True} for point in points)
            return [True] * len(points)
        return fails(points)

    # Most faults do not depend on size at all, and a quarter of the points are enough to say so.
    start = {name: reduced.sizes[name] for name in space}
    found = find_rule(space, probably_fails, known=[(start, True)], max_points=most // 4, batch=_AT_ONCE)
    results = [point.failed for point in found.points]
    if False in results or results.count(True) <= most // 5:
        known = [(point.values, point.failed) for point in found.points]
        found = find_rule(space, fails, known=known, max_points=most - most // 4, batch=1, seed=1)
    judged = [point.failed for point in found.points if point.failed is not None]
    if all(judged):
        return None, f"It fails at {'the only size' if len(judged) == 1 else f'all {len(judged)} sizes'} tried"
    rule = f"It {found.words.rstrip('.')}"
    if found.expression is None:
        rule = f"It fails at {sum(judged)} of the {len(judged)} sizes tried, by no simple rule"
    return found.expression, f"{rule}. One shape that fails is {_spell_shape(reduced)}"


def _spell_shape(reduced: Reduced) -> str:
    """The first tensor's shape with a name for each size that was varied, as in "[1, rows=2, K=4], with N=8"."""
    graph = reduced.smallest.graph
    first = (*graph.inputs, *graph.constants)[0]
    names = {axis: dim.name for dim in reduced.dimensions for owner, axis in dim.slots if owner == first}
    sizes = (
        f"{names[axis]}={size}" if axis in names else str(size) for axis, size in enumerate(graph.layouts[first].shape)
    )
    rest = _spell({name: size for name, size in reduced.sizes.items() if name not in names.values()})
    shape = f"[{', '.join(sizes)}]"
    return f"{shape}, with {rest}" if rest else shape


def _spell(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


PROBE = Probe(
    trigger,
    QUESTION,
    "Find the trigger",
    "Varies sizes, arguments and values around the reproducer.",
    after=("locate", "reduce"),
)
