"""Works out which stage and which run a file's name, or a log line's label, speaks of."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence

from workbench.readers.recordings.listing import listed
from workbench.results.errors import InputError

RUN_WORDS = ("run", "iter", "iteration", "trial", "attempt", "repeat", "call", "launch")
OUTPUT_WORDS = ("out", "output", "outputs", "result", "recon", "reconstruction", "reconstructed")
_PREPOSITIONS = ("for", "on", "with", "from", "given")
_FAILURE = re.compile(r"\b(?:failed|fails|failure|broken|crashed|retry|retrying)\b", re.IGNORECASE)
_STATUS = re.compile(r"\b(?:ok|done|finished|passed|succeeded|success)\b|^(?:error|warn|warning)\b", re.IGNORECASE)
_ENDING = re.compile(r"(?:e|er|ed|ing)?s?\Z")
_MAX_RUN_NUMBER = 100_000  # A larger number in a name is taken for a time or an id.


def words(label: str) -> list[str]:
    """`vaeDecoder_out2` gives vae, decoder, out, 2."""
    return re.findall(r"[^\W\d_]+|[0-9]{1,30}", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label).lower())


def is_input(label: str, stages: Collection[str] = ()) -> bool:
    """`decoder input` and `decoder_in` are inputs. `decoder in GPU mode` and `decoder for input 3` are not."""
    own = {word for stage in stages for word in words(stage)}
    said = [word for word in words(label) if not word.isdigit() and word not in RUN_WORDS]
    if set(said) - own & set(OUTPUT_WORDS):
        return False
    if "in" not in own and "in" in (said if len(said) <= 2 else said[-1:]):
        return True
    pairs = zip(["", *said], said, strict=False)
    return any(word in {"input", "inputs"} - own and before not in _PREPOSITIONS for before, word in pairs)


def without_status(label: str) -> str:
    """`decoder ok` and `decoder failed in GPU mode` are both about the decoder."""
    before_failure = _FAILURE.split(label, maxsplit=1)[0] or label
    return " ".join(_STATUS.sub(" ", _FAILURE.sub(" ", before_failure)).split())


def stages_in(label: str, stages: Collection[str]) -> list[str]:
    """The stages that a label names, in full or as a near form of their one word (dec, decoded, latent)."""
    said = words(label)
    named = [stage for stage in stages if _contains(said, words(stage))]
    named = [a for a in named if not any(a != b and _contains(words(b), words(a)) for b in named)]
    return named or [stage for stage in stages if any(_is_form_of(word, stage.lower()) for word in said)]


def stage_in(label: str, stages: Collection[str]) -> str | None:
    named = stages_in(label, stages)
    if len(named) > 1:
        raise InputError(f"{listed([label])} names several stages ({', '.join(named)}). Rename it to name one.")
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
    stem = _ENDING.sub("", stage)
    return stage.isalpha() and (
        (len(word) >= 3 and stage.startswith(word)) or (len(stem) >= 5 and _ENDING.sub("", word) == stem)
    )
