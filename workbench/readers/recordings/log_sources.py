"""Tells the app's statistics from those of the other programs that write to a phone's log."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from workbench.readers.recordings import labels
from workbench.readers.recordings.entries import LogEntry
from workbench.readers.recordings.listing import listed
from workbench.results.errors import InputError


def of_the_app(entries: Sequence[LogEntry], stages: Sequence[str], notes: list[str]) -> list[LogEntry]:
    """The entries of the program whose lines look most like a model's, and those that name no process."""
    programs = _by_program([entry for entry in entries if entry.process])
    if len(programs) < 2:
        return list(entries)
    signs = [_signs(own, stages) for own in programs]
    # A program is ruled out only by one that shows all of its signs and more.
    best = [own for own, shown in zip(programs, signs, strict=True) if not any(shown < other for other in signs)]
    # An app may run its stages in processes of their own, but two programs do not run the same stage.
    named = [{stage for label in {e.label for e in own} for stage in labels.stages_in(label, stages)} for own in best]
    if len(best) > 1 and not (all(named) and sum(map(len, named)) == len(set().union(*named))):
        raise InputError(
            f"Several programs log statistics, under the tags {listed(own[0].tag for own in best)}. Keep your app's "
            "lines alone, as `adb logcat -s TAG` does."
        )
    processes = {"", *(entry.process for own in best for entry in own)}
    if others := [entry.tag for entry in entries if entry.process not in processes]:
        notes.append(f"Logged by other programs, and not read: {listed(others)}.")
    return [entry for entry in entries if entry.process in processes]


def _by_program(entries: Sequence[LogEntry]) -> list[list[LogEntry]]:
    """One program's lines share a process, or else a tag: each launch has a new process id."""
    tags_of = defaultdict[str, set[str]](set)
    programs: list[set[str]] = []
    for entry in entries:
        tags_of[entry.process].add(entry.tag)
    for tags in tags_of.values():
        joined = tags.union(*(other for other in programs if other & tags))
        programs = [*(other for other in programs if not other & tags), joined]
    place = {tag: index for index, tags in enumerate(programs) for tag in tags}
    grouped = defaultdict[int, list[LogEntry]](list)
    for entry in entries:
        grouped[place[entry.tag]].append(entry)
    return list(grouped.values())


def _signs(entries: Sequence[LogEntry], stages: Sequence[str]) -> set[str]:
    """What suggests that a program's lines are about the model."""
    signs = set()
    for label, has_deviation in {(entry.label, "std" in entry.values) for entry in entries}:
        said = labels.words(label)
        named = labels.stages_in(label, stages)
        fitting = [word in labels.OUTPUT_WORDS or bool(labels.stages_in(word, stages)) for word in said]
        shown = {
            "may be of an output": True,
            "names a stage": bool(named),
            "says nothing else": bool(said) and all(fitting),
            "gives a deviation, which system logs seldom do": has_deviation,
        }
        if named or any(fitting) or not said or not stages:
            signs |= {sign for sign, is_shown in shown.items() if is_shown}
    return signs
