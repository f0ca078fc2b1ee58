"""A worker runs the user's modules as this process holds them, or refuses. No cache outlives a change to them."""

import importlib
import sys

import pytest
import torch

import workbench as wb

HELPER = """
import torch

SCALE = 2.0

def shifted(x):
    return x + 1

class Net(torch.nn.Module):
    def forward(self, x):
        return shifted(x * SCALE)
"""
OPERATOR = """
import torch

@torch.library.custom_op("held::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x * 2
"""
CASE = """
import torch
import held_operator

class Net(torch.nn.Module):
    def forward(self, x):
        return held_operator.scaled(x)

def build():
    return Net(), (torch.ones(3),)
"""


@pytest.fixture
def helper(tmp_path, monkeypatch):
    (tmp_path / "held_helper.py").write_text(HELPER)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("held_helper")
    del sys.modules["held_helper"]


def output(inv):
    assert inv.verdict == "healthy"
    return inv.tensor(inv.runs.hash[0]).tolist()


def test_a_constant_or_a_patch_is_judged_as_it_is_held_and_edited_code_is_refused(investigate, helper, tmp_path):
    model, x, file = helper.Net(), (torch.ones(1),), tmp_path / "held_helper.py"
    file.write_text(HELPER.replace("2.0", "50.0") + "def unused(): pass")
    assert output(investigate(model, x, runs=1)) == [3.0]

    file.write_text(HELPER.replace("x + 1", "x + 100"))
    with pytest.raises(wb.InputError, match=r"held_helper\.py has changed since it was imported: shifted is not"):
        investigate(model, x, runs=1)

    helper.shifted = lambda x: x - 1
    assert output(investigate(model, x, runs=1)) == [1.0]


def test_an_operator_of_an_imported_module_gets_a_new_reference_when_it_changes(investigate, tmp_path):
    (tmp_path / "case.py").write_text(CASE)
    for factor in (2, 30):
        (tmp_path / "held_operator.py").write_text(OPERATOR.replace("2", str(factor)))
        assert output(investigate(f"{tmp_path}/case.py:build", runs=1)) == [factor] * 3
