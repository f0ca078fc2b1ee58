"""Only a death by the engine's own doing is a crash."""

import os
import signal

import pytest
import torch
from torch import nn

import workbench as wb
from workbench.results.errors import Crashed, UnavailableError
from workbench.worker.process import WorkerProcess
from workbench.worker.protocol.messages import command
from workbench.worker.serve import Server


def signalled(tmp_path, name):
    """Sends the signal to a worker that is busy with a command."""
    # The pause lets the worker finish its fork, during which Python ignores what a signal handler raises.
    send = f"time.sleep(1); os.kill(os.getppid(), {signal.Signals[name].value}); time.sleep(9)"
    (script := tmp_path / "script.py").write_text(f"import os, sys, time\nif not sys.argv[1:]:\n    {send}")
    with WorkerProcess(lambda: None) as worker:
        worker.ask(command(Server.run_script, str(script)), timeout=4 if name == "SIGSTOP" else 60)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1", "SIGSTOP"])
def test_a_signal_from_outside_is_no_crash(tmp_path, name):
    with pytest.raises(UnavailableError, match=f"from outside, by {name}"):
        signalled(tmp_path, name)


def test_a_segfault_is_one(tmp_path):
    with pytest.raises(Crashed, match="SIGSEGV"):
        signalled(tmp_path, "SIGSEGV")


def test_runs_that_a_signal_cuts_short_are_inconclusive(investigate):
    class Terminated(nn.Module):
        def forward(self, x):
            if os.environ.get("CALLED"):  # An attribute would be state, which the reference follows too.
                os.kill(os.getpid(), signal.SIGTERM)
            os.environ["CALLED"] = "1"
            return x + 1

    inv = investigate(Terminated(), (torch.ones(4),), runs=6)
    assert (inv.verdict, inv.findings) == ("inconclusive", [])
    assert "SIGTERM" in inv.reason


def test_a_model_that_hangs_on_the_cpu_ends_at_the_timeout(investigate, monkeypatch):
    class Spins(nn.Module):
        def forward(self, x):
            while x.sum() > 0:
                x = x * 1

    monkeypatch.setattr("workbench.execution.packing.model._CPU_LOAD_SECONDS", 0.0)
    with pytest.raises(wb.UnavailableError, match=r"does not run on the CPU.*no result after 3 s"):
        investigate(Spins(), (torch.ones(4),), "cpu,timeout=1")
