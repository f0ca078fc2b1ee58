"""Describes this machine for a report, with the help of the workers that an investigation has anyway."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from workbench.environment.collect import EngineDeclarations, TorchFacts, collect
from workbench.results.records import Environment
from workbench.worker.process import WorkerProcess
from workbench.worker.protocol.messages import command
from workbench.worker.serve import Server


def describe_machine(engines: Sequence[EngineDeclarations]) -> Environment:
    """On Linux a worker is a fork that has imported torch already, which saves a new interpreter's two seconds."""
    return collect(engines, _ask_a_worker) if sys.platform == "linux" else collect(engines)


def _ask_a_worker(seconds: float) -> TorchFacts:
    with WorkerProcess(lambda: None, late_env={"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}) as worker:
        return worker.ask(command(Server.describe_torch), timeout=seconds)
