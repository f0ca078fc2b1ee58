"""The measurements of a stage that cost nothing: what its plain runs show, and what kind of model it is."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from workbench.backends.protocol import Switch, Watchable
from workbench.execution.reference.sources import OwnReference
from workbench.execution.runs.meter import RunMeter
from workbench.graph import ops
from workbench.graph.arithmetic.reference import working_dtype
from workbench.graph.ir import Graph
from workbench.graph.quantized import qdq
from workbench.judging import screen
from workbench.judging.quantization_loss import looks_quantized
from workbench.judging.replay import Replay, switches
from workbench.judging.verdict.measurements import Measurements
from workbench.numerics.formats import dtype_like, dtype_name, is_inexact, is_narrow, roundoff
from workbench.numerics.layout import Layout
from workbench.results.records import Run

# On an engine that builds, each shape costs a build. Three cover a prefill, a decoding step and one other size.
_MOST_SHAPES_TO_BUILD = 3
# Activations that are quantized as they come can give a floor of this share of the output, and so can cancellation.
_HIGH_FLOOR = 0.01
_TIPPED_FLOOR = 1e-5  # fp32 alone gives a fifth of this.


def free_measurements(replay: Replay, runs: Sequence[Run], meter: RunMeter, *, thorough: bool) -> Measurements:
    plan = replay.plan
    call = replay.call
    calls = replay.calls.values()
    stage = replay.conditions.stage
    # Against another backend, the model is traced only once its operators must be checked, since that is costly.
    graph = plan.reference.graph_of(call)
    in_fp32 = any(floor.dtype == torch.float32 or not is_inexact(floor.dtype) for floor in call.floors or ())
    switch = stricter_setting(replay) if in_fp32 else None
    random_node = next((file.random_operator for file in plan.files if file.random_operator), "")
    blind = [screen.nothing_to_compare(each) for each in calls]
    quantized = plan.quantized.get(stage)
    dtype = _working_dtype(replay)
    lone_files = plan.files if call.trace is None else ()
    jumps = [node for file in lone_files for node in file.jumps]
    # Trials on float inputs tip some levels too, and a fault can hide under the floor that this gives.
    has_tipped_floor = any(node.quantizes for node in jumps) and any(
        floor.relative > _TIPPED_FLOOR for each in calls for floor in each.floors or ()
    )
    telling_little = [floor for each in calls for floor in each.floors or () if screen.tells_little(floor)]
    return Measurements(
        runs=screen.summarise(runs, call.sample, meter.disagreement[stage]),
        reference=plan.reference.kind,
        thorough=thorough,
        draws_random_numbers=any(each.random for each in calls) or bool(random_node),
        random_node=random_node,
        file_jumps=any(node.jumps for node in jumps),
        file_quantizes=any(file.quantized_operator for file in lone_files),
        made_inputs=plan.has_made_inputs,
        nothing_to_compare=blind[0] if all(blind) else "",
        runs_a_file=call.fresh_job is not None and not plan.file_is_the_model,
        file_is_its_reference=bool(plan.float_outputs or (plan.file_is_the_model and quantized and quantized.plain)),
        dtype=dtype_name(call.floors[0].dtype) if call.floors else "",
        half_precision=dtype is not None and is_narrow(dtype),
        in_float16=_is_in_float16(replay),
        integer_kernels=has_tipped_floor or (graph is not None and qdq.has_readings(graph)),
        high_floor=graph is not None and _has_a_high_floor(replay),
        looks_quantized=looks_quantized(plan, stage, runs),
        defective=any((run.stage, run.process, run.call) in meter.defective for run in runs),
        hides_numbers=any(each.hides_numbers for each in calls),
        overflows=stage in meter.overflowed,
        rounding_decides=bool(telling_little),
        only_in_small_values=bool(telling_little) and not any(map(screen.is_all_rounding, telling_little)),
        is_discontinuous=graph is not None and ops.is_discontinuous(graph),
        has_large_jumps=graph is not None and screen.has_large_jumps(graph),
        decomposes=graph is not None and any(ops.factorizes(node.site) for node in graph.nodes),
        other_shapes=len(_one_of_each_shape(replay)) - len(shapes_to_check(replay)),
        setting=switch.title if switch else "",
        narrowed_by=plan.narrowed_by if dtype is not None and plan.narrow == torch.float16 else "",
    )


def is_coarse_beforehand(replay: Replay, graph: Graph) -> bool:
    """Whether `Measurements.coarse` will hold, as far as the call's graph tells before anything has run."""
    dtype = working_dtype(graph, dtype_like(replay.plan.narrow))
    return is_narrow(dtype) or qdq.has_readings(graph) or _has_a_high_floor(replay)


def _has_a_high_floor(replay: Replay) -> bool:
    return any(floor.relative > _HIGH_FLOOR for call in replay.calls.values() for floor in call.floors or ())


def _working_dtype(replay: Replay) -> torch.dtype | None:
    """None where telling would take a trace of the model."""
    plan, call = replay.plan, replay.call
    if graph := plan.reference.graph_of(call):
        return working_dtype(graph, dtype_like(plan.narrow))
    if not _is_a_lone_file(replay):
        return None
    dtypes = [floor.dtype for floor in call.floors or () if is_inexact(floor.dtype)]
    return max(filter(None, [*dtypes, dtype_like(plan.narrow)]), key=roundoff, default=torch.float32)


def _is_in_float16(replay: Replay) -> bool:
    if graph := replay.plan.reference.graph_of(replay.call):
        return working_dtype(graph, replay.plan.narrow) == torch.float16
    return _working_dtype(replay) == torch.float16


def _is_a_lone_file(replay: Replay) -> bool:
    return isinstance(replay.plan.reference, OwnReference)


def stricter_setting(replay: Replay) -> Switch | None:
    plan = replay.plan
    # An engine that was asked for a narrow dtype is judged by that one already.
    if not (replay.call.trace or plan.files) or plan.narrow:
        return None
    return next(iter(switches(plan.target, "precision")), None)


def shapes_to_check(replay: Replay) -> list[int]:
    """The samples whose operators are checked under coarse rounding, beginning with the replay's own."""
    samples = _one_of_each_shape(replay)
    if replay.plan.target.can(Watchable) and not replay.call.step:
        return samples
    return samples[:_MOST_SHAPES_TO_BUILD]


def _one_of_each_shape(replay: Replay) -> list[int]:
    shapes: dict[tuple[Layout, ...], int] = {}
    for call in (replay.call, *replay.calls.values()):
        shapes.setdefault(tuple(map(Layout.of, call.job.inputs)), call.sample)
    return list(shapes.values())
