"""Runs an operator again on inputs of our choice, to settle what its real inputs left open.

Each experiment is a graph of one operator, a few sets of inputs, and a way to read the outputs. They are run side by
side in one graph, since a build costs far more than a run.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from workbench.graph import cut, ops
from workbench.graph.arithmetic.evaluate import Arithmetic
from workbench.graph.ir import Graph, Tensors, named_arguments
from workbench.graph.tracing.tap import Observation, on_gpu_if_helping
from workbench.judging.operators import exact_sums
from workbench.judging.operators.check import MOST_UNEXPLAINED, TOWARDS_ZERO, Judgement, judge_operator
from workbench.judging.operators.narrower_format import FORMATS, as_claimed
from workbench.numerics import rounding
from workbench.numerics.formats import FLOAT32_MANTISSA, Narrow, keep_bits
from workbench.numerics.layout import Layout, restride
from workbench.results.errors import UnavailableError

NARROW_ACCUMULATOR = "accumulates in its narrow dtype"

# Runs a graph on the engine once for each set of inputs. It raises UnavailableError if the engine cannot.
Engine = Callable[[Graph, Sequence[Tensors]], Sequence[Tensors]]

_SEED = 0x5EED_E4AC
# Sums get this many terms on average. bfloat16 counts exactly to 256, which is over 7 standard deviations more.
_TERMS = 160
# Each term should count in this many sums, which leaves 2% of them out. Few sums need more draws, up to a limit.
_COVERAGE, _MOST_DRAWS = 4, 32
# A wide accumulator is never further off than one rounding and a last bit. A narrow one is, wherever its terms cancel.
_STRAY_ULPS, _STRAY_SUMS = 1.5, 0.05
# A single term passes through a product and perhaps a division, each of which rounds.
_SINGLE_TERM_ULPS = 2
# An error under this multiple of one rounding's is not worth a note, whatever the accumulator.
_WORTH_A_NOTE = 2.0
# The activations in use are straight or flat beyond this, and their approximations differ within it.
_CURVED_PART = 4.0
_SCORED_ARGUMENTS = {"softmax": ("self",), "scaled_dot_product_attention": ("query", "key")}
# The operands of one build hold at most this many elements, which is 128 MB in half precision.
_ELEMENTS_IN_A_BUILD = 1 << 26


@dataclass(frozen=True, eq=False)
class Outcome:
    """What an experiment showed. By default, that is nothing: it could not be run, or could not tell."""

    failure: tuple[Observation, Judgement] | None = None  # a call that is wrong beyond doubt
    inexact: bool = False  # A sum errs where no accumulator could, but not by whole terms.
    accumulator: Literal["narrow", "wide"] | None = None
    towards_zero: bool = False
    format: str = ""  # the narrower format in which it reads its input


@dataclass(frozen=True, eq=False)
class Experiment:
    graph: Graph
    trials: Sequence[Tensors]
    read: Callable[[Sequence[Observation]], Outcome]


def signature(seen: Observation) -> Hashable:
    """Equal for calls that differ only in their values, which one experiment covers."""
    graph, node = seen.graph, seen.node
    return node.site.op, len(graph.nodes), repr(node.bind(lambda name: (graph.layouts[name], name in graph.inputs)))


def is_open(seen: Observation, judgement: Judgement) -> bool:
    """Whether an experiment could change or add to this judgement."""
    if judgement.as_large_as:
        return bool(seen.inputs) and seen.inputs[0].dtype == torch.float32
    if not judgement.excess or (judgement.status != "ok" and not judgement.unsure):
        return False
    is_activation = ops.is_activation(seen.node.site) and ops.is_function_of_one_value(seen.graph)
    return is_activation or exact_sums.is_plain_sum(seen.graph) or bool(_scored(seen.graph))


def run_experiments(
    calls: Mapping[Hashable, Observation], narrow: Narrow | None, engine: Engine
) -> dict[Hashable, Outcome]:
    """One experiment for each of these open calls."""
    outcomes = dict.fromkeys(calls, Outcome())
    for batch in _batches(calls):
        planned = {key: plan for key in batch if (plan := _plan(calls[key], narrow))}
        try:
            results = _run_together(list(planned.values()), engine) if planned else []
        except UnavailableError:
            continue
        for (key, plan), trials in zip(planned.items(), results, strict=True):
            with contextlib.suppress(RuntimeError, IndexError, ValueError):  # Its outputs have other shapes than ours.
                outcomes[key] = on_gpu_if_helping(plan.read, [as_claimed(trial, narrow) for trial in trials])
    return outcomes


def settle(judgement: Judgement, outcome: Outcome) -> Judgement:
    """The judgement of a call, now that its kind has been experimented on."""
    if judgement.as_large_as:
        return dataclasses.replace(judgement, behaves_like=outcome.format)
    if outcome.failure:
        found = outcome.failure[1]
        return dataclasses.replace(
            judgement, status="wrong", pattern=found.pattern, relative=found.relative, subtle=True, unsure=False
        )
    if outcome.accumulator == "narrow" and (judgement.unsure or judgement.excess > _WORTH_A_NOTE):
        return Judgement("ok", judgement.ratio, judgement.error, excuse=NARROW_ACCUMULATOR)
    if not judgement.unsure:
        return dataclasses.replace(judgement, excuse=TOWARDS_ZERO) if outcome.towards_zero else judgement
    # Its error is too large for rounding once, and a narrow accumulator was the only excuse.
    if outcome.accumulator == "wide" or (outcome.inexact and judgement.error > MOST_UNEXPLAINED):
        return dataclasses.replace(judgement, unsure=False)
    return dataclasses.replace(judgement, status="ok")


def _batches(calls: Mapping[Hashable, Observation]) -> Iterator[list[Hashable]]:
    batch: list[Hashable] = []
    held = 0
    for key, seen in calls.items():
        size = sum(seen.graph.layouts[name].numel for name in (*seen.node.inputs, *seen.node.outputs))
        if batch and held + size > _ELEMENTS_IN_A_BUILD:
            yield batch
            batch, held = [], 0
        batch.append(key)
        held += size
    yield batch


def _run_together(experiments: Sequence[Experiment], engine: Engine) -> list[list[Observation]]:
    graph = cut.side_by_side([experiment.graph for experiment in experiments])
    rounds = range(max(len(experiment.trials) for experiment in experiments))
    # An experiment that has run out of trials repeats its last.
    feeds = [tuple(t for each in experiments for t in each.trials[min(n, len(each.trials) - 1)]) for n in rounds]
    results = engine(graph, feeds)
    start = 0
    seen = []
    for experiment in experiments:
        own = slice(start, start := start + len(experiment.graph.outputs))
        trials = zip(experiment.trials, results, strict=False)
        seen.append([Observation(experiment.graph, inputs, tuple(outputs[own])) for inputs, outputs in trials])
    return seen


def _plan(seen: Observation, narrow: Narrow | None) -> Experiment | None:
    random = torch.Generator().manual_seed(_SEED)
    try:
        if Arithmetic(seen.graph, narrow).claimed(seen.graph.outputs[0]) not in rounding.HALF:
            return _with_low_bits_changed(seen)
        if ops.is_activation(seen.node.site):
            return _over_the_curve(seen, narrow, random)
        if _scored(seen.graph):
            return _on_spread_scores(seen, narrow, random)
        return _on_signs(seen, narrow, random)
    except RuntimeError:  # An operand's elements overlap in memory, so they cannot be chosen one by one.
        return None


def _over_the_curve(seen: Observation, narrow: Narrow | None, random: torch.Generator) -> Experiment:
    """An activation over all of its curved part, of which the model may use too little to show a wrong formula."""
    layout = seen.graph.layouts[seen.graph.inputs[0]]
    values = torch.linspace(-_CURVED_PART, _CURVED_PART, layout.numel)[torch.randperm(layout.numel, generator=random)]
    return _judged_on(seen, {seen.graph.inputs[0]: values.view(layout.shape)}, narrow)


def _on_spread_scores(seen: Observation, narrow: Narrow | None, random: torch.Generator) -> Experiment:
    """A softmax of scores with a spread of 1. Where the model's are nearly equal, a wrong scale changes little."""
    values = {name: torch.randn(seen.graph.layouts[name].shape, generator=random) for name in _scored(seen.graph)}
    if scale := named_arguments(seen.node).get("scale"):
        query = seen.node.inputs[0]
        values[query] /= scale * math.sqrt(values[query].shape[-1])
    return _judged_on(seen, values, narrow)


def _scored(graph: Graph) -> list[str]:
    """The inputs that the scores of a softmax or an attention come from. Other operators have none."""
    node = graph.nodes[-1]
    names = _SCORED_ARGUMENTS.get(node.site.short_op.lstrip("_"), ()) if len(graph.nodes) == 1 else ()
    scored = [named_arguments(node)[name].name for name in names]
    return scored if set(scored) <= set(graph.inputs) else []


def _judged_on(seen: Observation, values: Mapping[str, torch.Tensor], narrow: Narrow | None) -> Experiment:
    """The same call with these inputs replaced, judged like any other."""
    layouts = seen.graph.layouts
    claimed = Arithmetic(seen.graph, narrow).claimed
    inputs = tuple(
        _laid_out(values[name].to(claimed(name)), layouts[name]) if name in values else real
        for name, real in zip(seen.graph.inputs, seen.inputs, strict=True)
    )

    def read(trials: Sequence[Observation]) -> Outcome:
        judgement = judge_operator(trials[0], narrow)
        return Outcome() if judgement.status == "ok" else Outcome(failure=(trials[0], judgement))

    return Experiment(seen.graph, [inputs], read)


def _on_signs(seen: Observation, narrow: Narrow | None, random: torch.Generator) -> Experiment | None:
    """A sum, three ways. The first two are the controls, which every sound engine gets right.

    1. Terms of -1 and 1, so few that no partial sum needs rounding. One lost term shows.
    2. One term to a sum, with a full mantissa. Bits that are lost on the way in show.
    3. The terms of 1 with full mantissas. Their sums are exact in fp32, so only a narrower accumulator can err.
    """
    node, layouts = seen.node, seen.graph.layouts
    real = {**seen.graph.constants, **dict(zip(seen.graph.inputs, seen.inputs, strict=True))}
    dtype = Arithmetic(seen.graph, narrow).claimed(node.outputs[0])
    factors = exact_sums.factors(node, seen.graph)
    varied = next((name for name in factors if name in seen.graph.inputs), None)
    if varied is None or any(name not in real and not layouts[name].dtype.is_floating_point for name in node.inputs):
        return None
    terms = ops.summed_terms(node, seen.graph, real.__getitem__)
    sparse = max(factors, key=lambda name: layouts[name].numel)
    if layouts[sparse].numel * _TERMS < _COVERAGE * terms**2:  # A weight cannot be drawn again without a build.
        sparse = varied
    draws = (
        min(_MOST_DRAWS, math.ceil(_COVERAGE * terms**2 / (_TERMS * layouts[sparse].numel))) if terms > _TERMS else 1
    )

    def draw(name: str) -> torch.Tensor:
        layout = layouts[name]
        if not layout.dtype.is_floating_point:
            return real[name]
        if name == sparse:
            share = min(1.0, _TERMS / terms)
        elif name in factors:
            share = 1.0
        else:
            share = 0.5  # Half of a bias is zero, so that some sums are rounded only once.
        chance = torch.rand(layout.shape, generator=random)
        return _laid_out((chance < share / 2).to(layout.dtype) - (chance > 1 - share / 2).to(layout.dtype), layout)

    alone = cut.subgraph_of(seen.graph, [node], node.outputs)
    inputs = tuple(name for name in node.inputs if name in seen.graph.inputs)
    graph = dataclasses.replace(alone, inputs=inputs, constants={n: draw(n) for n in node.inputs if n not in inputs})
    counted = [{name: draw(name) for name in inputs} for _ in range(draws)]
    signs = counted[0][varied]
    layout = layouts[varied]
    full = signs * (1 + torch.rand(layout.shape, generator=random)).to(dtype)
    single = full * (torch.rand(layout.shape, generator=random) < 1 / min(terms, _TERMS))
    trials = [*counted, *({**counted[0], varied: _laid_out(values, layout)} for values in (single, full))]
    feeds = [tuple(trial[name] for name in inputs) for trial in trials]
    return Experiment(graph, feeds, lambda results: _read_sums(results, varied, narrow, dtype))


def _read_sums(trials: Sequence[Observation], varied: str, narrow: Narrow | None, dtype: torch.dtype) -> Outcome:
    *counted, single, full = trials
    graph = full.graph
    exactly = Arithmetic(graph).run
    for seen in counted:
        exact = exactly(seen.inputs)[0]
        wrong = exact_sums.miscounted(seen, exact, dtype) if exact.shape == seen.outputs[0].shape else None
        if wrong is None:
            return Outcome(inexact=exact_sums.may_use_winograd(seen.node, dtype))
        if wrong:
            return Outcome(failure=(seen, judge_operator(seen, narrow)))

    def term_counts(seen: Observation, without: str = "") -> torch.Tensor:
        operands = {**graph.constants, **dict(zip(graph.inputs, seen.inputs, strict=True))}
        ones = {name: t.sign() if t.is_floating_point() else t for name, t in operands.items()}
        if without in ones and ones[without].is_floating_point():
            ones[without] = torch.zeros_like(ones[without])
        return exact_sums.on_sizes(graph, ones)

    def ulps_off(seen: Observation, exact: torch.Tensor) -> torch.Tensor:
        return (seen.outputs[0].double() - exact).abs() / rounding.ulp(exact, dtype)

    counts = term_counts(single)
    exact = exactly(full.inputs)[0]
    one_term = (counts > 0) & (counts <= counts.masked_fill(counts == 0, math.inf).min())
    if not ops.takes_mean(full.node):
        one_term &= counts == 1
    loses_input_bits = (ulps_off(single, exactly(single.inputs)[0])[one_term] > _SINGLE_TERM_ULPS).any()
    rounded_once = (term_counts(full, without=varied) == 0) & (exact != 0)
    if loses_input_bits or not rounded_once.any():
        return Outcome(inexact=bool(loses_input_bits))
    strays = (ulps_off(full, exact)[rounded_once] > _STRAY_ULPS).double().mean().item()
    towards_zero = rounding.rounds_towards_zero(full.outputs[0][rounded_once], exact[rounded_once], dtype)
    return Outcome(accumulator="narrow" if strays > _STRAY_SUMS else "wide", towards_zero=towards_zero)


def _with_low_bits_changed(seen: Observation) -> Experiment:
    """An engine that reads its input in a narrower format gives the same bits, whatever lies under that format's."""
    first = keep_bits(seen.inputs[0], FORMATS[0][1])
    layout = seen.graph.layouts[seen.graph.inputs[0]]

    def with_bit(place: int) -> Tensors:
        changed = (first.view(torch.int32) ^ 1 << (FLOAT32_MANTISSA - place)).view(torch.float32)
        return _laid_out(torch.where(first.isfinite() & (first != 0), changed, first), layout), *seen.inputs[1:]

    def read(trials: Sequence[Observation]) -> Outcome:
        plain, control, *changed = (trial.outputs[0] for trial in trials)
        ignored = (name for (name, _, _), output in zip(FORMATS, changed, strict=True) if torch.equal(output, plain))
        return Outcome(format="" if torch.equal(control, plain) else next(ignored, ""))

    # The control changes a bit that every format has. A quarter of an ulp is dropped by either way of rounding.
    trials = [
        (_laid_out(first, layout), *seen.inputs[1:]),
        with_bit(1),
        *(with_bit(bits + 2) for _, bits, _ in FORMATS),
    ]
    return Experiment(seen.graph, trials, read)


def _laid_out(values: torch.Tensor, layout: Layout) -> torch.Tensor:
    return restride(values.to(layout.dtype), layout.stride)
