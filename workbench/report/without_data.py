"""A result's records without the user's texts: a prompt is an input, and what a model writes is an output."""

from __future__ import annotations

import dataclasses
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from workbench.results.codec import map_leaves
from workbench.results.records import Hypothesis, Opened, Record, Table
from workbench.results.sweep import Point, Stated, SweepRecord, Swept
from workbench.results.words import LEFT_OUT, TOKENS_QUESTION

R = TypeVar("R")

_NAME_OF_AN_INPUT = re.compile(r"(.*_)?(prompt|text|question|query|sentence|caption|message|input|ids)s?", re.I)
_MOST_NUMBERS = 8  # A longer list is data, such as token ids, and no shape.
_LEAST_DISTINCT = 8  # A text of fewer characters turns up by chance, so it is sought only where it is quoted or named.
_QUOTED = re.compile(r"""(?<= )(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")
_PICKS = ("reference_picks", "backend_picks")
# These fields hold our own words or the model's names, which must survive a prompt such as "inconclusive".
_NAMES = {"kind", "status", "verdict", "answer", "result", "op", "module", "stage", "stages", "output", "graph"}


def records_without_data(records: Sequence[Record]) -> list[Record]:
    opened, *rest = records
    assert isinstance(opened, Opened)
    inputs = {name: value for name, value in opened.settings.items() if _is_input(name, value)}
    opened = dataclasses.replace(
        opened,
        settings=opened.settings | dict.fromkeys(inputs, LEFT_OUT),
        command=_command_without(opened.command, inputs),
    )
    stand_ins = {text: LEFT_OUT for value in inputs.values() for text in _texts_of(value)}
    return _replaced([opened, *map(_without_written_text, rest)], _spellings(stand_ins))


def sweep_without_data(records: Sequence[SweepRecord]) -> list[SweepRecord]:
    """Swept inputs are numbered, so that the points can still be told apart."""
    asked, *rest = records
    assert isinstance(asked, Swept)
    fixed = {name: value for name, value in asked.settings.items() if _is_input(name, value)}
    stand_ins = {str(value): LEFT_OUT for value in fixed.values()}
    points = [record for record in rest if isinstance(record, Point)]
    swept = [name for name in asked.params if any(_is_input(name, point.values[name]) for point in points)]
    spellings = {}
    for name in swept:
        for number, text in enumerate(dict.fromkeys(str(point.values[name]) for point in points), start=1):
            stand_ins[text] = f"<{name} {number}>"
            spellings[f"{name}={text}"] = f"{name}={stand_ins[text]}"

    def renamed(record: SweepRecord) -> SweepRecord:
        if isinstance(record, Stated) and swept:  # A rule's words quote nothing, however short it is.
            texts = "|".join(map(re.escape, sorted(stand_ins, key=len, reverse=True)))
            words = re.sub(rf"(?<!\w)({texts})(?!\w)", lambda match: stand_ins[match[0]], record.words)
            return dataclasses.replace(record, words=words)
        if not isinstance(record, Point):
            return record
        numbered = {name: stand_ins[str(record.values[name])] for name in swept}
        return dataclasses.replace(record, values=record.values | numbered)

    asked = dataclasses.replace(
        asked,
        settings=asked.settings | dict.fromkeys(fixed, LEFT_OUT),
        params=asked.params | dict.fromkeys(swept, LEFT_OUT),
        command=_command_without(asked.command, [*fixed, *swept]),
    )
    return _replaced([asked, *map(renamed, rest)], spellings | _spellings(stand_ins))


def _is_input(name: str, value: object) -> bool:
    """A setting is an input by its name, or by holding words, or many numbers."""
    if isinstance(value, str):
        if re.fullmatch(r"[\[(][-+\d.e,\s\[\]()]*", value):  # A sweep saves a list of numbers as text.
            return value.count(",") >= _MOST_NUMBERS or name.lower().endswith("ids")
        return bool(_NAME_OF_AN_INPUT.fullmatch(name) or re.search(r"\s|[^\x00-\x7f]", value))
    if isinstance(value, dict):
        return any(_is_input(name, item) or _is_input(key, item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return any(_is_input(name, item) for item in value) or _is_input(name, str(value).replace(" ", ""))
    return False


def _texts_of(value: object) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [str(value), *(text for item in value for text in _texts_of(item))]
    return [value] if isinstance(value, str) else []


def _command_without(command: str, names: Iterable[str]) -> str:
    starts = tuple(f"{name}=" for name in names)
    if not starts:
        return command
    if not command.startswith("workbench "):  # A Python call spells its values in ways that no record has.
        return LEFT_OUT
    try:
        words = shlex.split(command)
    except ValueError:  # Hiding a secret can take a closing quote with it.
        return LEFT_OUT
    return shlex.join(f"{word.partition('=')[0]}={LEFT_OUT}" if word.startswith(starts) else word for word in words)


def _without_written_text(record: Record) -> Record:
    if isinstance(record, Hypothesis) and record.question == TOKENS_QUESTION:
        return dataclasses.replace(record, evidence=_QUOTED.sub(LEFT_OUT, record.evidence))
    if isinstance(record, Table) and record.name == "by-step":
        rows = tuple({key: cell for key, cell in row.items() if key not in _PICKS} for row in record.rows)
        return dataclasses.replace(record, rows=rows)
    return record


def _spellings(stand_ins: Mapping[str, str]) -> dict[str, str]:
    """A case's notes, an error or a rule may repeat an input, as it is or as Python prints it."""
    found = {}
    for text, stand_in in stand_ins.items():
        found[repr(text)] = repr(stand_in)
        if len(text) >= _LEAST_DISTINCT:
            found |= {text: stand_in, repr(text)[1:-1]: stand_in}
    return found


def _replaced(records: list[R], spellings: Mapping[str, str]) -> list[R]:
    if not spellings:
        return records
    pattern = re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))))

    def respelled(value: object) -> object:
        return pattern.sub(lambda match: spellings[match[0]], value) if isinstance(value, str) else value

    return map_leaves(records, respelled, skipping=_NAMES)
