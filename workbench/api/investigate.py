"""The one call."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from workbench.api.progress import watched
from workbench.api.recent import remember
from workbench.backends.spec import parse_spec
from workbench.cases.torch_settings import TorchSettings
from workbench.formats.registry import format_of
from workbench.investigation.conduct import Investigator
from workbench.investigation.request import BUDGET, Request
from workbench.report.files import write_reports
from workbench.results.control import Control
from workbench.results.errors import InputError
from workbench.results.investigation import Investigation, select, store_of
from workbench.results.records import Conditions, Run


class Replaying(NamedTuple):
    """What `rerun` passes as the model: the case, and as `Request` takes them, what it keeps of the earlier result."""

    model: object
    conditions: Sequence[Conditions] = ()
    torch_settings: TorchSettings | None = None
    identity: Mapping[str, str] | None = None


def investigate(
    model: Any = None,
    inputs: Any = None,
    backend: str | Sequence[str] = "cpu",
    *,
    runs: int | None = None,
    out: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    reference: str | None = None,
    against: Any = None,
    evaluate_on: Any = None,
    probes: Sequence[str] | None = None,
    budget: float = BUDGET,
    progress: bool | Control = True,
    **options: Any,
) -> Investigation:
    """Run a model on a backend, judge it, and follow up a fault as far as a reproducer. Nothing of yours is changed.

    Args:
        model: A module; a `Case`; a function that returns one; or CASE text, such as "sd-vae" or "model.py:build".
            None judges a recording by itself.
        inputs: For a module, a tuple of arguments, a dict of keyword arguments, or a list of those. For CASE text or a
            function, paths of files to use in place of its own inputs.
        backend: A SPEC such as "vulkan" or "cuda,dtype=float16", or several.
        runs: By default 6 to 30, as many as are quick.
        out: A folder for the investigation and its reports. By default a new one under ./investigations.
        settings: Keyword arguments for the case, as `--set` gives them.
        reference: A SPEC to judge against, in place of float64 on the CPU.
        against: The model's plain twin, as a module or FILE.py:FUNC, which gives the reference in the model's place.
        evaluate_on: Other samples, or the paths of input files. A loss and a mend are measured on them, and nothing is
            calibrated on them.
        probes: Which may follow up a fault. By default all; `()` stops at the verdict.
        budget: Seconds that the follow-up may take on each backend. The report says what was skipped.
        options: Keys of the SPEC, for every backend given: `dtype="bfloat16"`, `env={"NAME": "1"}`.

    Raises:
        InputError: The call is wrong or a file cannot be read.
        UnavailableError: No backend could run the model.
    """
    earlier = model if isinstance(model, Replaying) else Replaying(model)
    texts = backend if isinstance(backend, list | tuple) else [backend]
    if isinstance(probes, str):
        probes = [probes]
    exports = not (isinstance(earlier.model, str | os.PathLike) and format_of(os.fspath(earlier.model)))
    request = Request(
        earlier.model,
        [parse_spec(str(text), options, exports=exports) for text in texts],
        inputs,
        dict(settings or {}),
        runs,
        out,
        parse_spec(reference, exports=exports) if reference else None,
        None if probes is None else tuple(probes),
        budget,
        earlier.conditions,
        against=against,
        torch_settings=earlier.torch_settings,
        identity=earlier.identity or {},
        evaluate_on=evaluate_on,
    )
    with watched(progress) as control:
        investigator = Investigator(request, control)
        investigator.begin()
        found = investigator.investigation
        remember(found.folder)
        is_refused = False
        try:
            investigator.carry_out()
        except InputError:
            is_refused = not select(found, Run)
            raise
        except KeyboardInterrupt:
            print(f"Interrupted. What was finished is in {found.folder}; open it with wb.load.", file=sys.stderr)
            raise
        finally:
            if is_refused:  # There is nothing to keep, and the corrected call must be able to use the same `out`.
                store_of(found).discard()
            else:
                write_reports(found)
    return found
