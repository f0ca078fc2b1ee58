"""Opens what was saved."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.results import investigation, sweep
from workbench.results.store import SWEEP_LOG

if TYPE_CHECKING:
    from workbench.results.investigation import Investigation
    from workbench.results.sweep import Sweep


def load(folder: str | os.PathLike[str]) -> Investigation | Sweep:
    """Open a saved investigation or sweep. It needs no model, and runs nothing from the folder."""
    return sweep.load(folder) if (Path(folder).expanduser() / SWEEP_LOG).exists() else investigation.load(folder)
