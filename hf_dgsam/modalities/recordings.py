"""Decoding and checking recordings, and cutting out the parts that a table names."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ..common.cache import use_entry
from ..common.files import explaining_failed_writes, replacing
from ..common.names import find_name
from ..common.types import Row
from ..data.tables.columns import arrow_column
from ..data.tables.raw import RawData
from ..errors import SaveError, UsageError, require
from .pixels.images import file_bytes
from .pixels.verify import Verdict, check_key, content_digest, file_check, values_digest

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff")
FORMATS = "wav,w64,flac,mp3,ogg,aiff"
MAX_SECONDS = 600
HEADER_BYTES, UNKNOWN_LENGTH = 64, 0x7FFF0000
"""Some programs miscount their header, and one that writes to a pipe declares the most that it can."""
STARTS_AND_ENDS = (("onset", "offset"), ("start", "end"), ("start", "stop"), ("start_time", "end_time"))
LONGEST_SOURCE, OVERHANG = 4 * 3600, 0.1
"""Seconds."""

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
            if frame.sample_rate != rate:
                raise OSError("it changes its rate; cut it into pieces")
            if (count := count + frame.samples) > most_seconds * rate:
                raise OSError(f"it is longer than the limit of {most_seconds // 60:g} minutes; cut it into pieces")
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


def _seconds(raw: RawData, column: str | None, blank: float) -> np.ndarray:
    cells = arrow_column(raw.dataset, column).to_pylist() if column else [None] * len(raw.dataset)
    try:
        return np.nan_to_num(np.array([cell if cell != "" else None for cell in cells], dtype=float), nan=blank)
    except (TypeError, ValueError):
        raise UsageError(
            f"{raw.origin}: {column!r} must hold seconds, as plain numbers. Correct or rename it."
        ) from None


def _named_parts(raw: RawData) -> np.ndarray | None:
    find = partial(find_name, names=raw.dataset.column_names)
    for start, end in (map(find, pair) for pair in STARTS_AND_ENDS):
        if start and end:
            return np.column_stack([_seconds(raw, start, 0), _seconds(raw, end, math.inf)])
    if not (start := find("offset") or (find("duration") and (find("start") or find("start_time")))):
        return None
    starts, lengths = _seconds(raw, start, 0), _seconds(raw, find("duration"), math.inf)
    return np.column_stack([starts, starts + np.where(lengths == 0, math.inf, lengths)])


def declared_parts(raw: RawData, files: list[str]) -> np.ndarray | None:
    """Each row's start and end. Beside files that were cut already, such columns only say where they came from."""
    if len(set(files)) < len(files):
        return _named_parts(raw)
    with suppress(UsageError):  # such as dates
        if (parts := _named_parts(raw)) is not None:
            for file, (start, end) in zip(files, parts, strict=True):
                seconds = seconds_of({"path": file, "bytes": None})
                if seconds > end - start + OVERHANG or (start and end == math.inf):
                    return parts
    return None


def cut_parts(raw: RawData, files: list[str], parts: np.ndarray) -> list[str]:
    """Each part becomes a file in the cache."""
    folder, cut = use_entry("converted", check_key(raw.origin + " as parts")), list(files)
    decoded = lru_cache(1)(lambda file: decode(Path(file).read_bytes(), LONGEST_SOURCE))
    for row in np.argsort(files, kind="stable"):
        (start, end), file = parts[row].tolist(), files[row]
        try:
            status = os.stat(file)
            identity = repr((file, status.st_size, status.st_mtime_ns, start, end))
            path = folder / f"{content_digest(identity.encode())}.wav"
            if not path.is_file():
                samples, rate = decoded(file)
                length = len(samples) / rate
                require(
                    0 <= start < min(end, length) and (end <= length + OVERHANG or end == math.inf),
                    f"{raw.where(row)}: {start:g} to {end:g} s is outside a recording of {length:g} s. Give seconds.",
                )
                with explaining_failed_writes(folder):
                    write_wav(path, samples[round(start * rate) : round(min(end, length) * rate)], rate)
        except SaveError:
            raise
        except OSError:  # the file is named when it is checked
            continue
        cut[row] = str(path)
    raw.reasons.append("Each row is the part of its recording that the table gives in seconds.")
    return cut
