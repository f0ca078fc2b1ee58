"""Candidates for an overflow: the modules or nodes whose values are too large for fp16 are kept in fp32."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from torch import nn

from workbench.execution.cache import content_key
from workbench.execution.plan.call import StageCall
from workbench.execution.plan.forms import as_graph
from workbench.execution.runs.other_inputs import widened
from workbench.execution.sessions.job import Job, not_a_finding
from workbench.formats.graph import FileNode
from workbench.formats.registry import copy_file, read_file
from workbench.judging.file_ranges import FileRanges, file_ranges
from workbench.judging.overflow import wide_inputs
from workbench.judging.ranges import HALF, Range, first_to_overflow, model_ranges
from workbench.judging.replay import switches
from workbench.judging.taps.nodes import node_references_of
from workbench.numerics.layout import Layout
from workbench.probes.base.fault import Fault
from workbench.probes.mending.candidate import Candidate, built_file, on_the_file
from workbench.probes.mending.off_the_engine import by_a_setting
from workbench.probes.scripts.render import render_lines
from workbench.results.errors import UnavailableError
from workbench.results.words import count, name_layers
from workbench.worker.protocol.forms import Pickled, StageForm
from workbench.worker.protocol.messages import command
from workbench.worker.reference import ReferenceCommands

# Other inputs give other values, so whatever comes within so many times of the end of the range is kept too.
_HEADROOMS = (2, 16)
# Random token ids leave a T5 encoder's values a hundred times smaller than a sentence does.
_HEADROOMS_FOR_MADE_INPUTS = (256,)
_TRY_REAL_INPUTS = "Its inputs were made up, and real ones may give larger values, so try it on some of yours."
_ALL_IN_FLOAT32 = "def mend(model):\n    return model.float()\n"


def wider_candidates(fault: Fault, seen: Sequence[StageCall]) -> tuple[list[Candidate], Candidate | None]:
    """From the least on, and the whole model in fp32."""
    replay, plan = fault.replay, fault.plan
    by_the_file = any(file.computes_in for file in plan.files)
    if plan.narrow and not by_the_file:  # The engine narrows whatever it is given.
        return [by_a_setting(fault, switch) for switch in switches(replay.target, "precision")], None
    candidates, widest = _of_a_file(fault, seen)
    if widest or plan.packed is None:
        return candidates, widest
    return _of_a_module(fault, seen)


def _of_a_module(fault: Fault, seen: Sequence[StageCall]) -> tuple[list[Candidate], Candidate]:
    plan = fault.plan
    model = plan.model.stages[fault.conditions.stage]
    ranges = [each for call in seen for each in model_ranges(plan, call)[0]]
    modules = dict(model.named_modules(remove_duplicate=False))
    wrong = [each.site.module for each in fault.diagnosis.suspects if each.site.module in modules]  # on this engine
    sets = [tuple(dict.fromkeys([*modules_to_keep(model, ranges, HALF.max / room), *wrong])) for room in _HEADROOMS]
    # A module may use a child's weights without calling it, as MultiheadAttention does.
    inside = [name for name, module in model.named_modules() if _has_weights(module) and _is_within(name, sets[0])]
    sets.insert(1, tuple(dict.fromkeys([*sets[0], *inside])))

    def candidate(title: str, keeps: tuple[str, ...], lines: str, share: float | None) -> Candidate:
        return Candidate(
            title,
            f"{lines}\n# model = mend(model), in place of model.half(). It takes and returns fp32.\n",
            keeps,
            change_call=functools.partial(_mended, fault, lines),
            share=share,
            file=built_file,
            dtype="float32",
        )

    found = []
    for keeps in filter(None, dict.fromkeys(sets)):
        kept = {weight for name in keeps for weight in model.get_submodule(name).parameters(recurse=False)}
        share = _share_of_weights(sum(x.numel() for x in kept), sum(x.numel() for x in model.parameters()))
        lines = render_lines("keep_in_float32.py.j2", keeps=keeps)
        found.append(candidate(f"Keep {_named(keeps, ranges, 'module')} in fp32", keeps, lines, share))
    return found, candidate("Keep the whole model in fp32", ("",), _ALL_IN_FLOAT32, 1.0)


def modules_to_keep(model: nn.Module, ranges: Sequence[Range], limit: float) -> tuple[str, ...]:
    """Those that make a value beyond the limit, and those with weights that are given one.

    The rest need nothing, since an operator that is given fp16 and fp32 computes in fp32.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    keeps = []
    for each in ranges:
        path = each.site.module
        if each.largest_operand > limit:
            keeps += [name for name in _and_its_parents(path) if name in modules and _has_weights(modules[name])]
        elif each.is_narrow and each.largest > limit:
            keeps.append(next(name for name in _and_its_parents(path) if name in modules))
    return tuple(dict.fromkeys(keeps))


def _and_its_parents(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""


def _is_within(path: str, others: Collection[str]) -> bool:
    return any(name in others for name in _and_its_parents(path))


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(recurse=False), None) is not None


def _mended(fault: Fault, lines: str, call: StageCall) -> StageCall:
    plan = fault.plan
    wide = plan.model.in_float32()
    job = call.fresh_job or call.job
    own = job.model if isinstance(job.model, StageForm) else wide.form(call.stage, call.sample)
    case = wide.pickled if isinstance(own.case, Pickled) else own.case
    form = dataclasses.replace(own, case=case, casts=wide.casts, mend=lines)
    inputs = wide_inputs(plan, call)
    example = job.example and widened(job.example)
    key = content_key(job.key, lines, None if example else list(map(Layout.of, inputs)))
    changed = dataclasses.replace(job, key=key, model=form, inputs=inputs, example=example, dtypes=(), lasting=False)
    if not isinstance(job.model, StageForm):
        changed = _as_a_graph(fault, call, changed)
    return call.with_job(changed)


def _as_a_graph(fault: Fault, call: StageCall, job: Job) -> Job:
    """For an engine that is given the model's operators, and not its module."""
    packed = fault.plan.model
    if call.step:
        raise UnavailableError("this engine is handed the model's state, whose dtype would change")
    assert isinstance(job.model, StageForm)
    with packed.on_cpu() as worker, not_a_finding("it does not run on the CPU"):
        traced = worker.ask(command(ReferenceCommands.trace, job.model, job.inputs))
        graph = packed.graph(worker.ask(command(ReferenceCommands.fold, traced.graph, traced.effects.parameters)))
    return as_graph(job, dataclasses.replace(graph, outputs=graph.outputs[: call.returned]), fault.plan.target)


def suspects_in_float32(fault: Fault) -> Iterator[Candidate]:
    """For an engine's bug in a file's half precision."""
    references = node_references_of(fault.replay)
    if references and references.file.computes_in == "float16" and fault.shows_in_output and _suspects(fault):
        with contextlib.suppress(UnavailableError):
            if candidate := _wide_nodes(fault, [file_ranges(fault.plan, references, fault.replay.call)], math.inf):
                yield candidate


def _of_a_file(fault: Fault, seen: Sequence[StageCall]) -> tuple[list[Candidate], Candidate | None]:
    references = node_references_of(fault.replay)
    if references is None or references.file.computes_in != "float16":
        return [], None
    ranges = [file_ranges(fault.plan, references, call) for call in seen]
    headrooms = _HEADROOMS_FOR_MADE_INPUTS if fault.plan.has_made_inputs else _HEADROOMS
    found = filter(None, (_wide_nodes(fault, ranges, HALF.max / headroom) for headroom in headrooms))
    return list({each.keeps: each for each in found}.values()), _wide_nodes(fault, ranges, -1.0)


def _wide_nodes(fault: Fault, ranges: Sequence[FileRanges], limit: float) -> Candidate | None:
    """The file with those nodes in fp32 that make or read a value beyond the limit, and the suspects."""
    first = ranges[0]
    graph = first.graph
    largest = {name: max(each.largest(name) for each in ranges) for name in first.halves}
    beyond = {name for name, size in largest.items() if size > limit}
    suspects = [node for node in graph.nodes if node.name in _suspects(fault)]
    # An operator with no weights costs little in fp32, and other inputs may upset its other calls.
    cheap = {node.op for node in suspects if not node.is_product}
    nodes = [
        node
        for node in graph.nodes
        if not beyond.isdisjoint((*node.inputs, *node.outputs))
        or ((node in suspects or node.op in cheap) and not first.halves.isdisjoint(node.inputs))
    ]
    clamps = {node: name for node, name in first.clamps.items() if node in nodes}
    too_large = {name for name in graph.outputs if largest.get(name, 0.0) > HALF.max}
    written = graph.with_wide_nodes(nodes, first.halves, clamps, too_large) if nodes else None
    if written is None:
        return None
    path, lines = written
    weights = {name: math.prod(shape) for name, shape in graph.weights.items()}
    kept = _read_by([*nodes, *graph.leading_to(_read_by(nodes) - graph.varying)]) & weights.keys()
    layers = list(dict.fromkeys(node.site.module or node.name for node in nodes))
    named = _named(layers, [each for _, each in first.by_node()], "layer")
    remark = "The file stores every weight as it did."
    if fault.plan.has_made_inputs and not fault.plan.held_out and limit >= 0:
        remark = f"{_TRY_REAL_INPUTS} {remark}"
    return Candidate(
        f"Keep {count(len(nodes), 'node')} in fp32, in {named}" if limit >= 0 else "Keep every node in fp32",
        lines,
        tuple(node.name or node.outputs[0] for node in nodes),
        change_call=functools.partial(on_the_file, path),
        remark=remark,
        share=_share_of_weights(sum(weights[name] for name in kept), sum(weights.values())),
        file=built_file,
    )


def with_short_sums(fault: Fault, candidate: Candidate) -> Candidate | None:
    """The candidate's file, with less lost to an engine that accumulates in fp16. None if it has no long sums."""
    target = fault.replay.target

    @functools.cache
    def shortened(path: Path) -> tuple[Path, int] | None:
        folder = Path(tempfile.mkdtemp(dir=target.blobs.folder))  # The file may lie in the cache.
        graph = copy_file(read_file(path), folder / path.name, link=True).graph
        return graph.with_short_sums() if graph else None

    def change(call: StageCall) -> StageCall:
        call = candidate.change_call(call)
        path = candidate.file(target, call.job)
        found = shortened(path) if path else None
        return on_the_file(found[0], call) if found else call

    path = candidate.file(target, candidate.change_call(fault.replay.call).job)
    if not (found := shortened(path) if path else None):
        return None
    return dataclasses.replace(
        candidate,
        title=f"{candidate.title}, and split the long sums of {count(found[1], 'matrix product')}",
        change_call=change,
        remark=f"{candidate.remark} The mended file has the split sums, which the lines to paste lack.".strip(),
    )


def _suspects(fault: Fault) -> Sequence[str]:
    return fault.diagnosis.file.suspects if fault.diagnosis.file else ()


def _read_by(nodes: Sequence[FileNode]) -> set[str]:
    return {name for node in nodes for name in node.inputs}


def _named(layers: Sequence[str], ranges: Sequence[Range], noun: str) -> str:
    """Those where it begins come first."""
    causes = [each.site.module for each in first_to_overflow(ranges) if each.site.module in layers]
    return name_layers(list(dict.fromkeys([*causes, *layers])), noun)


def _share_of_weights(kept: int, total: int) -> float | None:
    return kept / total if total else None
