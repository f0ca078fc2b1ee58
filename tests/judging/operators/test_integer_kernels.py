"""A quantized operator is tapped whole, and judged in steps of its output."""

import pytest
import torch
from torch import nn

from tests.quantized_models import Int8, integer_engine, mlp
from workbench.graph import cut
from workbench.graph import whole_graph_taps as whole_graph
from workbench.graph.flat import Flat
from workbench.graph.module import to_module
from workbench.graph.tracing.tap import Observation
from workbench.graph.tracing.trace import trace
from workbench.judging.operators.check import judge_operator


@pytest.fixture(scope="module")
def traced():
    model, x = mlp()
    return trace(Flat(Int8(model, x)), (x,))[0], (x,)


def judged(traced, **options):
    """Each operator's judgement by its module, from a tapped run on the simulated engine."""
    graph, inputs = whole_graph.tapped(traced[0]), traced[1]
    taps = integer_engine.IntegerEngine(**options).load(to_module(graph), inputs)(*inputs)
    seen = whole_graph.replay(graph, inputs, iter(taps))
    return {each.node.site.module: judge_operator(each) for each in seen if each.node.site.short_op == "linear"}


def test_an_engine_gets_the_graph_as_the_model_wrote_it(traced):
    graph, inputs = traced
    model, x = mlp()
    module = to_module(graph)
    calls = [node.target._opname for node in module.graph.nodes if node.op == "call_function"]
    assert calls.count("quantize_per_tensor") == calls.count("dequantize_per_tensor") == 4
    assert torch.equal(module(*inputs)[0], Int8(model, x)(x))


def test_a_cut_keeps_a_kernel_with_its_quantize_calls(traced):
    unit = next(unit for node, unit in cut.operator_graphs(traced[0]).items() if node.site.module == "2")
    assert [node.site.short_op for node in unit.nodes] == [
        "quantize_per_tensor", "dequantize_per_tensor", "dequantize_per_channel", "linear", "relu",
        "quantize_per_tensor", "dequantize_per_tensor",
    ]  # fmt: skip
    assert {unit.layouts[name].dtype for name in (*unit.inputs, *unit.outputs)} == {torch.float32}


@pytest.mark.parametrize("rounding", integer_engine.ROUNDINGS)
def test_any_way_of_rounding_to_a_neighbouring_level_is_right(traced, rounding):
    assert {name: found.status for name, found in judged(traced, rounding=rounding).items()} == dict.fromkeys(
        "024", "ok"
    )


@pytest.mark.parametrize(
    ("fault", "size", "diagnosis"),
    [
        ("output_zero_point", 1, "as if its output's zero point were off by +1"),
        ("output_zero_point", -3, "as if its output's zero point were off by -3"),
        ("output_scale", 1.02, "as if a scale were off by a factor of 0.98"),
        ("clipped_pairs", 1, "as if each pair of products were summed in 16 bits and clipped"),
        ("input_zero_point", 2, ""),
        ("one_weight_scale", 1, ""),
        ("clipped_sums", 1, ""),
    ],
)
def test_a_fault_is_blamed_on_its_own_kernel_and_named_only_if_a_test_shows_it(traced, fault, size, diagnosis):
    model, x = mlp()
    low, high = Int8(model, x).get_submodule("0").limits
    found = judged(traced, fault=fault, size=size, at=(high - low) / 255)
    assert [each.status for each in found.values()] == ["wrong", "ok", "ok"]
    assert found["0"].relative.startswith(diagnosis) and bool(found["0"].relative) == bool(diagnosis)


def test_a_stray_step_is_right_and_two_are_wrong(traced):
    graph, inputs = traced
    unit = next(unit for node, unit in cut.operator_graphs(graph).items() if node.site.module == "4")
    given = cut.values_at(graph, inputs, unit.inputs)
    (exact,) = cut.run_exactly(unit, given)
    step = exact.unique().diff().min()

    def status(steps):
        output = exact.clone()
        output[::5, 3] += steps * step
        return judge_operator(Observation(unit, given, (output,))).status

    assert (status(1), status(2)) == ("ok", "wrong")


def test_freezing_leaves_the_weights_as_integers():
    x = torch.randn(2, 3, 6, 6)
    graph, _ = trace(Flat(Int8(nn.Sequential(nn.Conv2d(3, 4, 3, padding=1)), x)), (x,))
    assert torch.int8 in {tensor.dtype for tensor in cut.fold_bookkeeping(graph, []).constants.values()}


def test_sums_that_overflow_beside_a_bias_at_the_limit_of_int32_are_named():
    ops, bytes_ = torch.ops.quantized_decomposed, (0, 255, torch.uint8)
    weight, bias = torch.full((3, 64), 60, dtype=torch.int8), torch.tensor([0, 2**31 - 1000, 0], dtype=torch.int32)
    scales, zeros = torch.tensor([1e-4, 1e-8, 1e-4]), torch.zeros(3, dtype=torch.int64)

    class Layer(nn.Module):
        def forward(self, x):
            x = ops.dequantize_per_tensor(ops.quantize_per_tensor(x, 0.01, 0, *bytes_), 0.01, 0, *bytes_)
            w = ops.dequantize_per_channel(weight, scales, zeros, 0, -127, 127, torch.int8)
            b = ops.dequantize_per_channel(bias, scales * 0.01, zeros, 0, -(2**31), 2**31 - 1, torch.int32)
            y = ops.quantize_per_tensor(nn.functional.linear(x, w, b), 0.005, 100, *bytes_)
            return ops.dequantize_per_tensor(y, 0.005, 100, *bytes_)

    x = torch.linspace(0, 2, 512).view(8, 64)
    graph = trace(Flat(Layer()), (x,))[0]
    unit = next(unit for node, unit in cut.operator_graphs(graph).items() if node.site.short_op == "linear")
    given = cut.values_at(graph, (x,), unit.inputs)
    (output,) = cut.run_exactly(unit, given)
    assert judge_operator(Observation(unit, given, (output,))).status == "ok"

    output[:, 1] *= -1  # One turn of int32 takes a value at its upper limit to the lower one.
    assert "overflowed int32, in channel 1," in judge_operator(Observation(unit, given, (output,))).relative
