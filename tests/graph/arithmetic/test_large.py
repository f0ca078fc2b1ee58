"""The quicker ways to a large model's reference give what plain float64 gives, and never trust a wrong kernel."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from workbench.graph.arithmetic import cost, products
from workbench.graph.arithmetic.evaluate import Arithmetic
from workbench.graph.arithmetic.reference import measure_floors
from workbench.graph.flat import Flat
from workbench.graph.tracing.trace import trace
from workbench.numerics import gpu
from workbench.numerics.assessment import assess


def traced(model, *inputs):
    return *trace(Flat(model.eval()), inputs), inputs


@pytest.fixture
def network():
    torch.manual_seed(0)
    blocks = [layer for _ in range(2) for layer in (nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU())]
    return traced(nn.Sequential(*blocks, nn.Linear(24, 64)), torch.randn(1, 16, 24, 24))


@pytest.fixture
def as_large(monkeypatch):
    return lambda: monkeypatch.setattr(cost, "_LARGE_GRAPH", 1)


def spoil(monkeypatch, op, applies):
    """Makes one element of that operator's result 1% wrong, where `applies(work, device)`."""
    sound = Arithmetic._call

    def call(self, node, arguments, work, device):
        results = sound(self, node, arguments, work, device)
        if node.site.short_op == op and applies(work, device):
            results[0].view(-1)[results[0].abs().argmax()] *= 1.01
        return results

    monkeypatch.setattr(Arithmetic, "_call", call)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(*[st.integers(1, 3)] * 3, st.integers(0, 3), st.integers(9, 20), st.sampled_from([1, 2]))
def test_a_convolution_in_bands_is_the_whole_one(kernel, stride, dilation, padding, height, groups):
    image, weight = torch.randn(2, 4, height, 9).double(), torch.randn(6, 4 // groups, kernel, 2).double()
    arguments = image, weight, torch.randn(6).double(), (stride, 1), (padding, 1), (dilation, 2), groups
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "_UNFOLDED_BYTES", 4000)
        torch.testing.assert_close(products.conv2d_in_bands(*arguments), functional.conv2d(*arguments))


def test_the_quick_floor_is_as_high_as_the_full_one(network, as_large):
    graph, _, inputs = network
    (full,), _ = measure_floors(graph, inputs)
    as_large()
    (quick,), trials = measure_floors(graph, inputs)

    assert "products in fp32" in quick.how and not full.how
    assert len(trials) == 1
    assert quick.relative == pytest.approx(full.relative, rel=0.2)
    assert assess(quick.expected, full).ratio < 0.5


@pytest.mark.parametrize("op", ["conv2d", "linear"])
def test_a_wrong_fp32_kernel_of_the_cpu_does_not_become_the_reference(network, as_large, monkeypatch, op):
    graph, _, inputs = network
    (full,), _ = measure_floors(graph, inputs)
    as_large()
    spoil(monkeypatch, op, lambda work, _: work == torch.float32)

    assert assess(measure_floors(graph, inputs)[0][0].expected, full).ratio < 0.5


def test_a_model_with_steps_keeps_the_exact_reference(as_large):
    class Rounds(nn.Linear):
        def forward(self, x):
            return super().forward(x).round()

    graph, _, inputs = traced(Rounds(8, 8), torch.randn(4, 8))
    as_large()
    assert measure_floors(graph, inputs)[0][0].how == ""


@pytest.mark.parametrize("op", ["conv2d", "linear", "silu"])
@pytest.mark.parametrize("is_wrong", [True, False])
def test_a_gpu_computes_only_the_kinds_of_call_in_which_it_agrees_with_the_cpu(network, monkeypatch, op, is_wrong):
    graph, _, _ = network
    node = next(node for node in graph.nodes if node.site.short_op == op)
    arguments = {name: torch.randn(graph.layouts[name].shape) for name in node.inputs}
    stand_in = torch.device("cpu", 0)  # It is unequal to the plain CPU.
    spoil(monkeypatch, op, lambda _, device: is_wrong and device == stand_in)

    with gpu.helping("cpu:0"):
        calls = [Arithmetic(graph)._call_on_gpu(node, arguments, stand_in) for _ in range(2)]
    assert [results is None for results in calls] == [is_wrong] * 2


def test_counts_the_multiplications_and_the_memory_of_a_pass():
    with torch.device("meta"):
        graph, _, _ = traced(nn.Sequential(nn.Conv2d(512, 512, 3, padding=1), nn.SiLU()), torch.empty(1, 512, 256, 256))
    assert cost.is_large(graph)
    assert cost.peak_bytes(graph) == 5 * 512 * 256 * 256 * 8


@pytest.mark.parametrize("is_wrong", [True, False])
def test_a_trace_takes_a_large_linear_layer_from_the_gpu_only_if_it_is_right(monkeypatch, is_wrong):
    class WrongInFloat64(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function == torch.ops.aten.linear.default and result.dtype == torch.float64:
                on_gpu.append(function)
                result[0, 0] += 0.01 if is_wrong else 0
            return result

    model, x, on_gpu = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 2)), torch.randn(8, 32), []
    monkeypatch.setattr(products, "_WORTH_A_GPU", 8 * 32 * 32)
    check = products.large_linear_on_gpu
    monkeypatch.setattr(products, "large_linear_on_gpu", lambda *call: within(WrongInFloat64(), check, *call))

    with gpu.helping("cpu:0"):
        _, (output,), _ = traced(model, x)

    torch.testing.assert_close(output, model(x))
    assert len(on_gpu) == (1 if is_wrong else 2)


def within(context, function, *arguments):
    with context:
        return function(*arguments)
