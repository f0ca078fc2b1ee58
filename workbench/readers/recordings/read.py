"""The one call that reads a recording."""

from __future__ import annotations

import dataclasses
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from workbench.numerics.formats import dtype_name, parse_dtype
from workbench.readers.checks import one_of
from workbench.readers.recordings.dumps import read_dumps
from workbench.readers.recordings.grouping import Options
from workbench.readers.recordings.listing import FACTS_FILE, list_files, listed, read_facts
from workbench.readers.recordings.recording import Expected, RecordedRun, Recording
from workbench.readers.recordings.statistics import find_entries, read_statistics
from workbench.readers.tensors.described import describes_tensors
from workbench.readers.tensors.parsing import read_text
from workbench.readers.tensors.read import SUFFIXES, TEXT_SUFFIXES, name_pattern
from workbench.readers.tensors.stored import DTYPES, MAX_DIMENSIONS
from workbench.results.errors import InputError

__all__ = ["RecordedRun", "Recording", "read_recording"]

MAX_TOTAL_TEXT_BYTES = 256 * 2**20
_TEXT = (*TEXT_SUFFIXES, ".jsonl", ".logcat")


def read_recording(
    path: str | os.PathLike[str],
    *,
    expected: Expected | None,
    stage: str | None = None,
    dtype: str | torch.dtype | None = None,
    shape: str | int | Sequence[int] | None = None,
    byte_order: str | None = None,
) -> Recording:
    """Open a folder of dumped outputs, one such file, or a log or table of their statistics.

    Sizes and headers are checked now; tensors are read as `runs` is iterated.

    Args:
        expected: The shape and dtype of each stage's outputs, or None when there is no case.
        stage: Read only this stage, and take files that name none for it. Otherwise those are of the last stage.
        dtype: How raw and text files were saved, if not in the expected dtype.
        shape: The output's shape, such as "1x3x64x64", when there is no case.
        byte_order: "little" or "big", for raw files. By default they are little-endian, and refused if plainly not.
    """
    path = Path(path).expanduser()
    if not os.path.exists(path):
        raise InputError(f"There is no recording at {path}. Give a folder of outputs, or a log of their statistics.")
    root = path if path.is_dir() else path.parent
    facts = read_facts(root)
    options = _options(expected or None, stage, dtype, shape, facts)
    if (byte_order := byte_order or facts.get("byte_order")) is not None:
        options = dataclasses.replace(options, byte_order=one_of("byte_order", byte_order, ("little", "big")))

    notes: list[str] = []
    files = _candidate_files(path, list_files(path) if path.is_dir() else [path], root, notes)
    texts = [file for file in files if file.suffix.lower() in _TEXT]
    if sum(file.stat().st_size for file in texts) > MAX_TOTAL_TEXT_BYTES:
        raise InputError(f"{path} holds over {MAX_TOTAL_TEXT_BYTES:,} bytes of text. Save tensors as .npy or .bin.")
    logs = {file: entries for file in texts if (entries := find_entries(file))}
    # Outputs say more than their statistics, but only numbered files beside a log are surely outputs.
    dumps = [file for file in files if file not in logs and _may_hold_tensors(file)]
    if logs and not any(file not in texts or re.search("[0-9]", file.stem) for file in dumps):
        unread = [f for f in files if f not in logs]
        runs, stages = read_statistics(root, logs, options, notes)
    elif dumps:
        unread = [f for f in files if f not in dumps]
        runs, stages = read_dumps(root, dumps, options, notes)
    else:
        raise InputError(
            f"Found no statistics in {listed(file.name for file in files)}. A line needs at least two of min, max, "
            "mean and std, as in `decoder: min=-1.0 max=0.98 mean=0.1 std=0.5`."
        )
    if unread:
        notes.append(f"Not read: {listed(file.relative_to(root).as_posix() for file in unread)}.")
    return Recording(facts, runs, tuple(stages), tuple(notes))


def _may_hold_tensors(file: Path) -> bool:
    if file.suffix.lower() == ".log":
        return describes_tensors(read_text(file))
    return file.suffix.lower() in SUFFIXES


def _candidate_files(path: Path, files: list[Path], root: Path, notes: list[str]) -> list[Path]:
    """The files that may be runs: beside binary dumps, text is remarks unless it is named as they are."""
    files = [file for file in files if file.name.lower() != FACTS_FILE]
    known = [file for file in files if file.suffix.lower() in (*SUFFIXES, *_TEXT)]
    if path.is_dir():
        known = [file for file in known if file.stem.lower() not in ("readme", "notes", "license", "licence")]
    binary = [file for file in known if file.suffix.lower() not in _TEXT and not file.stem.lower().startswith("input")]
    patterns = {name_pattern(file.stem) for file in binary}
    stems = {file.with_suffix("") for file in binary}

    def is_remark(file: Path) -> bool:
        return file.suffix.lower() in _TEXT and (
            name_pattern(file.stem) not in patterns or file.with_suffix("") in stems
        )

    chosen = [file for file in known if not (binary and is_remark(file))]
    if not chosen:
        unpack = " Unpack an archive first." if any(f.suffix in (".zip", ".gz", ".tgz", ".tar") for f in files) else ""
        raise InputError(f"Found no outputs in {path}. Their names must end in one of: {', '.join(SUFFIXES)}.{unpack}")
    if others := sorted(set(files) - set(chosen)):
        notes.append(f"Not read: {listed(file.relative_to(root).as_posix() for file in others)}.")
    return chosen


def _options(
    expected: Expected | None, stage: str | None, dtype: str | torch.dtype | None, shape: object, facts: dict[str, str]
) -> Options:
    if stage is not None:
        stage = one_of("stage", str(stage), list(expected)) if expected else str(stage)
    default = stage or (list(expected)[-1] if expected else "model")
    if expected is None:
        dtype = facts.get("dtype") if dtype is None else dtype
        shape = facts.get("shape") if shape is None else shape
    if dtype is not None:
        dtype = parse_dtype(dtype)
        one_of("dtype", dtype_name(dtype), [dtype_name(known) for known in DTYPES])
    sizes = None if shape is None else _shape(shape)
    if sizes is not None and expected:
        own = [tuple(spec[0]) for spec in expected[default]]
        if not any([n for n in sizes if n != 1] in ([n for n in one if n != 1], [math.prod(one)]) for one in own):
            raise InputError(
                f"shape={sizes} is not what {default} gives ({listed(map(str, own))}). Leave out shape, and set the "
                "case's settings to those of the app."
            )
    return Options(expected, default, stage, dtype, sizes)


def _shape(shape: object) -> tuple[int, ...]:
    text = str(tuple(shape) if isinstance(shape, torch.Size) else shape)
    parts = [part for part in re.split(r"[x×, ]+", text.strip("()[] ")) if part]
    if len(parts) > MAX_DIMENSIONS or not all(re.fullmatch("[0-9]{1,10}", part) for part in parts):
        raise InputError(f"shape={text[:80]} is not a shape. Write its sizes, as in shape=1x3x64x64.")
    return tuple(map(int, parts))
