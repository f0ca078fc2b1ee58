"""`wb.rerun` and `wb.assert_fixed`: an investigation's case on another backend, or as a regression test."""

from __future__ import annotations

import inspect
import json
import re
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.api.carried_settings import carried_settings
from workbench.api.investigate import Replaying, investigate
from workbench.api.reopening import (
    Saved,
    as_investigation,
    can_reload,
    case_arguments,
    saved_torch_settings,
    saved_twin,
    worst_backend,
)
from workbench.cases.case import Case
from workbench.graph.module import to_module
from workbench.investigation.replaying import conditions_of_faults, conditions_of_reduced
from workbench.probes.scripts.saved_case import DAMAGE, read_reduced, unusable
from workbench.results.errors import InputError
from workbench.results.investigation import Investigation, opened, select
from workbench.results.records import Reproducer


def rerun(
    investigation: Saved, backend: str | Sequence[str], *, case: Any = None, reduced: bool | None = None, **options: Any
) -> Investigation:
    """Investigate the same case on another backend, or on a newer release of the same. Options as for `investigate`.

    It keeps the result's settings, and the dtype and quantization of its worst backend, unless you name others. Where
    the plain runs are clean, it also replays what the fault needed: earlier calls, repeats, poisoned memory.

    Args:
        case: Its Case, CASE text or `(model, inputs)`, where the folder cannot be trusted to supply it.
        reduced: Run the reduced case that the folder holds, which needs no model. By default, only if the whole
            case is not to be had.

    Raises:
        InputError: The model or its inputs have changed, or that backend cannot quantize it in the same way.
    """
    return _rerun(as_investigation(investigation), backend, case, reduced, options, is_the_same_case=True)


def assert_fixed(investigation: Saved, backend: str | Sequence[str], **options: Any) -> None:
    """A regression test in one line: fails unless the saved case is now healthy under the fault's conditions.

    It prefers the reduced case, unless that holds only some of the culprits and the whole case is to be had.
    """
    __tracebackhide__ = True
    found = as_investigation(investigation)
    saved = next((record for record in select(found, Reproducer) if record.graph), None)
    left_out = _left_out_of(saved, found) if saved else []
    is_reduced = "case" not in options and saved is not None and not (left_out and can_reload(found))
    is_reduced = is_reduced and not _names_a_file(backend, options)
    if left_out and options.get("reduced", is_reduced):
        warnings.warn(
            f"The reduced case does not cover {', '.join(left_out)}. Pass case= to test that too.", stacklevel=2
        )
    with tempfile.TemporaryDirectory() as folder:
        defaults = {"out": folder, "probes": (), "progress": False, "reduced": is_reduced}
        given = {**defaults, **options}
        case = given.pop("case", None)
        reduced = given.pop("reduced")
        # The model of a committed test goes on being developed, and must stay healthy.
        now = _rerun(found, backend, case, reduced, given, is_the_same_case=case is None and found._live is not None)
        if now.verdict != "healthy":
            raise AssertionError(f"{opened(found).name} is {now.verdict} on {backend}: {now.reason}")


def _rerun(
    found: Investigation,
    backend: str | Sequence[str],
    case: Any,
    reduced: bool | None,
    options: Mapping[str, Any],
    *,
    is_the_same_case: bool,
) -> Investigation:
    saved = next((record for record in select(found, Reproducer) if record.graph), None)
    if reduced and saved is None:
        raise InputError(f"{found.folder} holds no reduced case. Leave out reduced, or run the reduce probe first.")
    is_default = reduced is None and case is None and not can_reload(found) and not _names_a_file(backend, options)
    if saved and (reduced or is_default):
        small = _reduced_case(found, saved)
        conditions = [conditions_of_reduced(found, saved, len(small.inputs))]
        return investigate(Replaying(small, conditions, saved_torch_settings(found)), backend=backend, **options)

    arguments = case_arguments(found, case, options.get("settings") or {})
    arguments["against"] = options["against"] if "against" in options else saved_twin(found, case)
    is_the_same_case = is_the_same_case and options.keys().isdisjoint(("inputs", "settings"))
    identity = opened(found).identity if is_the_same_case else None
    earlier = Replaying(arguments.pop("model"), conditions_of_faults(found), saved_torch_settings(found), identity)
    own = {key: value for key, value in options.items() if key != "settings"}
    of_the_spec = {key: value for key, value in own.items() if key not in inspect.signature(investigate).parameters}
    own |= carried_settings(
        found, worst_backend(found), [backend] if isinstance(backend, str) else backend, of_the_spec
    )
    return investigate(earlier, backend=backend, **arguments | own)


def _names_a_file(backend: str | Sequence[str], options: Mapping[str, object]) -> bool:
    """A file is the whole model, so the reduced case cannot stand in for that."""
    specs = [backend] if isinstance(backend, str) else backend
    return bool(options.get("file")) or any(re.search(r",\s*file\s*=", spec) for spec in specs)


def _left_out_of(saved: Reproducer, found: Investigation) -> list[str]:
    """The guilty operators that the reduced case does not call, and the faults of other stages that name none."""
    held = json.dumps(saved.graph)
    faults = [finding for finding in found.findings if not finding.note]
    ops = [culprit.op for finding in faults for culprit in finding.culprits if json.dumps(culprit.op) not in held]
    stages = [f"the fault in {f.stage}" for f in faults if not f.culprits and f.stage != saved.stage]
    return list(dict.fromkeys([*ops, *stages]))


def _reduced_case(found: Investigation, saved: Reproducer) -> Case:
    graph, samples = read_reduced(found, saved)
    try:
        model = to_module(graph)
    except DAMAGE as error:
        raise unusable(found, error) from None
    return Case(model, samples, name=f"{opened(found).name}, reduced", notes=("The tensors are seeded random values.",))
