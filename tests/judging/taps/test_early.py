"""The builds for the check of each operator start beside the model's own."""

import threading

import pytest
import torch
from torch import nn

from workbench.execution.sessions.early_builds import EarlyBuilds
from workbench.execution.sessions.target import Target
from workbench.judging.taps import early


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.total.add_(self.linear(x).sum(0))
        return x * self.total


@pytest.mark.parametrize(("dtype", "early_builds"), [("float16", 2), ("float32", 0)])
def test_each_shape_is_built_early_and_never_again(investigate, monkeypatch, tmp_path, dtype, early_builds):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(early, "MANY_OPERATORS", 1)
    monkeypatch.setattr(early.os, "cpu_count", lambda: 2)
    monkeypatch.setattr(early, "has_memory_for_builds", lambda *_: True)
    build, in_the_background = Target._build, []

    def counted(*args):
        in_the_background.append(threading.current_thread() is not threading.main_thread())
        build(*args)

    monkeypatch.setattr(Target, "_build", counted)
    torch.manual_seed(0)
    steps = [(torch.randn(rows, 8),) for rows in (3, 1, 1)]

    inv = investigate(Summing(), steps, backend=f"executorch,dtype={dtype}", runs=1, probes=[])

    assert inv.verdict == "healthy"
    assert sorted(in_the_background) == [False] + [True] * early_builds


def test_the_build_that_locates_a_fault_starts_beside_the_models_own(investigate, monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(early, "MANY_OPERATORS", 1)
    monkeypatch.setattr(early.os, "cpu_count", lambda: 2)
    built, build_early, started, asked_for = Target.built, Target.build_early, [], []

    def noted(target, job):
        if threading.current_thread() is threading.main_thread():
            asked_for.append(job.key)
        return built(target, job)

    monkeypatch.setattr(Target, "built", noted)
    monkeypatch.setattr(Target, "build_early", lambda target, job: (started.append(job.key), build_early(target, job)))
    # executorch 1.6.0 ignores this divisor.
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.AvgPool2d(3, 1, 1, count_include_pad=False, divisor_override=9))

    inv = investigate(model, (torch.randn(1, 2, 4, 4),), "executorch-xnnpack", runs=1, probes=["pattern"])

    assert inv.table("layers").query("suspect").op.tolist() == ["aten.avg_pool2d.default"]
    assert len(started) == 1 and started[0] in asked_for


def test_ending_them_stops_a_build_that_is_under_way():
    builds, is_over = EarlyBuilds(), threading.Event()

    def endless(control):
        try:
            while True:
                control.check()
        finally:
            is_over.set()

    builds.start("key", endless)
    builds.end()

    assert is_over.is_set()
