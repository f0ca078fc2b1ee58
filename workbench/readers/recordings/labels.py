"""Works out which stage and which run a file's name, or a log line's label, speaks of."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence

from workbench.readers.recordings.listing import some
from workbench.results.errors import InputError

RUN_WORDS = ("run", "iter", "iteration", "trial", "attempt", "repeat", "call", "launch")
OUTPUT_WORDS = ("out", "output", "outputs", "result", "recon", "reconstruction", "reconstructed")
_MAX_RUN_NUMBER = 100_000  # A larger number in a name is taken for a time or an id.


def words(label: str) -> list[str]:
    """`vaeDecoder_out2` gives vae, decoder, out, 2."""
    return re.findall(r"[^\W\d_]+|[0-9]{1,30}", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label).lower())


def is_input(label: str, stages: Collection[str] = ()) -> bool:
    said = set(words(label)) - {word for stage in stages for word in words(stage)}
    return bool(said & {"in", "input", "inputs"}) and not said & set(OUTPUT_WORDS)


def stage_in(label: str, stages: Collection[str]) -> str | None:
    """The stage that a label names, in full or as a near form of its one word (dec, decoded, latent)."""
    said = words(label)
    named = [stage for stage in stages if _contains(said, words(stage))]
    named = [a for a in named if not any(a != b and _contains(words(b), words(a)) for b in named)]
    named = named or [stage for stage in stages if any(_is_form_of(word, stage.lower()) for word in said)]
    if len(named) > 1:
        raise InputError(f"{some([label])} names several stages ({', '.join(named)}). Rename it to name one.")
    return named[0] if named else None


def distinct_parts(labels: Iterable[str]) -> dict[str, str]:
    """Each label without the words that all of them share, which cannot tell them apart."""
    split = {label: words(label) for label in labels}
    shared = set.intersection(*map(set, split.values())) if len(split) > 1 else set()
    return {label: " ".join(word for word in said if word not in shared) for label, said in split.items()}


def number_runs(keys: Sequence[tuple[int, ...]]) -> list[int]:
    """Run numbers from the numbers in names: the app's own if only one of them varies, else a count from 0."""
    if len({len(key) for key in keys}) == 1:
        columns = list(zip(*keys, strict=True))
        varying = [column for column in columns if len(set(column)) > 1] or columns[:1]
        if len(varying) == 1 and max(varying[0]) < _MAX_RUN_NUMBER:
            return list(varying[0])
    ranks = {key: rank for rank, key in enumerate(sorted(set(keys)))}
    return [ranks[key] for key in keys]


def _contains(said: list[str], part: list[str]) -> bool:
    return bool(part) and any(said[start : start + len(part)] == part for start in range(len(said)))


def _is_form_of(word: str, stage: str) -> bool:
    """Whether the word abbreviates the stage ("dec" for "decoder") or differs only in its ending ("decoded")."""
    stem = stage[: max(5, len(stage) - 2)]
    return stage.isalpha() and (
        (len(word) >= 3 and stage.startswith(word)) or (len(stem) >= 5 and word.startswith(stem))
    )
