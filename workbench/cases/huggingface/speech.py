"""A transformers model that listens: a recogniser, with or without a decoder, a classifier or an encoder."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from workbench.cases.case import Case
from workbench.cases.huggingface import hub, processors
from workbench.cases.huggingface.encoder_decoder import NEW_TOKENS, whole_model
from workbench.cases.huggingface.pretrained import load_transformer
from workbench.cases.inputs import named_samples
from workbench.readers.audio import is_audio, read_audio, sample_speech
from workbench.readers.checks import whole_number
from workbench.results.errors import InputError

_SAMPLE_NOTE = "The input is a sample sentence in a synthetic voice."
_SHORTEST_SECONDS = 0.05  # Speech models look through windows of about 25 ms.


def speech_model(
    source: str,
    paths: Sequence[Path],
    /,
    *,
    seconds: float = 30,
    tokens: int = NEW_TOKENS,
    attention: str | None = None,
) -> Case:
    whole_number("tokens", tokens, most=4096)
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not _SHORTEST_SECONDS <= seconds < math.inf:
        raise InputError(f"seconds={seconds!r} must be a number, {_SHORTEST_SECONDS} or more.")
    extractor = processors.feature_extractor(source)
    if not hasattr(extractor, "sampling_rate") or extractor is None:
        raise InputError(
            f"No preprocessor_config.json of {source} was found that says how it hears. Save its processor beside it, "
            "or build its inputs yourself in FILE.py:FUNC."
        )
    rate = extractor.sampling_rate
    # A model with a fixed window, such as Whisper's 30 seconds, would drop the rest without a word.
    seconds = min(seconds, (getattr(extractor, "n_samples", None) or math.inf) / rate)

    has_sound = all(map(is_audio, paths))
    if not has_sound and any(map(is_audio, paths)):
        raise InputError("Some input files are audio and some are not. Give audio files only, or tensor files only.")
    files = paths if paths and has_sound else [sample_speech()]
    sounds = [read_audio(path, rate, seconds) for path in files]
    for path, sound in zip(files, sounds, strict=True):
        if (lasts := len(sound.waveform) / rate) < _SHORTEST_SECONDS:
            raise InputError(f"{path.name} lasts {lasts:.2g} seconds. Give a sound of {_SHORTEST_SECONDS} or more.")

    model = load_transformer(source, attention)
    with hub.loading(source):
        features = [extractor(sound.waveform, sampling_rate=rate, return_tensors="pt") for sound in sounds]
    samples = [processors.taken_by(model, each) for each in features]
    notes = [] if paths else [_SAMPLE_NOTE]
    notes += [note for sound in sounds for note in sound.notes]
    if not has_sound:
        samples, notes = named_samples(paths, samples[0], "audio")
    return whole_model(source, model, samples, notes, tokens)
