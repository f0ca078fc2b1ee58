"""Turns the desk into the two pieces of HTML that the browser shows: the bar, which is quick, and the page."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence

from workbench.results.errors import InputError
from workbench.ui import render
from workbench.ui.calls import Call
from workbench.ui.desk import Desk, Problem
from workbench.ui.pictures import Gallery
from workbench.ui.views import export, go_on, look, setup, sweep

_VIEWS = {"setup": setup.view, "look": look.view, "sweep": sweep.view, "go_on": go_on.view, "export": export.view}


def pages(desk: Desk) -> dict[str, tuple[str, bool]]:
    """Each tab's label, and whether there is anything to show under it."""
    return {
        "setup": ("Set up", True),
        "look": ("Look", desk.result is not None),
        "go_on": ("Go on", desk.inv is not None),
        "export": ("Export", desk.result is not None),
    }


def current(desk: Desk) -> str:
    name = desk.text("page")
    return name if pages(desk).get(name, ("", False))[1] else "setup"


def bar(desk: Desk) -> str:
    job = desk.job
    return render.html(
        "bar.html.j2",
        desk=desk,
        pages=pages(desk),
        page=current(desk),
        elapsed=_duration(time.monotonic() - job.began) if job else "",
        left=_duration(left) if job and (left := job.seconds_left) else "",
    )


def page(desk: Desk) -> str:
    name, gallery = current(desk), Gallery(desk)
    name = "sweep" if name == "look" and desk.inv is None else name
    try:
        body = render.html(f"{name}.html.j2", desk=desk, **_VIEWS[name](desk, gallery))
    except Exception as error:  # the other pages may still work
        body = render.html("problem.html.j2", problem=Problem.of(error))
    if not desk.text("code"):
        return body
    upcoming = None
    if name == "setup" and not desk.busy and desk.text("source") != "saved":
        with contextlib.suppress(InputError):
            upcoming = setup.call(desk)
    return render.html("code.html.j2", code=code(desk, gallery.calls, upcoming)) + body


def code(desk: Desk, figures: Sequence[Call] = (), upcoming: Call | None = None) -> str:
    done, drawn = [step.source for step in list(desk.steps)], [call.source() for call in figures]
    blocks = [
        ["import workbench as wb", *["from workbench import plots"] * bool(drawn)],
        done,
        ["# The figures on this page", *drawn] if drawn else [],
        ["# What Run will do", upcoming.source("inv")] if upcoming else [],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
