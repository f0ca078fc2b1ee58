"""Does waiting after every operator, one thread, or no memory pooling heal the fault?"""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping

from workbench.backends.protocol import Switch, Switchable, Watchable
from workbench.probes.fault import Fault, Showing
from workbench.probes.tools.question import Question, table
from workbench.results.errors import UnavailableError
from workbench.results.records import Record, Workaround

QUESTION = Question("races", "Is it a race: does synchronising, one thread or unpooled memory heal it?")
SYNCHRONISING = "synchronising after every operator"


def races(fault: Fault) -> Iterator[Record]:
    prepared, stage = fault.prepared, fault.stage
    if fault.status == "ok":
        yield QUESTION.answer(prepared, stage, "not tested", "There is no fault to heal.")
        return
    results: dict[str, Showing] = {}
    if fault.target.can(Watchable) and fault.target.backend.eager_device != "cpu":
        prepared.progress(SYNCHRONISING)
        results[SYNCHRONISING] = fault.shows(fault.plainly(synchronize=True))
    for switch in switches(fault, "race", "memory"):
        try:
            results[switch.title] = with_switch(fault, switch)
        except UnavailableError:
            continue
        if not results[switch.title]:
            yield as_workaround(fault, switch)
    if not results:
        yield QUESTION.answer(prepared, stage, "not tested", "This engine offers none of those settings.")
        return
    rows = [{"change": title, "healed": not showing, "runs": showing.tries} for title, showing in results.items()]
    yield table(prepared, stage, "races", rows)
    if healing := [f"{title} ({showing})" for title, showing in results.items() if not showing]:
        yield QUESTION.answer(prepared, stage, "confirmed", f"It is healed by {', and by '.join(healing)}.")
    else:
        yield QUESTION.answer(prepared, stage, "ruled out", f"It still fails after {', and after '.join(results)}.")


def switches(fault: Fault, *about: str) -> list[Switch]:
    target = fault.target
    return [s for s in target.backend.switches(target.facts) if s.about in about] if target.can(Switchable) else []


def with_switch(fault: Fault, switch: Switch) -> Showing:
    fault.prepared.progress(switch.title)
    with fault.target.switched(switch.options, switch.env) as target:
        return fault.shows(target=target)


def as_workaround(fault: Fault, switch: Switch) -> Workaround:
    code, language = (switch.code, "python") if switch.code else (exports(switch.env), "sh")
    return Workaround(fault.prepared.label, fault.stage, f"Healed by {switch.title}", code, language)


def exports(variables: Mapping[str, str]) -> str:
    return "\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items())
