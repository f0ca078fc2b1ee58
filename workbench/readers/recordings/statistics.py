"""Sorts logged statistics into stages and runs."""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from workbench.readers.recordings import labels
from workbench.readers.recordings.entries import MAIN_STATS, STAT_HINT, LogEntry
from workbench.readers.recordings.grouping import Options
from workbench.readers.recordings.listing import listed
from workbench.readers.recordings.log_sources import of_the_app
from workbench.readers.recordings.logcat import is_studio_export, studio_lines
from workbench.readers.recordings.logs import parse_log
from workbench.readers.recordings.recording import RecordedRun, Runs
from workbench.readers.recordings.tables import parse_table
from workbench.readers.tensors.described import holds_whole_tensors
from workbench.readers.tensors.parsing import Lines, decimal_mark, lines_of, number, read_text
from workbench.readers.tensors.stored import Digits, reading
from workbench.results.errors import InputError

MAX_LABELS = 1000  # With more, the labels hold something that changes from line to line, and are not stages.
_UNFINISHED = re.compile(r"[=:]\s*[-+]?(?:[0-9.]+[eE][-+]?|[nNiI][a-zA-Z]{0,6})?\Z")  # as in `max=1e-` or `max=Na`
_OUTPUT = set(labels.OUTPUT_WORDS)


def find_entries(path: Path) -> list[LogEntry]:
    """The statistics in a log or table. A file of a tensor's values has none, even if its heading gives some."""
    text = read_text(path)
    if not STAT_HINT.search(text):
        return []
    lines = lines_of(text)
    if is_studio_export(text):
        return parse_log(path, studio_lines(path, text, lines))
    if holds_whole_tensors(path, text):
        return []
    if path.suffix.lower() == ".json":
        lines = _one_object_a_line(path, lines)
    # A log may announce "min, max, mean, std" in a line that would pass for a header.
    pairs = re.findall(r"(?i)(?:min|max|mean|std)\"?\s?[=:]\s?[-+.0-9ni]", text[:10_000])
    entries = parse_table(path, lines) if len(pairs) < 2 else []
    # A log is mostly words. The letter e is left out, because numbers such as 1e-3 hold it too.
    wordy = [(place, line) for place, line in lines if re.search(r"[a-df-zA-DF-Z]{2}", line)]
    if not entries and (2 * len(wordy) > len(lines) or path.suffix.lower() in (".log", ".logcat", ".jsonl")):
        entries = parse_log(path, lines)
    if entries and entries[-1].line == lines[-1][0]:
        entries[-1].is_cut = _is_cut(entries[-1], entries[:-1], lines[-1][1], text.endswith(("\n", "\r")))
    return entries


def _is_cut(last: LogEntry, earlier: Sequence[LogEntry], line: str, has_line_end: bool) -> bool:
    """Whether the file's last line stops short. Pasted text lacks a line end too, so that alone does not show it."""
    if not last.values or not earlier:
        return False
    *_, (name, final) = last.values.items()
    others = {key: word for key, word in last.values.items() if key != name}
    stops_at_value = line.rstrip().endswith(final)
    numbers = [*others.values(), *(word for entry in earlier for word in entry.values.values())]
    if stops_at_value and final.endswith(".") and not any(word.endswith(".") for word in numbers):
        return True
    if has_line_end:
        return False
    alike = [entry for entry in earlier if entry.label == last.label] or earlier
    if last.problem:
        return _UNFINISHED.search(line[-40:]) is not None
    if all(last.values.keys() < entry.values.keys() for entry in alike):
        return True
    # The line repeats an earlier one, but for the last digits.
    longer = (entry.values.get(name, "") for entry in alike if others.items() <= entry.values.items())
    return stops_at_value and any(word != final and word.startswith(final) for word in longer)


def read_statistics(
    root: Path, files: Mapping[Path, list[LogEntry]], options: Options, notes: list[str]
) -> tuple[Runs, list[str]]:
    files = _about_the_model(files, options, notes)
    known = list(options.expected or ())
    said = {(entry.tag, entry.label) for entries in files.values() for entry in entries}
    naming_tags = {tag for tag, label in said if labels.stages_in(label, known)}
    for path, entries in files.items():
        for entry in entries:
            if not labels.stage_in(entry.label, known):
                # Where one tag names its stages, another tag's own labels are likelier to be about something else.
                is_stray = entry.label and naming_tags - {entry.tag} and not set(labels.words(entry.label)) & _OUTPUT
                hint = f"{'' if is_stray else entry.tag} {path.relative_to(root).with_suffix('')}"
                entry.label = f"{_sole_stage(hint, known)} {entry.label}".strip()
    stages = _stages([entry for entries in files.values() for entry in entries], options, notes)
    kept = [(path, entry) for path, entries in files.items() for entry in entries if entry.label in stages]
    for _, entry in kept:
        if entry.problem:
            raise InputError(entry.problem)

    marks = {
        path: decimal_mark(path, [(e.line, word) for e in entries if e.label in stages for word in e.values.values()])
        for path, entries in files.items()
    }
    digits = Digits.of([word for _, entry in kept for name, word in entry.values.items() if name in MAIN_STATS])
    runs = []
    for run, (path, entry) in zip(_run_numbers(kept, stages), kept, strict=True):
        values = {name: number(word, path, entry.line, marks[path]) for name, word in entry.values.items()}
        for count in values.keys() & {"nan_count", "inf_count"}:
            if not (values[count] >= 0 and values[count].is_integer()):
                raise InputError(f"{path.name}, line {entry.line}: {count} is {values[count]}. Write a whole number.")
        largest = max(
            (abs(value) for name, value in values.items() if name in MAIN_STATS and math.isfinite(value)), default=0
        )
        name = f"{path.relative_to(root).as_posix()}, line {entry.line}"
        runs.append((run, stages[entry.label], name, None, values, digits.rounding(largest)))
    order = [stage for stage in options.expected or dict.fromkeys(stages.values()) if stage in stages.values()]
    runs.sort(key=lambda run: (run[0], order.index(run[1])))
    return Runs([functools.partial(RecordedRun, *run) for run in runs]), order


def _about_the_model(
    files: Mapping[Path, list[LogEntry]], options: Options, notes: list[str]
) -> dict[Path, list[LogEntry]]:
    """The entries less those that are cut short, are not of tensors, or come from other programs."""
    known = list(options.expected or filter(None, [options.only_stage]))
    stage_words = {word for stage in known for word in labels.words(stage)}
    usable, measurements = [], []
    for path, entries in files.items():
        for entry in entries:
            if entry.is_cut:
                notes.append(f"{path.name} ends in the middle of line {entry.line}, which was not read.")
            elif entry.is_measurement and not stage_words & set(labels.words(entry.label)[-1:]):
                measurements.append(entry.label)
            else:
                entry.label = labels.without_status(entry.label)
                usable.append(entry)
    if not usable:
        raise InputError(f"The statistics are not of tensors ({listed(measurements)}). Log those of the outputs.")
    if measurements:
        notes.append(f"Not of tensors, and not read: {listed(measurements)}.")
    kept = set(map(id, of_the_app(usable, known, notes)))
    return {path: [entry for entry in entries if id(entry) in kept] for path, entries in files.items()}


def _stages(entries: Sequence[LogEntry], options: Options, notes: list[str]) -> dict[str, str]:
    """The stage for each label that is to be read."""
    said = list(dict.fromkeys(entry.label for entry in entries))
    if len(said) > MAX_LABELS:
        raise InputError(
            f"The statistics have over {MAX_LABELS:,} labels ({listed(said)}). Label each line with its stage alone."
        )
    if inputs := [label for label in said if labels.is_input(label, options.expected or ())]:
        if inputs == said:
            raise InputError(f"The statistics are all of inputs ({listed(inputs)}). Log those of the outputs.")
        notes.append(f"Taken for inputs, and not read: {listed(inputs)}.")
    # Spellings that differ only in case or punctuation are one label.
    spelled = {label: " ".join(labels.words(label)) for label in said if label not in inputs}

    if options.expected:
        by_spelling = _match(spelled, entries, options, notes)
    else:
        first = {plain: label for label, plain in reversed(spelled.items())}
        by_spelling = {plain: label or options.default_stage for plain, label in first.items()}
        if options.only_stage and len(first) == 1:
            by_spelling = dict.fromkeys(first, options.only_stage)
    stages = {label: by_spelling[plain] for label, plain in spelled.items() if plain in by_spelling}
    if options.only_stage is None:
        return stages
    if options.only_stage not in stages.values():
        raise InputError(f"No line is of stage {options.only_stage}. The labels say: {listed(stages.values())}.")
    if others := [stage for stage in stages.values() if stage != options.only_stage]:
        notes.append(f"Left out by stage={options.only_stage}: {listed(others)}.")
    return {label: stage for label, stage in stages.items() if stage == options.only_stage}


def _match(
    spelled: Mapping[str, str], entries: Sequence[LogEntry], options: Options, notes: list[str]
) -> dict[str, str]:
    known = list(options.expected or ())
    parts = labels.distinct_parts(spelled.values())
    found = {plain: labels.stage_in(part, known) or labels.stage_in(plain, known) for plain, part in parts.items()}
    stages = {plain: stage for plain, stage in found.items() if stage}
    unknown = [plain for plain in found if plain not in stages]
    if options.default_stage not in stages.values():
        outputs = [plain for plain in unknown if set(plain.split()) & set(labels.OUTPUT_WORDS)]
        candidates = unknown if len(unknown) == 1 and (not stages or options.only_stage) else outputs
        if len(candidates) == 1:
            stages[candidates[0]] = options.default_stage
            unknown.remove(candidates[0])

    # Other programs write to logcat too.
    our_tags = {entry.tag for entry in entries if spelled.get(entry.label) in stages}
    ours = {spelled.get(entry.label) for entry in entries if entry.tag in our_tags}
    unplaced = [plain for plain in unknown if plain in ours or not stages]
    if unplaced and not (options.only_stage and options.only_stage in stages.values()):
        raise InputError(
            f"Cannot tell which stage these labels mean: {listed(plain or '(none)' for plain in unplaced)}. "
            f"Rename each to one of {', '.join(known)}; delete its lines; or pass stage= to read one stage alone."
        )
    if unknown:
        notes.append(f"Not stages of this case, and not read: {listed(unknown)}.")
    for stage in known:
        if len(rivals := [plain for plain in stages if stages[plain] == stage]) > 1:
            raise InputError(f"Several labels could be the output of {stage}: {listed(rivals)}. Keep the lines of one.")
    return stages


def _sole_stage(hint: str, stages: Sequence[str]) -> str:
    """The stage that a logcat tag or a file's name gives to lines that name none."""
    named = [stage for stage in stages if labels.stages_in(hint, [stage])]
    return named[0] if len(named) == 1 else ""


def _run_numbers(kept: Sequence[tuple[Path, LogEntry]], stages: Mapping[str, str]) -> list[int]:
    last: dict[tuple[Path, str], LogEntry] = {}
    for path, entry in kept:
        before = last.get((path, stages[entry.label]))
        if before and before.run is not None and before.run == entry.run:
            raise InputError(
                f"{path.name}, lines {before.line} and {entry.line} are both of run {entry.run} of "
                f"{stages[entry.label]}. Name each line's stage, or give each run a number of its own."
            )
        last[path, stages[entry.label]] = entry
    own = [entry.run for _, entry in kept if entry.run is not None]
    if len(own) == len({(entry.run, stages[entry.label]) for _, entry in kept}) == len(kept):
        return own
    # The runs have no numbers, or each launch numbered them afresh. If no line is missing, a stage's nth is run n.
    counts = dict.fromkeys(stages.values(), 0)
    by_count = []
    for _, entry in kept:
        by_count.append(counts[stages[entry.label]])
        counts[stages[entry.label]] += 1
    if len(set(counts.values())) == 1:
        return by_count
    # Some lines are missing, so a new run is taken to start whenever a stage comes again.
    numbers: list[int] = []
    run, seen = 0, set[str]()
    for _, entry in kept:
        if stages[entry.label] in seen:
            run, seen = run + 1, set()
        seen.add(stages[entry.label])
        numbers.append(run)
    return numbers


def _one_object_a_line(path: Path, lines: Lines) -> Lines:
    """A JSON list of objects, in the form of a log. Its lines are then the objects' places in the list."""
    lines = [(place, line) for place, line in lines if not line.lstrip().startswith(("//", "#"))]
    if not lines or not lines[0][1].lstrip().startswith("[") or not any("{" in line for _, line in lines[:2]):
        return lines
    with reading(path, "JSON"):
        content = json.loads("\n".join(line for _, line in lines))
        return [(place, json.dumps(item, ensure_ascii=False)) for place, item in enumerate(content, 1)]
