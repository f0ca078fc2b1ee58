"""Makes ready the environment that a backend's `release=` asks for."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path

import torch
from packaging.version import Version
from torch import nn

from workbench.backends.spec import Spec
from workbench.environment.releases.building import DoesNotStart, ensure_environment
from workbench.execution.sessions.target import Target
from workbench.graph.tracing.trace import trace
from workbench.results.control import Control
from workbench.results.errors import Crashed, Hung, UnavailableError
from workbench.worker.process import RaisedInWorker


def provide_release(target: Target, control: Control) -> None:
    """Download it if need be. Raises UnavailableError unless the target then runs the very release that it names."""
    release = target.spec.release
    if release is None:
        return
    if not release.is_installed:
        ensure_environment(release, functools.partial(_start_engine, target), control)
    found = target.facts.get(release.package)
    if found and release.version not in (Version(found), Version(Version(found).public)):
        raise UnavailableError(
            f"{release} was asked for, but the worker finds {release.package} {found}. Take that out of PYTHONPATH."
        )


def on_release(target: Target, release: Version) -> Target:
    """The same backend on another release. It has its own history, since what worked on one need not on another."""
    spec = target.spec.changed({"release": str(release), "python": None}, {})
    other = Target(spec, target.blobs, target.clock, target.libraries, target.torch_settings)
    return other.with_late_env(target.extra_env)


class _Trial(nn.Module):
    """Small, and yet something that every engine and delegate takes on."""

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
        return (torch.relu(x + x),)


def _start_engine(target: Target, python: Path) -> None:
    """Build and run a model there. Its output is not judged, since a faulty release is what we came for."""
    options = {"python": str(python), "plugin": target.spec.get("plugin")}
    # Without bytecode, every later worker would compile torch's source again.
    spec = Spec(target.spec.name, options, {**target.spec.env, "PYTHONDONTWRITEBYTECODE": ""})
    inputs = (torch.ones(2, 4),)
    has_exporter = target.spec.needs_exporter or not target.spec.info.exporter
    with Target(dataclasses.replace(spec, exports=has_exporter), target.blobs, target.clock) as trial:
        job = dataclasses.replace(trial.graph_job(trace(_Trial(), inputs)[0], inputs), lasting=False)
        try:
            if not has_exporter and trial.facts:
                return
            with trial.session() as session:
                result = session.run(job)
        except UnavailableError as error:
            # A backend that says what it lacks, such as a device, would lack it with any other torch too.
            if not isinstance(error.__context__, RaisedInWorker | Crashed | Hung):
                raise
            raise DoesNotStart(f"{error.__context__}.") from None
    if result.failure:
        raise DoesNotStart(f"{result.detail}.")
