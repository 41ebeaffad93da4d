"""Checking a data set's array files, and finding the axis of their channels."""

import os
from collections import Counter
from pathlib import Path

import numpy as np

from ...data.tables.raw import RawData
from ...errors import UsageError, require
from .arrays import guess_channel_axis, load_array, read_array
from .verify import Verdict, content_digest, values_digest

MISSING_VALUES = "These files hold values that are not finite, which count as their channel's mean"


def check_array(path: str) -> Verdict:
    if not os.path.isfile(path):
        return Verdict(0, 0, "", "the file is missing")
    try:
        status, array = os.stat(path), load_array(path)
        remark = "" if np.isfinite(array).all() else MISSING_VALUES
    except Exception as error:  # a damaged header or archive raises almost anything
        return Verdict(0, 0, "", getattr(error, "strerror", None) or str(error))
    digest = content_digest(Path(path).read_bytes())
    values = values_digest(read_array(array, guess_channel_axis(array.shape) or "first"))
    return Verdict(status.st_size, status.st_mtime_ns, digest, remark=remark, shape=array.shape, values=values)


def common_channel_axis(raw: RawData, shapes: dict[int, tuple[int, ...]], given: str | None) -> str:
    """`shapes` are by row. All must have the same number of channels."""
    guesses = Counter(guess_channel_axis(shape) for shape in shapes.values())
    guesses.pop(None, None)
    require(
        given or guesses,
        f"The shape {next(iter(shapes.values()))} in {raw.origin} does not show which axis holds the channels. "
        "Set channel_axis to first or last.",
    )
    axis = given or str(guesses.most_common(1)[0][0])
    channels = {row: 1 if len(shape) == 2 else shape[0 if axis == "first" else 2] for row, shape in shapes.items()}
    usual = Counter(channels.values()).most_common(1)[0][0]
    for row in (row for row, count in channels.items() if count != usual):
        raise UsageError(
            f"{raw.where(row)} has the shape {shapes[row]}, but the other arrays have {usual} channels on their {axis} "
            "axis. Save all alike or, if that is the wrong axis, set channel_axis."
        )
    return axis
