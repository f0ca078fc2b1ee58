"""Takes the lines of Android's log apart, in the forms that adb and Android Studio save."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from workbench.readers.recordings.entries import STAT_NAMES
from workbench.readers.tensors.parsing import Lines
from workbench.readers.tensors.stored import reading

_LONGEST_PREFIX = 400
_TIME = r"(?:[0-9]{2,4}[-/.][0-9]{2}(?:[-/.][0-9]{2,4})?[ T])?[0-9]{1,2}:[0-9]{2}:[0-9]{2}(?:[.,:][0-9]+)?Z?"
_STAMP = rf"\s*(?:{_TIME}(?: [-+][0-9]{{4}})?|[0-9]+\.[0-9]+)"  # also -v zone, -v epoch and -v monotonic
_LEVEL = "[VDIWEFA]"
_PREFIXES = [
    re.compile(pattern)
    for pattern in (
        rf"{_STAMP}\s+(?:\w+\s+)?(?P<process>\d+)\s+\d+\s+{_LEVEL}\s+(?P<tag>[^:]{{0,80}}):",  # adb logcat, -v uid
        # -v brief, -v time, and Android Studio before 2022
        rf"(?:{_STAMP}\s+(?:\d+-\d+/(?P<package>\S+)\s+)?|\s*){_LEVEL}/(?P<tag>[^:(]{{0,80}})"
        r"(?:\( *(?P<process>\d+)\))?:",
        rf"{_STAMP}\s+\d+-\d+\s+(?P<tag>\S+)\s+(?P<package>\S+)\s+{_LEVEL}\s",  # Android Studio
        rf"\s*[DIEF] {_TIME} (?P<tag>executorch):\S+\]",  # ET_LOG
        # As people paste it, from the level on. In `I decoder: min 0` the word is a label, and no tag.
        rf"\s*{_LEVEL} (?P<tag>[\w.-]+) *:(?= +(?!(?i:{'|'.join(STAT_NAMES)})\b)[^\W\d]+ )",
    )
]
# With -v long, this line heads the lines of one message.
_HEADER = re.compile(rf"\[{_STAMP}\s+(?P<process>\d+):\s*\w+ {_LEVEL}/(?P<tag>.{{0,80}}) \]\s*\Z")


class Message(NamedTuple):
    line: int
    tag: str
    process: str  # its id or package, or empty
    text: str


def messages(lines: Lines) -> Iterator[Message]:
    """A line with no known prefix is all text, less its times."""
    tag = process = ""
    for place, line in lines:
        start = line[:_LONGEST_PREFIX]
        if header := _HEADER.match(start):
            tag = header["tag"].strip()
            process = header["process"]
        elif prefix := next(filter(None, (pattern.match(start) for pattern in _PREFIXES)), None):
            parts = prefix.groupdict()
            own = parts.get("process") or parts.get("package") or ""
            yield Message(place, prefix["tag"].strip(), own, line[prefix.end() :])
        else:
            yield Message(place, tag, process, re.sub(_TIME, " ", line))


def is_studio_export(text: str) -> bool:
    return text.lstrip().startswith("{") and '"logcatMessages"' in text


def studio_lines(path: Path, text: str, lines: Lines) -> Lines:
    """Android Studio's `.logcat` file, which is JSON, as adb would print it."""
    with reading(path, "Android Studio's log"):
        items = json.loads(text, strict=False)["logcatMessages"]
        # Android Studio gives each message a line of the file. If another tool has not, messages are counted.
        places = [place for place, line in lines if line.lstrip().startswith('"message":')]
        return [
            (place, f"0.0 {int(item['header']['pid'])} 0 I {item['header']['tag'][:80].replace(':', ' ')}: {part}")
            for place, item in zip(
                places if len(places) == len(items) else range(1, len(items) + 1), items, strict=True
            )
            for part in item["message"].splitlines()
        ]
