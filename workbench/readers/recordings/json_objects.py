"""Puts the JSON objects that a log spreads over many lines on one line each."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from workbench.readers.recordings.entries import RUN_KEYS, STAGE_KEYS
from workbench.readers.recordings.logcat import Message

_OPENS = re.compile(r"\{\s*\Z")
_GOES_ON = re.compile(r"""\s*(["'{}\[\]]|[-+.\w]+,?\s*\Z)""")
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


def with_objects_joined(messages: Iterable[Message]) -> list[Message]:
    """Other programs' lines may come between those of one object."""
    joined: list[Message] = []
    unfinished: dict[tuple[str, str], list[Message]] = {}
    depths: dict[tuple[str, str], int] = {}
    for message in messages:
        writer = message.tag, message.process
        if writer in unfinished and not _GOES_ON.match(message.text):
            joined += unfinished.pop(writer)  # That brace began something else.
        if writer not in unfinished:
            if not _OPENS.search(message.text):
                joined.append(message)
                continue
            unfinished[writer], depths[writer] = [], 0
        unfinished[writer].append(message)
        bare = _STRING.sub("", message.text)
        depths[writer] += bare.count("{") - bare.count("}")
        if depths[writer] <= 0:
            joined += _as_lines(unfinished.pop(writer))
    joined += [_as_one(parts) for parts in unfinished.values()]  # The log was cut short.
    return sorted(joined, key=lambda message: message.line)


def _as_one(parts: Sequence[Message]) -> Message:
    return parts[-1]._replace(text=" ".join(part.text.strip() for part in parts))


def _as_lines(parts: Sequence[Message]) -> list[Message]:
    whole = _as_one(parts)._replace(line=parts[0].line)
    before, brace, rest = whole.text.partition("{")
    try:
        # Numbers stay text, since their digits tell how finely they were logged.
        content, _ = json.JSONDecoder(parse_float=str, parse_constant=str).raw_decode(brace + rest)
        return [whole._replace(text=before + json.dumps(each, ensure_ascii=False)) for each in _flat(content, {})]
    except (ValueError, RecursionError):
        return [whole]


def _flat(value: object, outer: Mapping[str, object]) -> Iterator[dict[str, object]]:
    """Each object's own values, with the run and the stage that the objects around it name."""
    if isinstance(value, list):
        for item in value:
            yield from _flat(item, outer)
    if not isinstance(value, dict):
        return
    names = dict(outer)
    own = {}
    for key, item in value.items():
        if isinstance(item, dict) or (isinstance(item, list) and any(isinstance(each, dict) for each in item)):
            continue
        if key.lower() in RUN_KEYS:
            names["run"] = item
        elif key.lower() in STAGE_KEYS:
            names["stage"] = item
        else:
            own[key] = item
    yield names | own
    for key, item in value.items():
        is_a_stage = isinstance(item, dict) and key.lower() not in ("stats", "statistics")
        stage = f"{names.get('stage', '')} {key}".strip()
        yield from _flat(item, names | {"stage": stage} if is_a_stage else names)
