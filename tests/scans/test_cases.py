import pytest
import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb
from workbench.scans.cases.case import Unfit, case_of_call
from workbench.scans.cases.catalogue import CaseMaker, chosen
from workbench.scans.cases.fitness import with_reference
from workbench.scans.cases.from_model import calls_of
from workbench.scans.cases.variants import variants


def varied(function, *args, largest_integer=2**63):
    made = {}
    for variant in variants(case_of_call("base", function, args), largest_integer):
        try:
            made[variant.label.removeprefix("base, ")] = variant.make()
        except (Unfit, RuntimeError):
            continue
    return made


def test_a_call_is_varied_in_size_layout_and_pairs_of_arguments():
    made = varied(lambda x: F.avg_pool2d(x, 3, 2, 1), torch.randn(1, 4, 6, 7))

    assert made["W=2051"].inputs[0].shape[-1] == 2051
    assert made["channels-last"].inputs[0].is_contiguous(memory_format=torch.channels_last)
    assert made["with gaps"].inputs[0].stride(-1) == 2
    assert made["ceil_mode=True divisor_override=3"].text.endswith("[1, 1], True, True, 3)")
    assert made["large values"].inputs[0].min() < -100


def test_weights_are_held_and_keep_to_their_input_when_it_grows():
    case = varied(F.linear, torch.randn(3, 5), torch.randn(4, 5))["K=257"]

    assert [tuple(tensor.shape) for tensor in case.inputs] == [(3, 257)]
    assert [tuple(tensor.shape) for tensor in case.graph.constants.values()] == [(4, 257)]


def test_an_attention_gets_a_masked_row_and_never_fewer_values_than_keys():
    heads = [torch.randn(1, 2, 4, 6) for _ in range(3)]
    made = varied(F.scaled_dot_product_attention, *heads, torch.ones(4, 4, dtype=torch.bool))

    assert not made["a row of its mask all False"].inputs[3][0].any()
    assert all(case.inputs[1].shape[:-1] == case.inputs[2].shape[:-1] for case in made.values())


def test_integers_are_no_larger_than_the_engine_documents_holding():
    labels = varied(torch.neg, torch.arange(6), largest_integer=2**31 - 1)

    assert [label for label in labels if "integers" in label] == ["integers near 2**25"]


@pytest.mark.parametrize(
    ("function", "x", "why"),
    [
        (torch.rand_like, torch.ones(4), "random"),
        (torch.Tensor.item, torch.ones(1), "no tensor"),
        (torch.log, -torch.ones(4), "all NaN"),
        (torch.square, torch.tensor([2**20], dtype=torch.int32), "overflow"),
        (lambda x: x.cumprod(0), torch.full([60], 9.0), "products overflow"),
        (torch.Tensor.char, torch.tensor([300.0]), "overflow"),
    ],
)
def test_a_case_that_no_engine_could_be_judged_by_is_left_out(function, x, why):
    with pytest.raises(Unfit, match=why):
        with_reference(case_of_call("case", function, [x]), None)


def test_the_seed_alone_decides_the_cases():
    def keys(seed):
        torch.rand(3)
        return [case.key for case in CaseMaker("fused.add+relu", torch.float32, seed, None, 2**63).own_cases()]

    with torch.random.fork_rng():
        first = keys(0)
        assert len(first) > 20
        assert keys(0) == first
        assert set(keys(1)).isdisjoint(first)


def test_prelu_is_tried_on_an_image_first_though_pytorchs_samples_have_none():
    with torch.random.fork_rng():
        cases = CaseMaker("nn.functional.prelu", torch.float32, 0, None, 2**63).own_cases()

    assert cases[0].text == "prelu(float32[1, 8, 11, 12], float32[8])"


def test_a_model_gives_each_distinct_call_at_its_own_shape_and_around_it():
    model = nn.Sequential(nn.Linear(6, 6), nn.GELU(), nn.Linear(6, 6), nn.Linear(6, 4))
    calls = calls_of(wb.Case(model, (torch.randn(5, 6),)), ())

    assert {cell: len(found) for cell, found in calls.items()} == {("linear", "float32"): 2, ("gelu", "float32"): 1}
    with torch.random.fork_rng():
        cases = CaseMaker("gelu", torch.float32, 0, None, 2**63).cases_of_model(calls["gelu", "float32"])
    assert cases[0].label == "call 0 (in 1)"
    assert {(5, 6), (4, 6), (6, 6), (10, 6), (5, 7)} <= {tuple(case.inputs[0].shape) for case in cases}


def test_a_name_stands_for_its_variants_and_a_wrong_one_is_refused():
    names = ["div.floor_rounding", "div.trunc_rounding", "divide", "nn.functional.gelu", "fused.a+b"]

    assert chosen(names, ["div", "gelu"]) == ["div.floor_rounding", "div.trunc_rounding", "nn.functional.gelu"]
    with pytest.raises(wb.InputError, match=r"no operator 'divde'.*Did you mean divide"):
        chosen(names, ["divde"])
