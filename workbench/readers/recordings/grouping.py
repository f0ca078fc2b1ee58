"""Works out, from names alone, which stage, run and output each dumped tensor is."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from workbench.readers.recordings import labels
from workbench.readers.recordings.listing import listed
from workbench.readers.recordings.recording import Expected
from workbench.readers.tensors.read import in_order, is_raw, name_pattern, natural_key, scan
from workbench.readers.tensors.stored import StoredTensor
from workbench.results.errors import InputError

MAX_TOTAL_BYTES = 32 * 2**30
MAX_TOTAL_TENSORS = 100_000


@dataclass(frozen=True)
class Options:
    expected: Expected | None
    default_stage: str
    only_stage: str | None
    dtype: torch.dtype | None
    shape: tuple[int, ...] | None
    byte_order: str | None = None  # of raw files


@dataclass(frozen=True, eq=False)
class Dump:
    """One tensor. A raw file has no `stored`, because its shape depends on which output it turns out to be."""

    path: Path
    file: str  # From the recording's folder.
    stored: StoredTensor | None
    key: str = ""  # Its name in a file of several.

    @property
    def stem(self) -> str:
        return self.file.removesuffix(self.path.suffix)

    @property
    def label(self) -> str:
        return f"{self.stem}/{self.key}" if self.key else self.stem

    @property
    def name(self) -> str:
        return f"{self.file}[{self.key}]" if self.key else self.file


def find_items(root: Path, files: Sequence[Path], options: Options, notes: list[str]) -> list[Dump]:
    items = []
    inputs = []
    total = 0
    for path in files:
        file = path.relative_to(root).as_posix()
        if len(files) > 1 and labels.is_input(file, options.expected or ()):
            inputs.append(file)
            continue
        stored = [] if is_raw(path) else scan(path)
        if len(stored) > 1:
            inputs += [f"{file}[{item.name}]" for item in stored if labels.is_input(item.name)]
            items += [Dump(path, file, item, item.name) for item in stored if not labels.is_input(item.name)]
        else:
            items.append(Dump(path, file, stored[0] if stored else None))
        total += sum(math.prod(i.shape) * (i.dtype or torch.float64).itemsize for i in stored) or path.stat().st_size
        if total > MAX_TOTAL_BYTES or len(items) > MAX_TOTAL_TENSORS:
            raise InputError(
                f"The recording unpacks to over {MAX_TOTAL_BYTES:,} bytes or {MAX_TOTAL_TENSORS:,} tensors. "
                "Give fewer runs."
            )
    if not items:
        raise InputError(f"The recording holds only inputs ({listed(inputs)}). Add the outputs, one file a run.")
    if inputs:
        notes.append(f"Taken for inputs, and not read: {listed(inputs)}.")
    return items


def by_stage(items: list[Dump], options: Options, notes: list[str]) -> dict[str, list[Dump]]:
    groups: dict[str, list[Dump]] = defaultdict(list)
    if options.expected:
        for item in items:
            stage = labels.stage_in(item.key, options.expected) or labels.stage_in(item.stem, options.expected)
            groups[stage or options.default_stage].append(item)
        groups = {stage: groups[stage] for stage in options.expected if stage in groups}
    else:
        # With no case, each way of naming the numbered files is a stage.
        parts = labels.distinct_parts(name_pattern(item.stem) for item in items)
        named = len(parts) > 1 and all("#" in pattern and part for pattern, part in parts.items())
        for item in items:
            groups[parts[name_pattern(item.stem)] if named else options.default_stage].append(item)

    if options.only_stage is None:
        return groups
    if options.only_stage not in groups:
        raise InputError(f"No file is of stage {options.only_stage}. The files' names say: {listed(groups)}.")
    if others := [stage for stage in groups if stage != options.only_stage]:
        notes.append(f"Left out by stage={options.only_stage}: {listed(others)}.")
    return {options.only_stage: groups[options.only_stage]}


def by_run(items: list[Dump], stage: str, count: int | None) -> dict[str, list[Dump]]:
    """Each run's label, and its outputs in order. `count` is how many the stage gives, if that is known."""
    by_file: dict[str, list[Dump]] = defaultdict(list)
    for item in items:
        by_file[item.file].append(item)
    pairs: list[tuple[str, list[Dump]]] = []
    for own in by_file.values():
        if len(own) > 1 and _holds_one_run(own, count, alone=len(by_file) == 1):
            by_name = {item.key: item for item in own}
            ordered = in_order(own[0].path, [item.stored for item in own if item.stored])
            pairs.append((own[0].stem, [by_name[stored.name] for stored in ordered]))
        else:
            pairs += [(item.label, [item]) for item in own]
    if all(len(run) == 1 for _, run in pairs) and _last_number_is_output([run[0] for _, run in pairs], count):
        joined: dict[str, list[Dump]] = defaultdict(list)
        for label, run in sorted(pairs, key=lambda pair: natural_key(pair[0])):
            joined[re.sub(r"[0-9]+(?=[^0-9]*\Z)", "", label)] += run
        pairs = list(joined.items())

    examples = {name_pattern(label): run[0].name for label, run in reversed(pairs)}
    if len(examples) > 1:
        raise InputError(
            f"Cannot tell which of these are runs of {stage}, since they are not named alike: "
            f"{listed(sorted(examples.values()))}. Name the runs run1, run2 and so on, and move other files away."
        )
    first: dict[tuple[int, ...], Dump] = {}
    for label, run in pairs:
        if (other := first.setdefault(numbers_in(label), run[0])) is not run[0]:
            raise InputError(f"{other.name} and {run[0].name} have the same number. Keep one file for each run.")
    for word in ("sample", "image", "prompt", "seed", "layer", "block"):
        values = {tuple(re.findall(rf"{word}[ _-]?([0-9]+)", label.lower())) for label, _ in pairs}
        if len(values) > 1 and (len(values) < len(pairs) or word in ("seed", "layer", "block")):
            raise InputError(f"The files' names number each {word}. Give only the runs of one {word}.")
    return dict(pairs)


def _holds_one_run(own: list[Dump], count: int | None, *, alone: bool) -> bool:
    """Whether the tensors in one file are the outputs of a run, and not a run each."""
    if all(set(labels.words(item.key)) & set(labels.RUN_WORDS) for item in own):
        return False
    alike = len({(name_pattern(item.key), item.stored and item.stored.shape) for item in own}) == 1
    if not (alone and alike):
        return True
    if count is None and not all(set(labels.words(item.key)) & set(labels.OUTPUT_WORDS) for item in own):
        raise InputError(
            f"The tensors in {own[0].file} ({listed(item.key for item in own)}) could be runs, or the outputs of one "
            "run. Name them run0, run1 or output0, output1; or give the case."
        )
    return count != 1


def _last_number_is_output(items: list[Dump], count: int | None) -> bool:
    """executor_runner writes NAME-0.bin, NAME-1.bin for one run's outputs, and people number runs the same way."""
    if count is not None:
        return count > 1
    ends = [re.fullmatch(r"(?i)(.*)(?:-|out(?:put)?_?)([0-9]{1,4})", item.label) for item in items]
    if not all(ends) or len(indices := {int(end[2]) for end in ends if end}) == 1 or min(indices) != 0:
        return False
    starts = {end[1] for end in ends if end}
    if len(starts) > 1:
        return not all(labels.words(start)[-1:] in ([word] for word in labels.RUN_WORDS) for start in starts)
    if is_raw(items[0].path) and "-" in items[0].label and not set(labels.words(starts.pop())) & set(labels.RUN_WORDS):
        raise InputError(
            f"{listed(item.name for item in items)} could be runs, or the outputs of one run of executor_runner. "
            "Name runs run0.bin, run1.bin, and outputs run0-0.bin, run0-1.bin; or give the case."
        )
    return False


def numbers_in(label: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]{1,30}", label)))
