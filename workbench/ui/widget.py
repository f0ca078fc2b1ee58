"""The one widget: it shows the desk, and carries what the user does back to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from workbench.results.errors import InputError
from workbench.ui import screen
from workbench.ui.desk import Desk, Problem
from workbench.ui.machine import MACHINE
from workbench.ui.painter import Painter
from workbench.ui.uploads import Upload
from workbench.ui.views import export, go_on, setup, sweep

_STATIC = Path(__file__).with_name("static")
_SHEETS = (Path(__file__).parents[1] / "report" / "templates" / "parts.css", _STATIC / "panel.css")
_ACTIONS: dict[str, Callable[..., None]] = {
    "run": setup.run,
    "stop": Desk.stop,
    "open": setup.open_saved,
    "read-settings": setup.read_settings,
    "check-backends": MACHINE.check,
    "open-point": sweep.open_point,
    "back": sweep.back,
    "probe": go_on.probe,
    "pin": go_on.pin,
    "rerun": go_on.rerun,
    "dismiss": lambda desk: None,
}


class PanelWidget(anywidget.AnyWidget):
    _esm = (_STATIC / "panel.js").read_text(encoding="utf-8")
    _css = "\n".join(sheet.read_text(encoding="utf-8") for sheet in _SHEETS)

    # Each holds HTML, and the stamp of the last message that it reflects: an older one must not undo newer typing.
    bar = traitlets.Dict().tag(sync=True)
    page = traitlets.Dict().tag(sync=True)

    def __init__(self) -> None:
        super().__init__()
        self.desk = Desk(self._changed)
        self.painters = (Painter(self._paint_bar), Painter(self._paint_page))
        self._stamp = 0
        self._in_browser = False
        self._uploads: dict[str, Upload] = {}
        self.on_msg(lambda _, message, buffers: self.receive(message, buffers))

    def receive(self, message: dict[str, Any], buffers: Sequence[Any] = ()) -> None:
        desk = self.desk
        self._in_browser = True
        try:
            desk.values.update({str(name): str(value) for name, value in message.get("set", {}).items()})
            if action := message.get("do"):
                desk.problem, desk.notice = None, ""
                if desk.job and not desk.job.alive:
                    desk.job = None
                self._do(action, message, buffers)
            elif screen.current(desk) == "setup":
                MACHINE.watch(desk)
        except Exception as error:
            desk.problem = Problem.of(error)
        self._stamp = message.get("stamp", self._stamp)
        if "ask" in message:
            self.send({"answer": message["ask"], "ok": desk.problem is None})
        desk.changed()

    def paint_now(self) -> None:
        self.bar = {"html": screen.bar(self.desk), "stamp": self._stamp}
        self._paint_page()

    def _do(self, action: str, message: dict[str, Any], buffers: Sequence[Any]) -> None:
        arguments = message.get("with", {})
        if action == "download":
            export.download(self.desk, lambda name, data: self.send({"save": name, "view": message["view"]}, [data]))
        elif action == "upload":
            self._upload(buffers[0] if buffers else b"", **arguments)
        else:
            _ACTIONS[action](self.desk, **arguments)

    def _upload(self, chunk: Any, batch: str, field: str, name: str, offset: int, share: float, last: bool) -> None:
        self.desk.doing = ""
        if batch not in self._uploads:
            self._uploads[batch] = Upload()
        upload = self._uploads[batch]
        upload.write(name, offset, chunk)
        if not last:
            self.desk.doing = f"Uploading {name} ({share:.0%} of all)"
            return
        files = self._uploads.pop(batch).files
        if field == "files":
            self.desk.values[field] = "\n".join(map(str, files))
        elif field == "dumps":
            alone = len(files) == 1 and "," not in files[0].name  # a comma may end the path within a SPEC
            self.desk.values[field] = str(files[0] if alone else upload.folder)
        else:
            raise InputError(f"{field} takes no upload.")

    def _changed(self, urgent: bool, whole: bool) -> None:
        if self._in_browser:  # a notebook that CI executes has nobody to draw each run for
            for painter in self.painters[: 1 + whole]:
                painter.request(urgent=urgent)

    def _paint_bar(self) -> None:
        stamp = self._stamp
        self.bar = {"html": screen.bar(self.desk), "stamp": stamp}
        if self.desk.busy:  # the clock goes on between events
            self.painters[0].request(urgent=False)

    def _paint_page(self) -> None:
        stamp = self._stamp
        self.page = {"html": screen.page(self.desk), "stamp": stamp}
