"""Which backends are usable on this machine."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec

from workbench.backends.protocol import Hosted
from workbench.backends.registry import KNOWN_PLUGINS, backend_names, default_info
from workbench.backends.spec import parse_spec
from workbench.environment.releases.cache import CachedEnvironment
from workbench.execution.clock import Clock
from workbench.execution.sessions.releases import provide_release
from workbench.execution.sessions.target import Target
from workbench.results.control import Control
from workbench.results.errors import WorkbenchError
from workbench.worker.launch import scratch_root
from workbench.worker.protocol.blobs import Blobs

_NOT_BUILT = (
    "It runs in an environment of its own, with another torch. Its first use builds that, and so does "
    "`workbench backends --install {name}`."
)
_NOT_DOWNLOADED = "Its first use downloads {what}, and so does `workbench backends --install {name}`."


@dataclass(frozen=True)
class Availability:
    name: str
    usable: bool
    detail: str  # the engine and the device, or what to install


def survey() -> Iterator[Availability]:
    """Each backend is really started, in a worker."""
    control = Control()
    vendors = [device for device, plugin in KNOWN_PLUGINS.items() if find_spec(plugin)]
    # Each set of these variables would need a launcher of its own, and so another import of torch.
    no_telemetry = {key: value for name in backend_names() for key, value in default_info(name).no_telemetry.items()}
    for name in (*backend_names(), *vendors):
        if name == "recorded":
            yield Availability(name, True, "outputs or statistics that an app saved: recorded,path=DIR")
            continue
        try:
            target = Target(parse_spec(name), Blobs(scratch_root()), Clock(control))
            if (release := target.spec.release) and not CachedEnvironment.of(release).is_whole:
                yield Availability(name, False, _NOT_BUILT.format(name=name))
                continue
            if target.can(Hosted) and (what := target.backend.awaits_download()):
                yield Availability(name, False, _NOT_DOWNLOADED.format(what=what, name=name))
                continue
            target.family = ()  # nothing is built, so the exporters need not be imported
            target.no_telemetry = no_telemetry
            with control.keeping():
                facts = target.facts
            yield Availability(name, True, f"{facts.get('engine', name)} on {facts.get('device', '?')}")
        except WorkbenchError as error:
            yield Availability(name, False, str(error))


def install(spec: str, control: Control) -> str:
    """Build a backend's own environment, if it needs one, and start it. Returns a sentence on what then runs."""
    with Target(parse_spec(spec), Blobs(scratch_root()), Clock(control)) as target, control.keeping():
        provide_release(target, control)
        target.family = ()
        return f"{spec} is ready: {target.facts.get('engine', spec)}."
