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
from workbench.results.investigation import Investigation
from workbench.results.store import INVESTIGATION_LOG, SWEEP_LOG
from workbench.ui import variables
from workbench.ui.availability import BACKEND_CHECK
from workbench.ui.calls import Call, Variable
from workbench.ui.pictures import Gallery
from workbench.ui.state import PanelState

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


def view(state: PanelState, gallery: Gallery) -> dict[str, object]:
    case = _case_text(state)
    return {
        "sources": SOURCES,
        "catalogue": CATALOGUE,
        "case": case,
        "settings": _defaults(state, case),
        "backends": {name: BACKEND_CHECK.backends.get(name) for name in _names()},
        "check": BACKEND_CHECK,
        "dtypes": DTYPES,
        "budget": round(BUDGET),
        "saved": _saved() if state.text("source") == "saved" else [],
        **offered(state),
    }


def offered(state: PanelState) -> dict[str, Any]:
    """The notebook's models and inputs, each with a description, and the two that are chosen."""
    held = variables.notebook_variables() | state.given
    found: dict[str, Any] = {}
    for kind, fits in (("model", variables.is_model), ("inputs", variables.is_inputs)):
        chosen = state.text(kind)
        names = [name for name, value in held.items() if fits(value) or (name == chosen and name in state.given)]
        found[f"{kind}_options"] = {name: f"{name}: {variables.describe(held[name])}" for name in names}
        name = chosen if chosen in names else next(reversed(names), None)
        found[kind] = Variable(name, held[name]) if name else None
    found["takes_inputs"] = bool(found["model"]) and isinstance(found["model"].value, nn.Module | dict)
    return found


def notebook_case(state: PanelState) -> tuple[Variable[object], ...]:
    found = offered(state)
    if found["model"] is None:
        raise InputError("No variable of this notebook holds a model. Run a cell that makes a torch.nn.Module.")
    if found["takes_inputs"] and found["inputs"] is None:
        raise InputError("No variable of this notebook holds inputs. Run a cell such as: inputs = (torch.randn(2, 8),)")
    return (found["model"], found["inputs"]) if found["takes_inputs"] else (found["model"],)


def call(state: PanelState) -> Call[Investigation]:
    source, case, specs = state.text("source"), _case_text(state), _specs(state)
    files = _lines(state.text("files"))
    arguments: tuple[object, ...] = ()
    if source == "notebook":
        arguments = notebook_case(state)
    elif source != "none":
        if not case:
            raise InputError("No case is chosen. Pick one under Set up, or type its id or path.")
        arguments = (case, files) if files else (case,)
    prefix = f"set.{case}."
    typed = {key[len(prefix) :]: text.strip() for key, text in list(state.values.items()) if key.startswith(prefix)}
    return Call(
        "wb.investigate",
        investigate,
        *arguments,
        backend=specs[0] if len(specs) == 1 else specs,
        settings={key: literal(text) for key, text in typed.items() if text} or None,
        runs=literal(state.text("runs")) if state.text("runs") else None,
        reference=state.text("reference") or None,
        probes=() if state.text("verdict_only") else None,
        budget=literal(state.text("budget")) if state.text("budget") else None,
        out=state.text("out") or None,
    )


def run(state: PanelState) -> None:
    state.investigate(call(state))


def open_saved(state: PanelState, folder: str = "") -> None:
    folder = folder or state.text("folder")
    if not folder:
        raise InputError("No folder is given. Type the path of a saved investigation or sweep.")
    state.in_background("Opening", lambda: state.open(Call("wb.load", load, folder)))


def read_settings(state: PanelState) -> None:
    """Read the case's settings. The user must ask for it, since it runs a FILE.py or contacts the Hub."""
    case = _case_text(state)
    state.in_background("Reading the settings", lambda: state.settings.update({case: parameters(case)}))


def tick(state: PanelState, specs: list[str]) -> None:
    """Fill in the form with these backends."""
    known = _names()
    state.values |= {f"backend.{spec}": "on" for spec in specs if spec in known}
    state.values["specs"] = "\n".join(spec for spec in specs if spec not in known)


def _case_text(state: PanelState) -> str:
    source = state.text("source")
    if source == "catalogue":
        return state.text("catalogue") or next(iter(CATALOGUE))
    return state.text(source) if source in ("hub", "file") else ""


def _defaults(state: PanelState, case: str) -> dict[str, object] | None:
    if case in CATALOGUE and case not in state.settings:
        state.settings[case] = parameters(case)
    return state.settings.get(case)


def _names() -> list[str]:
    return [name for name in dict.fromkeys([*backend_names(), *list(BACKEND_CHECK.backends)]) if name != "recorded"]


def _specs(state: PanelState) -> list[str]:
    specs = []
    if state.text("source") != "none":
        chosen = [name for name in _names() if state.text(f"backend.{name}")] + _lines(state.text("specs"))
        shared = [state.text("dtype") and f"dtype={state.text('dtype')}", state.text("options")]
        for spec in chosen:
            name, _, own = spec.partition(",")
            # A SPEC's own keys come last, and so win. A recording's dtype is that of its files.
            specs.append(spec if name == "recorded" else ",".join(filter(None, [name, *shared, own])))
    if state.text("dumps"):
        specs.append(",".join(filter(None, [f"recorded,path={state.text('dumps')}", state.text("dump_options")])))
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
