"""What a worker can do to the operators of a watchable backend while they run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any, Literal, Protocol

from workbench.graph.ir import Site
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

    def to_json(self) -> dict[str, Any]:
        poison = self.poison and (
            self.poison.value,
            {op: [layout.to_json() for layout in layouts] for op, layouts in self.poison.blocks.items()},
        )
        return {**vars(self), "pins": [astuple(site) for site in self.pins], "poison": poison}


class TapListener(Protocol):
    def starting(self, site: Site) -> None:
        """The operator is about to run, so a crash from here on is likely its own."""

    def observed(self, site: Site, contents: tuple[str, ...], seen: Observation | None) -> None:
        """`contents` are hashes of its tensors. `seen` is None if this process has reported the same ones before."""
