"""Vendors' TF32 and HF32, on the simulated device under their names and with the flags that their sources define."""

import sys
from types import SimpleNamespace

import pytest
import torch

import workbench as wb
from workbench.backends.pytorch.eager import Accelerator
from workbench.backends.pytorch.tf32 import tf32_facts

# As in torch_npu, convolutions are allowed HF32 by default, and matrix products are not.
NPU = """
_module.conv = type("Conv", (), {"allow_hf32": True})()
_module.matmul = type("Matmul", (), {"allow_hf32": False})()
plant("narrow_inputs", "convolution", when=lambda call: torch.npu.conv.allow_hf32)
"""


def test_hf32_on_an_npu_is_a_note_that_names_its_own_switch(investigate, tmp_path):
    source = (wb.sample_data("simulated_device") / "planted.py").read_text().replace('NAME = "planted"', 'NAME = "npu"')
    (plugin := tmp_path / "stand_in_npu.py").write_text(source + NPU)
    torch.manual_seed(0)

    inv = investigate(torch.nn.Conv2d(4, 8, 3), (torch.randn(1, 4, 8, 8),), f"npu,plugin={plugin}", runs=1)

    (note,) = inv.findings
    assert (inv.verdict, note.kind) == ("healthy", "lower-precision")
    assert "torch.npu.conv.allow_hf32 = torch.npu.matmul.allow_hf32 = False" in note.summary


@pytest.mark.parametrize("kind", ["npu", "mlu", "musa", "flagos", "cuda"])
@pytest.mark.parametrize("way", ["option", "offered lines", "reproducer"])
def test_each_way_of_turning_it_off_reaches_the_vendors_flags(monkeypatch, kind, way):
    def flag(on):
        return SimpleNamespace(allow_tf32=on, allow_hf32=on)

    monkeypatch.setattr(torch, "npu", SimpleNamespace(conv=flag(True), matmul=flag(False)), raising=False)
    vendors = dict(cnnl=flag(True), mlu=SimpleNamespace(matmul=flag(False)), mudnn=flag(True))
    monkeypatch.setattr(
        torch, "backends", SimpleNamespace(cudnn=flag(True), cuda=SimpleNamespace(matmul=flag(False)), **vendors)
    )
    (switch,) = (each for each in Accelerator(kind).switches(tf32_facts(kind)) if each.about == "precision")
    strict = Accelerator(kind, **switch.options)

    if way == "option":
        strict.configure()
    elif way == "offered lines":
        exec(switch.code, {"torch": torch})
    else:
        exec(strict.recipe(), scope := {})
        scope["load"](SimpleNamespace(to=lambda device: None), ())

    assert tf32_facts(kind) == {"tf32": "off"}


def test_torch_fl_on_ascend_has_no_switch_and_is_held_to_tf32(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_fl", SimpleNamespace(_build_accelerator=lambda: "ascend"))
    device, facts = Accelerator("flagos:0"), tf32_facts("flagos")

    assert device.narrows_to(facts)[0] == "tf32"
    assert "precision" not in {switch.about for switch in device.switches(facts)}
