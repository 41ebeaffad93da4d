"""Decoding and checking recordings."""

import io
import os
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from ..pixels.verify import Verdict, content_digest, values_digest

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff")
MAX_SECONDS = 600

Cell = str | Mapping[str, Any]
"""A path, or the `bytes` and `path` of `datasets.Audio`."""


def is_audio_name(name: str) -> bool:
    return name.lower().endswith(AUDIO_SUFFIXES)


def audio_bytes(cell: Cell) -> bytes:
    return Path(cell).read_bytes() if isinstance(cell, str) else cell["bytes"] or Path(cell["path"]).read_bytes()


def decode(content: bytes) -> tuple[np.ndarray, int]:
    """The mean of the channels, and the rate."""
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            if file.frames > MAX_SECONDS * file.samplerate:
                raise OSError(f"it is longer than the limit of {MAX_SECONDS // 60} minutes; cut it into pieces")
            samples, rate = file.read(dtype="float32", always_2d=True).mean(axis=1), file.samplerate
    except soundfile.SoundFileError:
        raise OSError("it is damaged, or is not WAV, FLAC, MP3, Ogg or AIFF") from None
    if not (len(samples) and np.isfinite(samples).all()):
        raise OSError("it holds no samples, or some that are not finite")
    return samples, rate


def seconds_of(cell: Cell) -> float:
    """From the header."""
    import soundfile

    path = cell if isinstance(cell, str) else None if cell["bytes"] else cell["path"]
    try:
        return soundfile.info(path or io.BytesIO(audio_bytes(cell))).duration
    except soundfile.SoundFileError:  # it is named when it is read
        return 0.0


def resampled(samples: np.ndarray, ratio: Fraction) -> np.ndarray:
    """With `ratio` times as many samples."""
    from scipy.signal import resample_poly

    ratio = ratio.limit_denominator(1000)
    return samples if ratio == 1 else resample_poly(samples, ratio.numerator, ratio.denominator).astype(np.float32)


def check_recording(cell: Cell) -> Verdict:
    try:
        status = os.stat(cell) if isinstance(cell, str) else None
        samples, _ = decode(content := audio_bytes(cell))
    except FileNotFoundError:
        return Verdict(0, 0, "", "the file is missing")
    except (OSError, TypeError) as error:
        return Verdict(0, 0, "", getattr(error, "strerror", None) or str(error))
    stamp = (status.st_size, status.st_mtime_ns) if status else (0, 0)
    return Verdict(*stamp, content_digest(content), values=values_digest(samples))
