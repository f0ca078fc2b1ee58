"""What a worker can do to the operators of a watchable backend while they run, and what it tells of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch

from workbench.graph.ir import Site, Tensors
from workbench.graph.serial import GraphJson, graph_from_json
from workbench.graph.tap import Observation
from workbench.numerics.layout import Layout


@dataclass(frozen=True)
class Poison:
    """A value to leave in the allocator's free blocks before each operator."""

    value: float
    blocks: Mapping[str, Sequence[Layout]]  # what the calls of each operator allocate


@dataclass(frozen=True)
class Instruments:
    # "now" copies each operator's tensors to the CPU at once. "deferred" keeps them on the device until the run ends.
    tap: Literal["now", "deferred"] | None = None
    pins: tuple[Site, ...] = ()
    pin_to: str = "cpu"  # or "float32"
    synchronize: bool = False  # wait for the device after every operator
    poison: Poison | None = None


class TapListener(Protocol):
    def starting(self, site: Site) -> None:
        """The operator is about to run, so a crash from here on is likely its own."""

    def observed(self, site: Site, contents: tuple[str, ...], seen: Observation | None) -> None:
        """`contents` are hashes of its tensors. `seen` is None if this process has reported the same ones before."""


@dataclass(frozen=True)
class TapNotice:
    """A call of a `TapListener`, on its way from the worker."""

    site: Site
    contents: tuple[str, ...] | None = None  # None until the operator has run
    graph: GraphJson | None = None  # with the fields below, an `Observation`
    inputs: Tensors = ()
    outputs: Tensors = ()
    overwrote: str = ""

    def deliver(self, listener: TapListener) -> None:
        if self.contents is None:
            listener.starting(self.site)
        elif self.graph is None:
            listener.observed(self.site, self.contents, None)
        else:
            graph = graph_from_json(self.graph, torch.empty)  # it has no constants to fetch
            listener.observed(self.site, self.contents, Observation(graph, self.inputs, self.outputs, self.overwrote))
