import copy
import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from workbench.graph import cut, resize
from workbench.graph.arithmetic.evaluate import Arithmetic
from workbench.graph.arithmetic.reference import measure_floors
from workbench.graph.flat import Flat, cast
from workbench.graph.module import to_module
from workbench.graph.programs.source import forward_lines, variable_names
from workbench.graph.serialization import graph_from_json, graph_to_json
from workbench.graph.tracing.trace import trace
from workbench.graph.whole_graph_taps import replay, tapped
from workbench.judging.operators.check import judge_operator
from workbench.numerics.assessment import assess


class Does(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def writes_through_views(x):
    out = torch.zeros(6, 8)
    out[:2] = x[:2].exp()
    half = out[:, :4]
    out += 1
    half.mul_(3)
    return out, half.sum()


def rotary(x):
    angles = torch.outer(torch.arange(6).float(), 1 / 100 ** (torch.arange(8) / 8))
    return torch.view_as_real(torch.polar(x.abs(), angles))


MODELS = {
    "encoder": lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    "lstm": lambda: nn.LSTM(8, 5),
    "rms norm": lambda: nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8), nn.ReLU(inplace=True)),
    "views": lambda: Does(writes_through_views),
    "rotary": lambda: Does(rotary),
    "choices": lambda: Does(
        lambda x: (*x.topk(3), x.argmax(), x[x > 0], x.split(3, 1)[2], x.t().contiguous().view(-1))
    ),
    "mask": lambda: Does(
        lambda x: x.masked_fill(torch.ones(6, 8).tril() == 0, torch.finfo(torch.float32).min).softmax(-1)
    ),
}


@pytest.fixture(params=MODELS)
def traced(request):
    torch.manual_seed(0)
    model, inputs = Flat(MODELS[request.param]().eval()), (torch.randn(6, 8),)
    return model, inputs, *trace(model, inputs)


def test_the_reference_is_the_model_and_the_cpu_is_at_its_floor(traced):
    model, inputs, graph, _ = traced
    floors, _ = measure_floors(graph, inputs)
    with torch.no_grad():
        assert {assess(output, floor).status for output, floor in zip(model(*inputs), floors, strict=True)} == {"ok"}
    assert max(floor.relative for floor in floors) < 2e-6


def test_a_graph_survives_json_and_runs_as_a_module_and_as_source(traced):
    _, inputs, graph, outputs = traced
    kept = []
    data = json.loads(
        json.dumps(graph_to_json(graph, lambda tensor: kept.append(tensor) or len(kept) - 1), allow_nan=False)
    )
    graph = graph_from_json(data, kept.__getitem__)
    torch.testing.assert_close(to_module(graph)(*inputs), outputs)

    names, scope = variable_names(graph), {"torch": torch, "F": F}
    exec(
        f"def forward(self, {names[graph.inputs[0]]}):\n    " + "\n    ".join(forward_lines(graph, names, plain=True)),
        scope,
    )
    weights = type("Weights", (), {names[name]: tensor for name, tensor in graph.constants.items()})
    torch.testing.assert_close(scope["forward"](weights, *inputs), outputs)


def test_replayed_taps_of_a_sound_engine_blame_no_operator(traced):
    _, inputs, graph, _ = traced
    everything = tapped(graph)
    seen = list(replay(everything, inputs, iter(to_module(everything)(*inputs))))
    assert len(seen) == len(cut.observable_nodes(graph))
    assert {judge_operator(observation).status for observation in seen} == {"ok"}


def test_the_reference_equals_a_float64_copy_of_the_model(mlp):
    model, inputs = mlp
    graph, _ = trace(Flat(model), inputs)
    torch.testing.assert_close(
        Arithmetic(graph).run(inputs)[0], copy.deepcopy(model).double()(inputs[0].double()), rtol=1e-13, atol=1e-13
    )
    assert [str(node.site) for node in graph.nodes[:3]] == [
        "aten.layer_norm.default in blocks.0.norm",
        "aten.linear.default in blocks.0.up",
        "aten.gelu.default in blocks.0.act",
    ]


def test_casting_leaves_rotary_frequencies_in_float32():
    model = nn.Linear(2, 2)
    model.register_buffer("inv_freq", torch.rand(2))
    model.register_buffer("offset", torch.rand(2))
    cast(model, torch.bfloat16)
    assert (model.weight.dtype, model.offset.dtype, model.inv_freq.dtype) == (
        torch.bfloat16,
        torch.bfloat16,
        torch.float32,
    )


@pytest.mark.parametrize(
    ("model", "shape", "expected"),
    [
        (nn.Linear(16, 16), (16, 16), {"M": 16, "K": 16, "N": 16}),
        (nn.Conv2d(4, 6, 3), (1, 4, 9, 9), {"C": 4, "H": 9, "W": 9, "C_out": 6, "kernel": 3, "kernel2": 3}),
        (nn.LayerNorm(8), (8, 8), {"rows": 8, "columns": 8}),
    ],
)
def test_finds_the_sizes_that_can_change_apart(model, shape, expected):
    graph, _ = trace(Flat(model), (torch.randn(shape),))
    dimensions = resize.dimensions(graph)
    assert {dim.name: dim.size for dim in dimensions} == expected
    assert resize.resized(graph, dimensions, dict.fromkeys(expected, 2)) is not None


def test_follows_the_branch_that_torch_cond_takes():
    model = Does(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    graph, _ = trace(Flat(model), (-torch.ones(3),))
    assert graph.nodes[-1].site.op == "aten.cos.default"


def test_the_floor_does_not_depend_on_the_seed_of_the_inputs():
    def floor(seed):
        inputs = (torch.randn(8, 16384, generator=torch.Generator().manual_seed(seed)),)
        return measure_floors(trace(Flat(Does(lambda x: x.cumsum(-1))), inputs)[0], inputs)[0][0].relative

    assert floor(0) == pytest.approx(floor(1234), rel=0.5)
