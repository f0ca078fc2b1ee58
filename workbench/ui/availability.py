"""Which backends work here. Finding out starts each one, so it is done in the background, once for all panels."""

from __future__ import annotations

import time
from weakref import WeakSet

from workbench.execution.sessions.survey import Availability, survey
from workbench.ui.state import PanelState


class BackendCheck:
    def __init__(self) -> None:
        self.backends: dict[str, Availability] = {}
        self.checking = False
        self._checked = False
        self._states: WeakSet[PanelState] = WeakSet()

    def watch(self, state: PanelState) -> None:
        self._states.add(state)
        if not self._checked:
            self.check(state)

    def check(self, state: PanelState) -> None:
        self._states.add(state)
        if not self.checking:
            self.checking = True
            self._checked = True
            self.backends = {}
            state.in_background("", self._survey)

    def _survey(self) -> None:
        try:
            for found in survey():
                self.backends[found.name] = found
                self._tell()
                while any(state.busy for state in list(self._states)):  # the user's run comes first
                    time.sleep(0.2)
        finally:
            self.checking = False
            self._tell()

    def _tell(self) -> None:
        for state in list(self._states):
            if state.text("page") == "setup":
                state.changed()


BACKEND_CHECK = BackendCheck()
