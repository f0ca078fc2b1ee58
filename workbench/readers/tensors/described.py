"""Text that says what its tensors are: what ExecuTorch's executor_runner prints, and objects in JSON."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from workbench.readers.tensors.parsing import Lines
from workbench.readers.tensors.stored import MAX_DIMENSIONS, check_unpacked, reading
from workbench.results.errors import InputError

# The runner prints `OutputX 0: tensor(sizes=[4, 5], [...])`; older ones leave out the X.
_PRINTED = re.compile(r"(?:OutputX? (\d{1,6}): )?tensor\(sizes=\[([\d,\s]*)\], \[([^\[\]]*)(\]\))?")
# With --print_output=all it prints a line for each value, and no shape.
_PRINTED_VALUE = re.compile(r"^Output\[(\d{1,6})\]\[(\d+)\]: \(\w+\) (\S+)", re.MULTILINE)
_SHAPE_KEYS = ("shape", "sizes", "dims")
_DATA_KEYS = ("data", "values")
_JSON_DATA = re.compile(rf'"(?:{"|".join(_DATA_KEYS)})"\s*:\s*(?:\[|\{{\s*"0")')
_COMMENT = re.compile(r"^[ \t]*(?://|#).*", re.MULTILINE)
_BOOLEANS = {"true": "1", "false": "0"}


class DescribedTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    words: Lines  # its values, still as text


def describes_tensors(text: str) -> bool:
    return _is_json(text) or "tensor(sizes=[" in text or _PRINTED_VALUE.search(text) is not None


def holds_whole_tensors(path: Path, text: str) -> bool:
    """False where a few values stand beside a tensor's statistics, as a taste of it."""
    try:
        found = described_tensors(path, text)
    except InputError:
        return False
    has_shapes = not _is_json(text) or any(f'"{key}"' in text for key in _SHAPE_KEYS)
    return has_shapes and bool(found) and all(len(one.words) == math.prod(one.shape) for one in found)


def described_tensors(path: Path, text: str) -> list[DescribedTensor]:
    """The list is empty for text of any other form."""
    if _is_json(text):
        with reading(path, "JSON"):
            # Numbers stay text, since their digits show how finely they were printed.
            found = list(
                _in_json(
                    path, json.loads(_COMMENT.sub("", text), parse_float=str, parse_int=str, parse_constant=str), ""
                )
            )
        if len({one.name for one in found}) < len(found):
            found = [one._replace(name=f"output{index}") for index, one in enumerate(found)]
    else:
        found = _named(list(_printed(path, text)) or _printed_in_full(text))
    check_unpacked(path, len(found), 0)
    return found


def _is_json(text: str) -> bool:
    return _JSON_DATA.search(text) is not None and _COMMENT.sub("", text).lstrip().startswith(("{", "["))


def _in_json(path: Path, content: object, name: str) -> Iterator[DescribedTensor]:
    """Every object that has data, at any depth."""
    if isinstance(content, list):
        for index, item in enumerate(content):
            yield from _in_json(path, item, f"{name}{index}")
    elif isinstance(content, dict):
        data = next((content[key] for key in _DATA_KEYS if key in content), None)
        if isinstance(data, dict) and list(data) == [str(index) for index in range(len(data))]:
            data = list(data.values())  # JavaScript writes a typed array so.
        if not isinstance(data, list) or (data and isinstance(data[0], dict)):
            for key, item in content.items():
                yield from _in_json(path, item, key)
            return
        values = np.array(data, dtype=object)
        sizes = next((content[key] for key in _SHAPE_KEYS if key in content), values.shape)
        shape = _shape(path, sizes)
        if values.squeeze().ndim > 1 and values.squeeze().shape != tuple(size for size in shape if size != 1):
            raise InputError(
                f"{path.name} gives the shape {shape}, but its data is nested as {values.shape}. Mend one."
            )
        words = [(1, _word("null" if value is None else str(value))) for value in values.flat]
        yield DescribedTensor(str(content.get("name", name))[:80], shape, words)


def _printed(path: Path, text: str) -> Iterator[tuple[int, DescribedTensor]]:
    place, counted = 1, 0
    for match in _PRINTED.finditer(text):
        place += text.count("\n", counted, match.start())
        counted = match.start()
        if not match[4]:
            raise InputError(f"{path.name}, line {place}: the tensor has no end. Check that it was copied whole.")
        if "..." in match[3]:
            raise InputError(
                f"{path.name}, line {place}: values are left out at '...', since executor_runner prints at most 200. "
                "Run it with --output_file=run1, and give the .bin files."
            )
        words = [(place, _word(word)) for word in match[3].replace(",", " ").split()]
        yield int(match[1] or 0), DescribedTensor("", _shape(path, match[2].replace(",", " ").split()), words)


def _printed_in_full(text: str) -> list[tuple[int, DescribedTensor]]:
    outputs: list[tuple[int, Lines]] = []
    place, counted = 1, 0
    for match in _PRINTED_VALUE.finditer(text):
        place += text.count("\n", counted, match.start())
        counted = match.start()
        if match[2] == "0" or not outputs:
            outputs.append((int(match[1]), []))
        outputs[-1][1].append((place, _word(match[3])))
    return [(index, DescribedTensor("", (len(words),), words)) for index, words in outputs]


def _named(outputs: list[tuple[int, DescribedTensor]]) -> list[DescribedTensor]:
    """One log may hold several runs of the runner. Each starts at output 0 again."""
    runs = sum(index == 0 for index, _ in outputs)
    most = max((index for index, _ in outputs), default=0)
    named, run = [], -1
    for index, one in outputs:
        run += index == 0
        if runs <= 1:
            name = f"output{index}"
        elif most:
            name = f"run{run}-{index}"
        else:
            name = f"run{run}"
        named.append(one._replace(name=name))
    return named


def _shape(path: Path, sizes: object) -> tuple[int, ...]:
    words = [str(size).removesuffix(".0") for size in sizes] if isinstance(sizes, list | tuple) else [""]
    if len(words) > MAX_DIMENSIONS or not all(re.fullmatch("[0-9]{1,10}", word) for word in words):
        raise InputError(f"{path.name} gives the shape {str(sizes)[:80]}. Write a list of sizes, such as [1, 3, 64].")
    return tuple(map(int, words))


def _word(word: str) -> str:
    return _BOOLEANS.get(word.lower(), word)
