"""Decoding and checking recordings."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from ...common.files import replacing
from ...common.types import Row
from ..pixels.images import file_bytes
from ..pixels.verify import Verdict, content_digest, file_check, values_digest

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff")
FORMATS = "wav,w64,flac,mp3,ogg,aiff"
MAX_SECONDS = 600
HEADER_BYTES, UNKNOWN_LENGTH = 64, 0x7FFF0000
"""Some programs miscount their header, and one that writes to a pipe declares the most that it can."""

Cell = str | Row
"""A path, or the `bytes` and `path` of `datasets.Audio`."""


def is_audio_name(name: str) -> bool:
    return name.lower().endswith(AUDIO_SUFFIXES)


@contextmanager
def _opened(source: io.BytesIO) -> Iterator[Any]:
    import av

    try:  # FFmpeg also knows playlists, which would make it open other files
        with av.open(source, options={"format_whitelist": FORMATS}, metadata_errors="ignore") as container:
            yield container
    except (av.FFmpegError, IndexError):
        raise OSError("it is damaged, or is not WAV, FLAC, MP3, Ogg or AIFF") from None


def _frames(container: Any) -> Iterator[Any]:
    import av

    for packet in container.demux(audio=0):
        with suppress(*[av.InvalidDataError] * (container.format.name == "mp3")):  # tags, where files were joined
            yield from packet.decode()


def decode(content: bytes, most_seconds: float = MAX_SECONDS) -> tuple[np.ndarray, int]:
    """The mean of the channels, and the rate."""
    import av

    declared = int.from_bytes(content[4:8], "little" if content.startswith(b"RIFF") else "big")
    if content.startswith((b"RIFF", b"FORM")) and len(content) + HEADER_BYTES < declared < UNKNOWN_LENGTH:
        raise OSError("it is cut short")
    parts, count = [np.zeros(0, np.float32)], 0
    with _opened(io.BytesIO(content)) as container:
        stream, as_floats = container.streams.audio[0], av.AudioResampler("fltp")
        rate, expected = stream.rate, (stream.duration or 0) * (container.format.name == "flac")
        for frame in _frames(container):
            if frame.sample_rate != rate or (count := count + frame.samples) > most_seconds * rate:
                cause = (
                    f"is longer than the limit of {most_seconds // 60:g} minutes"
                    if frame.rate == rate
                    else "changes its rate"
                )
                raise OSError(f"it {cause}; cut it into pieces")
            parts += [_mixed(each) for each in as_floats.resample(frame)]
    if count < expected:
        raise OSError("it is cut short")
    if not (count and np.isfinite(samples := np.concatenate(parts)).all()):
        raise OSError("it holds no samples, or some that are not finite")
    return samples, rate


def _mixed(frame: Any) -> np.ndarray:
    return np.asarray(frame.to_ndarray().mean(axis=0))


def seconds_of(cell: Cell) -> float:
    """Without decoding it. A header may lack the length, or be wrong about it."""
    with suppress(OSError), _opened(io.BytesIO(file_bytes(cell))) as container:  # it is named when it is read
        packets = container.demux(audio=0)
        return float(sum(each.duration or 0 for each in packets) * container.streams.audio[0].time_base)
    return 0.0


def write_wav(path: Path, samples: np.ndarray, rate: int) -> None:
    from scipy.io import wavfile

    with replacing(path) as temporary:
        wavfile.write(temporary, rate, samples.astype(np.float32))


def resampled(samples: np.ndarray, ratio: Fraction) -> np.ndarray:
    """With `ratio` times as many samples."""
    from scipy.signal import resample_poly

    ratio = ratio.limit_denominator(1000)
    return samples if ratio == 1 else resample_poly(samples, ratio.numerator, ratio.denominator).astype(np.float32)


@file_check
def check_recording(cell: Cell) -> Verdict:
    samples, _ = decode(content := file_bytes(cell))
    return Verdict(digest=content_digest(content), values=values_digest(samples))
