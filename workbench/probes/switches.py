"""Searches a vendor's own per-operator switches for the fewest that heal the model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from workbench.backends.protocol import Watchable
from workbench.probes.fault import Fault
from workbench.probes.races import exports
from workbench.probes.tools.question import Question, table
from workbench.probes.tools.search import smallest
from workbench.results.errors import UnavailableError
from workbench.results.records import Record, Workaround

QUESTION = Question("switches", "Does one of the vendor's per-operator switches heal it?")
_KNOWN = {"torch_fl": "FLAGOS_OP_{op}=cuda"}


def pattern_for(fault: Fault) -> str | None:
    spec = fault.target.spec
    return (spec.get("switches") or _KNOWN.get(spec.get("plugin"))) if fault.target.can(Watchable) else None


def vendor_switches(fault: Fault, *, pattern: str | None = None) -> Iterator[Record]:
    """`pattern` is NAME=VALUE, where {op} in the name stands for an operator: "addmm", or "add__Tensor"."""
    prepared, stage = fault.prepared, fault.stage
    pattern = pattern or pattern_for(fault)
    if not pattern or not fault.target.can(Watchable) or fault.status == "ok" or fault.dies:
        reason = "It needs a wrong output on an eager device, and a pattern such as switches=FLAGOS_OP_{op}=cuda."
        yield QUESTION.answer(prepared, stage, "not tested", reason)
        return
    with fault.target.session() as session:
        kernels = session.kernels(fault.subject.job)
    name, _, value = pattern.partition("=")
    spelled = [op.partition(".")[2].removesuffix(".default").replace(".", "__") for op in kernels]
    variables = [name.replace("{op}", op) for op in spelled]
    rows: list[dict[str, Any]] = []

    def heal(chosen: Sequence[str]) -> bool:
        prepared.progress(f"trying {len(chosen)} of the vendor's switches")
        env, own = dict.fromkeys(chosen, value), fault.target
        # A plugin is imported after torch. Without one, the switches are those of the vendor's torch itself.
        with own.with_late_env(env) if own.spec.get("plugin") else own.switched({}, env) as target:
            try:
                healed = not fault.shows(target=target)
            except UnavailableError:  # the other implementation lacks one of them
                healed = False
        rows.append({"set": ", ".join(chosen) if len(chosen) <= 3 else f"{len(chosen)} variables", "healed": healed})
        return healed

    # The culprit's own switch is the likeliest, and switching everything may fail for other reasons.
    guilty = {culprit.op.split(".")[1] for culprit in fault.culprits}
    likely = [variable for variable, op in zip(variables, spelled, strict=True) if any(g in op for g in guilty)]
    enough = next((chosen for chosen in (likely, variables) if chosen and heal(chosen)), [])
    found = smallest(enough, heal)
    yield table(prepared, stage, "switches", rows)
    if not found:
        yield QUESTION.answer(
            prepared, stage, "ruled out", f"It is not healed with all {len(variables)} set to {value}."
        )
        return
    yield QUESTION.answer(prepared, stage, "confirmed", f"{', '.join(found)} set to {value}, out of {len(variables)}.")
    yield Workaround(prepared.label, stage, "Use the vendor's other kernel", exports(dict.fromkeys(found, value)), "sh")
