"""Which backends are usable on this machine."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec

from workbench.backends.registry import KNOWN_PLUGINS, backend_names
from workbench.backends.spec import parse_spec
from workbench.execution.target import Target
from workbench.results.errors import Cancelled, WorkbenchError
from workbench.worker.blobs import Blobs
from workbench.worker.launch import scratch_root


@dataclass(frozen=True)
class Availability:
    name: str
    usable: bool
    detail: str  # the engine and the device, or what to install


def survey(check: Callable[[], None] = lambda: None) -> Iterator[Availability]:
    """Each backend is really started, in a worker."""
    vendors = [device for device, plugin in KNOWN_PLUGINS.items() if find_spec(plugin)]
    for name in (*backend_names(), *vendors):
        if name == "recorded":
            yield Availability(name, True, "outputs or statistics that an app saved: recorded,path=DIR")
            continue
        try:
            target = Target(parse_spec(name), Blobs(scratch_root()), check)
            target.family = ()  # nothing is built, so the exporters need not be imported
            yield Availability(name, True, f"{target.facts.get('engine', name)} on {target.facts.get('device', '?')}")
        except Cancelled:
            raise
        except WorkbenchError as error:
            yield Availability(name, False, str(error))
