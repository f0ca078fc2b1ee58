"""How the variables of a SPEC reach a runner on another machine: through those of the process that drives it."""

from __future__ import annotations

import os
from collections.abc import Mapping

from workbench.backends.protocol import GIVEN_VARIABLES

FOR_THE_RUNNER = "RUNNER_ONLY_"
_OF_THE_LOADER = ("LD_", "DYLD_")


def as_set_here(variables: Mapping[str, str]) -> dict[str, str]:
    """The dynamic loader's get another name here, since a phone's libraries would break this machine's programs."""
    if libraries := variables.get("LD_LIBRARY_PATH"):
        # Qualcomm's NPU loads its own half of QNN, from a path that has semicolons.
        variables = {"ADSP_LIBRARY_PATH": libraries.replace(":", ";"), **variables}
    return {
        FOR_THE_RUNNER + name if name.startswith(_OF_THE_LOADER) else name: value for name, value in variables.items()
    }


def given_variables() -> dict[str, str]:
    """Those that were set here for the runner, under their own names."""
    names = os.environ.get(GIVEN_VARIABLES, "").split()
    return {name.removeprefix(FOR_THE_RUNNER): os.environ.get(name, "") for name in names}
