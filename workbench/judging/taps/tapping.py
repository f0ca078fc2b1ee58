"""How to tap each kind of part. The plan says which kind a call has, and nothing above this asks."""

from __future__ import annotations

import contextlib

from workbench.backends.protocol import Watchable
from workbench.execution.clock import OutOfTime
from workbench.execution.reference.sources import Parts
from workbench.graph.arithmetic.cost import is_small
from workbench.judging.replay import Replay
from workbench.judging.taps.files import as_exported, read_file_taps
from workbench.judging.taps.operators import TapResult, read_steps, read_taps
from workbench.judging.taps.twin import read_twin_taps
from workbench.results.errors import UnavailableError


class Tapping:
    """Taps the model's own operators. Its methods raise UnavailableError if the engine cannot be tapped.

    Args:
        overflows: The model's own values do, so that a part which gets NaN or infinity is not judged.
    """

    def __init__(self, replay: Replay, *, overflows: bool) -> None:
        self.replay, self.overflows = replay, overflows

    def read(self, attempts: int | None, *, by_layer: bool) -> TapResult:
        """With `by_layer`, it also measures the error that has built up at each layer."""
        return read_taps(self.replay, follow=by_layer, attempts=attempts, overflows=self.overflows)

    def improve(self, taps: TapResult, attempts: int | None, *, by_layer: bool, for_plots: bool) -> TapResult:
        """These taps, or those of another run that tell more."""
        replay = self.replay
        # Copying each value to the CPU makes the device wait, which heals a race.
        vanished = replay.conditions.status != "ok" and not taps.suspects and not taps.shown
        if vanished and replay.target.can(Watchable) and not replay.dies:
            deferred = read_taps(replay, follow=by_layer, deferred=True, overflows=self.overflows)
            return deferred if deferred.suspects or deferred.shown else taps
        if taps.suspects and for_plots and not by_layer and is_small(replay.call.graph):
            with contextlib.suppress(OutOfTime, UnavailableError):  # The verdict does not need the plots.
                layered = self.read(attempts, by_layer=True)
                return layered if layered.suspects else taps
        return taps

    def read_steps(self) -> tuple[TapResult, int] | None:
        """As `read_steps` does. None if that could tell no more than `read` has."""
        return read_steps(self.replay, overflows=self.overflows)


class _FileTapping(Tapping):
    def read(self, attempts: int | None, *, by_layer: bool) -> TapResult:
        return read_file_taps(self.replay, follow=by_layer, attempts=attempts, overflows=self.overflows)

    def improve(self, taps: TapResult, attempts: int | None, *, by_layer: bool, for_plots: bool) -> TapResult:
        return taps

    def read_steps(self) -> tuple[TapResult, int] | None:
        return read_steps(as_exported(self.replay), overflows=self.overflows)


class _ModuleTapping(Tapping):
    def read(self, attempts: int | None, *, by_layer: bool) -> TapResult:
        return read_twin_taps(self.replay, attempts=attempts, overflows=self.overflows)

    def improve(self, taps: TapResult, attempts: int | None, *, by_layer: bool, for_plots: bool) -> TapResult:
        return taps

    def read_steps(self) -> tuple[TapResult, int] | None:
        return None


_TAPPINGS = {Parts.OPERATORS: Tapping, Parts.FILE: _FileTapping, Parts.MODULES: _ModuleTapping}


def tapping_for(replay: Replay, *, overflows: bool) -> Tapping | None:
    """None if the call cannot be run here."""
    kind = _TAPPINGS.get(replay.parts)
    return kind(replay, overflows=overflows) if kind else None
