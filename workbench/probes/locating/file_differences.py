"""Says how a user's file differs from the model, where the file itself shows that."""

from __future__ import annotations

import math
import mmap
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from workbench.execution.plan.call import StageCall
from workbench.execution.plan.run_plan import RunPlan
from workbench.formats.arrays import is_float, to_tensor
from workbench.formats.graph import FileGraph, FileNode
from workbench.formats.protocol import ModelFile
from workbench.graph.arithmetic.evaluate import Arithmetic
from workbench.graph.ir import Node
from workbench.graph.programs.source import source_line
from workbench.judging.replay import Replay
from workbench.numerics.formats import dtype_name, parse_dtype, roundoff
from workbench.numerics.layout import raw_bytes
from workbench.numerics.metrics import difference
from workbench.results.records import SUSPICIOUS, Culprit, Run
from workbench.results.words import count, off_by

_MOST_NAMED = 3  # weights or nodes in one sentence
_SHORTEST = 16  # bytes; a shorter weight could be found by chance
_SUMMARY = 33  # order statistics that stand for a value, however it is laid out
_SAMPLED = 1024  # elements of a value, by which its distance from the model's is estimated
_SAME_VALUE = 100  # roundings of the model's dtype, by which folded constants may move a value
_WRAPPERS = re.compile(r"^(model\.)+")
_NARROWER = {"float32": ("float16", "bfloat16", "int8", "uint8", "int4", "uint4"), "float16": ("int8", "uint8", "int4")}


def other_weights(plan: RunPlan, stage: str, file: ModelFile, fresh: ModelFile | None) -> str:
    """A clause on the model's weights that a fresh export holds byte for byte, and the file does not."""
    if fresh is None or not file.holds_plain_weights:
        return ""
    with ExitStack() as stack:
        theirs, ours = ([_mapped(path, stack) for path in (each.path, *each.data.values())] for each in (file, fresh))
        held, missing = 0, []
        for name, tensor in _weights(plan, stage):
            plan.progress("looking for the model's weights in the file")
            rounded = [tensor.to(parse_dtype(each.weights_in)) for each in (file, fresh) if each.weights_in]
            forms = [tensor, *rounded]
            if all(form.nbytes >= _SHORTEST for form in forms) and any(_holds(ours, form) for form in forms):
                held += 1
                if not any(_holds(theirs, form) for form in forms):
                    missing.append(name)
    if not missing:
        return ""
    share = "any" if len(missing) == held else f"{len(missing):,}"
    return f"it does not hold {share} of the {count(held, 'weight')} that a fresh export does ({_some(missing)})"


def changed_weights(plan: RunPlan, stage: str, graph: FileGraph) -> str:
    """A clause on the weights that the file holds under the model's own names, with other values."""
    # A wrapper, ours or the exporter's, puts its own "model." before each name.
    names = {_WRAPPERS.sub("", name): name for name in graph.weights}
    changed, compared = {}, 0
    # An exporter folds a batch norm into the weights before it, and keeps their names.
    if any("BatchNorm" in type(each).__name__ for each in plan.model.stages[stage].modules()):
        return ""
    for name, tensor in _weights(plan, stage):
        theirs = name if name in graph.weights else names.get(_WRAPPERS.sub("", name))
        if theirs and is_float(stored := graph.weight(theirs)) and stored.shape == tensor.shape:
            compared += 1
            if not torch.equal(own := to_tensor(stored), tensor.to(own.dtype)):
                changed[name] = difference(own, tensor).error
    if not changed:
        return ""
    error = next(iter(changed.values()))
    amount = ""
    if math.isfinite(error):
        amount = f"{'; the first is' if len(changed) > 1 else ', which is'} off by {off_by(error)}"
    return (
        f"it holds other values for {len(changed):,} of the {count(compared, 'weight')} that have the model's names "
        f"({_some(list(changed))}{amount})"
    )


def narrower_numbers(call: StageCall, file: ModelFile) -> str:
    """A clause, if the file works in a format that is narrower than the model's."""
    dtypes = set(file.stored_dtypes)
    if call.names:
        dtypes -= {dtype_name(layout.dtype) for layout in call.graph.layouts.values()}
    own = dtype_name(call.floors[0].dtype) if call.floors else ""
    if not (found := next((dtype for dtype in _NARROWER.get(own, ()) if dtype in dtypes), "")):
        return ""
    advice = f"pass computes_in={found}" if "float" in found else "pass the quantized model as the case"
    return f"it holds {found} tensors where the model is {own} (if that is meant, {advice})"


def other_operators(file: ModelFile, fresh: ModelFile | None) -> str:
    """A clause on what the file runs and a fresh export does not."""
    if fresh is None:
        return ""
    extra = [name for name in file.placed_operators if name not in fresh.placed_operators]
    return f"it runs {_some(extra)}, which a fresh export does not" if extra else ""


def baked_size(replay: Replay, runs: Sequence[Run], graph: FileGraph | None) -> str:
    """A clause, if the file is right for some shapes and wrong for the others."""
    shapes = {sample: [list(t.shape) for t in call.job.inputs] for sample, call in replay.calls.items()}
    failing = {run.sample for run in runs if run.status in SUSPICIOUS}
    sound = sorted({run.sample for run in runs} - failing)
    if not sound or any(shapes[good] == shapes[bad] for good in sound for bad in failing):
        return ""
    right = shapes[sound[0]]
    wrong = shapes[replay.conditions.sample]
    clause = f"it is right for the shapes {_spelled(right)} and wrong for {_spelled(wrong)}"
    sizes = {
        size for a, b in zip(right, wrong, strict=True) for size, other in zip(a, b, strict=False) if size != other
    }
    found = list(_constants_among(sizes - {0, 1}, graph)) if graph else []
    return f"{clause}, and {' and '.join(found[:_MOST_NAMED])}" if found else clause


class Divergence:
    """Finds where a file stops following the model. Values are matched by what they hold, since names differ."""

    def __init__(self) -> None:
        self._of_file: dict[int, list[tuple[FileNode, torch.Tensor]]] = defaultdict(list)  # by number of elements
        self._nodes: list[FileNode] = []
        self._samples: dict[FileNode, tuple[tuple[int, ...], torch.Tensor]] = {}  # a shape, and some elements
        # Once `culprit` has found one: for each node that does not follow the model, how far it is from that.
        self.rows: list[dict[str, object]] = []

    def add(self, node: FileNode, results: Sequence[np.ndarray]) -> None:
        """A node of the file whose results depend on the inputs, computed exactly."""
        for result in results:
            if is_float(result) and result.size:
                self._of_file[result.size].append((node, _summary(to_tensor(result))))
                self._nodes.append(node)
                self._samples.setdefault(node, (result.shape, _sample(to_tensor(result))))

    def culprit(self, plan: RunPlan, call: StageCall) -> Culprit | None:
        """The first operator of the model from which on the file computes none of its values."""
        assert call.floors
        graph = call.graph
        arithmetic = Arithmetic(call.graph)
        tolerance = _SAME_VALUE * roundoff(torch.float32)
        varying = graph.varying()
        values = arithmetic.start(call.job.inputs)
        nodes: list[tuple[Node, bool]] = []
        matched: set[FileNode] = set()
        counterparts: dict[tuple[str, tuple[int, ...]], list[torch.Tensor]] = defaultdict(list)
        for node in arithmetic.walk(values):
            plan.progress("comparing the file's values with the model's")
            value = values[node.outputs[0]]
            if node.outputs[0] in varying and value.is_floating_point() and value.numel():
                own = _summary(value)
                counterparts[node.site.module, tuple(value.shape)].append(_sample(value))
                alike = [n for n, other in self._of_file[value.numel()] if _is_close(own, other, tolerance)]
                matched.update(alike)
                nodes.append((node, bool(alike)))
        # An exporter may fuse an operator away, so one counts as followed if anything that it leads to is.
        followed = _leading_to([(node.inputs, node.outputs, is_matched) for node, is_matched in nodes])
        first = next(
            (node for index, (node, _) in enumerate(nodes) if index not in followed and not node.is_view), None
        )
        followed = _leading_to([(node.inputs, node.outputs, node in matched) for node in self._nodes])
        astray = [node for index, node in enumerate(self._nodes) if index not in followed]
        theirs = astray[0] if astray else None
        if first is None:
            return None
        for each in dict.fromkeys(astray):
            shape, sample = self._samples[each]
            # A file that names no modules has only the shape to find the model's value by.
            places = [key for key in counterparts if key[1] == shape and each.site.module in ("", key[0])]
            errors = [difference(sample, other).error for key in places for other in counterparts[key]]
            self.rows.append({"source": str(each).removeprefix("the "), "error": min(errors, default=math.nan)})
        evidence = "The file computes the model's values up to this operator's inputs, and none from there on."
        return Culprit(
            first.site.op,
            first.site.module,
            theirs.op if theirs else None,
            source=source_line(first.source),
            inputs=tuple(str(graph.layouts[name]) for name in first.inputs),
            evidence=evidence + (f" In the file, that part begins with {theirs}." if theirs else ""),
        )


def _leading_to(steps: Sequence[tuple[Sequence[str], Sequence[str], bool]]) -> set[int]:
    """The positions of the steps that are marked or feed one that is. A step is its inputs, outputs and mark."""
    needed, found = set[str](), set[int]()
    for index, (inputs, outputs, is_marked) in reversed(list(enumerate(steps))):
        if is_marked or not needed.isdisjoint(outputs):
            needed.update(inputs)
            found.add(index)
    return found


def _summary(value: torch.Tensor) -> torch.Tensor:
    ordered = value.double().flatten().nan_to_num(0.0, 0.0, 0.0).sort().values
    return ordered[torch.linspace(0, len(ordered) - 1, _SUMMARY, dtype=torch.float64).long()]


def _sample(value: torch.Tensor) -> torch.Tensor:
    positions = torch.linspace(0, value.numel() - 1, min(value.numel(), _SAMPLED), dtype=torch.float64).long()
    return value.flatten()[positions].double()


def _is_close(one: torch.Tensor, other: torch.Tensor, tolerance: float) -> bool:
    return torch.allclose(one, other, rtol=tolerance, atol=tolerance * one.abs().median().item())


def _constants_among(sizes: set[int], graph: FileGraph) -> Iterator[str]:
    constants = {name: graph.weight(name) for name, shape in graph.weights.items() if math.prod(shape) <= 8}
    for node in graph.nodes:
        if not node.inputs and not node.can_be_tapped:  # It is a constant.
            constants[node.outputs[0]] = graph.compute(node, {})[0]
        elif not graph.varying.isdisjoint(node.outputs):
            numbers = [n for name in node.inputs if name in constants for n in constants[name].flatten()[:8].tolist()]
            if size := next((size for size in sorted(sizes) if size in numbers), None):
                yield f"{node} has the size {size} as a constant"


def _weights(plan: RunPlan, stage: str) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in plan.model.stages[stage].state_dict().items():
        if type(tensor) is torch.Tensor and tensor.is_floating_point() and tensor.layout == torch.strided:
            yield name, tensor.to("cpu", parse_dtype(casts[-1]) if (casts := plan.model.casts) else None)


def _holds(files: Sequence[mmap.mmap | bytes], tensor: torch.Tensor) -> bool:
    """Exporters also store a matrix transposed, and a filter with its channels last."""
    forms = [tensor]
    if tensor.dim() == 2:
        forms.append(tensor.T)
    elif tensor.dim() == 4:
        forms.append(tensor.movedim(1, -1))
    needles = (bytes(raw_bytes(form.contiguous())) for form in forms if form.nbytes >= _SHORTEST)
    return any(file.find(needle) >= 0 for needle in needles for file in files)


def _mapped(path: Path, stack: ExitStack) -> mmap.mmap | bytes:
    with path.open("rb") as file:
        return stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)) if file.read(1) else b""


def _some(names: Sequence[str]) -> str:
    listed = ", ".join(names[:_MOST_NAMED])
    return f"{listed} and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else listed


def _spelled(shapes: Sequence[Sequence[int]]) -> str:
    return ", ".join(dict.fromkeys(map(str, shapes)))
