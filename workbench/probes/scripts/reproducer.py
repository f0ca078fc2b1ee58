"""Writes a reduced case of a torch model as repro.py, from templates/torch_model.py.j2."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from workbench.backends.protocol import OwnDevice
from workbench.backends.recipes.pruning import Needs, pruned
from workbench.cases.torch_settings import DEFAULT_DTYPE
from workbench.graph import ops
from workbench.graph.ir import DEFINED_IN, Graph
from workbench.graph.programs.fills import Fill
from workbench.graph.programs.program import IMPORTS
from workbench.graph.programs.source import forward_lines, variable_names
from workbench.graph.sizes import source_of
from workbench.judging.replay import Replay
from workbench.numerics.layout import Layout
from workbench.numerics.rounding import Contrast
from workbench.probes.locating.subgraph import FailingSubgraph
from workbench.probes.scripts.render import render_script
from workbench.probes.scripts.shrinking import Synthetic
from workbench.worker.protocol.forms import StageForm

DATA_FILE = "repro_data.pt"


@dataclass(frozen=True)
class WorstElementCheck:
    """The script fails if any element is further off than the tolerance."""

    kind: ClassVar = "worst element"
    tolerance: float


@dataclass(frozen=True)
class RelativeRmsCheck:
    """The script fails if this output is nearer to what the engine gave than to a sound one."""

    kind: ClassVar = "relative rms"
    output: int
    contrast: Contrast
    by_size: bool  # It compares absolute values.

    @property
    def tolerance(self) -> float:
        return (self.contrast.observed + self.contrast.sound) / 2


@dataclass(frozen=True)
class QuantizationStepsCheck:
    """The script fails if an element is off by more than one step, or the mean error in steps reaches the limit."""

    kind: ClassVar = "quantization steps"
    step: float
    mean_limit: float | None

    @classmethod
    def for_errors(cls, step: float, errors: torch.Tensor) -> QuantizationStepsCheck:
        """If none of the errors is over a step, it is their number that tells."""
        steps = (errors.abs() / step).round()
        return cls(step, None if steps.max() > 1 else steps.mean().item() / 2)


OutputCheck = WorstElementCheck | RelativeRmsCheck | QuantizationStepsCheck


@dataclass(frozen=True)
class _Weight:
    name: str
    steps: Sequence[str]  # lines that must run before `value` is read
    value: str
    is_parameter: bool


def write_script(
    replay: Replay, subgraph: FailingSubgraph, case: Synthetic | None, check: OutputCheck, *, plain: bool
) -> str:
    """`replay` is the subgraph's. With no `case`, the script loads the subgraph's real tensors from DATA_FILE."""
    program = subgraph.program
    names = variable_names(subgraph.graph)
    forward = program.forward_lines(names) if program else forward_lines(subgraph.graph, names, plain=plain)
    return render_script(
        "torch_model.py.j2",
        replay,
        subgraph.status,
        _recipe(replay, subgraph),
        imports=_imports(forward, replay.call.graph),
        weights=_weights(subgraph, names, case),
        arguments=[names[name] for name in subgraph.graph.inputs],
        forward=forward,
        writes=program is not None and any(each.beyond_graph == "writes in place" for each in program.operations),
        keeps_state=bool(replay.call.step),
        wide=_widening_method(replay.call.graph),
        error_is_the_fault=replay.dies and subgraph.status != "hang",
        check=check,
        value_format=_value_format(replay),
        **_inputs(subgraph, names, case),
        **_loading(replay),
        **_attempts(replay),
    )


def _recipe(replay: Replay, subgraph: FailingSubgraph) -> str:
    """The engine's lines, without those that do nothing for this case."""
    recipe, model = replay.target.recipe(), replay.call.job.model
    if replay.target.user_export:  # It may quantize, and its lines are the user's own.
        return recipe
    graph = replay.call.graph
    inputs = [tensor for call in (*replay.earlier, replay.call) for tensor in call.job.inputs]
    needs = Needs(
        dynamic_shapes=isinstance(model, StageForm) and bool(model.sizes),
        other_layouts=any(x.stride() != Layout.dense(x.shape, x.dtype).stride for x in inputs),
        # A program may hold operators that its graph does not show.
        quantization=subgraph.program is not None or any(ops.is_quantization(node.site) for node in graph.nodes),
        bfloat16=any(layout.dtype == torch.bfloat16 for layout in graph.layouts.values()),
        gaps=any(not Layout.of(x).is_dense and 0 not in x.stride() for x in inputs),
    )
    return pruned(recipe, needs)


def _value_format(replay: Replay) -> str:
    """Seven digits are all that fp32 has. Integers and wider floats are printed in full."""
    dtypes = {floor.dtype for floor in replay.call.floors or ()}
    return ":.7g" if dtypes <= {torch.float32, torch.float16, torch.bfloat16} else ""


def _imports(forward: Sequence[str], graph: Graph) -> list[str]:
    body = "\n".join(forward)
    namespaces = {node.site.op.partition(".")[0] for node in graph.nodes}
    return [
        *(line for name, line in IMPORTS.items() if re.search(rf"\b{name}\.", body)),
        *(
            f"import {module}  # It defines the operators.  # noqa: F401"
            for name, module in DEFINED_IN.items()
            if name in namespaces
        ),
    ]


def _weights(subgraph: FailingSubgraph, names: Mapping[str, str], case: Synthetic | None) -> list[_Weight]:
    state = subgraph.program.state if subgraph.program else ()
    weights = []
    for key, tensor in subgraph.graph.constants.items():
        name = names[key]
        is_parameter = tensor.is_floating_point() and key not in state
        if case is None:
            weights.append(_Weight(name, [], f"DATA[{name!r}]", is_parameter))
            continue
        lines = case.fills[key].lines(name, subgraph.graph.layouts[key])
        if len(lines) == 1:
            weights.append(_Weight(name, [], lines[0].removeprefix(f"{name} = "), is_parameter))
        else:
            weights.append(_Weight(name, lines, name, is_parameter))
    return weights


def _inputs(subgraph: FailingSubgraph, names: Mapping[str, str], case: Synthetic | None) -> dict[str, object]:
    """The template's variables for the inputs of the failing call, and of the calls before it."""
    graph = subgraph.graph
    if case is None:
        return {"data_file": DATA_FILE, "has_earlier": bool(subgraph.earlier)}

    def lines_of(call: Iterable[tuple[Fill, Layout]]) -> list[str]:
        lines = []
        for key, (fill, layout) in zip(graph.inputs, call, strict=True):
            lines += fill.lines(names[key], layout)
        return lines

    return {
        "data_file": None,
        "has_earlier": bool(subgraph.earlier),
        "earlier_lines": [lines_of(call) for call in case.earlier],
        "input_lines": lines_of((case.fills[key], graph.layouts[key]) for key in graph.inputs),
    }


def _widening_method(graph: Graph) -> str | None:
    """The method that turns the model into its own reference. None if that would change what it computes."""
    for node in graph.nodes:
        if node.site.short_op == "nan_to_num" or ops.has_default_epsilon(node):  # Their defaults follow the dtype.
            return None
        for value in (*node.args, *node.kwargs.values()):
            if isinstance(value, torch.dtype) and value.is_floating_point:
                return None
    if any(ops.is_quantization(node.site) for node in graph.nodes):
        return "float"  # torchao refuses float64.
    return "double"


def _loading(replay: Replay) -> dict[str, object]:
    """The template's variables for how the engine loads the model."""
    job = replay.call.job
    example = "inputs"
    dynamic_shapes = None
    if isinstance(job.model, StageForm) and job.model.sizes:
        dynamic_shapes = source_of(job.model.sizes)
        exported_on = [call.sample for call in replay.earlier if call.job.inputs is job.example]
        if exported_on:
            example = f"earlier[{exported_on[0]}]"
    flags = replay.target.torch_settings.lines()
    default_dtype = flags.pop(DEFAULT_DTYPE, None)  # It is set after the tensors, which are drawn in float32.
    return {
        "example": example,
        "dynamic_shapes": dynamic_shapes,
        "default_dtype": default_dtype,
        "flags": list(flags.values()),
    }


def _attempts(replay: Replay) -> dict[str, object]:
    """The template's variables for what each attempt does, besides the check of the output's values."""
    target, call = replay.target, replay.call
    has_device = target.can(OwnDevice)
    return {
        "repeats": replay.conditions.attempts_per_process,
        "own_device": target.backend.own_device if has_device else None,
        "nan_dtype": call.output_dtype(0) if replay.conditions.memory_fill and has_device else None,
        "dtypes": list(call.job.dtypes[: call.returned]) if target.history.retypes else [],
        "kept_inputs": list(call.job.aftermath.kept_inputs) if target.history.overwrites else [],
        "own_memory": list(call.job.aftermath.own_memory) if target.history.shares_memory else [],
    }
