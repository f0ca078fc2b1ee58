"""Checks dumped tensors against what is expected, and reads them run by run."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from workbench.numerics.formats import dtype_name
from workbench.readers.recordings import labels
from workbench.readers.recordings.grouping import Dump, Options, by_run, by_stage, find_items, numbers_in
from workbench.readers.recordings.listing import listed
from workbench.readers.recordings.recording import OutputSpec, RecordedRun, Runs
from workbench.readers.tensors.read import scan_raw
from workbench.readers.tensors.stored import Digits, StoredTensor
from workbench.results.errors import InputError

_ORDER_FIX = "pass byte_order=big; if not, byte_order=little"


def read_dumps(root: Path, files: Sequence[Path], options: Options, notes: list[str]) -> tuple[Runs, list[str]]:
    found = []
    for stage, items in by_stage(find_items(root, files, options, notes), options, notes).items():
        specs = options.expected[stage] if options.expected else None
        runs = by_run(items, stage, None if specs is None else len(specs))
        checked = {label: _checked(run, specs, options) for label, run in runs.items()}
        _check_alike(runs, checked, stage)
        digits = Digits.finest(item.digits for run in checked.values() for item in run if item.digits)
        for label, run in runs.items():
            name = run[0].name if len(run) == 1 else listed(item.file for item in run)
            numbers = numbers_in(re.sub(re.escape(stage), "", label, flags=re.IGNORECASE))
            found.append(
                (numbers, stage, functools.partial(_read, stage, name, checked[label], specs, options, digits))
            )

    stages = list(dict.fromkeys(stage for _, stage, _ in found))
    order = labels.number_runs([numbers for numbers, _, _ in found])
    ranked = sorted(zip(order, found, strict=True), key=lambda pair: pair[0])
    return Runs([functools.partial(read, run) for run, (_, _, read) in ranked]), stages


def _checked(run: list[Dump], specs: Sequence[OutputSpec] | None, options: Options) -> list[StoredTensor]:
    if specs is not None and len(run) != len(specs):
        raise InputError(
            f"One run has {len(run)} tensors ({listed(item.name for item in run)}), but the model gives {len(specs)}. "
            "Save each run's outputs in one file, or as run1-0, run1-1 and so on."
        )
    checked = []
    for index, item in enumerate(run):
        shape, dtype = (tuple(specs[index][0]), specs[index][1]) if specs else (options.shape, None)
        stored = item.stored
        if stored is None:
            if (saved_as := options.dtype or dtype) is None:
                raise InputError(f"{item.name} is raw, so its dtype is unknown. Pass one, such as dtype=float32.")
            stored = scan_raw(item.path, shape, saved_as, byte_order=options.byte_order, order_fix=_ORDER_FIX)
        stored = stored if shape is None else stored.read_as(shape)
        if shape is not None and not stored.fits(shape):
            raise InputError(f"{item.name} has shape {stored.shape}, not {shape}. {_shape_advice(stored, shape)}")
        if dtype and stored.dtype and dtype.is_floating_point != stored.dtype.is_floating_point:
            raise InputError(
                f"{item.name} holds {dtype_name(stored.dtype)}, but the model gives {dtype_name(dtype)}. "
                "Dump the output before the app converts it."
            )
        checked.append(stored)
    return checked


def _shape_advice(stored: StoredTensor, shape: tuple[int, ...]) -> str:
    held, needed = math.prod(stored.shape), math.prod(shape)
    if held == needed:
        return "Its dimensions are in another order: transpose it and save it again."
    if needed and held and held % needed == 0:
        return f"If it holds {held // needed:,} runs, save one file a run. Otherwise check the case's settings."
    return "Check the case's settings, and that the file was copied whole."


def _check_alike(runs: dict[str, list[Dump]], checked: dict[str, list[StoredTensor]], stage: str) -> None:
    """Refuse runs whose tensors differ in number, shape or dtype."""
    first, *others = runs
    for label in others:
        a, b = checked[first], checked[label]
        if len(a) != len(b) or not all(x.fits(y.shape) or y.fits(x.shape) for x, y in zip(a, b, strict=True)):
            difference = [[str(item.shape) for item in run] for run in (a, b)]
        elif any(x.dtype and y.dtype and x.dtype != y.dtype for x, y in zip(a, b, strict=True)):
            difference = [[str(item.dtype) for item in run] for run in (a, b)]
        else:
            continue
        raise InputError(
            f"Runs of {stage} do not match: {runs[first][0].name} holds {listed(difference[0])}, but "
            f"{runs[label][0].name} holds {listed(difference[1])}. Record every run in the same way."
        )


def _read(
    stage: str,
    name: str,
    stored: list[StoredTensor],
    specs: Sequence[OutputSpec] | None,
    options: Options,
    digits: Digits,
    run: int,
) -> RecordedRun:
    outputs, rounding = [], 0.0
    for index, item in enumerate(stored):
        shape, dtype = specs[index] if specs else (options.shape or item.shape, torch.float64)
        tensor = item.read().reshape(tuple(shape)).contiguous()
        if item.dtype is None:
            tensor, moved = _from_text(tensor, options.dtype or dtype, digits, name)
            rounding = max(rounding, moved)
        outputs.append(tensor)
    return RecordedRun(run, stage, name, tuple(outputs), rounding=rounding)


def _from_text(values: torch.Tensor, dtype: torch.dtype, digits: Digits, name: str) -> tuple[torch.Tensor, float]:
    cast = values.to(dtype)
    if not dtype.is_floating_point:
        if not torch.equal(cast.double(), values):
            raise InputError(f"{name} holds values that are not {dtype_name(dtype)}. Check the stage and the dtype.")
        return cast, 0.0
    largest = values.nan_to_num(0, 0, 0).abs().max().item()
    rounding = digits.rounding(largest)
    # If the text is finer than the dtype, casting restores the exact value, and printing has lost nothing.
    return cast, rounding if rounding > torch.finfo(dtype).eps * largest / 4 else 0.0
