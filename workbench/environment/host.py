"""What the workbench needs of the system that it runs on."""

import os

from workbench.results.errors import UnavailableError


def require_posix() -> None:
    """Saved results open anywhere, but workers, locks and other releases' environments need this."""
    if os.name != "posix":
        raise UnavailableError("The workbench needs Linux or macOS. On Windows, run it in WSL.")
