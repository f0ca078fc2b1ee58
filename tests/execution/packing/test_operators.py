"""Models that call or hold operators, their own too, and exported modules reach a verdict in every worker."""

import pytest
import torch
from torch import nn

CASE = """
import torch
from torch import nn

{definition}

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.held, self.packet = torch.ops.aten.gelu.default, torch.ops.aten.tanh
    def forward(self, x):
        return self.packet(self.held({call}))

def build():
    return Model(), (torch.randn(4, 8),)
"""
# Every worker defines the operators that any imported source spells out, and all tests would pay for these.
OPS = "torch.ops"
DEFINITIONS = {
    "by_import": (
        "import torch.ao.quantization.fx._decomposed",
        f"{OPS}.quantized_decomposed.dequantize_per_tensor((x * 9).char(), 0.1, 0, -128, 127, torch.int8)",
    ),
    "custom_op": (
        "@torch.library.custom_op('case_a::twice', mutates_args=())\n"
        "def twice(x: torch.Tensor) -> torch.Tensor:\n    return x * 2",
        "twice(x)",
    ),
    "library": (
        "lib = torch.library.Library('case_b', 'DEF')\nlib.define('twice(Tensor x) -> Tensor')\n"
        "lib.impl('twice', lambda x: x * 2, 'CompositeExplicitAutograd')",
        f"{OPS}.case_b.twice(x)",
    ),
    "define": (
        "torch.library.define('case_c::twice', '(Tensor x) -> Tensor')\n"
        "torch.library.impl('case_c::twice', 'default', lambda x: x * 2)",
        f"{OPS}.case_c.twice(x)",
    ),
}


@pytest.mark.parametrize("how", DEFINITIONS)
def test_an_operator_that_the_cases_file_registers_reaches_a_verdict_each_time(investigate, tmp_path, how):
    definition, call = DEFINITIONS[how]
    (path := tmp_path / "case.py").write_text(CASE.format(definition=definition, call=call))
    assert [investigate(f"{path}:build", runs=1).verdict for _ in range(2)] == ["healthy", "healthy"]


def test_an_edited_operator_is_not_judged_by_its_old_reference(investigate, tmp_path):
    definition, call = (text.replace("case_b", "case_d") for text in DEFINITIONS["library"])
    for factor in ("2", "3"):
        (path := tmp_path / "case.py").write_text(CASE.format(definition=definition.replace("2", factor), call=call))
        assert investigate(f"{path}:build", runs=1).verdict == "healthy"


def test_a_notebooks_custom_op_is_there_when_the_fault_is_located(investigate, planted_device):
    @torch.library.custom_op("notebook::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    class Model(nn.Module):
        def forward(self, x):
            return nn.functional.gelu(twice(x))

    device = planted_device(dict(effect="scale", op="gelu"))
    inv = investigate(Model(), (torch.randn(4, 8),), device, runs=2, probes=["locate"])
    assert (inv.culprit.op, inv.culprit.proven) == ("aten.gelu.default", True)


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act = nn.Linear(8, 8), nn.GELU()

    def forward(self, x, *, gain, shift):
        return {"y": self.act(self.up(x)) * gain + shift}


def test_an_exported_module_keeps_its_signature_and_its_layers_names(investigate, planted_device):
    inputs = {"x": torch.randn(4, 8), "gain": torch.rand(8), "shift": torch.rand(8)}
    exported = torch.export.export(Keywords(), (), inputs).module()
    device = planted_device(dict(effect="scale", op="gelu"))

    inv = investigate(exported, dict(reversed(inputs.items())), device, runs=2, probes=["locate"])

    assert (inv.culprit.op, inv.culprit.module, set(inv.runs.output)) == ("aten.gelu.default", "act", {"y"})


def test_a_model_may_hold_an_exported_module(investigate):
    x = torch.randn(4, 8)
    model = nn.Sequential(torch.export.export(nn.Linear(8, 8), (x,)).module(), nn.Tanh())
    assert investigate(model, (x,), runs=1).verdict == "healthy"
