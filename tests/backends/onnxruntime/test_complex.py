"""ONNX Runtime has no complex numbers, so the exporter gives them as pairs."""

import torch
from torch import nn


class Spectrum(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.then = then

    def forward(self, x):
        return self.then(torch.fft.rfft(x))


def test_a_complex_output_is_judged_by_its_values(investigate):
    inv = investigate(Spectrum(nn.Identity()), (torch.randn(3, 16),), backend="onnxruntime", runs=1)

    assert inv.verdict == "healthy"


def test_a_complex_value_within_the_model_is_not_blamed_for_the_log_sigmoid_of_onnx_runtime_1_32(investigate):
    model = Spectrum(lambda z: nn.functional.logsigmoid(torch.view_as_real(z) * 100))

    inv = investigate(model, (torch.randn(3, 16),), backend="onnxruntime", runs=1, probes=["locate"])

    assert [culprit.op for culprit in inv.findings[0].culprits] == ["aten.log_sigmoid.default"]
