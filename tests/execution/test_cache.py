"""Exports and references are found again by their content, and never when any of that has changed."""

import pytest
import torch
from torch import nn

from workbench.execution.target import Target


@pytest.fixture
def added(investigate, tmp_path, monkeypatch):
    """How many entries an investigation adds to the cache. A stale one would also make it faulty."""
    monkeypatch.setenv("WORKBENCH_CACHE", str(cache := tmp_path / "cache"))

    def count(model, inputs, backend="onnxruntime"):
        before = set(cache.glob("*"))
        assert investigate(model, (inputs,), backend, runs=1).verdict == "healthy"
        return len(set(cache.glob("*")) - before)

    return count


def test_a_second_look_computes_nothing_and_a_change_computes_what_it_touches(added, monkeypatch):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(0.1)), torch.randn(4, 8)
    assert added(model, x) == 2  # the export and the reference
    assert added(model, x) == 0
    assert added(model, x + 1) == 1

    model[0].weight.data[0, 0] += 1
    assert added(model, x) == 2
    model[1].negative_slope = 0.2
    assert added(model, x) == 2
    assert added(model, x, "onnxruntime,dtype=float16") == 2

    facts = Target.facts.fget
    monkeypatch.setattr(Target, "facts", property(lambda target: {**facts(target), "onnxscript": "99"}))
    assert added(model, x) == 1


def test_an_option_that_changes_the_export_is_not_served_the_old_one(added):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid()), torch.randn(4, 8)
    assert added(model, x, "executorch-xnnpack") == 2
    assert added(model, x, "executorch-xnnpack,blocklist=sigmoid") == 1
