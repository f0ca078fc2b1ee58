"""The reference of a graph and its noise floor."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

import torch

from workbench.graph import cut, ops
from workbench.graph.arithmetic import cost
from workbench.graph.arithmetic.evaluate import Arithmetic
from workbench.graph.arithmetic.ideal_engine import CheckedProducts, IdealEngine, MagnifiedIdealEngine
from workbench.graph.ir import Graph, Tensors
from workbench.graph.quantized import qdq
from workbench.numerics.floor import Floor
from workbench.numerics.formats import Narrow, dtype_name, is_inexact, roundoff

Floors = tuple[Floor, ...]

ON_A_GPU = "float64 on {device}, with each kind of operator checked against the CPU"
_WITH_FP32_PRODUCTS = "float64 on the CPU, with products in fp32 where a float64 check finds them right"

# Trials cost time in proportion to the elements that a graph makes and holds. This size keeps them to about a second.
_TINY_GRAPH = 1 << 20
_MOST_TRIALS = 8
_USUAL_TRIALS = 4
_FEWEST_TRIALS = 2
# An output of this many elements has a steady RMS in a single trial, which is all that a large graph then gets.
_LARGE_OUTPUT = 1 << 12
# Two trials do not give a steady RMS for an output with fewer elements than this.
_SMALL_OUTPUT = 64
# The RMS error, in levels, of an output of which one element in eight goes to the next level.
_LEAST_LEVELS = 0.35


def trials_for(graph: Graph) -> int:
    """Few elements need more trials for a steady floor, and can afford them."""
    if cost.elements_of(graph) < _TINY_GRAPH:
        return _MOST_TRIALS
    return _USUAL_TRIALS if cost.is_small(graph) or _smallest_output(graph) < _SMALL_OUTPUT else _FEWEST_TRIALS


def measure_floors(
    graph: Graph,
    inputs: Tensors,
    narrow: Narrow | None = None,
    *,
    trial_inputs: Sequence[Tensors] = (),
    check: Callable[[], None] = lambda: None,
    least_trials: int = 0,
    lenient: bool = False,
    narrow_sums: bool = False,
    gain: float = 1.0,
    keep_trials: bool = True,
) -> tuple[Floors, list[Tensors]]:
    """A floor for each output, and each trial's outputs, which a later stage takes as its `trial_inputs`.

    `lenient`, `narrow_sums` and `gain` are passed on to `IdealEngine`. Without `keep_trials`, the list may be empty.
    """
    count = max(least_trials, trials_for(graph))
    engines = [IdealEngine(graph, narrow, n, lenient=lenient, narrow_sums=narrow_sums, gain=gain) for n in range(count)]
    # An engine may keep some weights and inputs in fp32, so for a whole model their rounding is part of the floor.
    exact = Arithmetic(graph, narrow if lenient else None)
    if (device := cost.gpu_for(graph)) and not any(tensor.is_cuda for tensor in inputs):
        with contextlib.suppress(torch.OutOfMemoryError):
            given = [tuple(tensor.to(device) for tensor in each) for each in (inputs, *trial_inputs)]
            floors, trials = _measure(exact, engines, given[0], given[1:], check)
            on_cpu = _saying_how([floor.compact().to("cpu") for floor in floors], exact, ON_A_GPU.format(device=device))
            return on_cpu, [tuple(tensor.cpu() for tensor in each) for each in trials if keep_trials]
    if not (lenient or least_trials) and _can_be_quicker(graph):
        return _measure_quickly(graph, narrow, engines, inputs, trial_inputs, check)
    return _measure(exact, engines, inputs, trial_inputs, check)


def passes_for(graph: Graph) -> int:
    """How often `measure_floors` goes through a whole model, for a count of its progress."""
    is_quick = _can_be_quicker(graph) and not cost.gpu_for(graph)
    return 1 + (1 if is_quick and _smallest_output(graph) >= _LARGE_OUTPUT else trials_for(graph))


def _smallest_output(graph: Graph) -> int:
    return min((graph.layouts[name].numel for name in graph.outputs), default=0)


def _can_be_quicker(graph: Graph) -> bool:
    """A reference that is off by up to a floor will do, unless that could carry a value across a jump."""
    is_plain = all(layout.dtype != torch.float64 and not layout.dtype.is_complex for layout in graph.layouts.values())
    return cost.is_large(graph) and is_plain and not ops.is_discontinuous(graph)


def _measure_quickly(
    graph: Graph,
    narrow: Narrow | None,
    engines: Sequence[IdealEngine],
    inputs: Tensors,
    trial_inputs: Sequence[Tensors],
    check: Callable[[], None],
) -> tuple[Floors, list[Tensors]]:
    """An output that this leaves in doubt has its operators checked, and that is always done in float64."""
    engines = engines[:1] if _smallest_output(graph) >= _LARGE_OUTPUT else engines
    exact = CheckedProducts(graph)
    expected = exact.run(inputs, check)
    trials = None
    if narrow is None and working_dtype(graph) == torch.float32:
        trials = _magnified_trials(graph, len(engines), inputs, trial_inputs, expected, check)
    floors = _floors(engines[0], expected, trials := trials or _trials(engines, inputs, trial_inputs, check))
    return _saying_how([floor.compact() for floor in floors], exact, _WITH_FP32_PRODUCTS), trials


def _magnified_trials(
    graph: Graph,
    count: int,
    inputs: Tensors,
    trial_inputs: Sequence[Tensors],
    expected: Tensors,
    check: Callable[[], None],
) -> list[Tensors] | None:
    """Their outputs, with the errors brought back to size. None if the larger errors made any value NaN or infinite."""

    def scaled(values: Tensors, exact: Tensors, factor: float) -> Tensors:
        return tuple(
            torch.where(want.isfinite(), want + (got.double() - want) * factor, got) if got.is_floating_point() else got
            for got, want in zip(values, exact, strict=True)
        )

    engines = [MagnifiedIdealEngine(graph, None, trial) for trial in range(count)]
    trials = _trials(
        engines, inputs, [scaled(each, inputs, MagnifiedIdealEngine.FACTOR) for each in trial_inputs], check
    )
    pairs = [pair for outputs in trials for pair in zip(outputs, expected, strict=True)]
    if not all(torch.equal(got.isfinite(), want.isfinite()) for got, want in pairs):
        return None
    return [scaled(outputs, expected, 1 / MagnifiedIdealEngine.FACTOR) for outputs in trials]


def _measure(
    exact: Arithmetic,
    engines: Sequence[IdealEngine],
    inputs: Tensors,
    trial_inputs: Sequence[Tensors],
    check: Callable[[], None],
) -> tuple[Floors, list[Tensors]]:
    expected = exact.run(inputs, check)
    trials = _trials(engines, inputs, trial_inputs, check)
    return _saying_how(_floors(engines[0], expected, trials), exact), trials


def _saying_how(floors: Sequence[Floor], exact: Arithmetic, how: str = "") -> Floors:
    narrower = dict.fromkeys(f"{node.site.op} in {dtype_name(dtype)}" for node, dtype in exact.without_float64.items())
    if narrower:
        how = f"{how or 'float64 on the CPU'}, but for lack of a wider kernel {' and '.join(narrower)}"
    return tuple(dataclasses.replace(floor, how=how) for floor in floors)


def _trials(
    engines: Sequence[IdealEngine], inputs: Tensors, trial_inputs: Sequence[Tensors], check: Callable[[], None]
) -> list[Tensors]:
    trials = []
    for number, engine in enumerate(engines):
        try:
            trials.append(engine.run(trial_inputs[number % len(trial_inputs)] if trial_inputs else inputs, check))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError):
            # Rounding changed a size that depends on values, or made a matrix singular.
            continue
    return trials


def _floors(engine: IdealEngine, expected: Tensors, trials: Sequence[Tensors]) -> Floors:
    graph, floors = engine.graph, []
    for index, (name, value) in enumerate(zip(graph.outputs, expected, strict=True)):
        if is_inexact(value.dtype):
            value = value.to(torch.complex128 if value.is_complex() else torch.float64)
        floors.append(Floor.from_trials(value, (outputs[index] for outputs in trials), engine.claimed(name)))
    if qdq.has_readings(graph):
        floors = [_with_one_level(floor, graph, name) for floor, name in zip(floors, graph.outputs, strict=True)]
    return tuple(floors)


def _with_one_level(floor: Floor, graph: Graph, output: str) -> Floor:
    """Any element of a quantized output may be a level off, whether or not it was in one of the trials."""
    source = cut.producers(graph).get(output)
    if source and qdq.dequantizes(source) and set(source.inputs[1:]) <= graph.constants.keys():
        spacing = qdq.IntegerGrid.of(source, graph, graph.constants.__getitem__).usable_spacing
        spread = torch.maximum(floor.spread, spacing * _LEAST_LEVELS)
        floor = dataclasses.replace(floor, spread=spread, worst=max(floor.worst, spacing.max().item()))
    return dataclasses.replace(floor, quantized=True)


def working_dtype(graph: Graph, narrow: Narrow | None = None) -> torch.dtype:
    """The least precise dtype that the graph computes in."""
    claimed = Arithmetic(graph, narrow).claimed
    dtypes = [claimed(name) for node in graph.nodes if not ops.is_quantization(node.site) for name in node.outputs]
    return max(dtypes, key=roundoff, default=torch.float32)
