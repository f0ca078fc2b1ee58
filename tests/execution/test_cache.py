"""Exports and references are found again by their content, and never when any of that has changed."""

import errno
import os
import time

import pytest
import torch
from torch import nn

from workbench.execution.cache import cached, content_key
from workbench.execution.sessions.target import Target
from workbench.results.errors import UnavailableError


@pytest.fixture
def added(investigate, tmp_path, monkeypatch):
    """How many entries an investigation adds to the cache. A stale one would also make it faulty."""
    monkeypatch.setenv("WORKBENCH_CACHE", str(cache := tmp_path / "cache"))

    def count(model, inputs, backend="onnxruntime"):
        before = set(cache.glob("*/checksums.json"))
        assert investigate(model, (inputs,), backend, runs=1).verdict == "healthy"
        return len(set(cache.glob("*/checksums.json")) - before)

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
    assert added(model, x, "onnxruntime,dtype=float16") >= 2  # Half precision also builds taps and experiments.

    facts = Target.facts.fget
    monkeypatch.setattr(Target, "facts", property(lambda target: {**facts(target), "onnxscript": "99"}))
    assert added(model, x) == 1


def test_an_option_that_changes_the_export_is_not_served_the_old_one(added):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid()), torch.randn(4, 8)
    assert added(model, x, "executorch-xnnpack") == 2
    assert added(model, x, "executorch-xnnpack,blocklist=sigmoid") == 1


class OtherUnderExport(nn.Module):
    def forward(self, x):
        return x.tanh() * float(os.environ["GAIN"]) if torch.compiler.is_exporting() else x.tanh()


def test_what_only_the_export_reads_is_part_of_the_key(investigate, monkeypatch):
    x, verdicts = torch.randn(4, 8), []
    for gain in ("1", "3"):
        monkeypatch.setenv("GAIN", gain)
        verdicts.append(investigate(OtherUnderExport(), (x,), "onnxruntime", runs=1, probes=[]).verdict)
    assert verdicts == ["healthy", "faulty"]


DAMAGE = {
    "cut": lambda file: file.write_bytes(b"who"),
    "empty": lambda file: file.write_bytes(b""),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "gone": lambda file: file.unlink(),
}


@pytest.mark.parametrize("name", ["model", "checksums.json"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_built_again(tmp_path, damage, name):
    builds = []

    def entry():
        return cached("key", lambda folder: builds.append((folder / "model").write_bytes(b"whole")), tmp_path)

    assert entry() == entry() and len(builds) == 1
    time.sleep(0.02)  # so that the file's time of change moves on
    DAMAGE[damage](entry() / name)
    assert (entry() / "model").read_bytes() == b"whole" and len(builds) == 2


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left on device"), UnavailableError("(OSError: No space left on device)")]
)
def test_a_full_disk_names_the_cache(tmp_path, monkeypatch, error):
    def make(folder):
        raise error

    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    with pytest.raises(UnavailableError, match=f"cache in {tmp_path}: No space.*WORKBENCH_CACHE"):
        cached("key", make)
    assert not list(tmp_path.iterdir())


def test_the_cache_stays_near_its_limit_and_keeps_the_newest_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr("workbench.execution.cache.MAX_BYTES", 64_000)
    for number in range(200):
        newest = cached(content_key(number), lambda folder: (folder / "data").write_bytes(bytes(1000)))
        assert sum(file.stat().st_size for file in tmp_path.glob("*/*")) < 64_000 * 1.1
    assert (newest / "data").exists()
    assert len(list(tmp_path.iterdir())) > 50
