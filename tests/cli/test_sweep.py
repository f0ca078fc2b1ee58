import json
import shlex
import socket
from pathlib import Path

import pytest

from tests.sweeps.faults import faulty_cpu
from workbench.cli.main import main
from workbench.sweeps import executor
from workbench.sweeps.request import param_text
from workbench.sweeps.values import parse_values

CASE = """
import torch

def build(C=4, rows=1):
    return torch.nn.Linear(C, 8), (torch.randn(rows, C),)
"""


@pytest.fixture
def case(tmp_path):
    (tmp_path / "case.py").write_text(CASE)
    return f"{tmp_path / 'case.py'}:build"


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1..4", [1, 2, 3, 4]),
        ("32..100:32", [32, 64, 96]),
        ("1..2,8", [1, 2, 8]),
        ("float16, float32", ["float16", "float32"]),
        ("(8,8),(16,16)", [(8, 8), (16, 16)]),
        ("True,None,0.5,'a,b','7'", [True, None, 0.5, "a,b", "7"]),
        ("../old/runner,./runner", ["../old/runner", "./runner"]),
        ("a=1,a=2", ["a=1", "a=2"]),
    ],
)
def test_values_are_read_and_written_back(text, values):
    assert list(parse_values(text)) == values
    assert list(parse_values(param_text(parse_values(text)))) == values


@pytest.mark.parametrize(
    "param",
    [
        "C=8..1",
        "C=1..8:0",
        "C=1..",
        "C=0.5..2",
        "C=",
        "C",
        "C=1,,2",
        "C=1..99999999999",
        "C=2..4, rows=2..4",
        "C=a rows=2",
    ],
)
def test_a_malformed_parameter_exits_2(case, tmp_path, capsys, param):
    assert main(["sweep", case, "--backend", "cpu", "--param", param, "--out", str(tmp_path / "out")]) == 2
    assert capsys.readouterr().err.count("\n") == 1


def test_exits_1_with_the_rule_and_0_once_it_is_fixed(case, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    faulty = faulty_cpu(Path(), "x.shape == (3, 5)")
    common = ["case.py:build", "--param", "C=4..5", "--set", "rows=3", "--runs", "1"]
    before, after = str(tmp_path / "before"), str(tmp_path / "after")

    assert main(["sweep", *common, "--backend", faulty, "--out", before]) == 1
    assert "Trigger: C == 5" in capsys.readouterr().out
    assert main(["sweep", *common, "--backend", "cpu", "--out", after, "--include", before]) == 0
    assert main(["compare", before, after]) == 0
    assert "**1 fixed, 1 still healthy.**" in capsys.readouterr().out

    # The report's own command is the same request, so it finds the sweep finished.
    command = json.loads((tmp_path / "before" / "report.json").read_text())["sweep"]["command"]
    assert main([*shlex.split(command)[1:], "--out", before]) == 1


def test_a_scheduler_that_does_not_answer_exits_3(case, capsys, monkeypatch):
    monkeypatch.setattr(executor, "CONNECT_SECONDS", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"

        assert main(["sweep", case, "--backend", "cpu", "--param", "C=1..2", "--scheduler", address]) == 3
    assert "No Dask scheduler answers" in capsys.readouterr().err
