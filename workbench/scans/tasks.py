"""A scan's work, as tasks that any machine can run: all that they need comes with them, and all goes back."""

from __future__ import annotations

import dataclasses
import functools
import gc
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from workbench.cases.case import Case
from workbench.cases.load import load_case
from workbench.environment.redact import redact
from workbench.execution.machine import describe_machine
from workbench.numerics.formats import parse_dtype
from workbench.results.errors import InputError, WorkbenchError
from workbench.results.investigation import Investigation
from workbench.results.records import Engine, Environment
from workbench.results.scan import Cell, OperatorResult
from workbench.scans.batches import turn_on_the_device
from workbench.scans.bench import Bench, bench_for
from workbench.scans.cases import catalogue
from workbench.scans.cases.case import OperatorCase
from workbench.scans.cases.from_model import ModelCall, calls_of
from workbench.scans.confirming import Confirmation
from workbench.scans.request import DTYPES, ScanRequest
from workbench.scans.search import Outcome, Search
from workbench.scans.tally import tally

_ROUNDING_DECIDES = "rounding alone decides its output"


@dataclass(frozen=True)
class Survey:
    """What there is to scan, and on what."""

    engine: Engine
    environment: Environment
    cells: Mapping[Cell, Sequence[ModelCall]]  # each with a model's calls, if the scan is of one


@dataclass(frozen=True)
class OperatorTask:
    request: ScanRequest
    cell: Cell
    calls: Sequence[ModelCall]
    were_healthy: tuple[str, ...]  # the keys of its healthy cases in the known scan, if it was faulty there
    write_reports: Callable[[Investigation], None]


@dataclass(frozen=True)
class OperatorDone:
    result: OperatorResult
    files: Mapping[str, bytes] = field(default_factory=dict)  # of its faults' investigations


def survey(request: ScanRequest) -> Survey:
    """Raises if the request names what there is not, or the backend cannot run here."""
    cells = _cells_of_a_model(request) if request.source else _cells(request)
    if not cells:
        raise InputError(
            f"None of those operators can be scanned in {', '.join(request.dtypes or DTYPES)}. Choose another dtype."
        )
    target = bench_for(request).target
    facts = {name: redact(fact) for name, fact in target.facts.items()}
    engine = Engine(
        redact(str(request.spec)),
        facts.pop("engine", request.spec.name),
        facts.pop("device", "not named by the backend"),
        simulated=facts.pop("simulated", "no").lower() not in ("", "no", "false", "0"),
        facts=facts,
    )
    return Survey(engine, describe_machine([target.spec.info]), cells)


def _cells(request: ScanRequest) -> dict[Cell, Sequence[ModelCall]]:
    names = catalogue.chosen(catalogue.operator_names(), request.ops)
    pairs = ((name, dtype) for name in names for dtype in request.dtypes or DTYPES)
    return {(name, dtype): () for name, dtype in pairs if catalogue.has_dtype(name, parse_dtype(dtype))}


def _cells_of_a_model(request: ScanRequest) -> dict[Cell, Sequence[ModelCall]]:
    assert request.source
    case = load_case(request.source, request.settings)
    if not isinstance(case, Case):
        raise InputError(f"{request.source_name} is a file with no torch model. Pass the model that it was made from.")
    calls = calls_of(case, tuple(map(parse_dtype, request.dtypes)))
    names = catalogue.chosen(list(dict.fromkeys(name for name, _ in calls)), request.ops)
    return {cell: calls[cell] for cell in sorted(calls) if cell[0] in names}


def scan_operator(task: OperatorTask) -> OperatorDone:
    began = time.monotonic()
    bench = bench_for(task.request)
    try:
        done = _scan(task, bench)
    except WorkbenchError:
        raise
    except Exception as error:  # A bug of ours on one odd operator must not end a night's work.
        bench.rest()
        reason = f"The workbench failed on it, which says nothing of the backend ({type(error).__name__}: {error})."
        done = OperatorDone(OperatorResult(*task.cell, "inconclusive", reason))
    _spare_the_collector()
    seconds = round(time.monotonic() - began, 3)
    return OperatorDone(
        dataclasses.replace(done.result, reason=redact(done.result.reason), seconds=seconds), done.files
    )


def fallbacks_of(task: OperatorTask) -> list[Callable[[], OperatorDone]]:
    """For a task that kills its process. Probes try odd sizes on the CPU, where a kernel may crash on them."""
    without_probes = dataclasses.replace(task, request=dataclasses.replace(task.request, probes=()))
    lost = OperatorResult(*task.cell, "inconclusive", "The workbench died of it, which says nothing of the backend.")
    return [functools.partial(scan_operator, without_probes), functools.partial(OperatorDone, lost)]


@functools.cache
def _spare_the_collector() -> None:
    """PyTorch's samples are a million lasting objects, which each full collection would go through."""
    gc.freeze()


def _scan(task: OperatorTask, bench: Bench) -> OperatorDone:
    request, (op, dtype) = task.request, task.cell
    widest = parse_dtype(bench.target.spec.info.dtype_changes.get("int64", "int64"))
    largest = 2**24 if widest.is_floating_point else torch.iinfo(widest).max
    maker = catalogue.CaseMaker(op, parse_dtype(dtype), request.seed, bench.narrow, largest)
    cases = maker.cases_of_model(task.calls) if task.calls else maker.own_cases()
    left_out = maker.left_out
    if not bench.runner.is_eager:
        left_out["it takes no tensor, so an exporter may compute it beforehand"] += sum(not c.inputs for c in cases)
        cases = [case for case in cases if case.inputs]

    search = Search(bench.runner, bench.screen)
    if cases:
        search.run(cases)
    confirmation = Confirmation(
        bench.target.spec, f"{op} {dtype}", request.probes, request.budget, task.write_reports, bench.control
    )
    if search.suspicions:
        bench.rest()
        with turn_on_the_device(bench.target):
            confirmation.run(search.suspicions, task.were_healthy)

    outcomes: dict[OperatorCase, Outcome] = {}
    for case in cases:
        outcome = confirmation.outcomes.get(case, search.outcomes[case])
        if outcome.verdict == "healthy" and case.rounding_decides:
            left_out[_ROUNDING_DECIDES] += 1
        else:
            outcomes[case] = outcome
    result = tally(task.cell, outcomes, left_out, confirmation.faults)
    return OperatorDone(dataclasses.replace(result, builds=search.builds), confirmation.files)
