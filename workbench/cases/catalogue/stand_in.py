"""Random weights in place of a catalogue case's default checkpoint, when that cannot be had."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields

from workbench.cases.case import Case
from workbench.cases.huggingface import hub

RANDOM = "random"


class DefaultCheckpoint(str):
    """The default of a `checkpoint` setting. The same id in a plain string is one that the user named."""


@dataclass(frozen=True, eq=False)
class StandIn(Case):
    """A case whose weights are not those that were asked for. Every view of its results starts with `warning`."""

    warning: str = ""


def build_or_stand_in(build: Callable[[str], Case], checkpoint: str) -> Case:
    """Call `build` with the checkpoint. Only a default one is ever replaced by random weights."""
    try:
        return build(str(checkpoint))
    except (hub.DownloadError, hub.MissingError) as error:
        if not isinstance(checkpoint, DefaultCheckpoint):
            raise type(error)(
                f"{error} For the same architecture with random weights, set checkpoint=random."
            ) from error
        warning = (
            f"The weights are RANDOM, because {checkpoint} could not be downloaded. A fault that needs the trained "
            f"weights will not show. To see why the download failed, set checkpoint={checkpoint}."
        )
    case = build(RANDOM)
    return StandIn(**{field.name: getattr(case, field.name) for field in fields(case)}, warning=warning)
