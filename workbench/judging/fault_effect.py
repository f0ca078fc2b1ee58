"""What a stage's fault does to the model's result, measured on the outputs that its runs gave."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence

from workbench.execution.plan.call import StageCall, are_steps
from workbench.execution.plan.run_plan import RunPlan
from workbench.graph.ir import Tensors
from workbench.numerics.effect import measure_effect
from workbench.numerics.layout import restride
from workbench.results.effect import FaultEffect
from workbench.results.errors import UnavailableError
from workbench.results.records import DIED, FAILED, Run
from workbench.results.words import count


def fault_effect(plan: RunPlan, stage: str, runs: Sequence[Run]) -> FaultEffect | None:
    """From each sample's worst call. `runs` are the backend's, of every stage. None if nothing can be compared."""
    calls = plan.of_stage(stage)
    last = plan.of_stage(plan.stages[-1])
    own = [run for run in runs if run.stage == stage and run.status != "inherited"]
    failed = [run for run in own if run.status in FAILED]
    worst = {call.sample: found for call in calls if call.floors and (found := _worst_call(plan, call, own))}
    if not worst or (failed and all(run.status in DIED for run in failed)):
        return None
    outputs = {sample: tensors for sample, (_, tensors) in worst.items()}
    remarks = []
    names = [row.output for row in next(iter(worst.values()))[0]]

    if left_out := [name for name in dict.fromkeys(run.output for run in failed) if name not in names]:
        more = f" and {len(left_out) - 1} more" if len(left_out) > 1 else ""
        remarks.append(f"The figures are of the returned tensors, and not of {left_out[0]}{more}.")
    if len({(run.sample, run.output, run.hash) for run in own}) > len({(run.sample, run.output) for run in own}):
        remarks.append(f"That is the worst of {count(len({run.run for run in own}), 'run')}.")
    if missing := len({run.sample for run in own} - worst.keys()):
        remarks.append(f"{count(missing, 'further sample')} gave no output to compare.")
    if stage != last[0].stage:
        if results := _at_the_end(plan, worst, runs):
            calls = last
            outputs = results
            names = list(last[0].names)
            remarks.insert(0, f"That is the output of {last[0].stage}, when it follows the faulty {stage}.")
        else:
            remarks.insert(0, f"That is the output of {stage}, and not the model's last one.")

    references = [_expected(calls[sample]) for sample in outputs]
    task = plan.task_of(calls[0].stage, references[0])
    effect = measure_effect(list(outputs.values()), references, task, names)
    return FaultEffect(plan.label, stage, dataclasses.replace(effect, summary=" ".join([effect.summary, *remarks])))


def _expected(call: StageCall) -> Tensors:
    """The tensors that the model returns, without the buffers and inputs that it changes."""
    return tuple(floor.expected for floor in (call.floors or ())[: call.returned or None])


def _worst_call(plan: RunPlan, call: StageCall, runs: Sequence[Run]) -> tuple[list[Run], Tensors] | None:
    """Its rows and outputs. The store keeps only so many outputs, and a call counts only if it has them all."""
    by_call: dict[tuple[int, int, int], list[Run]] = defaultdict(list)
    for run in runs:
        if run.sample == call.sample and run.hash:
            by_call[run.run, run.process, run.call].append(run)
    returned = [rows[: len(_expected(call))] for rows in by_call.values()]
    for rows in sorted(returned, key=lambda rows: max(map(_badness, rows)), reverse=True):
        tensors = [tensor for row in rows if (tensor := plan.kept.get(row.hash)) is not None]
        if len(tensors) == len(rows):
            return rows, tuple(tensors)
    return None


def _badness(run: Run) -> tuple[bool, int, float]:
    return run.status in FAILED, run.nan_count + run.inf_count, math.inf if math.isnan(run.error) else run.error


def _at_the_end(
    plan: RunPlan, worst: dict[int, tuple[list[Run], Tensors]], runs: Sequence[Run]
) -> dict[int, Tensors] | None:
    """The last stage's outputs after these wrong ones. The runs lack them: they feed it the reference's instead."""
    stage = next(iter(worst.values()))[0][0].stage
    results = {}
    later = [plan.of_stage(name) for name in plan.stages[plan.stages.index(stage) + 1 :]]
    if not all(call.floors for call in later[-1]) or are_steps(plan.calls):
        return None
    if not plan.executes:  # An app has chained its stages itself.
        for sample, (rows, _) in worst.items():
            same_run = [run for run in runs if (run.stage, run.run) == (later[-1][0].stage, rows[0].run)]
            if (found := _worst_call(plan, later[-1][sample], same_run)) is None:
                return None
            results[sample] = found[1]
        return results
    plan.progress(f"following the fault in {stage} to the model's output")
    try:
        with plan.target.session() as session:
            for sample, (_, tensors) in worst.items():
                for call in (calls[sample] for calls in later):
                    if [tensor.shape for tensor in tensors] != [tensor.shape for tensor in call.job.inputs]:
                        return None
                    pairs = zip(tensors, call.job.inputs, strict=True)
                    result = session.run(
                        call.job, tuple(restride(x.to(like.dtype), like.stride()) for x, like in pairs)
                    )
                    if result.failure:
                        return None
                    tensors = result.outputs[: call.returned or None]
                results[sample] = tensors
    except UnavailableError:  # A later stage may refuse what a fault has made of its input.
        return None
    return results
