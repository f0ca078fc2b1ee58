"""Tells whether a case is still the one that a result was made with, whichever backend it is to run on."""

from __future__ import annotations

import hashlib
import platform
import sys
from collections.abc import Mapping

import torch

from workbench.cases.case import Case, Prebuilt, samples_of, stages_of
from workbench.environment.collect import package_versions
from workbench.results.errors import InputError
from workbench.worker.user_code.dependency_walk import DependencyWalk

_SOFTWARE = "software"


def identity_of(case: Case | Prebuilt | None) -> dict[str, str]:
    """A hash of each part of the case, by the words for it."""
    if case is None:
        return {}
    reach = DependencyWalk()
    if isinstance(case, Prebuilt):
        return {"inputs": reach.describe(case.inputs), "contents": _contents_of(case), _SOFTWARE: _software()}
    stages = stages_of(case.model)
    samples = [(args, sorted(kwargs.items())) for args, kwargs in samples_of(case.inputs)]
    return {
        "inputs": reach.describe(samples),
        "modules, weights or attributes": reach.describe(stages),
        **({} if case.against is None else {"twin's modules or weights": reach.describe(case.against)}),
        "code or globals": reach.digest(),
        _SOFTWARE: _software(),
    }


def check_identity(case: Case | Prebuilt | None, saved: Mapping[str, str]) -> None:
    """Other releases build other objects from the same lines, and other random weights, so those cannot be compared."""
    if not saved or saved.get(_SOFTWARE) != _software():
        return
    now = identity_of(case)
    if changed := [part for part in saved if saved[part] != now.get(part)]:
        raise InputError(
            f"The case has changed since it was investigated: its {', and its '.join(changed)} differ. A backend would "
            "get the credit for that. Undo the change, or judge the case as it is now with wb.investigate."
        )


def _contents_of(case: Prebuilt) -> str:
    hasher = hashlib.sha256()
    with case.path.open("rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()[:16]


def _software() -> str:
    facts = sys.version_info[:2], platform.machine(), torch.backends.cpu.get_cpu_capability(), package_versions()
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
