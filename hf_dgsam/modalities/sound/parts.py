"""Rows that name a part of a recording. Each part becomes a file in the cache."""

import math
import os
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from ...common.cache import use_entry
from ...common.files import explaining_failed_writes
from ...common.names import find_name
from ...data.tables.columns import arrow_column
from ...data.tables.raw import RawData
from ...errors import SaveError, UsageError, require
from ..pixels.verify import check_key, content_digest
from .recordings import decode, seconds_of, write_wav

STARTS_AND_ENDS = (("onset", "offset"), ("start", "end"), ("start", "stop"), ("start_time", "end_time"))
LONGEST_SOURCE, OVERHANG = 4 * 3600, 0.1
"""Seconds."""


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
    folder, cut = use_entry("converted", check_key(raw.origin + " as parts")), list(files)
    decoded = lru_cache(1)(lambda file: decode(Path(file).read_bytes(), LONGEST_SOURCE))
    for row in np.argsort(files, kind="stable"):
        (start, end), file = parts[row].tolist(), files[row]
        try:
            status = os.stat(file)
            path = (
                folder / f"{content_digest(repr((file, status.st_size, status.st_mtime_ns, start, end)).encode())}.wav"
            )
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
