"""What a worker can do to the operators of a watchable backend while they run, and what it tells of them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch.utils.weak import WeakIdKeyDictionary

from workbench.graph.ir import Site, Tensors
from workbench.graph.serialization import GraphJson, graph_from_json, graph_to_json
from workbench.graph.tracing.tap import Observation
from workbench.numerics.layout import Digests, Layout

HeldTensors = dict[int, torch.Tensor]  # by their numbers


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
    numbers: tuple[int, ...] = ()  # of its inputs and then its outputs. Each tensor is sent once, with its number.
    new: Tensors = ()  # those that have not been sent before, in the same order
    held: tuple[int, ...] = ()  # the numbers that a later notice may refer to
    overwrote: str = ""

    def deliver(self, listener: TapListener, held: HeldTensors) -> None:
        if self.contents is None:
            listener.starting(self.site)
        elif self.graph is None:
            listener.observed(self.site, self.contents, None)
        else:
            graph = graph_from_json(self.graph, torch.empty)  # it has no constants to fetch
            held.update(zip(dict.fromkeys(n for n in self.numbers if n not in held), self.new, strict=True))
            tensors = tuple(held[number] for number in self.numbers)
            given = len(graph.inputs)
            for number in held.keys() - set(self.held):
                del held[number]
            seen = Observation(graph, tensors[:given], tensors[given:], self.overwrote)
            listener.observed(self.site, self.contents, seen)


class TapSender:
    """Turns one run's observations into notices."""

    def __init__(self, notify: Callable[[TapNotice], None], reported: set[tuple[Site, tuple[str, ...]]]) -> None:
        self.notify, self.reported = notify, reported
        self._digest, self._numbers = Digests(), WeakIdKeyDictionary()
        self._next_number = itertools.count()

    def announce(self, site: Site) -> None:
        self.notify(TapNotice(site))

    def report(self, seen: Observation) -> None:
        """If this process has reported the same call with the same values before, only their hashes are sent."""
        tensors = seen.inputs + seen.outputs
        site = seen.node.site
        contents = (seen.overwrote, *map(self._digest, tensors))
        if (site, contents) in self.reported:
            self.notify(TapNotice(site, contents))
            return
        self.reported.add((site, contents))
        new = []
        for tensor in tensors:
            if tensor not in self._numbers:
                self._numbers[tensor] = next(self._next_number)
                new.append(tensor)
        numbers = tuple(self._numbers[tensor] for tensor in tensors)
        graph = graph_to_json(seen.graph, lambda _: None)
        self.notify(
            TapNotice(site, contents, graph, numbers, tuple(new), tuple(self._numbers.values()), seen.overwrote)
        )
