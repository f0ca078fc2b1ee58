"""A rerun is of the very model and settings, or is refused."""

import pytest
import torch
from torch import nn

import workbench as wb
from tests.plots import builders
from workbench.api.carried_settings import carried_settings
from workbench.results.investigation import opened
from workbench.results.records import Quantization


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 1, 1), nn.AvgPool2d(2, divisor_override=3)), (torch.randn(1, 1, 4, 4),)


def test_a_model_that_was_changed_in_place_is_refused_and_an_equal_one_keeps_its_dtype(investigate, tmp_path):
    model, inputs = build()
    inv = investigate(model, inputs, "cpu,dtype=float64", runs=1, probes=())
    quick = {"runs": 1, "probes": (), "progress": False, "out": tmp_path / "again"}

    model[1].divisor_override = None
    for call in (lambda: wb.rerun(inv, "cpu", **quick), lambda: wb.probe(inv, "sequence", progress=False)):
        with pytest.raises(wb.InputError, match="its modules, weights or attributes differ"):
            call()
    with pytest.raises(wb.InputError, match="its inputs differ"):
        wb.rerun(inv.folder, "cpu", case=(build()[0], (inputs[0] + 1,)), **quick)
    assert not quick["out"].exists()

    assert opened(wb.rerun(inv.folder, "cpu", case=build(), **quick)).backends == ("cpu,dtype=float64",)


@pytest.mark.parametrize(
    ("was", "now", "carried"),
    [
        ("cuda,dtype=float16,tf32=False", "cpu", {"dtype": "float16"}),
        ("cuda,dtype=float16", "cpu,dtype=none", {}),
        ("cpu,quantize=4w,group_size=64", "inductor", {"quantize": "4w", "group_size": 64}),
        ("onnxruntime,quantize=int8", "onnxruntime,optimization=none", {"quantize": "int8"}),
        ("onnxruntime,quantize=int8", "cpu,quantize=none", {}),
        ("onnxruntime,quantize=int8", "cpu", "Add quantize=none for the float model"),
        ("onnxruntime,quantize=int8", "executorch-xnnpack", "Add quantize=int8 for that backend's own"),
        ("cpu,quantize=/tmp/theirs.py:f", "cpu", "not run unasked"),
        ("onnxruntime,file=int8.onnx", "cpu", "is of a quantized file"),
    ],
)
def test_the_dtype_and_the_quantization_are_kept_or_the_rerun_is_refused(tmp_path, was, now, carried):
    inv = builders.Builder(tmp_path, backends=(was,)).add(Quantization(was, "model", ""))
    if isinstance(carried, dict):
        assert carried_settings(inv, was, [now], {}) == carried
    else:
        with pytest.raises(wb.InputError, match=carried):
            carried_settings(inv, was, [now], {})


def test_an_export_without_its_prompt_is_not_run_on_the_default_one(tmp_path):
    inv = builders.Builder(tmp_path, source="m.py:f", settings={"prompt": "<left out>"}).inv
    with pytest.raises(wb.InputError, match="has left out the prompt"):
        wb.rerun(inv, "cpu", case="m.py:f")
