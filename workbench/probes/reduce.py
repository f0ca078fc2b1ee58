"""Produces repro.py, and runs it both ways in fresh processes before calling it a reproducer."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from workbench.backends.protocol import Scripted
from workbench.graph import cut
from workbench.graph.serial import graph_to_json
from workbench.graph.source import variable_names
from workbench.numerics.floor import error_of
from workbench.numerics.formats import is_inexact
from workbench.numerics.layout import digest
from workbench.probes.fault import Fault, Piece, judge
from workbench.probes.tools.question import Question
from workbench.probes.tools.script import DATA_FILE, secret_variables, write_script
from workbench.probes.tools.shrinking import Synthetic, reduce_piece
from workbench.results.records import Record, Reproducer
from workbench.results.words import count

QUESTION = Question("reduce", "Does it reproduce in a few lines, without the model's weights or inputs?")


def reproduce(fault: Fault, *, real_values: bool = False) -> Iterator[Record]:
    """`real_values` allows saving the operator's real inputs and weights, for a fault that needs them."""
    prepared, stage, piece = fault.prepared, fault.stage, fault.piece
    if piece is None or not fault.target.can(Scripted):
        reason = (
            "No small part of the model was found to fail alone." if piece is None else "This backend has no recipe."
        )
        yield QUESTION.answer(prepared, stage, "not tested", reason)
        return
    reduced = reduce_piece(fault)
    if reduced is None and not real_values:
        evidence = (
            "The fault needs the real values: no random tensors brought it out. They may be private, so they are saved "
            "only when asked: wb.probe(investigation, 'reduce', real_values=True)."
        )
        yield QUESTION.answer(prepared, stage, "ruled out", evidence)
        return

    case = reduced.case if reduced else None
    piece = case.piece(piece) if case else piece
    code, statuses = _verified(fault, piece, case)
    if statuses != (1, 0):
        evidence = f"The script exited {statuses[0]} on the engine and {statuses[1]} with --cpu, not 1 and 0."
        yield QUESTION.answer(prepared, stage, "undecided", evidence)
        return
    operators = len(cut.observable(piece.graph))
    shapes = ", ".join(str(piece.graph.layouts[name]) for name in piece.graph.inputs)
    values = "seeded random values" if case else f"the real values, in {DATA_FILE}"
    summary = f"{count(operators, 'operator')} on {shapes}, with {values}. It exits 1 on the engine and 0 with --cpu."
    if case is None:
        _save_real_values(piece, prepared.folder)
    yield QUESTION.answer(prepared, stage, "confirmed" if case else "ruled out", summary)
    yield Reproducer(prepared.label, stage, code, operators, summary, _saved(fault, piece) if case else None)


def _verified(fault: Fault, piece: Piece, case: Synthetic | None) -> tuple[str, tuple[int, ...]]:
    tolerance = _tolerance(fault, piece)
    target, secrets = fault.target, secret_variables(fault.target.spec.env)
    with tempfile.TemporaryDirectory(dir=target.blobs.folder) as folder:
        path = Path(folder, "repro.py")
        if case is None:
            _save_real_values(piece, path.parent)
        for plain in (False, True):
            fault.prepared.progress("running the reproducer on the engine and on the CPU")
            code = write_script(fault, piece, case, tolerance, plain=plain)
            path.write_text(code, encoding="utf-8")
            statuses = target.run_script(path, secrets)
            if 3 not in statuses:  # else a public function may take other arguments than its operator
                break
    return code, statuses


def _tolerance(fault: Fault, piece: Piece) -> float:
    """Midway, by ratio, between what rounding explains and what the engine did."""
    small = fault.of_piece(piece)
    floors = small.subject.floors or ()
    if fault.dies:
        return math.inf
    allowed = max((max(floor.worst, 4 * floor.noise) for floor in floors if is_inexact(floor.dtype)), default=0.0)
    for outcome in small.attempts(small.plainly()):
        if judge(outcome, floors, small.bar)[0] and len(outcome.outputs) == len(floors):
            pairs = [
                pair for pair in zip(outcome.outputs, floors, strict=True) if pair[0].shape == pair[1].expected.shape
            ]
            observed = max(
                (error_of(*pair).abs().nan_to_num(math.inf).max().item() for pair in pairs if pair[0].numel()),
                default=0.0,
            )
            return min(math.sqrt(allowed * observed), 30 * allowed) if 0 < observed < math.inf else 10 * allowed
    return 4 * allowed


def _save_real_values(piece: Piece, folder: Path) -> None:
    names = variable_names(piece.graph)
    weights = {names[name]: tensor.clone() for name, tensor in piece.graph.constants.items()}
    torch.save({**weights, "inputs": piece.inputs, "earlier": list(piece.before)}, folder / DATA_FILE)


def _saved(fault: Fault, piece: Piece) -> dict[str, object]:
    def put(tensor: torch.Tensor) -> str:
        fault.prepared.keep(name := digest(tensor), tensor)
        return name

    calls = [[put(tensor) for tensor in inputs] for inputs in (*piece.before, piece.inputs)]
    form = graph_to_json(piece.graph, put)
    return {**form, "nodes": [{**node, "source": ["", 0]} for node in form["nodes"]], "calls": calls}
