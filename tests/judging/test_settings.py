"""A documented setting, such as TF32, excuses only the loss of precision that it causes."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from workbench.backends.protocol import Switch
from workbench.results.control import Control
from workbench.results.records import Table


@pytest.mark.parametrize(
    ("plant", "verdict", "kinds"),
    [
        (dict(effect="narrow_inputs", unless_set="STRICT"), "healthy", [("lower-precision", True)]),
        (dict(effect="scale", unless_set="STRICT"), "faulty", [("wrong", False)]),
        (dict(effect="narrow_inputs"), "faulty", [("wrong", False)]),
    ],
)
def test_only_rounding_that_the_setting_ends_is_a_note(
    investigate, planted_device, mlp, monkeypatch, plant, verdict, kinds
):
    switch = Switch("precision", "being strict", env={"STRICT": "1"}, code="strict()")
    monkeypatch.setattr("workbench.backends.pytorch.eager.TorchDevice.switches", lambda *_: [switch])

    inv = investigate(*mlp, planted_device(dict(op="addmm", **plant)), runs=1, probes=["pattern"])

    assert (inv.verdict, [(finding.kind, finding.note) for finding in inv.findings]) == (verdict, kinds)


class TiedZeros(nn.Module):
    def forward(self, x):
        return x.relu().topk(40)


@pytest.mark.parametrize(("time_runs_out", "verdict"), [(False, "healthy"), (True, "inconclusive")])
def test_a_tie_that_falls_the_other_way_is_neither_the_settings_doing_nor_a_fault(
    investigate, monkeypatch, time_runs_out, verdict
):
    def after_the_first_check(event):
        if time_runs_out and isinstance(event, Table):
            monkeypatch.setattr("workbench.execution.clock.time", SimpleNamespace(monotonic=lambda: 1e18))

    switch = Switch("precision", "being strict", {"arena": False})
    monkeypatch.setattr("workbench.backends.onnxruntime.runtime.OnnxRuntime.switches", lambda *_: [switch])

    inputs = (torch.linspace(-9, 1, 48),)
    inv = investigate(TiedZeros(), inputs, "onnxruntime", runs=1, progress=Control(after_the_first_check))

    assert (inv.verdict, inv.findings) == (verdict, [])
    assert "a tie" in inv.reason
