"""Finds statistics such as `decoder: min=-1.0 max=0.98 mean=0.1 std=0.5` among the lines of a log."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path

from workbench.readers.recordings.entries import MAIN_STATS, RUN_KEYS, STAGE_KEYS, STAT_HINT, STAT_NAMES, LogEntry
from workbench.readers.recordings.json_objects import with_objects_joined
from workbench.readers.recordings.logcat import messages
from workbench.readers.tensors.parsing import NON_FINITE, Lines

_MAX_LINE = 4096  # logcat cuts its lines here too
_INTERLEAVED = 20  # This many lines of other programs' figures may part those of one tensor.

_MEASURED = re.compile(
    r"(?<![a-z])(?:latency|latencies|times?|timings?|durations?|delay|fps|bitrate|volume|brightness|temperature"
    r"|memory|battery|diff|difference)(?:[ _](?:stats|range|[mun]?s))?(?: ?[(\[]\w{1,5}[)\]])?[\W_]{0,5}\Z",
    re.IGNORECASE,
)
_VALUE = (
    rf"(?:[-+−]?(?:{NON_FINITE}|(?:[0-9]+(?:[.,][0-9]+|\.)?|\.[0-9]+)(?:[eE][-+−]?[0-9]+)?[fF]?))(?![\w%]|[.,'’][0-9])"
)
_NAME = "|".join("[ _]?".join(spelling) for spelling in sorted(STAT_NAMES, key=len, reverse=True))
_PAIR = re.compile(
    rf"(?<![a-z0-9])(?P<key>(?a:{_NAME}))(?:\.?[\"']?\s*(?P<sign>[=:])\s*|\s+|\()"
    rf"(?:[\"']|tensor\(|np\.float\d+\()?(?P<value>{_VALUE})?",
    re.IGNORECASE,
)
_LISTED = re.compile(
    rf"(?<![a-z0-9])((?:(?:{_NAME})\s?[/,]\s?){{1,6}}(?:{_NAME}))[)\]]?\s*[=:]?\s*[(\[]?", re.IGNORECASE
)
_RUN = re.compile(
    rf"(?<![a-z])(?:(?:{'|'.join(RUN_KEYS)})[ _=:#\"'\[]{{0,5}}|#)([0-9]{{1,9}})(?:\.0)?(?!\.?[0-9])", re.IGNORECASE
)
_STAGE = re.compile(
    rf"(?<![a-z])(?:{'|'.join(STAGE_KEYS)})[\"']?\s?[=:]\s?"
    r"(?:[\"']([^\"']{0,80})[\"']|([^\W\d][\w./-]*)(?![\w./-]|\s?[=:]))",
    re.IGNORECASE,
)


def parse_log(path: Path, lines: Lines) -> list[LogEntry]:
    entries: list[LogEntry] = []
    runs: dict[str, int] = {}  # By tag: the number in the last line such as "Run 3".
    # A line that ends in a colon is a heading, and labels the unlabelled statistics under it that have its tag.
    headings: dict[str, str] = {}
    # Other programs' lines may come between an app's, so lines are counted by tag.
    counts = Counter[str]()
    last_lines: dict[str, int] = {}
    for place, tag, process, message in with_objects_joined(messages(lines)):
        counts[tag] += 1
        if any(pair["value"] for pair in _PAIR.finditer(message, _MAX_LINE - 100)):
            problem = f"{path.name}, line {place} is over {_MAX_LINE:,} characters. Log one tensor a line."
            entries.append(LogEntry(place, _label(message[:80]), None, {}, tag, process, problem))
            continue
        message = message[:_MAX_LINE]
        groups, unreadable = _groups(_as_pairs(message)) if STAT_HINT.search(message) else ([], "")
        problem = unreadable and (
            f"{path.name}, line {place}: cannot read the number in {unreadable!r}. "
            "Write values such as -1.5, 2e-3, nan or inf, or delete the line."
        )
        numbered = _RUN.search(message)
        if not groups:
            if numbered:
                runs[tag] = int(numbered[1])
            if message.rstrip().endswith(":"):
                headings[tag] = _label(message)
            continue
        for before, values in groups:
            named = _STAGE.search(message if len(groups) == 1 else before)
            label = (named[1] or named[2] or "").strip() if named else _label(before) or headings.get(tag, "")
            is_measurement = _MEASURED.search(before[-80:]) is not None
            previous = next((entry for entry in entries[-_INTERLEAVED:][::-1] if entry.tag == tag), None)
            # Some apps print one statistic a line.
            if (
                previous
                and last_lines.get(tag) == counts[tag] - 1
                and (previous.label, previous.process) == (label, process)
                and not previous.values.keys() & values.keys()
            ):
                previous.values |= values
                previous.problem = previous.problem or problem
            else:
                run = int(numbered[1]) if numbered else runs.get(tag)
                entries.append(LogEntry(place, label, run, values, tag, process, problem, False, is_measurement))
        last_lines[tag] = counts[tag]
    return [entry for entry in entries if entry.is_complete or entry.problem]


def _as_pairs(message: str) -> str:
    """Rewrite `min/max = 0.1/0.9` and `range=[0.1, 0.9]` as `min=0.1 max=0.9`."""
    message = re.sub(r"(?i)\brange(?=\s?[=:]?\s?[(\[])", "min/max", message)
    for listed in reversed(list(_LISTED.finditer(message))):
        keys = re.split(r"\s?[/,]\s?", listed[1])
        if values := re.compile(r"(?:\s?[/;,]\s?|\s)".join([f"({_VALUE})"] * len(keys))).match(message, listed.end()):
            pairs = " ".join(f"{key}={value}" for key, value in zip(keys, values.groups(), strict=True))
            message = f"{message[: listed.start()]}{pairs}{message[values.end() :]}"
    return message


def _groups(message: str) -> tuple[list[tuple[str, dict[str, str]]], str]:
    """The statistics in a line, each with the text before them; and the first one that has no number, if any.

    A statistic that comes again starts another tensor's.
    """
    groups: list[tuple[str, dict[str, str]]] = []
    unreadable, end = [], 0
    for pair in _PAIR.finditer(message):
        name = STAT_NAMES[re.sub("[ _]", "", pair["key"].lower())]
        if pair["value"] is None:
            if pair["sign"] and name in MAIN_STATS and not _PAIR.match(message, pair.end()):
                unreadable.append(pair)
            continue
        if not pair["sign"] and pair["key"].lower() in ("inf", "nan"):
            continue  # INF is also a log level.
        if not groups or name in groups[-1][1]:
            groups.append((message[end : pair.start()], {}))
        groups[-1][1][name] = pair["value"]
        end = pair.end()
    if unreadable and any(len(values) > 1 for _, values in groups):
        return groups, " ".join(message[unreadable[0].start() :][:30].split()[:2])
    return groups, ""


def _label(text: str) -> str:
    """The text without what changes from run to run: run numbers, key=value pairs, times and other numbers."""
    text = _RUN.sub(" ", text)
    text = re.sub(r"(?i)\b(out|output|layer|block|stage)[ \[]{1,2}([0-9]{1,4})\b", r"\1\2", text)
    text = re.sub(r"\b\w{1,40}=(?:\[[^\]]{0,80}\]|\([^)]{0,80}\)|\S*)", " ", text)
    text = re.sub(r"(?<![\w.])(?:in )?[0-9][\w.]*(?: m?s\b)?", " ", text)
    plain = [
        word for word in re.findall(r"\w[\w.]*\w|\w", text) if word.lower() not in ("stats", "statistics", "shape")
    ]
    return " ".join(plain)[:80]
