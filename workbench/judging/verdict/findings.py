"""Says in one sentence each, with the figures, what a stage's runs show."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from workbench.graph.arithmetic.reference import Floors
from workbench.graph.ir import Site, name_sites
from workbench.judging.operators.check import ABSOLUTE_NEAR_ZERO, TOWARDS_ZERO
from workbench.judging.operators.experiments import NARROW_ACCUMULATOR
from workbench.judging.taps.operators import Suspect
from workbench.judging.verdict.measurements import FileAsModel, Overflow
from workbench.judging.verdict.reasons import where_it_overflows
from workbench.numerics.assessment import WITHOUT_LARGER_VALUES
from workbench.numerics.floor import NEAR
from workbench.results.records import DIED, FAILED, SUSPICIOUS, Culprit, Finding, Kind, Run
from workbench.results.words import beyond_rounding, count, first_few, magnitude, multiple, off_by, percent

_KINDS: tuple[Kind, ...] = ("crash", "hang", "refused", "non-finite", "all-zero", "wrong")
_MOST_CULPRITS = 8
_LONGEST_DETAILS = 120  # characters
_ALL_ZERO = "every value is zero"  # a run's detail, which "is all zeros" says already
_SHOWN_BY = {
    NARROW_ACCUMULATOR: "its sums are exact until a partial sum needs more bits",
    TOWARDS_ZERO: "its results are the exact ones with their last bits cut off",
    ABSOLUTE_NEAR_ZERO: "its small results are off by a few roundings of 1",
}


def faults(runs: Sequence[Run], disagreement: float) -> Iterator[Finding]:
    """`runs` are one stage's, after any ruling. `disagreement` is how far they are from each other, in floors."""
    backend, stage = runs[0].backend, runs[0].stage
    for kind in _KINDS:
        if bad := [run for run in runs if run.status == kind]:
            yield Finding(kind, backend, stage, _summary(kind, bad, runs))
    failed = [run for run in runs if run.status in FAILED and run.status not in DIED]
    mixed = any(len({run.status in FAILED for run in group}) > 1 for group in _repeats(runs))
    if failed and (mixed or disagreement > 2 * NEAR):
        yield unstable(runs)


def unstable(runs: Sequence[Run]) -> Finding:
    bad = _calls([run for run in runs if run.status in FAILED])
    total = _calls(runs)
    text = (
        f"The same input gives {distinct(runs)} different outputs"
        if distinct(runs) > 1
        else "The same input gives different results"
    )
    text += f"; {bad} of {count(total, 'call')} failed" if bad else ", by far more than rounding"
    return Finding("unstable", runs[0].backend, runs[0].stage, f"{text}.")


def jitter(runs: Sequence[Run]) -> Finding:
    text = f"The same input gives {distinct(runs)} different outputs in {_calls(runs)} calls, all within rounding."
    return Finding("jitter", runs[0].backend, runs[0].stage, text, note=True)


def hidden(runs: Sequence[Run], suspects: Mapping[Site, Suspect], floors: Floors, overflow: Overflow | None) -> Finding:
    """Operators are wrong, though the output is near its `floors`. An overflow may have raised those."""
    own = max((s.judgement.error for s in suspects.values() if math.isfinite(s.judgement.error)), default=0.0)
    error = max((run.error for run in runs if math.isfinite(run.error)), default=0.0)
    floor = max((floor.relative for floor in floors), default=0.0)
    size = f", by up to {off_by(own)}" if own else ""
    # An error is measured on the finite values alone, so it would make such a fault look small.
    if any(suspect.judgement.status == "non-finite" for suspect in suspects.values()):
        size = ", with NaN or infinity where the exact result is finite"
    hides = (
        f"That moves the model's output too little to show there: it is off by {off_by(error)}, and rounding "
        f"alone gives {percent(floor)}."
    )
    if overflow and overflow.spoils_runs:
        hides = f"The output cannot show that, since the model overflows too: {where_it_overflows(overflow)}."
    text = f"Wrong on the inputs that it really got{size}: {name_sites(suspects)}. {hides}"
    return Finding("unstable" if distinct(runs) > 1 else "wrong", runs[0].backend, runs[0].stage, text)


def overflow(runs: Sequence[Run], found: Overflow, narrowed_by: str) -> Finding:
    """`narrowed_by` is the setting by which an fp32 model runs in that format, if there is one."""
    because = f" It runs in {found.dtype} because of {narrowed_by}." if narrowed_by else ""
    what = "The output" if len({run.output for run in runs}) == 1 else f"Output {found.output}"
    effect = "has NaN or infinity"
    if math.isfinite(found.error):
        effect = f"is off by {off_by(found.error)}, where rounding alone gives {percent(found.usual_error)}"
    part = "those layers" if len(found.layers) > 1 else "that part"
    text = (
        f"The model overflows {found.dtype}: {where_it_overflows(found)}. {what} {effect}.{because} Correct "
        f"{found.dtype} arithmetic overflows too, so keep {part} in a wider format."
    )
    culprits = tuple(
        Culprit(
            layer.op,
            layer.module,
            source=layer.source,
            evidence=f"Its operands fit {layer.dtype}, and its exact result reaches {magnitude(layer.size)}.",
        )
        for layer in found.layers[:_MOST_CULPRITS]
    )
    return Finding("overflow", runs[0].backend, runs[0].stage, text, culprits, sample=found.sample)


def another_model(runs: Sequence[Run], found: FileAsModel) -> Finding:
    file, causes = "The file", "rounding its weights and activations gives"
    if found.is_unrounded:
        file = "With its activations left unrounded, the file"
        causes = "rounding its weights and clipping to its ranges give"
    text = (
        f"The engine runs the file correctly, but no quantization of this model explains it. {file} is "
        f"{percent(found.error)} from the float model, where {causes} {percent(found.explained)}. Quantize this "
        "model again."
    )
    return Finding("wrong", runs[0].backend, runs[0].stage, text)


def with_relatives(finding: Finding, suspects: Iterable[Suspect]) -> Finding:
    """Adds what each guilty operator computes instead, where a near relative matches."""
    said = (f"{s.site.short_op} behaves {s.judgement.relative}." for s in suspects if s.judgement.relative)
    new = [f"Its {sentence}" for sentence in dict.fromkeys(said) if sentence not in finding.summary]
    return dataclasses.replace(finding, summary=" ".join([finding.summary, *new]))


def ways_of_rounding(runs: Sequence[Run], excused: Mapping[Site, str]) -> Iterator[Finding]:
    """A note on the ways of losing bits that an engine may have, and that this one was shown to have."""
    clauses = [
        f"{how} in {name_sites(sites)}, as {shown}"
        for how, shown in _SHOWN_BY.items()
        if (sites := [site for site in excused if excused[site] == how])
    ]
    if clauses:
        text = f"The engine {', and '.join(clauses)}. That costs accuracy, but is no fault."
        yield Finding("lower-precision", runs[0].backend, runs[0].stage, text, note=True)


def documented_setting(runs: Sequence[Run], title: str, code: str) -> Finding:
    """`title` and `code` are those of the switch that restores fp32."""
    bits = min((run.bits for run in runs if run.status in SUSPICIOUS and run.bits >= 0), default=None)
    loss = f"only {bits:.0f} of its 23 bits survive" if bits else "it rounds to fewer bits"
    text = f"Declared fp32, but {loss}. That is a documented setting, and {title} restores them: {code}"
    return Finding("lower-precision", runs[0].backend, runs[0].stage, text, note=True)


def distinct(runs: Sequence[Run]) -> int:
    return max((len({run.hash for run in group if run.hash}) for group in _repeats(runs)), default=0)


def _repeats(runs: Sequence[Run]) -> list[list[Run]]:
    groups: dict[tuple[int, str], list[Run]] = defaultdict(list)
    for run in runs:
        if run.status != "inherited":
            groups[run.sample, run.output].append(run)
    return list(groups.values())


def _calls(runs: Sequence[Run]) -> int:
    return len({(run.run, run.sample) for run in runs})


def _summary(kind: Kind, bad: Sequence[Run], runs: Sequence[Run]) -> str:
    samples = sorted({run.sample for run in bad})
    total = len({run.sample for run in runs})
    often = f"in {_calls(bad)} of {count(_calls(runs), 'run' if total == 1 else 'call')}"
    if _calls(runs) == 1:
        often = "in the one run"
    if len(samples) < total:
        often += f" ({'sample' if len(samples) == 1 else 'samples'} {first_few(samples, 8)})"
    worst = max(bad, key=lambda run: -1.0 if math.isnan(run.error) else run.error)
    is_only = worst.output == "output" or len({run.output for run in runs}) == 1
    what = "The output" if is_only else f"Output {worst.output}"
    what = worst.output[0].upper() + worst.output[1:] if worst.output.endswith(" call") else what  # an input or buffer
    if kind == "refused":
        error = " ".join(worst.detail.split()).rstrip(".")
        return f"The engine accepts the model, and then returns an error {often}: {error}."
    if kind in ("crash", "hang"):
        return f"The engine {'crashes' if kind == 'crash' else 'hangs'} {often}: {worst.detail.rstrip('.')}."
    if kind == "all-zero" and all(run.min == run.max == 0 for run in bad):
        return f"{what} is all zeros {often}{_details(bad, but=_ALL_ZERO)}."
    if kind in ("all-zero", "non-finite"):
        return f"{what} is {'zeros' if kind == 'all-zero' else 'not finite'} {often}{_details(bad)}."
    if not math.isfinite(worst.floor_ratio):
        return f"{what} is wrong {often}: {worst.detail}."
    largest = max(run.worst_error for run in bad)
    # Other sentences give the error of one sample, or of all together, so this one says that it is the worst.
    at_worst = "at worst " if len({off_by(run.error) for run in bad}) > 1 or len(samples) < total else ""
    in_all = f"{at_worst}off by {off_by(worst.error)} (RMS) and"
    if math.isinf(worst.error):
        in_all = "it should be zero, and is off"
    text = (
        f"{what} is wrong {often}: {in_all} by up to {multiple(largest)} "
        f"in one value, which is {beyond_rounding(max(run.floor_ratio for run in bad))}."
    )
    if WITHOUT_LARGER_VALUES in worst.detail:
        text += " Those figures leave out some far larger values, such as a mask's."
    return text


def _details(bad: Sequence[Run], but: str = "") -> str:
    """Such as the files of a recording. One alone would seem to be the only one."""
    details = list(dict.fromkeys(part for run in bad for part in run.detail.split("; ") if part not in ("", but)))
    # All that is known of the first run stays, since it may say under which conditions that was made.
    fitting = max(len(bad[0].detail.split("; ")), _LONGEST_DETAILS // max(map(len, details), default=1))
    more = f"; and {len(details) - fitting:,} more" if len(details) > fitting else ""
    return f": {'; '.join(details[:fitting])}{more}" if details else ""
