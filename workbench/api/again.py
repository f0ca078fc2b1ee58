"""More work on an investigation that exists: one more probe, another backend, or a regression test."""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import re
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.api.carried_settings import carried_settings
from workbench.api.investigate import Replaying, investigate
from workbench.api.progress import watched
from workbench.backends.spec import is_harmless, parse_spec
from workbench.cases.case import Case
from workbench.cases.load import CATALOGUE, earlier_defaults
from workbench.cases.torch_settings import TorchSettings
from workbench.environment.redact import SECRET
from workbench.graph.module import to_module
from workbench.investigation.conduct import Investigator
from workbench.investigation.identity import check_identity
from workbench.investigation.replaying import conditions_of_faults, conditions_of_reduced
from workbench.investigation.request import BUDGET, Request
from workbench.probes.registry import options_of
from workbench.probes.scripts.saved_case import DAMAGE, read_reduced, unusable
from workbench.report.files import write_reports
from workbench.results.control import Control
from workbench.results.errors import Cancelled, InputError, NotTrusted
from workbench.results.investigation import Investigation, load, opened, select
from workbench.results.records import Reproducer, Run
from workbench.results.words import LEFT_OUT

Saved = Investigation | str | os.PathLike[str]


def probe(
    investigation: Saved,
    name: str,
    *,
    backend: str | None = None,
    stage: str | None = None,
    case: Any = None,
    spec: str | None = None,
    budget: float = BUDGET,
    progress: bool = True,
    **options: Any,
) -> Investigation:
    """Run one probe, add what it finds to the investigation, and write its reports again.

    Args:
        name: Such as "locate" or "pin". The manual's page on probes lists them, as does the error for an unknown one.
        backend: Which of the investigation's backends; by default that of the worst finding.
        stage: By default that of the worst finding.
        case: For an investigation that was opened from a folder: its Case, CASE text or `(model, inputs)`, unless it is
            from the catalogue.
        spec: Likewise its backend's SPEC, if that names a plugin, a runner, an interpreter or a variable.
        options: The probe's own, such as `ops=["gelu"]` for "pin".

    Raises:
        InputError: The case or the backend is not the one that was investigated. If only the fault is gone, the
            probe's answer says so. Either way, nothing that was saved is replaced.
    """
    found = _opened(investigation)
    if unknown := sorted(options.keys() - set(options_of(name))):
        raise InputError(
            f"The probe {name} has no option {unknown[0]!r}. It takes: {', '.join(options_of(name)) or 'none'}."
        )
    label = _label(found, backend)
    stages = list(dict.fromkeys(run.stage for run in select(found, Run, backend=label)))
    stage = stage or next((f.stage for f in found.findings if f.backend == label), stages[-1] if stages else None)
    if stage not in stages:
        raise InputError(
            f"{label} has no runs of stage={stage!r}. Its stages with runs: {', '.join(stages) or 'none'}."
        )

    with watched(progress) as control:
        investigator = found._live
        if investigator is None or label not in investigator.specs or case is not None or spec is not None:
            investigator = _revived(found, label, spec, case, control)
        else:  # Some probes read the user's own objects again.
            check_identity(investigator.planner.given, opened(found).identity)
        investigator.listen(control)
        try:
            with contextlib.suppress(Cancelled):
                investigator.probe(label, stage, name, budget, **options)
        finally:
            write_reports(found)
    return found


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
    return _rerun(_opened(investigation), backend, case, reduced, options, is_the_same_case=True)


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
    is_default = reduced is None and case is None and not _can_reload(found) and not _names_a_file(backend, options)
    if saved and (reduced or is_default):
        small = _reduced_case(found, saved)
        conditions = [conditions_of_reduced(found, saved, len(small.inputs))]
        return investigate(Replaying(small, conditions, _torch_settings(found)), backend=backend, **options)

    arguments = _case_arguments(found, case, options.get("settings") or {})
    arguments["against"] = options["against"] if "against" in options else _twin(found, case)
    is_the_same_case = is_the_same_case and options.keys().isdisjoint(("inputs", "settings"))
    identity = opened(found).identity if is_the_same_case else None
    earlier = Replaying(arguments.pop("model"), conditions_of_faults(found), _torch_settings(found), identity)
    own = {key: value for key, value in options.items() if key != "settings"}
    of_the_spec = {key: value for key, value in own.items() if key not in inspect.signature(investigate).parameters}
    own |= carried_settings(
        found, worst_backend(found), [backend] if isinstance(backend, str) else backend, of_the_spec
    )
    return investigate(earlier, backend=backend, **arguments | own)


def _twin(found: Investigation, case: Any) -> Any:
    """The one that the result was judged against, unless the case that is given holds its own."""
    if not opened(found).against or getattr(case, "against", None) is not None:
        return None
    if found._live is None:
        raise NotTrusted(
            f"This was judged against {opened(found).against}, which is not loaded unasked. Pass it to wb.rerun as "
            "against=, or give the case as wb.Case(model, inputs, against=twin)."
        )
    return found._live.request.against


def _torch_settings(found: Investigation) -> TorchSettings:
    return TorchSettings(tuple(opened(found).torch_settings.items()))


def assert_fixed(investigation: Saved, backend: str | Sequence[str], **options: Any) -> None:
    """A regression test in one line: fails unless the saved case is now healthy under the fault's conditions.

    It prefers the reduced case, unless that holds only some of the culprits and the whole case is to be had.
    """
    __tracebackhide__ = True
    found = _opened(investigation)
    saved = next((record for record in select(found, Reproducer) if record.graph), None)
    left_out = _left_out_of(saved, found) if saved else []
    is_reduced = "case" not in options and saved is not None and not (left_out and _can_reload(found))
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


def _opened(investigation: Saved) -> Investigation:
    return investigation if isinstance(investigation, Investigation) else load(investigation)


def worst_backend(found: Investigation) -> str:
    return found.findings[0].backend if found.findings else opened(found).backends[0]


def _label(found: Investigation, backend: str | None) -> str:
    start = opened(found)
    if backend is None:
        return worst_backend(found)
    named = [label for label in start.backends if label.partition(",")[0] == backend.partition(",")[0]]
    exact = [label for label, spec in zip(start.backends, start.specs, strict=True) if backend in (label, spec)]
    if len(exact or named) != 1:
        raise InputError(f"backend={backend!r} is not one of this investigation's: {', '.join(start.backends)}.")
    return (exact or named)[0]


def _revived(found: Investigation, label: str, spec: str | None, case: Any, control: Control) -> Investigator:
    start = opened(found)
    saved = start.specs[start.backends.index(label)]
    live = found._live.specs.get(label) if found._live else None
    if spec is None and live is None and not is_harmless(saved):
        raise NotTrusted(
            f"A saved SPEC is not run unasked, since it can name any program. Pass spec={saved!r} if you trust it."
        )
    if start.reference_spec and live is None and not is_harmless(start.reference_spec):
        raise InputError(f"Its reference was {start.reference_spec}, which is not run unasked. Investigate it again.")
    if live:
        reference = found._live.request.reference
    else:
        reference = parse_spec(start.reference_spec) if start.reference_spec else None
    request = Request(
        specs=[parse_spec(spec) if spec else live or parse_spec(saved)],
        reference=reference,
        against=_twin(found, case),
        torch_settings=_torch_settings(found),
        **_case_arguments(found, case, {}),
    )
    investigator = Investigator(request, control)
    investigator.resume(found, label)
    return investigator


def _can_reload(found: Investigation) -> bool:
    start = opened(found)
    reads_files = start.input_paths or start.settings.get("checkpoint", "random") != "random"
    return found._live is not None or (start.source in CATALOGUE and not reads_files)


def _case_arguments(found: Investigation, case: Any, changed: Mapping[str, Any]) -> dict[str, Any]:
    """`changed` are settings in place of the saved ones."""
    start = opened(found)
    if isinstance(case, tuple):
        return dict(zip(("model", "inputs", "settings"), (*case, changed), strict=True))
    if isinstance(case, Case):
        return {"model": case, "settings": changed}
    if case is None and found._live is not None:
        request = found._live.request
        return {"model": request.model, "inputs": request.inputs, "settings": {**request.settings, **changed}}
    if case is None and not _can_reload(found):
        example = repr(start.source) if start.source else "(model, inputs)"
        raise NotTrusted(f"A saved investigation holds no model, and none is loaded unasked. Pass case={example}.")
    # A secret was not saved, so the case falls back on its own default for it.
    settings = {name: value for name, value in start.settings.items() if value != SECRET}
    settings = earlier_defaults(case or start.source, start.version) | settings | dict(changed)
    if missing := [name for name, value in settings.items() if value == LEFT_OUT]:
        raise InputError(
            f"This export has left out the {missing[0]}, and the case's default would be another input. Pass the built "
            f"Case as case=, or to wb.rerun settings={{{missing[0]!r}: ...}}."
        )
    return {"model": case or start.source, "inputs": start.input_paths or None, "settings": settings}


def _reduced_case(found: Investigation, saved: Reproducer) -> Case:
    graph, samples = read_reduced(found, saved)
    try:
        model = to_module(graph)
    except DAMAGE as error:
        raise unusable(found, error) from None
    return Case(model, samples, name=f"{opened(found).name}, reduced", notes=("The tensors are seeded random values.",))
