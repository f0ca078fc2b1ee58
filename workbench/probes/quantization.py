"""Where a quantized model loses its accuracy, why, and which few layers to keep wider.

1. Rank the layers by what their rounding alone costs the output, in a number of passes that depth does not change.
2. For the costliest, test each cause by taking it away: an outlier channel, clipping, too few levels.
3. Choose a few layers, quantize again with those kept wider, and run that on the engine.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from workbench.execution.reference.measured import ideal_outputs
from workbench.graph.arithmetic.cost import elements_of
from workbench.graph.ir import Site
from workbench.graph.quantized.partly_rounded import as_the_model_does
from workbench.graph.quantized.roundings import Rounding
from workbench.judging.quantization_loss import NO_FLOAT_MODEL, effect_of, outputs_of, relative_error
from workbench.numerics.tasks import percent
from workbench.probes.base.fault import Fault, Probe, ProbeResults, Question
from workbench.probes.quantization_loss.causes import cause_of
from workbench.probes.quantization_loss.layer_costs import CostMeter, layers_to_widen
from workbench.probes.quantization_loss.widening import QuantizedStage, built_size
from workbench.results.errors import InputError, UnavailableError
from workbench.results.records import Workaround
from workbench.results.words import count

WHERE = Question("quantization", "Do a few layers cause most of the quantization loss?")
WIDER = Question("quantization", "Does keeping a few layers wider win the accuracy back?")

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
# Other roundings fall differently once a layer is wider, which alone moves the error by some 10%.
_CLEAR_GAIN = 0.8


def quantization(fault: Fault) -> ProbeResults:
    plan, stage = fault.plan, fault.conditions.stage
    if stage not in plan.quantized:
        yield fault.answer(WHERE, "not tested", "The model is not quantized. To try it, add quantize=int8 to the SPEC.")
        return
    model = QuantizedStage(plan, stage)
    chosen = model.worst_samples(max(1, min(_MOST_SAMPLES, _ELEMENTS_OF_A_PASS // elements_of(model.calls[0].graph))))
    plan.progress("ranking the layers by what their rounding costs")
    try:
        meter = CostMeter([model.partly_rounded(index) for index in chosen], plan.clock.check)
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
            plan.progress(f"testing why {_name(own[0].layer)} loses so much")
            cause = cause_of(own[0], meter)
            row |= {"cause": cause.name, "evidence": cause.evidence}
            histograms.append({key: row[key] for key in ("module", "part", "cause")} | cause.histogram)
    yield fault.table("quantization", rows)
    yield fault.table("quantization-ranges", histograms)
    errors = [_together(own, costs) for own in layers.values()]
    few = errors[: max(1, min(_NAMED, int(len(errors) * _FEW)))]
    stand_out = math.hypot(*few) ** 2 > _MOST * math.hypot(*errors) ** 2
    evidence = " ".join(filter(None, [_ranking(rows, errors, len(chosen)), _left_out(model, chosen, meter)]))
    yield fault.answer(WHERE, "confirmed" if stand_out else "ruled out", evidence)
    yield from _widen(fault, model, meter.roundings, costs)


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
    costs = [f"{_name(str(row['module']))} {percent(error)}" for row, error in zip(rows[:_NAMED], errors, strict=False)]
    cause = f" The first has {first['cause']} in its {first['part']}." if first["cause"] else ""
    return (
        f"Of {count(len(rows), 'layer')}, on {count(samples, 'sample')}, these move the output most when rounded "
        f"alone: {', '.join(costs)}.{cause} {first['evidence']}"
    ).strip()


def _left_out(model: QuantizedStage, chosen: Sequence[int], meter: CostMeter) -> str:
    """A sentence on the loss that no rounding in the ranking accounts for."""
    if model.plain is None:
        return "Only activations are ranked, since the case has no float weights to compare with."
    floats = [model.plain.outputs[index] for index in chosen]
    loss = relative_error([ideal_outputs(model.calls[index]) for index in chosen], floats)
    rest = relative_error([(output,) for output in meter.exact], floats)
    if not rest > _UNEXPLAINED * loss:
        return ""
    return (
        f"With all of those roundings taken out, {percent(rest)} of error remains, so the quantizer also changes the "
        "model in a way that this ranking does not cover."
    )


def _widen(
    fault: Fault, model: QuantizedStage, roundings: Sequence[Rounding], costs: Mapping[Site, float]
) -> ProbeResults:
    plan = fault.plan
    quantizer = fault.plan.quantized[model.stage].quantizer
    plain = model.plain
    before = [outputs_of(plan, call, fault.runs) for call in model.calls]
    if plain is None or not plan.executes or not all(before):
        why = "It needs a backend that runs the model." if plain else "It needs the float model."
        yield fault.answer(WIDER, "not tested", why)
        return
    if fault.shows_in_output or (fault.diagnosis.taps and fault.diagnosis.taps.suspects):
        yield fault.answer(WIDER, "not tested", "The backend's own error would spoil the comparison.")
        return
    if not (layers := layers_to_widen(roundings, costs)):
        yield fault.answer(WIDER, "ruled out", "No few layers hold enough of the loss. Try more bits throughout.")
        return
    names = f"{', '.join(map(_name, layers))} in {quantizer.widens_to if quantizer else 'float'}"
    plan.progress(f"quantizing again, with {names}")
    try:
        if quantizer:
            lines, jobs = model.by_quantizer(dataclasses.replace(quantizer, wider=tuple(layers)))
        else:
            lines = ""
            jobs = model.without({each.site for each in roundings if each.holders.issubset(layers)})
        after = model.run(jobs)
        sizes = (built_size(plan, model.calls[0].job), built_size(plan, jobs[0]))
    except (InputError, UnavailableError) as error:
        yield fault.answer(WIDER, "undecided", f"The model with {names} did not run: {error}")
        return

    errors = [relative_error(outputs, plain.outputs) for outputs in (before, after)]
    effects = [effect_of(plan, model.stage, outputs, plain.outputs) for outputs in (before, after)]
    rows = [
        {"model": name, "error": error, "bytes": size, **effect.figures, **effect.metric, "effect": effect.summary}
        for name, error, size, effect in zip(("before", "after"), errors, sizes, effects, strict=True)
    ]
    yield fault.table("quantization-mend", rows)
    evidence = (
        f"With {names}, the backend's error against the float model goes from {percent(errors[0])} to "
        f"{percent(errors[1])}, and the size from {_size(sizes[0])} to {_size(sizes[1])}."
    )
    if not errors[1] < _CLEAR_GAIN * errors[0]:
        yield fault.answer(WIDER, "ruled out", evidence)
        return
    evidence += f" {effects[1].summary}"
    if not lines:
        evidence += " Their roundings were taken out of the graph. Have your own quantizer leave those layers out."
    yield fault.answer(WIDER, "confirmed", evidence)
    if lines:
        yield Workaround(
            *fault.place,
            f"For less quantization loss, keep {names}",
            f"{lines}\n\n# quantized = quantize(model, samples)\n",
        )


def _name(layer: str) -> str:
    return f"module {layer}" if layer[:1].isdigit() else layer or "the model's own forward"


def _size(size: int) -> str:
    return f"{size / 1e6:.3g} MB" if size >= 1e6 else f"{size / 1e3:.3g} kB"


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
