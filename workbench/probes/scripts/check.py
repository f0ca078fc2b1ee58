"""Runs the very text of a reproducer both ways, in fresh processes."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from workbench.judging.replay import Replay
from workbench.probes.scripts.render import secret_variables

CHECKING = "running the reproducer on the engine and on the CPU"  # for the line of progress
_LONGEST_LINE_PRINTED = 400
_SCRIPT_ERROR = 3  # its exit status


@dataclass(frozen=True)
class CheckedScript:
    code: str
    statuses: tuple[int, int]  # on the engine, and with --cpu
    prints: str  # on the engine

    @property
    def reproduces(self) -> bool:
        return self.statuses == (1, 0)

    @property
    def is_broken(self) -> bool:
        return _SCRIPT_ERROR in self.statuses

    @property
    def outcome(self) -> str:
        return f"exited {self.statuses[0]} on the engine and {self.statuses[1]} with --cpu, not 1 and 0"


def check_script(code: str, replay: Replay, add_files: Callable[[Path], object] | None = None) -> CheckedScript:
    """`add_files` fills the script's folder with what it reads."""
    target = replay.target
    with tempfile.TemporaryDirectory(dir=target.blobs.folder) as folder:
        path = Path(folder, "repro.py")
        path.write_text(code, encoding="utf-8")
        if add_files:
            add_files(path.parent)
        statuses = target.run_script(path, secret_variables(target.spec.env))
        lines = path.with_suffix(".log").read_text(encoding="utf-8", errors="replace").strip().splitlines()
    # An engine may log more as it shuts down, after the script's own complaint.
    last = [line for line in lines if line.startswith("Wrong: ")][-1:] or lines[-1:]
    return CheckedScript(code, statuses, "".join(last)[:_LONGEST_LINE_PRINTED])
