"""Clean runs clear a backend only if they compared something, in the form that the user asked about."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

import workbench as wb


def convolutions(activation=nn.ReLU):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), activation(), nn.Conv2d(8, 4, 3)).eval(), (torch.randn(1, 3, 12, 12),)


def write_onnx(path, activation=nn.ReLU, *, quantize=False):
    model, (x,) = convolutions(activation)
    torch.onnx.export(model, (x,), path, dynamo=False, input_names=["input"])

    class Samples(CalibrationDataReader):
        left = iter([{"input": x.numpy()}])

        def get_next(self):
            return next(self.left, None)

    if quantize:
        quantize_static(path, path, Samples(), reduce_range=True)
    return path


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (lambda model, x: x.fill_(torch.nan), "its inputs are all NaN"),
        (lambda model, x: x[:0], "its inputs are empty"),
        (lambda model, x: (model[0].weight.data.fill_(torch.nan), x)[1], "outputs are all NaN or infinite"),
    ],
)
def test_a_run_that_compares_nothing_is_inconclusive(spoil, why, investigate, planted_device):
    model, (x,) = convolutions()
    faulty = planted_device(dict(effect="scale", op="convolution"))

    found = investigate(model, (spoil(model, x),), backend=faulty, runs=1)

    assert found.verdict == "inconclusive"
    assert why in found.reason


@pytest.mark.parametrize(("activation", "verdict"), [(nn.ReLU, "healthy"), (nn.Identity, "faulty")])
def test_a_quantized_file_must_be_a_quantization_of_the_model(activation, verdict, investigate, tmp_path):
    file = write_onnx(tmp_path / "int8.onnx", activation, quantize=True)

    found = investigate(*convolutions(), backend="onnxruntime", file=file, runs=1, probes=())

    assert found.verdict == verdict
    assert ("no quantization of this model explains it" in found.reason) == (verdict == "faulty")


@pytest.mark.parametrize("quantize", [False, True])
def test_a_file_that_we_did_not_quantize_does_not_go_with_our_quantizer(quantize, investigate, tmp_path):
    file = write_onnx(tmp_path / "model.onnx", quantize=quantize)

    with pytest.raises(wb.InputError, match="Leave out quantize"):
        investigate(*convolutions(), backend="onnxruntime,quantize=int8", file=file)


@pytest.mark.parametrize(("activation", "verdict"), [(nn.ReLU, "healthy"), (nn.LeakyReLU, "faulty")])
def test_a_file_says_what_it_computes_in(activation, verdict, investigate, tmp_path):
    file = write_onnx(tmp_path / "fp16.onnx", activation)
    onnx.save(convert_float_to_float16(onnx.load(file), keep_io_types=True), file)

    assert investigate(*convolutions(), backend="onnxruntime", file=file, runs=1, probes=()).verdict == verdict


def test_a_narrow_accumulator_in_a_file_is_shown_by_experiment(investigate, tmp_path):
    torch.manual_seed(0)
    model, inputs, file = nn.Linear(2048, 16).eval(), (torch.randn(1, 4, 2048),), tmp_path / "fp16.onnx"
    torch.onnx.export(model, inputs, file, dynamo=False)
    onnx.save(convert_float_to_float16(onnx.load(file), keep_io_types=True), file)

    found = investigate(model, inputs, backend="vulkan", file=file, runs=1, probes=())

    assert found.verdict == "healthy"
    assert "accumulates in its narrow dtype" in found.reason


@pytest.mark.parametrize("reference", [None, "onnxruntime,optimization=none"])
def test_the_noise_of_a_random_node_is_neither_a_floor_nor_a_fault(reference, investigate, tmp_path):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [4, 8]) for name in "xy")
    nodes = [helper.make_node("RandomNormalLike", ["x"], ["noise"]), helper.make_node("Add", ["x", "noise"], ["y"])]
    graph = helper.make_graph(nodes, "noisy", [x], [y])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), tmp_path / "m.onnx")

    np.save(tmp_path / "x.npy", np.ones((4, 8), np.float32))

    found = investigate(
        str(tmp_path / "m.onnx"), [tmp_path / "x.npy"], backend="onnxruntime", reference=reference, runs=2
    )

    assert found.verdict == "healthy"
    assert found.runs.floor_ratio.max() < 3
    assert found.runs.error.max() < 1e-6
    assert "Not checked: The engine's own RandomNormalLike" in found.reason


class Board(nn.Module):
    def forward(self, row, board):
        updated = board.slice_scatter(row.tanh(), 0, 0, 1)
        board.copy_(updated)
        return updated


def test_a_result_that_is_the_callers_own_tensor_is_faulty(investigate):
    """Inductor of torch 2.15.0 returns the input that it wrote to, where eager torch returns a copy."""
    found = investigate(Board(), (torch.randn(1, 8), torch.randn(4, 8)), backend="inductor", runs=1, probes=())

    assert found.verdict == "faulty"
    assert "shares its memory with input 1" in found.reason
