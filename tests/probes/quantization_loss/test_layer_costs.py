"""The ranking of layers, the causes and the choice of layers to widen, with no engine."""

import pytest
import torch

from tests.quantized_models import Int8, mlp, with_an_outlier
from workbench.graph.flat import Flat
from workbench.graph.quantized.partly_rounded import PartlyRounded, as_the_model_does
from workbench.graph.quantized.roundings import float_weight, roundings_of
from workbench.graph.tracing.trace import trace
from workbench.probes.quantization_loss.causes import cause_of
from workbench.probes.quantization_loss.layer_costs import CostMeter, layers_to_widen


def meter_for(model, x, ranges=None, check=lambda: None):
    graph, plain = (trace(Flat(each), (x,))[0] for each in (Int8(model, x, ranges), model))
    weights = {each.site: float_weight(each, graph, plain) for each in roundings_of(graph) if not each.quantize}
    return CostMeter([PartlyRounded(graph, (x,), weights)], check)


def test_with_no_rounding_it_is_the_float_model_and_with_all_the_quantized_one():
    model, x = mlp()
    meter = meter_for(model, x)
    everything = {each.site: as_the_model_does for each in meter.roundings}
    torch.testing.assert_close(meter.exact[0], model(x))
    torch.testing.assert_close(meter.calls[0].run(everything)[0], Int8(model, x)(x))


def test_the_estimates_are_near_what_each_rounding_alone_costs():
    meter = meter_for(*mlp(depth=4))
    costs = meter.estimate()
    assert len(costs) == 9
    for site, cost in costs.items():
        assert cost == pytest.approx(meter.measure({site: as_the_model_does}), rel=0.3)


def test_the_number_of_passes_does_not_grow_with_depth():
    passes = {2: [], 12: []}
    for depth, made in passes.items():
        meter_for(*mlp(depth), check=lambda made=made: made.append(1)).estimate()
    assert len(passes[2]) == len(passes[12]) > 0


@pytest.mark.parametrize(
    ("outlier", "ranges", "cause"),
    [(True, None, "an outlier channel"), (False, {2: 0.2}, "clipping"), (False, {2: 30}, "too few levels")],
)
def test_the_costliest_rounding_and_its_cause(outlier, ranges, cause):
    model, x = mlp(depth=5)
    meter = meter_for(with_an_outlier(model, 2) if outlier else model, x, ranges)
    costs = meter.estimate()
    worst = max((each for each in meter.roundings if each.part != "weights"), key=lambda each: costs[each.site])
    found = cause_of(worst, meter)

    assert (worst.layer, worst.part, found.name) == ("2", "output", cause)
    assert ("Channel 5 of dimension 1" in found.evidence) == outlier
    assert (found.histogram["last"] > 2 * found.histogram["high"]) == (cause == "clipping")
    # The layer that reads the activation must be wider too, or a quantizer would still round it.
    assert layers_to_widen(meter.roundings, costs) == ["2", "4"]
