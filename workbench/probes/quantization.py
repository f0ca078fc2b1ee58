"""Where a quantized model loses its accuracy, why, and which few layers to keep wider.

1. Rank the layers by what their rounding alone costs the output, in a number of passes that depth does not change.
2. For the costliest, test each cause by taking it away: an outlier channel, clipping, too few levels.
3. Hand a few sets of those layers to the search for a mend, which quantizes again with each kept wider.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from workbench.cases.held_out import without_rows
from workbench.execution.plan.call import StageCall
from workbench.execution.plan.run_plan import RunPlan
from workbench.execution.reference.measured import ideal_outputs
from workbench.execution.runs.other_inputs import held_out_floats
from workbench.graph.arithmetic.cost import elements_of
from workbench.graph.ir import Site, Tensors
from workbench.graph.quantized.partly_rounded import as_the_model_does
from workbench.graph.quantized.roundings import Rounding
from workbench.judging.quantization_loss import NO_FLOAT_MODEL, relative_error
from workbench.probes.base.fault import Fault, Probe, ProbeResults, Question
from workbench.probes.mending.less_quantized import less_quantized
from workbench.probes.mending.measuring import Point
from workbench.probes.mending.scoring import Scoring, as_the_call_returns, scoring_for
from workbench.probes.mending.search import Goal, Search
from workbench.probes.quantization_loss.causes import cause_of
from workbench.probes.quantization_loss.layer_costs import CostMeter, layers_to_widen, steps_of_widening
from workbench.probes.quantization_loss.stage import QuantizedStage
from workbench.results.words import WIDER_QUESTION, count, name_layer, percent

WHERE = Question("quantization", "Do a few layers cause most of the quantization loss?")
WIDER = Question("quantization", WIDER_QUESTION)

# So many of the costliest layers are measured, explained and named.
_MEASURED = 8
_EXPLAINED = 3
_NAMED = 3
# The ranking runs on as many samples as keep one pass over them under this many elements: five for ResNet-18.
_ELEMENTS_OF_A_PASS = 1 << 27
_MOST_SAMPLES = 8
# The passes hold some five copies of the weights, so a larger model is probed only when the user asks.
_MOST_ELEMENTS_UNASKED = 1 << 28
# A few layers cause most of the loss if they make this share of its square, and are at most a third of the layers.
_MOST, _FEW = 0.5, 1 / 3
# What is left with every rounding taken out is worth a mention above this share of the loss.
_UNEXPLAINED = 0.25


def quantization(fault: Fault) -> ProbeResults:
    plan, stage = fault.plan, fault.conditions.stage
    if stage not in plan.quantized:
        yield fault.answer(WHERE, "not tested", "The model is not quantized. To try it, add quantize=int8 to the SPEC.")
        return
    model = QuantizedStage(plan, stage)
    scoring = _scoring(plan, model)
    most = max(1, min(_MOST_SAMPLES, _ELEMENTS_OF_A_PASS // elements_of(model.calls[0].graph)))
    chosen = model.worst_samples(most, len(scoring.seen))
    plan.progress("ranking the layers by what their rounding costs")
    try:
        meter = CostMeter([model.partly_rounded(index, scoring.first_row) for index in chosen], plan.clock.check)
        if not meter.roundings:
            why = "It rounds nothing in a way that is known here." if model.plain else NO_FLOAT_MODEL
            yield fault.answer(WHERE, "not tested", why)
            return
        costs, measured = _costs(meter)
    except RuntimeError as error:
        why = str(error).partition("\n")[0].rstrip(".")
        yield fault.answer(WHERE, "not tested", f"The first output needs a gradient for this, and has none ({why}).")
        return

    layers = _by_layer(meter.roundings, costs)
    rows = [_row(layer, own, costs, layer in measured) for layer, own in layers.items()]
    yield fault.table("quantization", rows)
    histograms = []
    for row, own in list(zip(rows, layers.values(), strict=True))[:_EXPLAINED]:
        if costs[own[0].site]:
            plan.progress(f"testing why {name_layer(own[0].layer)} loses so much")
            cause = cause_of(own[0], meter)
            row |= {"cause": cause.name, "evidence": cause.evidence}
            histograms.append({key: row[key] for key in ("module", "part", "cause")} | cause.histogram)
    yield fault.table("quantization", rows)
    yield fault.table("quantization-ranges", histograms)
    errors = [_together(own, costs) for own in layers.values()]
    few = errors[: max(1, min(_NAMED, int(len(errors) * _FEW)))]
    stand_out = math.hypot(*few) ** 2 > _MOST * math.hypot(*errors) ** 2
    left_out = _left_out(model, chosen, meter, scoring.first_row)
    evidence = " ".join(filter(None, [_ranking(rows, errors, len(chosen)), left_out]))
    yield fault.answer(WHERE, "confirmed" if stand_out else "ruled out", evidence)
    yield from _mend(fault, model, scoring, meter.roundings, costs)


def _costs(meter: CostMeter) -> tuple[dict[Site, float], set[str]]:
    """Each rounding's cost, and the layers whose costs were scaled to add up to what a real run measures."""
    costs = meter.estimate()
    costliest = dict(list(_by_layer(meter.roundings, costs).items())[:_MEASURED])
    for own in costliest.values():
        real = meter.measure({each.site: as_the_model_does for each in own})
        estimated = _together(own, costs)
        costs |= {each.site: costs[each.site] * real / estimated for each in own if estimated}
    return costs, set(costliest)


def _by_layer(roundings: Sequence[Rounding], costs: Mapping[Site, float]) -> dict[str, list[Rounding]]:
    """The costliest layer first, and in each its costliest rounding."""
    layers = defaultdict(list)
    for each in sorted(roundings, key=lambda each: -costs[each.site]):
        layers[each.layer].append(each)
    return dict(sorted(layers.items(), key=lambda item: -_together(item[1], costs)))


def _together(roundings: Sequence[Rounding], costs: Mapping[Site, float]) -> float:
    return math.hypot(*(costs[each.site] for each in roundings))


def _row(layer: str, own: Sequence[Rounding], costs: Mapping[Site, float], measured: bool) -> dict[str, object]:
    error = _together(own, costs)
    return {"module": layer, "error": error, "measured": measured, "part": own[0].part, "cause": "", "evidence": ""}


def _ranking(rows: Sequence[Mapping[str, object]], errors: Sequence[float], samples: int) -> str:
    first = rows[0]
    costs = [
        f"{name_layer(str(row['module']))} ({percent(error)})"
        for row, error in zip(rows[:_NAMED], errors, strict=False)
    ]
    which = "It" if len(rows) == 1 else "The first"
    cause = f" {which} has {first['cause']} in its {first['part']}." if first["cause"] else ""
    subject = f"Of {len(rows):,} layers, these add the most error when quantized alone"
    if len(rows) == 1:
        subject = "One layer adds error when it is quantized"
    return f"{subject}, on {count(samples, 'sample')}: {', '.join(costs)}.{cause} {first['evidence']}".strip()


def _left_out(model: QuantizedStage, chosen: Sequence[int], meter: CostMeter, first_row: int) -> str:
    """A sentence on the loss that no rounding in the ranking accounts for."""
    if model.plain is None:
        return "Only activations are ranked, since the case has no float weights to compare with."
    floats = [model.plain.outputs[index] for index in chosen]
    loss = relative_error([ideal_outputs(model.calls[index]) for index in chosen], floats)
    if first_row:
        floats = [without_rows(each[:1], first_row) for each in floats]
    rest = relative_error([(output,) for output in meter.exact], floats)
    if not rest > _UNEXPLAINED * loss:
        return ""
    return (
        f"With all of those roundings taken out, {percent(rest)} of error remains, so the quantizer also changes the "
        "model in a way that this ranking does not cover."
    )


def _scoring(plan: RunPlan, model: QuantizedStage) -> Scoring:
    def floats(calls: Sequence[StageCall]) -> list[Tensors]:
        assert model.plain
        if calls[0] in model.calls:
            return [model.plain.outputs[model.calls.index(call)] for call in calls]
        return list(map(as_the_call_returns, held_out_floats(plan, calls), calls))

    return scoring_for(plan, model.calls, floats, by_rows=True)


def _mend(
    fault: Fault, model: QuantizedStage, scoring: Scoring, roundings: Sequence[Rounding], costs: Mapping[Site, float]
) -> ProbeResults:
    plan = fault.plan
    if model.plain is None or not plan.executes:
        why = "It needs a backend that runs the model." if model.plain else "It needs the float model."
        yield fault.answer(WIDER, "not tested", why)
        return
    if fault.shows_in_output or (fault.diagnosis.taps and fault.diagnosis.taps.suspects):
        yield fault.answer(WIDER, "not tested", "The backend's own error would spoil the comparison.")
        return
    # Where no gain can be claimed, one build is enough to show what might be had.
    sets = steps_of_widening(roundings, costs) if scoring.can_claim_a_gain else [layers_to_widen(roundings, costs)]
    if not any(sets):
        yield fault.answer(
            WIDER,
            "ruled out",
            "Keeping only a few of the layers in float would not remove the loss. Try more bits throughout.",
        )
        return
    control, candidates = less_quantized(model, scoring, roundings, sets)
    search = Search(fault, Goal(WIDER, cures=False, scoring=scoring, control=control, against="the float model"))
    yield from search.run(candidates)
    if search.points[1:]:
        ends = {"before": search.points[0], "after": search.chosen or search.points[-1]}
        yield fault.table("quantization-mend", [_end_of_the_mend(name, point) for name, point in ends.items()])


def _end_of_the_mend(name: str, point: Point) -> dict[str, object]:
    effect = point.effect
    assert effect
    own = {"model": name, "error": point.error, "bytes": point.bytes}
    return {**own, **effect.figures, **effect.metric, "effect": effect.summary}


def _is_automatic(fault: Fault) -> bool:
    quantized = fault.plan.quantized.get(fault.conditions.stage)
    return quantized is not None and elements_of(quantized.calls[0].graph) < _MOST_ELEMENTS_UNASKED


PROBE = Probe(
    quantization,
    WHERE,
    "Find the quantization loss",
    "Ranks the layers by what their rounding costs, and tries keeping the worst wider.",
    needs_engine=False,
    is_automatic=_is_automatic,
    needs_fault=False,
)
