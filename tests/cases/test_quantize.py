import pytest
import torch
from torch import nn

from workbench.cases.case import Case
from workbench.cases.load import load_case
from workbench.cases.quantize import quantize
from workbench.results.errors import InputError


def test_a_copy_is_quantized_and_the_users_model_kept(run):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 20), nn.Linear(20, 8))
    case, weight = Case({"head": model}, torch.randn(4, 64)), model[0].weight.clone()

    quantized = quantize(case)

    assert type(model[0].weight) is nn.Parameter and torch.equal(model[0].weight, weight)
    assert quantized.unquantized["head"] is model
    levels = quantized.model["head"][0].weight.qdata
    assert (levels.min(), levels.max()) == (-8, 7)
    assert 0.01 < (run(quantized) - run(case)).norm() / run(case).norm() < 0.15
    assert quantized.notes == ("Quantized to 8da4w in groups of 32: 1 of 2 linear layers.",)


@pytest.mark.parametrize(
    ("scale_dtype", "held", "rounded"),
    [(None, torch.float16, False), ("float32", torch.float32, False), ("bfloat16", torch.float32, True)],
)
def test_the_linear_case_holds_its_scales_as_asked(run, scale_dtype, held, rounded):
    case = load_case("linear-8da4w", {"M": 3, "K": 64, "N": 16, "dtype": "float16", "scale_dtype": scale_dtype})
    scale = case.model.linear.weight.scale

    assert (scale.dtype, scale.shape) == (held, (16, 2))
    assert torch.equal(scale.bfloat16().to(held), scale) == rounded
    assert (run(case).shape, run(case).dtype) == ((3, 16), torch.float16)
    assert case.unquantized.linear.weight.dtype == torch.float16


def test_the_weights_do_not_change_with_the_number_of_rows():
    few, many = (load_case("linear-8da4w", {"M": rows}).unquantized.linear.weight for rows in (1, 300))
    assert torch.equal(few, many)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"K": 100}, "K=100 must be a multiple of 32, such as 128"),
        ({"M": 0}, "M=0 must be a whole number"),
        ({"dtype": "int8"}, "Use one of: float32, float16, bfloat16"),
        ({"m": 4}, "Did you mean M"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        load_case("linear-8da4w", settings)


def test_a_model_with_nothing_to_quantize_is_refused():
    with pytest.raises(InputError, match=r"no unquantized torch\.nn\.Linear"):
        quantize(load_case("linear-8da4w"))
    with pytest.raises(InputError, match=r"divides no linear layer's input width \(20\)"):
        quantize(Case(nn.Linear(20, 2), torch.ones(20)))
