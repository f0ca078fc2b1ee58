"""Finds the order in which a file takes a case's keyword inputs, where the file does not name them.

An export takes them in the order of the call that it was made with, which the case need not have kept.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from workbench.execution.cache import content_key
from workbench.execution.packing.model import PackedModel
from workbench.execution.plan.call import StageCall
from workbench.execution.plan.setup import Setup
from workbench.execution.sessions.job import Job
from workbench.execution.user_files.ports import Given, check_inputs, match_inputs
from workbench.formats.protocol import ModelFile
from workbench.numerics.metrics import difference
from workbench.results.errors import InputError, UnavailableError
from workbench.worker.protocol.forms import FileForm
from workbench.worker.wiring import picked_tensors

_MOST_LOOKED_AT, _MOST_RUN = 5040, 24  # These are all the orders of seven inputs, and of four.
# Another order than that of `forward` is taken only if it comes this many times nearer to the reference.
_CLEARLY_BETTER = 10


class InputOrders:
    """Finding an order may take many runs, so it is found once for each file and stage."""

    def __init__(self, packed: PackedModel, setup: Setup) -> None:
        self.packed, self.setup = packed, setup
        self._found: dict[tuple[Path, str], tuple[int, ...]] = {}

    def of(
        self, file: ModelFile, call: StageCall, given: Sequence[Given], unused: Collection[int]
    ) -> tuple[int, ...] | None:
        """For each input of the file, which of those `given` it gets. None if the case or file leaves no choice."""
        keywords = self.packed.keywords(call.stage, call.sample)
        if len(keywords) < 2:
            return None
        if (file.path, call.stage) not in self._found:
            orders = list(itertools.islice(_fitting_orders(file, given, unused, keywords), _MOST_RUN))
            if not orders:
                return None
            chosen = orders[0]
            if len(orders) > 1:
                chosen = _nearest_to_the_reference(file, call, orders, self.setup)
                names = ", ".join(given[index].name for index in chosen)
                fact = f"{names}: the file does not name them, and no order fits it better"
                self.setup.notes.facts["order of inputs"] = fact
            self._found[file.path, call.stage] = chosen
        return self._found[file.path, call.stage]


def _fitting_orders(
    file: ModelFile, given: Sequence[Given], unused: Collection[int], keywords: Sequence[Sequence[int]]
) -> Iterator[tuple[int, ...]]:
    """Each order whose dtypes and shapes the file takes. That of `forward` is first, and the case's own is next."""
    positional = sorted({*range(len(given))} - {index for keyword in keywords for index in keyword})
    others = itertools.islice(itertools.permutations(keywords), _MOST_LOOKED_AT)
    seen = set()
    for groups in itertools.chain([keywords, sorted(keywords, key=list)], others):
        arranged = [*positional, *(index for group in groups for index in group)]
        try:
            places = match_inputs(file, [given[index] for index in arranged], [arranged.index(i) for i in unused])
            order = tuple(arranged[place] for place in places)
            check_inputs(file, order, given, "")
        except InputError:
            continue
        if order not in seen:
            seen.add(order)
            yield order


def _nearest_to_the_reference(
    file: ModelFile, call: StageCall, orders: Sequence[tuple[int, ...]], setup: Setup
) -> tuple[int, ...]:
    errors = {order: _error(file, call, order, setup) for order in orders}
    best = min(orders, key=errors.__getitem__)
    return best if errors[best] * _CLEARLY_BETTER < errors[orders[0]] else orders[0]


def _error(file: ModelFile, call: StageCall, order: tuple[int, ...], setup: Setup) -> float:
    """Of the worst output. Each order gets a fresh process, since a wrong one may crash, or leave state behind."""
    setup.progress(f"finding the order in which {file.path.name} takes its inputs")
    form = FileForm(str(file.path))
    job = Job(
        content_key(repr(form)), form, picked_tensors(call.job.inputs, order), call.job.cpu_seconds, lasting=False
    )
    try:
        with setup.target.session() as session:
            outputs = session.run(job).outputs
    except UnavailableError:
        return float("inf")
    errors = []
    for floor in (call.floors or ())[: call.returned]:
        alike = [difference(output, floor.expected).error for output in outputs if output.shape == floor.expected.shape]
        if finite := [error for error in alike if error >= 0]:
            errors.append(min(finite))
    return max(errors, default=float("inf"))
