"""Decides one stage's verdict. The end-to-end ratio is the screen, and the per-operator check is the judge."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from workbench.backends.protocol import Switch, Watchable
from workbench.execution.clock import OutOfTime
from workbench.execution.meter import RunMeter
from workbench.graph import ops
from workbench.graph.reference import working_dtype
from workbench.investigation import screen
from workbench.judging import findings
from workbench.numerics.floor import NEAR
from workbench.numerics.formats import dtype_name, is_inexact, is_narrow
from workbench.probes import locate, precision, sequence, settings
from workbench.probes.fault import SUSPICIOUS, Fault
from workbench.probes.pin import name_sites
from workbench.probes.taps import Reading, read_taps
from workbench.probes.tools.question import table
from workbench.results.errors import UnavailableError
from workbench.results.records import Finding, Record, Ruling, Verdict
from workbench.results.words import count

_CERTAIN = ("crash", "hang", "non-finite", "all-zero")
_ALIKE = 5  # a tapped run stands for runs that are up to this many times further off
_OUT_OF_TIME = "the time budget ran out before each operator was checked"


@dataclass
class StageVerdict:
    verdict: Verdict = "inconclusive"
    reason: str = ""  # for a healthy stage, only what needs explaining


class Judge:
    def __init__(self, fault: Fault, meter: RunMeter, deadline: float, *, thorough: bool) -> None:
        """Unless `thorough`, operators are checked only where the verdict depends on it.

        The deadline binds that check alone: without any of the others, the verdict could be wrong.
        """
        self.fault, self.meter, self.deadline, self.thorough = fault, meter, deadline, thorough
        self.prepared, self.stage = fault.prepared, fault.stage
        self.result = StageVerdict()
        self.suspicious = fault.suspicious
        self.is_certain = any(run.status in _CERTAIN for run in self.suspicious)
        self.obstacle = ""  # to checking each operator

    def rule(self) -> Iterator[Record]:
        fault = self.fault
        subjects = self.prepared.of_stage(self.stage)
        varies = findings.distinct(fault.runs) > 1
        if not fault.dies and any(subject.random for subject in subjects):
            self._decide("inconclusive", (
                "The model draws random numbers, so no two runs can agree. Call model.eval() if dropout is on, and "
                "pass sampling noise in as an input."
            ))  # fmt: skip
        elif (self.suspicious or varies) and not fault.dies and not self._repeats_itself():
            self._decide("inconclusive", (
                "The model's own output changes from call to call on the CPU too, so it keeps some state. Reset that "
                "in forward, or pass it in as an input."
            ))  # fmt: skip
        elif fault.subject.floors is None:
            yield from self._without_a_reference()
        elif all(run.status in ("unjudged", "inherited") for run in fault.runs):
            self._decide("inconclusive", self._why_unjudged())
        elif self.suspicious:
            yield from self._above_the_floor()
        else:
            yield from self._near_the_floor(varies)

    def _above_the_floor(self) -> Iterator[Record]:
        fault = self.fault
        if self.is_certain:  # said at once, so that a stop does not lose it
            yield from self._convict(ruled=False)
        if not self.thorough and (self.is_certain or screen.is_gross(self.fault)):
            yield from self._convict()
            return
        switch = settings.stricter_setting(fault) if self.prepared.executes and fault.subject.trace else None
        in_fp32 = any(
            floor.dtype == torch.float32 or not is_inexact(floor.dtype) for floor in fault.subject.floors or ()
        )
        if switch and in_fp32 and not fault.dies and (yield from self._explain_by_setting(switch)):
            return
        reading = fault.reading or (yield from self._tap())
        if reading and not reading.suspects and not reading.shown and fault.target.can(Watchable) and not fault.dies:
            reading = (yield from self._tap(deferred=True)) or reading

        if self.is_certain or (reading and reading.suspects):
            yield from self._convict()
        elif reading and reading.shown and not reading.unjudged and (why := self._amplified(reading)):
            yield from self._acquit_if_nothing_else(reading, why)
        elif reading and reading.shown and not self.prepared.measured_floor:
            self._decide("inconclusive", (
                "It differs from the reference backend, but each of its operators is right. The reference may be the "
                "wrong one: investigate that against the CPU."
            ))  # fmt: skip
        else:
            yield from self._by_the_output_alone()

    def _explain_by_setting(self, switch: Switch) -> Generator[Record, None, bool]:
        """Whether that settles the verdict. If not, the work goes on with the setting, so that a fault stands out."""
        fault = self.fault
        fault.through = fault.target.switched(switch.options, switch.env)
        if self.is_certain:
            return False
        showing = dataclasses.replace(fault, bar=NEAR).shows()
        far = min(floor.far for floor in fault.subject.floors or ())
        if showing and showing.ratio >= far and not ops.has_steps(fault.subject.graph):
            return False
        if showing:
            reading = yield from self._tap()
            if reading is None:
                self._decide("inconclusive", f"It is above the floor even after {switch.title}, and {self.obstacle}.")
                return True
            if reading.suspects:
                return False
        fault.through = fault.reading = None
        within = settings.is_within_ten_bits(fault)  # the setting may also pick a kernel that is simply wrong
        reading = (yield from self._tap()) if showing or not within else None
        if showing and reading and not reading.suspects:  # no operator is the worse for the setting
            return False
        if not within and not (reading and all(s.judgement.behaves_like for s in reading.suspects.values())):
            return False
        yield from settings.explained_by(fault, switch)
        self._decide("healthy", f"It keeps fewer bits than fp32 by a documented setting; {switch.title} restores them.")
        return True

    def _amplified(self, reading: Reading) -> str:
        """Why sound operators can add up to an output this far from the floor; empty if they cannot."""
        runs = [run for run in self.fault.runs if run.sample == self.fault.subject.sample]
        comes_and_goes = any({r.status for r in runs if r.output == run.output} >= {"ok", "wrong"} for run in runs[:64])
        if reading.excused and not comes_and_goes:  # an engine's way of computing is the same in every run
            return f"the engine {' and '.join(dict.fromkeys(reading.excused.values()))} ({name_sites(reading.excused)})"
        if ops.has_steps(self.fault.subject.graph):
            return "rounding tipped a value over a step, such as a tie or the next quantization level"
        return "their rounding adds up" if all(run.status == "elevated" for run in self.suspicious) else ""

    def _acquit_if_nothing_else(self, reading: Reading, why: str) -> Iterator[Record]:
        """One tapped run was innocent. That must hold for every sample, and for the worst run and not a milder one."""
        first = self.fault
        for sample in dict.fromkeys([first.subject.sample, *(run.sample for run in self.suspicious)]):
            own: Reading | None = reading
            if sample != first.subject.sample:
                vars(first).update(vars(Fault.observed(self.prepared, self.stage, first.runs, sample)))
                own = yield from self._tap()
            if own and own.suspects:
                yield from self._convict()
                return
            worst = max(run.floor_ratio for run in self.suspicious if run.sample == sample)
            if not own or own.unjudged or own.ratio * _ALIKE < worst:
                yield from self._by_the_output_alone()
                return
        # Operators are judged on what the device holds, so that must be what it was given.
        records = list(sequence.overwrites(self.fault))
        if any(isinstance(record, Finding) for record in records):
            yield from records
            yield from self._convict()
            return
        yield locate.QUESTION.answer(self.prepared, self.stage, *locate.nothing_found(reading))
        yield from self._acquit(
            f"Each operator is right given its inputs; the output is above the floor because {why}."
        )

    def _by_the_output_alone(self) -> Iterator[Record]:
        """The operators could not be checked, or the deviation went away when they were."""
        fault = self.fault
        ratio = max(run.floor_ratio for run in self.suspicious)
        far = any(run.status != "elevated" for run in self.suspicious)
        if fault.subject.trace and self.prepared.measured_floor and not screen.is_gross(self.fault):
            worst = screen.against_a_wider_floor(self.fault)
            if worst <= NEAR:
                yield from self._acquit("It differs from the reference only as rounding can tip a value over a step.")
                return
        graph = fault.subject.graph if fault.subject.trace and self.prepared.measured_floor else None
        # A narrow accumulator is only recognised operator by operator, and can be some 30 times the floor.
        if (
            graph
            and self.obstacle
            and is_narrow(working_dtype(graph, self.prepared.narrow))
            and screen.is_spread_thin(self.fault)
        ):
            far = False
        if graph and self.obstacle == _OUT_OF_TIME and ops.has_steps(graph) and not screen.is_gross(fault):
            self._decide("inconclusive", (
                f"The output differs from the reference, as it may when a tie or a rounding step falls the other way, "
                f"and {_OUT_OF_TIME}. Raise the budget."
            ))  # fmt: skip
            return
        if far:
            yield from self._convict()
            return
        obstacle = self.obstacle or "the difference went away when each operator was tapped"
        self._decide("inconclusive", (
            f"The output is {ratio:.2g} times the noise floor: too far for plain rounding, too near to prove a fault, "
            f"and {obstacle}."
        ))  # fmt: skip

    def _near_the_floor(self, varies: bool) -> Iterator[Record]:
        fault = self.fault
        blind = [(s, f) for s in self.prepared.of_stage(self.stage) for f in s.floors or () if screen.tells_little(f)]
        overflowed = self.stage in self.meter.overflowed
        reading, tries = None, fault.aim_at_variation() if varies else 1
        if blind:
            fault.subject = blind[0][0]
        if (blind or (varies and self.thorough)) and not overflowed:
            reading = yield from self._tap(tries=tries)
        if reading and reading.suspects:
            kind = "unstable" if varies else "wrong"
            summary = (
                f"Wrong on the inputs that it really got: {name_sites(reading.suspects)}. In the output, that hides "
                "under the model's own rounding error."
            )
            yield Finding(kind, self.prepared.label, self.stage, summary)  # type: ignore[arg-type]
            self._decide("faulty", summary)
        elif overflowed:
            yield from precision.half_range(fault)
            dtype = dtype_name(fault.subject.floors[0].dtype) if fault.subject.floors else ""
            self._decide("inconclusive", (
                f"The model itself overflows {dtype}: an ideal engine gives NaN or infinity there too, so the backend "
                "is not to blame. Use a dtype with more range."
            ))  # fmt: skip
        elif blind and (not reading or reading.unjudged):
            why = self.obstacle or "some of its operators have no reference"
            self._decide(
                "inconclusive", f"Rounding alone decides this output, so it tells nothing of the engine, and {why}."
            )
        else:
            if reading:
                yield locate.QUESTION.answer(self.prepared, self.stage, *locate.nothing_found(reading))
            if varies:
                yield findings.jitter(fault.runs)
            self._decide(
                "healthy",
                "Rounding alone decides this output, on any engine; each operator is right given its inputs."
                if blind
                else "",
            )

    def _without_a_reference(self) -> Iterator[Record]:
        runs = [run for run in self.fault.runs if run.status != "inherited"]
        states = {(run.sample, run.output): set[str]() for run in runs}
        for run in runs:
            states[run.sample, run.output].add(run.status)
        mixed = any("unjudged" in seen and len(seen) > 1 for seen in states.values())
        if mixed or any(run.status in ("crash", "hang") for run in runs):
            yield from self._convict(ruled=False)
        elif math.isinf(self.meter.disagreement[self.stage]):
            yield (finding := findings.unstable(runs))
            self._decide("faulty", finding.summary)
        else:
            seen = (
                f" Every run is {self.suspicious[0].status}, which may be the model's own doing."
                if self.suspicious
                else ""
            )
            self._decide("inconclusive", (
                f"The {count(len({run.run for run in runs}), 'run')} do not disagree, but there is no reference to "
                f"judge them by.{seen} Pass the model as the case, or a backend as the reference."
            ))  # fmt: skip

    def _tap(self, **options: Any) -> Generator[Record, None, Reading | None]:
        """Yields the layer table, and returns the reading if there is one."""
        fault = self.fault
        if not self.prepared.executes or not fault.subject.trace:
            self.obstacle = "its operators cannot be checked one by one, since the model cannot be run here"
            return None
        try:
            with self.prepared.clock.until(self.deadline):
                fault.reading = read_taps(fault, follow=self.thorough, **options)
        except UnavailableError as error:
            fault.reading, self.obstacle = (
                Reading(),
                f"the engine did not take the model with its operators tapped ({error})",
            )
            return None
        except OutOfTime:
            self.obstacle = _OUT_OF_TIME
            return None
        if fault.reading.layers:
            yield table(self.prepared, self.stage, "layers", fault.reading.layers)
        return fault.reading

    def _repeats_itself(self) -> bool:
        packed = self.prepared.packed
        if packed is None or not self.prepared.measured_floor or not self.prepared.executes:
            return True
        self.prepared.clock.control.progress(
            f"{self.prepared.label}: checking that the model repeats itself on the CPU"
        )
        subject = self.fault.subject
        return packed.repeats_itself([*(self.fault.before[-1:] or [subject]), subject])

    def _why_unjudged(self) -> str:
        if all(run.status == "inherited" for run in self.fault.runs):
            return "It only ever got a wrong input from the stage before."
        return (
            "No run is dead, but statistics alone cannot show that an output is right. Record the outputs themselves."
        )

    def _convict(self, *, ruled: bool = True) -> Iterator[Record]:
        fault = self.fault
        if ruled:
            yield Ruling(self.prepared.label, self.stage, faulty=True)
            fault.runs = [
                dataclasses.replace(run, status="wrong") if run.status == "elevated" else run for run in fault.runs
            ]
            fault.status = "wrong" if fault.status == "elevated" else fault.status
        runs = [run for run in fault.runs if ruled or run.status != "wrong"]
        found = list(findings.faults(runs, self.meter.disagreement[self.stage]))
        yield from found
        self._decide("faulty", found[0].summary)

    def _acquit(self, why: str) -> Iterator[Record]:
        fault = self.fault
        yield Ruling(self.prepared.label, self.stage, faulty=False)
        fault.runs = [dataclasses.replace(run, status="ok") if run.status in SUSPICIOUS else run for run in fault.runs]
        fault.status, fault.before, fault.rate = "ok", (), 1.0
        if findings.distinct(fault.runs) > 1:
            yield findings.jitter(fault.runs)
        self._decide("healthy", why)

    def _decide(self, verdict: Verdict, reason: str) -> None:
        self.result = StageVerdict(verdict, reason)
