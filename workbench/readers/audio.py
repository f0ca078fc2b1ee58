"""Reads a sound file as one channel at a given sampling rate."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from workbench.readers.checks import require
from workbench.results.bundled import bundled
from workbench.results.errors import InputError

# libsndfile reads all but the last five. Those are known for sound too, so that their error says how to convert them.
_SUFFIXES = ".wav .wave .flac .mp3 .ogg .oga .opus .aif .aiff .aifc .au .caf .w64 .sph .m4a .aac .wma .amr .webm"
_LOUDEST = 4.0  # Full scale is 1. Lossy codecs overshoot it a little, and unscaled integers by thousands.


@dataclass(frozen=True)
class Sound:
    waveform: NDArray[np.float32]  # from -1 to 1
    notes: list[str]  # what was changed to make it fit


def sample_speech() -> Path:
    return bundled("data", "speech.flac")


def is_audio(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES.split()


def read_audio(path: Path, rate: int, seconds: float) -> Sound:
    """At most the first `seconds` are read. Channels are averaged."""
    soundfile = require("soundfile", "An audio file")
    try:
        with soundfile.SoundFile(path) as file:
            own_rate = file.samplerate
            frames = file.read(round(seconds * file.samplerate), "float32", always_2d=True)
            is_cut = len(file.read(1)) > 0
    except soundfile.LibsndfileError as error:
        # libsndfile's own words mislead: it says of a damaged MP3 that the file does not exist.
        raise InputError(
            f"Cannot read {path} as audio: it is damaged, or in another format. Save it as WAV, FLAC, MP3 or Ogg."
        ) from error
    if not len(frames):
        raise InputError(f"{path.name} holds no sound: its length is 0. Record or save it again.")
    if not (peak := np.abs(frames).max()) <= _LOUDEST:
        raise InputError(
            f"{path.name} has a sample of {peak:g}, but sound in floats runs from -1 to 1. Scale it and save it again."
        )

    waveform, changes = frames.mean(axis=1), []
    if is_cut:
        changes.append(f"cut to its first {seconds:g} s")
    if frames.shape[1] > 1:
        changes.append(f"mixed from {frames.shape[1]} channels to one")
    if own_rate != rate:
        waveform = require("soxr", f"Audio at {own_rate:,} Hz").resample(waveform, own_rate, rate)
        changes.append(f"resampled from {own_rate:,} to {rate:,} Hz")
    notes = [f"{path.name} was {', and '.join(changes)}."] if changes else []
    return Sound(waveform, notes if waveform.any() else [*notes, f"{path.name} is silent."])
