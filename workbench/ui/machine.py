"""Which backends work here. Finding out starts each one, so it is done in the background, once for all panels."""

from __future__ import annotations

import time
from weakref import WeakSet

from workbench.execution.survey import Availability, survey
from workbench.ui.desk import Desk


class Machine:
    def __init__(self) -> None:
        self.backends: dict[str, Availability] = {}
        self.checking = False
        self._checked = False
        self._desks: WeakSet[Desk] = WeakSet()

    def watch(self, desk: Desk) -> None:
        self._desks.add(desk)
        if not self._checked:
            self.check(desk)

    def check(self, desk: Desk) -> None:
        self._desks.add(desk)
        if not self.checking:
            self.checking, self._checked, self.backends = True, True, {}
            desk.chore("", self._survey)

    def _survey(self) -> None:
        try:
            for found in survey():
                self.backends[found.name] = found
                self._tell()
                while any(desk.busy for desk in list(self._desks)):  # the user's run comes first
                    time.sleep(0.2)
        finally:
            self.checking = False
            self._tell()

    def _tell(self) -> None:
        for desk in list(self._desks):
            if desk.text("page") == "setup":
                desk.changed()


MACHINE = Machine()
