"""Runs the model's own Python with its operator calls logged, to find a branch of its own or a call that raises."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from workbench.backends.protocol import Watchable
from workbench.backends.pytorch.call_log import CallLog, LoggedCall
from workbench.execution.plan.call import StageCall
from workbench.execution.sessions.job import CallResult
from workbench.execution.sessions.session import Session
from workbench.execution.sessions.target import Target
from workbench.graph.programs.source import source_line
from workbench.judging.branches import find_branch_point
from workbench.judging.replay import Replay
from workbench.judging.verdict.party import Branch
from workbench.results.errors import UnavailableError
from workbench.results.words import count


def find_branch(replay: Replay) -> Branch | None:
    """A path that the model takes only on this backend, and that is wrong when the CPU computes every operator."""
    info = replay.target.spec.info
    is_eager = replay.target.can(Watchable)
    device = (info.runs_module and info.device) or "cpu"
    if replay.dies or (is_eager and device == "cpu"):
        return None
    as_there = CallLog(device, True, as_if_compiled=not is_eager, as_if_exported=not info.runs_module)
    replay.plan.progress("comparing the calls that the model makes there with those on the CPU")
    try:
        is_wrong, there = _run_logged(replay, as_there)
        # One of torch's own kernels that only the device has may be what is wrong.
        if not is_wrong or any(call.stayed_on_device and call.op.startswith("aten.") for call in there):
            return None
        is_wrong, plain = _run_logged(replay, CallLog("cpu"))
    except UnavailableError:
        return None
    parting = None if is_wrong else find_branch_point(plain, there)
    if parting is None:
        return None
    if is_eager:
        where, usual = f"On {device}", "on the CPU"
    else:
        where = f"While it is {'compiled' if info.runs_module else 'exported'}"
        usual = "in a plain run on the CPU"
    kept = sorted({call.op for call in there if call.stayed_on_device})
    computed = f"every operator but {', '.join(kept)}" if kept else "every operator"
    if parting.is_rewired:
        calls = f"gives {parting.other[0].op} other tensors than {usual}"
    else:
        calls = f"calls {_spell(parting.other)} there, and {usual} {_spell(parting.plain)}"
    difference = f"{where} the model {calls}. That path is wrong even when torch computes {computed} on the CPU."
    return Branch(source_line(parting.line) or "a line of torch's own modules", difference)


def find_raising_call(target: Target, calls: Sequence[StageCall]) -> tuple[StageCall, LoggedCall] | None:
    """On an eager device, the first of these calls that raises, and the operator in it that does."""
    logged = target.replaced(CallLog, {"eager_device": target.backend.eager_device})
    with logged, logged.session() as session:
        for call in calls:
            session.load(call.job)
            try:
                if session.run(call.job).failure:
                    return None
            except UnavailableError:
                log = LoggedCall.read(session.inspect(call.job).facts)
                return (call, log[-1]) if log and log[-1].raised else None
    return None


def _run_logged(replay: Replay, log: CallLog) -> tuple[bool, list[LoggedCall]]:
    """Whether the output is wrong, and the calls that led to it."""
    calls: list[LoggedCall] = []

    def make_call(session: Session, call: StageCall, is_last: bool) -> CallResult:
        result = session.run(call.job)
        if result.failure:
            raise UnavailableError(result.detail)
        if is_last:
            calls[:] = LoggedCall.read(session.inspect(call.job).facts)
        return result

    logged = dataclasses.replace(
        replay.under(dataclasses.replace(replay.conditions, rate=1.0, attempts_per_process=1, memory_fill=None)),
        change_backend=lambda target: target.replaced(CallLog, vars(log)),
        make_call=make_call,
    )
    return logged.run().failed, calls


def _spell(calls: Sequence[LoggedCall]) -> str:
    if not calls:
        return "no operator"
    first = f"{calls[0].op}({calls[0].arguments})"
    return f"{first} and {count(len(calls) - 1, 'more operator')}" if calls[1:] else first
