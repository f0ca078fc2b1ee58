"""Writes a failing call as repro.html, for an engine that runs in a browser, and opens that both ways."""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from dataclasses import dataclass

import jinja2
import torch

from workbench.backends.protocol import PageResult
from workbench.formats.onnx.anonymous import anonymous_model
from workbench.formats.onnx.format import ONNX
from workbench.formats.registry import file_in
from workbench.judging.replay import Replay
from workbench.numerics.formats import dtype_name
from workbench.probes.base.fault import Fault, ProbeResults, Question
from workbench.results.errors import UnavailableError
from workbench.results.records import Reproducer

_ON_CPU = "#cpu"
_MOST_BYTES = 10 << 20  # of its model and tensors. GitHub takes no attachment over 25 MB.
_MOST_LAUNCHES = 20
_SECONDS_TO_START = 60


@dataclass(frozen=True)
class _Tensor:
    type: str
    dims: list[int]
    hex: str

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Tensor:
        return cls(dtype_name(tensor.dtype), list(tensor.shape), tensor.contiguous().numpy().tobytes().hex())


def page_reproducer(
    fault: Fault, question: Question, small: Replay, tolerance: float, record: Reproducer
) -> ProbeResults:
    """`small` runs the reduced case, whose values are random. `record` has all but the page and what it shows."""
    fault.plan.progress("opening the reproducer on the engine and on the CPU")
    try:
        html = _written(small, tolerance)
    except UnavailableError as error:
        yield fault.answer(question, "not tested", str(error))
        return
    for _ in range(min(_MOST_LAUNCHES, math.ceil(small.attempts_needed / small.conditions.attempts_per_process))):
        if (on_engine := _opened(html, "", small)).outcome != "right":
            break
    if on_engine.outcome != "wrong":
        yield fault.answer(question, "undecided", f"With random values, the page says: {on_engine.text}")
        return
    on_cpu = _opened(html, _ON_CPU, small)
    if on_cpu.outcome == "right":
        control = f"and is right with {_ON_CPU} after its address, on the CPU kernels"
    elif on_cpu.outcome == "wrong" and _fails_on_cpu(small):
        control = "as the CPU kernels do too; the expected values are exact"
    else:
        yield fault.answer(question, "undecided", f"With {_ON_CPU}, the page says: {on_cpu.text}")
        return
    summary = f"The page runs {record.summary}. Open it in a browser: it shows the fault, {control}."
    yield fault.answer(question, "confirmed", summary)
    yield dataclasses.replace(record, code=html, summary=summary, prints=on_engine.text, language="html")


def _written(small: Replay, tolerance: float) -> str:
    job, source = small.call.job, small.target.backend.page_source()
    earlier = [call.job for call in small.earlier]
    if any(each.key != job.key or each.state for each in earlier):
        raise UnavailableError("The fault needs earlier calls of another model or with state, which no page repeats.")
    if small.conditions.status == "hang" and source.options["executionProviders"] == ["wasm"]:
        raise UnavailableError("A hang on the CPU would freeze the page that shows it.")
    model, nodes = anonymous_model(file_in(small.target.built(job), ONNX))
    calls = [[*each.inputs, *each.state.values()] for each in (*earlier, job)]
    expected = [
        floor.expected.to(torch.float32 if floor.dtype in (torch.float16, torch.float32) else torch.float64)
        for floor in small.call.floors or ()
    ]
    if len(model) + sum(tensor.nbytes for call in (*calls, expected) for tensor in call) > _MOST_BYTES:
        raise UnavailableError(f"The failing part has over {_MOST_BYTES >> 20} MB of values, too much for one page.")
    return _template().render(
        source=source,
        in_software=small.target.spec.get("device") == "software",
        nodes=nodes,
        model=model.hex(),
        calls=[[vars(_Tensor.of(tensor)) for tensor in call] for call in calls],
        expected=[vars(_Tensor.of(tensor)) for tensor in expected],
        tolerance=float(f"{min(tolerance, 1e30):.2g}"),
        repeats=small.conditions.attempts_per_process,
        status=small.conditions.status,
        seconds=round(small.target.timeout(job, False)),
        needs_reloading=small.conditions.rate < 1,
    )


def _opened(html: str, fragment: str, small: Replay) -> PageResult:
    target = small.target
    end = time.monotonic() + _SECONDS_TO_START + target.timeout(small.call.job, True)

    def check() -> None:
        target.clock.check()
        if time.monotonic() > end:
            raise UnavailableError("The reproducer's page gave no answer.")

    return target.backend.open_page(html, fragment, target.reach_host(), check)


def _fails_on_cpu(small: Replay) -> bool:
    """By our own judgement, so that a page which is wrong whatever it runs on does not pass for a reproducer."""
    return small.switched(small.target.backend.cpu_switch()).run().failed


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("workbench.probes.scripts")
    environment = jinja2.Environment(
        loader=loader, undefined=jinja2.StrictUndefined, autoescape=True, trim_blocks=True, keep_trailing_newline=True
    )
    return environment.get_template("page.html.j2")
