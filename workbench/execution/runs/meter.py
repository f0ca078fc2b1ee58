"""Turns each output into a row of `runs`, and keeps track of how a stage's runs differ from each other."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from workbench.execution.plan.call import StageCall
from workbench.execution.plan.run_plan import RunPlan
from workbench.execution.runs.worst_part import part_of, worst_part
from workbench.execution.sessions.job import CallResult, Job
from workbench.graph.arithmetic.reference import Floors
from workbench.graph.ir import Tensors
from workbench.graph.weights import revealing_values
from workbench.numerics.assessment import assess, difference_at_scale, disagreement
from workbench.numerics.blocks import HUGE
from workbench.numerics.floor import Floor
from workbench.numerics.formats import dtype_name, surviving_bits
from workbench.numerics.layout import as_real, digest
from workbench.numerics.metrics import decibels, difference, statistics
from workbench.results.records import Expected, Run, Status
from workbench.results.words import index_of

# The store keeps this many different tensors of each status for each output, so that 1,000 runs do not fill the disk.
_KEPT_OUTPUTS, _KEPT_HUGE_OUTPUTS = 64, 2
# With no reference, two runs differ once an element moves by this share of the largest. The worst element of a sound
# bf16 vision tower is off by under 7% of that.
_GROSS_SHARE = 0.25


@dataclass(frozen=True)
class Position:
    """Where a call stands among a backend's runs. `Run` explains the fields."""

    run: int
    process: int
    call: int
    feed: str
    seconds: float = math.nan
    detail: str = ""


class RunMeter:
    def __init__(self, plan: RunPlan) -> None:
        self.plan = plan
        self.disagreement: dict[str, float] = defaultdict(float)  # between a stage's runs, as a multiple of the floor
        self.overflowed: set[str] = set()  # stages that are not finite where an ideal engine is not either
        self.retyped: set[str] = set()  # sentences on outputs that came back in another dtype
        self.defective: set[tuple[str, int, int]] = set()  # the stage, process and number of each such call
        self._measured: dict[tuple[StageCall, int, str], Run] = {}  # by call, output and hash
        self._first: dict[tuple[StageCall, int], torch.Tensor] = {}
        self._kept: Counter[tuple[StageCall, int, str]] = Counter()
        self._without_tensors: dict[tuple[StageCall, int], Expected] = {}  # of huge outputs

    def expectations(self) -> Iterator[Expected]:
        for call in self.plan.calls:
            for index, floor in enumerate(call.floors or ()):
                own = statistics(floor.expected)
                is_huge = floor.expected.numel() > HUGE
                peak = self._peak(call) or (own.max - own.min if floor.judged_count else 0.0)
                expected = Expected(
                    self.plan.label,
                    call.stage,
                    call.sample,
                    output=_name(call, index, len(call.floors or ())),
                    tensor="" if is_huge else self._save(_for_plots(floor.expected, floor), call, index),
                    floor_tensor="" if is_huge else self._save(floor.spread.float(), call, index),
                    floor_error=floor.relative,
                    floor_worst=floor.worst,
                    floor_psnr=decibels(peak, floor.noise) if peak else math.nan,
                    input_psnr=self._input_psnr(call, floor.expected),
                )
                if is_huge:
                    self._without_tensors[call, index] = expected
                yield expected

    def save_parts(self) -> Iterator[Expected]:
        """Once the runs are done: of each huge output, the part in which its worst run is worst."""
        for (call, index), expected in self._without_tensors.items():
            floor = (call.floors or ())[index]
            runs = sorted(
                (run for key, run in self._measured.items() if key[:2] == (call, index)),
                key=lambda run: -run.floor_ratio,
            )
            kept = {run.hash: tensor for run in runs if (tensor := self.plan.kept.get(run.hash)) is not None}
            kept = {name: tensor for name, tensor in kept.items() if as_real(tensor).shape == floor.expected.shape}
            part = worst_part(next(iter(kept.values()), floor.expected), floor.expected)
            expected = dataclasses.replace(
                expected,
                tensor=self._save(_for_plots(part_of(floor.expected, part), floor), call, index),
                floor_tensor=self._save(part_of(floor.spread, part).float(), call, index),
                part=part,
            )
            for name, tensor in kept.items():
                self.plan.kept.put(
                    expected.saved_name(name), part_of(tensor, part), holds_weights=_holds_weights(call, index)
                )
            self.plan.notes.facts[f"saved of {expected.output} of {call.stage}, sample {call.sample}"] = (
                f"only {index_of(part)} of {list(floor.expected.shape)}, which has the worst error; "
                "every figure is of the whole"
            )
            yield expected

    def blank_row(self, call: StageCall, position: Position, status: Status) -> Run:
        """A row for the call's first output, with no figures."""
        output = (*call.names, "output")[0]
        return Run(
            self.plan.label, sample=call.sample, stage=call.stage, output=output, status=status, **vars(position)
        )

    def result_rows(self, call: StageCall, result: CallResult, position: Position) -> list[Run]:
        """A row for each output, and one for each input or buffer that the call changed though the model does not."""
        if result.failure:
            return [self.blank_row(call, position, result.failure)]
        rows = self.rows(call, result.outputs, position)
        wrong = self.blank_row(call, position, "wrong")
        if result.is_defective:
            self.defective.add((call.stage, position.process, position.call))
        if len(rows) == len(result.outputs):
            for index, clause in result.defects.items():
                rows[index] = dataclasses.replace(rows[index], status="wrong", floor_ratio=math.inf, detail=clause)
        self._note_dtypes(call.job, result.outputs)
        changed = dataclasses.replace(
            wrong, floor_ratio=math.inf, detail="it has changed, though the model leaves it alone"
        )
        return [*rows, *(dataclasses.replace(changed, output=f"{name} after the call") for name in result.overwritten)]

    def rows(self, call: StageCall, outputs: Tensors, position: Position, floors: Floors | None = None) -> list[Run]:
        floors = floors or call.floors
        blank = self.blank_row(call, position, "wrong")
        if floors is not None and len(outputs) != len(floors):
            detail = f"it gave {len(outputs)} tensors where the reference gives {len(floors)}"
            return [dataclasses.replace(blank, output="output", floor_ratio=math.inf, detail=detail)]
        rows = []
        for index, output in enumerate(outputs):
            key = (call, index, digest(output))
            if key not in self._measured:  # most runs repeat an earlier one bit for bit
                named = dataclasses.replace(blank, output=_name(call, index, len(outputs)), hash=key[2], detail="")
                self._measured[key] = self._measure(named, call, index, output, floors[index] if floors else None)
                self._keep(key, output)
            row = self._measured[key]
            detail = "; ".join(filter(None, (row.detail, position.detail)))
            rows.append(dataclasses.replace(row, **{**vars(position), "detail": detail}))
        return rows

    def _note_dtypes(self, job: Job, outputs: Tensors) -> None:
        if len(outputs) != len(job.dtypes):
            return
        for index, (output, declared) in enumerate(zip(outputs, job.dtypes, strict=True)):
            if output.dtype != declared and index not in job.statistics:
                got, wanted = dtype_name(output.dtype), dtype_name(declared)
                self.retyped.add(f"The engine returns {got} where the model gives {wanted}, as it documents.")

    def _measure(self, row: Run, call: StageCall, index: int, output: torch.Tensor, floor: Floor | None) -> Run:
        """The row with its figures and status filled in."""
        own = statistics(output)
        row = dataclasses.replace(row, **vars(own), input_psnr=self._input_psnr(call, output))
        self._compare_with_first(call, index, output, floor)
        if floor is None:
            status: Status = "unjudged"
            if own.nan_count or own.inf_count:
                status = "non-finite"
            elif own.zero_share == 1 and output.numel() > 1:
                status = "all-zero"
            return dataclasses.replace(row, status=status)
        assessment = assess(output, floor)
        if assessment.overflowed:
            self.overflowed.add(call.stage)
        if as_real(output).shape == floor.expected.shape:
            compared = difference_at_scale(output, floor, assessment.below, self._peak(call))
            row = dataclasses.replace(row, **vars(compared), bits=surviving_bits(compared.error, floor.dtype))
        return dataclasses.replace(
            row, status=assessment.status, floor_ratio=assessment.ratio, detail=assessment.detail
        )

    def _compare_with_first(self, call: StageCall, index: int, output: torch.Tensor, floor: Floor | None) -> None:
        first = self._first.setdefault((call, index), output)
        if first is output or not output.numel():
            return
        ratio, worst = disagreement(output, first)
        if 0 < worst < math.inf and floor is None:
            largest = max(statistics(first).absmax, statistics(output).absmax)
            ratio = math.inf if output.is_floating_point() and worst > _GROSS_SHARE * largest else 0.0
        elif 0 < worst < math.inf and floor:
            ratio = max(ratio / floor.noise, worst / max(floor.worst, floor.noise)) if floor.noise else math.inf
        self.disagreement[call.stage] = max(self.disagreement[call.stage], ratio)

    def _keep(self, key: tuple[StageCall, int, str], output: torch.Tensor) -> None:
        kind = (*key[:2], self._measured[key].status)
        self._kept[kind] += 1
        if self._kept[kind] <= (_KEPT_OUTPUTS if output.numel() <= HUGE else _KEPT_HUGE_OUTPUTS):
            self.plan.kept.put(key[2], output, holds_weights=_holds_weights(*key[:2]))

    def _save(self, tensor: torch.Tensor, call: StageCall, index: int) -> str:
        name = digest(tensor)
        self.plan.kept.put(name, tensor, holds_weights=_holds_weights(call, index))
        return name

    def _peak(self, call: StageCall) -> float | None:
        span = self.plan.image_range
        return span[1] - span[0] if span and call.stage == self.plan.stages[-1] else None

    def _input_psnr(self, call: StageCall, output: torch.Tensor) -> float:
        images = self.plan.of_stage(self.plan.stages[0])[call.sample].job.inputs[:1]
        if not (peak := self._peak(call)) or not images or images[0].shape != output.shape:
            return math.nan
        return difference(output, images[0], peak).psnr


def _holds_weights(call: StageCall, index: int) -> bool:
    """A model may return a weight. Without `names` it has not been traced, which would be costly."""
    return index < len(call.names) and call.graph.outputs[index] in revealing_values(call.graph)


def _for_plots(expected: torch.Tensor, floor: Floor) -> torch.Tensor:
    """float32 holds far more than a plot can show, at half the size."""
    return expected.float() if floor.dtype != torch.float64 and expected.is_floating_point() else expected


def _name(call: StageCall, index: int, total: int) -> str:
    if total == len(call.names):
        return call.names[index]
    return "output" if total == 1 else str(index)
