"""Set up: from the form to one call of `wb.investigate`."""

from __future__ import annotations

import os
from datetime import datetime
from pathlib import Path
from typing import Any

from torch import nn

from workbench.api.investigate import investigate
from workbench.api.saved import load
from workbench.backends.registry import backend_names
from workbench.backends.spec import literal
from workbench.cases.load import CATALOGUE, parameters
from workbench.investigation.request import BUDGET
from workbench.results.errors import InputError
from workbench.results.store import INVESTIGATION_LOG, SWEEP_LOG
from workbench.ui import variables
from workbench.ui.calls import Call, Name
from workbench.ui.desk import Desk
from workbench.ui.machine import MACHINE
from workbench.ui.pictures import Gallery

SOURCES = {
    "catalogue": "Catalogue",
    "hub": "Hugging Face",
    "file": "File",
    "notebook": "This notebook",
    "none": "Dumps alone",
    "saved": "Saved result",
}
DTYPES = {"": "the model's own", "float32": "float32", "float16": "float16", "bfloat16": "bfloat16"}
_MOST_SAVED = 12


def view(desk: Desk, gallery: Gallery) -> dict[str, Any]:
    case = _case_text(desk)
    return {
        "sources": SOURCES,
        "catalogue": CATALOGUE,
        "case": case,
        "settings": _defaults(desk, case),
        "backends": {name: MACHINE.backends.get(name) for name in _names()},
        "machine": MACHINE,
        "dtypes": DTYPES,
        "budget": round(BUDGET),
        "saved": _saved() if desk.text("source") == "saved" else [],
        **offered(desk),
    }


def offered(desk: Desk) -> dict[str, Any]:
    """The notebook's models and inputs, each with a description, and the two that are chosen."""
    held = variables.notebook_variables() | desk.given
    found: dict[str, Any] = {}
    for kind, fits in (("model", variables.is_model), ("inputs", variables.is_inputs)):
        chosen = desk.text(kind)
        names = [name for name, value in held.items() if fits(value) or (name == chosen and name in desk.given)]
        found[f"{kind}_options"] = {name: f"{name}: {variables.describe(held[name])}" for name in names}
        name = chosen if chosen in names else next(reversed(names), None)
        found[kind] = Name(name, held[name]) if name else None
    found["takes_inputs"] = bool(found["model"]) and isinstance(found["model"].value, nn.Module | dict)
    return found


def notebook_case(desk: Desk) -> tuple[Name, ...]:
    found = offered(desk)
    if found["model"] is None:
        raise InputError("No variable of this notebook holds a model. Run a cell that makes a torch.nn.Module.")
    if found["takes_inputs"] and found["inputs"] is None:
        raise InputError("No variable of this notebook holds inputs. Run a cell such as: inputs = (torch.randn(2, 8),)")
    return (found["model"], found["inputs"]) if found["takes_inputs"] else (found["model"],)


def call(desk: Desk) -> Call:
    source, case, specs = desk.text("source"), _case_text(desk), _specs(desk)
    files = _lines(desk.text("files"))
    arguments: tuple[Any, ...] = ()
    if source == "notebook":
        arguments = notebook_case(desk)
    elif source != "none":
        if not case:
            raise InputError("No case is chosen. Pick one under Set up, or type its id or path.")
        arguments = (case, files) if files else (case,)
    prefix = f"set.{case}."
    typed = {key[len(prefix) :]: text.strip() for key, text in list(desk.values.items()) if key.startswith(prefix)}
    return Call(
        "wb.investigate",
        investigate,
        *arguments,
        backend=specs[0] if len(specs) == 1 else specs,
        settings={key: literal(text) for key, text in typed.items() if text} or None,
        runs=literal(desk.text("runs")) if desk.text("runs") else None,
        reference=desk.text("reference") or None,
        probes=() if desk.text("verdict_only") else None,
        budget=literal(desk.text("budget")) if desk.text("budget") else None,
        out=desk.text("out") or None,
    )


def run(desk: Desk) -> None:
    desk.investigate(call(desk))


def open_saved(desk: Desk, folder: str = "") -> None:
    folder = folder or desk.text("folder")
    if not folder:
        raise InputError("No folder is given. Type the path of a saved investigation or sweep.")
    desk.chore("Opening", lambda: desk.open(Call("wb.load", load, folder)))


def read_settings(desk: Desk) -> None:
    """On request only, since it runs a FILE.py or asks the Hub."""
    case = _case_text(desk)
    desk.chore("Reading the settings", lambda: desk.settings.update({case: parameters(case)}))


def tick(desk: Desk, specs: list[str]) -> None:
    """Fill in the form with these backends."""
    known = _names()
    desk.values |= {f"backend.{spec}": "on" for spec in specs if spec in known}
    desk.values["specs"] = "\n".join(spec for spec in specs if spec not in known)


def _case_text(desk: Desk) -> str:
    source = desk.text("source")
    if source == "catalogue":
        return desk.text("catalogue") or next(iter(CATALOGUE))
    return desk.text(source) if source in ("hub", "file") else ""


def _defaults(desk: Desk, case: str) -> dict[str, Any] | None:
    if case in CATALOGUE and case not in desk.settings:
        desk.settings[case] = parameters(case)
    return desk.settings.get(case)


def _names() -> list[str]:
    return [name for name in dict.fromkeys([*backend_names(), *list(MACHINE.backends)]) if name != "recorded"]


def _specs(desk: Desk) -> list[str]:
    specs = []
    if desk.text("source") != "none":
        chosen = [name for name in _names() if desk.text(f"backend.{name}")] + _lines(desk.text("specs"))
        shared = [desk.text("dtype") and f"dtype={desk.text('dtype')}", desk.text("options")]
        for spec in chosen:
            name, _, own = spec.partition(",")
            # A SPEC's own keys come last, and so win. A recording's dtype is that of its files.
            specs.append(spec if name == "recorded" else ",".join(filter(None, [name, *shared, own])))
    if desk.text("dumps"):
        specs.append(",".join(filter(None, [f"recorded,path={desk.text('dumps')}", desk.text("dump_options")])))
    if not specs:
        raise InputError("No backend is chosen. Under Set up, tick one, type a SPEC, or give an app's dumps.")
    return specs


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


def _saved() -> list[dict[str, str]]:
    """The newest results in and under the working folder, where `investigate` and `sweep` put them."""
    logs = [
        log
        for name in (INVESTIGATION_LOG, SWEEP_LOG)
        for pattern in (f"*/{name}", f"investigations/*/{name}")
        for log in Path().glob(pattern)
        if os.path.isfile(log)
    ]
    return [
        {
            "folder": str(log.parent),
            "kind": "sweep" if log.name == SWEEP_LOG else "investigation",
            "when": f"{datetime.fromtimestamp(log.stat().st_mtime):%Y-%m-%d %H:%M}",
        }
        for log in sorted(logs, key=os.path.getmtime, reverse=True)[:_MOST_SAVED]
    ]
