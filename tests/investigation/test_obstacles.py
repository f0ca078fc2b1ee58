"""An engine that does not take a model names the operators that stop it."""

import pytest
import torch
from torch import nn

import workbench as wb
from workbench.backends import registry

ENGINE = '''
import torch

class Picky:
    """Its error names no operator, so that only a search can find one."""

    def __init__(self, lacks="", most=99):
        self.lacks, self.most = lacks.split("+"), most

    def describe(self):
        return {"engine": "a test engine", "device": "CPU"}

    def load(self, model, inputs):
        called = []

        class Watch(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                called.append(function.__name__.partition(".")[0])
                return function(*args, **(kwargs or {}))

        with Watch():
            model(*inputs)
        if set(called) & set(self.lacks) or called.count("linear") > self.most:
            raise RuntimeError("error 7")
        return model
'''


class Positions(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = blocks

    def forward(self, x):
        steps = torch.bucketize(torch.arange(32.0), torch.arange(0.0, 32, 4))
        return self.blocks(x + steps).flip(0)


@pytest.fixture
def stopped_by(investigate, mlp, tmp_path, monkeypatch):
    (tmp_path / "picky.py").write_text(ENGINE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(registry._engines(), "picky", registry.EntryPoint("picky", "picky:Picky", registry.GROUP))

    def message(options, **more):
        with pytest.raises(wb.UnavailableError, match="error 7") as error:
            investigate(Positions(mlp[0].blocks), mlp[1], f"picky,{options}", **more)
        return str(error.value).partition("error 7). ")[2]

    return message


def test_each_operator_that_stops_it_is_named_and_the_rest_is_shown_to_build(stopped_by):
    message = stopped_by("lacks=gelu+flip")

    assert message.startswith("The operator that stops it is aten.gelu.default in blocks.0.act, on float32[10, 48]")
    assert "So does aten.flip.default" in message
    assert message.endswith("Without those, the engine takes the rest.")


def test_an_operator_on_constants_is_named_and_not_the_one_that_reads_it(stopped_by):
    message = stopped_by("lacks=bucketize")

    assert message.startswith("The operator that stops it is aten.bucketize.Tensor")
    assert "aten.add" not in message


def test_no_single_operator_is_blamed_for_a_limit_on_the_whole(stopped_by):
    assert stopped_by("most=5").startswith("The engine takes either half of this stretch, but not the whole")


def test_there_is_no_search_without_probes(stopped_by):
    assert stopped_by("lacks=gelu", probes=()) == ""


class Counting(nn.Module):
    def forward(self, x):
        return x[: int(x.count_nonzero())].tanh()


def test_an_operator_that_raises_is_named_though_its_result_only_reaches_python(investigate, tmp_path):
    lines = ["import torch", "library = torch.library.Library('aten', 'IMPL')"]
    lines.append("library.impl('count_nonzero.dim_IntList', lambda x, dim: 1 / 0, 'CPU')")
    (plugin := tmp_path / "kernels.py").write_text("\n".join(lines))

    with pytest.raises(wb.UnavailableError, match="ZeroDivisionError") as error:
        investigate(Counting(), (torch.arange(4.0),), f"cpu,plugin={plugin}")

    assert "The operator that stops it is aten.count_nonzero.default, on float32[4] (test_" in str(error.value)
    assert "That is the plugin's doing" in str(error.value)
