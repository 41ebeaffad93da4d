"""Images that are not RGB: arrays with any number of channels, at their own scale. No pickle is ever loaded."""

import os
import zipfile
from collections import Counter
from typing import Any

import numpy as np

from ...data.tables.raw import RawData
from ...errors import UsageError, require
from .images import CORRECTED, MAX_PIXELS, file_bytes, open_image
from .tiff import read_tiff
from .verify import Verdict, content_digest, file_check, values_digest

ARRAY_SUFFIXES, TIFF_SUFFIXES = (".npy", ".npz"), (".tif", ".tiff")
WILDS_KEY = "x"
MOST_COLOUR_BANDS = 4
TOO_LARGE = f"it has more than the limit of {MAX_PIXELS:,} values"
MISSING_VALUES = "These files hold values that are not finite, which count as their channel's mean"


def is_array_name(name: str) -> bool:
    return name.lower().endswith(ARRAY_SUFFIXES)


def needs_array_reading(path: str) -> bool:
    """Whether the file has no meaning as an ordinary image."""
    import tifffile

    if not path.lower().endswith(TIFF_SUFFIXES):
        return is_array_name(path)
    try:
        with tifffile.TiffFile(path) as file:
            page: Any = file.pages[0]
            has_alpha = any(map(int, page.extrasamples))  # 0 is a band of no stated kind
            is_colour = page.samplesperpixel == 1 or (page.dtype.kind == "u" and (page.photometric > 1 or has_alpha))
            # tifffile, given an array and no more, writes a page for each entry of its first axis.
            is_one_array = file.is_shaped and len(file.pages) > 1 and file.series[0].ndim == 3
            return is_one_array or page.samplesperpixel > MOST_COLOUR_BANDS or not is_colour
    except Exception:  # the check of the files names what is wrong with it
        return False


def load_array(path: str) -> np.ndarray:
    """As it is stored. A file that cannot serve raises an OSError or a ValueError."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix == ".npz":
        array = _load_archive(path)
    elif suffix == ".npy":
        array = np.lib.format.open_memmap(path, "r")  # which reads the header alone, and refuses objects
    else:
        array = read_tiff(path, MAX_PIXELS)[0] if suffix in TIFF_SUFFIXES else _load_picture(path)
    if array.size > MAX_PIXELS:
        raise OSError(TOO_LARGE)
    if array.dtype.kind not in "biuf" or array.ndim not in (2, 3) or not array.size:
        raise OSError(f"it holds {array.dtype} in the shape {array.shape}, not real numbers in two or three axes")
    return array


def _load_archive(path: str) -> np.ndarray:
    with zipfile.ZipFile(path) as archive:
        members = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
        if len(members) != 1 and WILDS_KEY not in members:
            raise OSError(f"it holds the arrays {list(members)[:10]}; save the image alone, or as {WILDS_KEY!r}")
        member = members.get(WILDS_KEY) or next(iter(members.values()))
        if member.file_size > 8 * MAX_PIXELS:
            raise OSError(TOO_LARGE)
        with archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)


def _load_picture(path: str) -> np.ndarray:
    """Such as a CT slice in a 16-bit PNG."""
    with open(path, "rb") as file:
        image = open_image(file.read())
    if CORRECTED in image.info:
        raise OSError("its 16-bit colour cannot be kept in this format; save it as TIFF or .npy")
    return np.asarray(image.convert("RGB") if image.mode == "P" else image)


def guess_channel_axis(shape: tuple[int, ...]) -> str | None:
    """Two neighbouring axes of one length are the image's sides. Failing that, the channels are clearly the fewest."""
    if len(shape) == 2:
        return "first"
    first, middle, last = shape
    if (first == middle) != (middle == last):
        return "last" if first == middle else "first"
    return "first" if 2 * first <= min(middle, last) else "last" if 2 * last <= min(first, middle) else None


def read_array(cell: object, channel_axis: str | None) -> np.ndarray:
    """[channels, height, width] in float32, from a path or from the values themselves."""
    array = np.array(load_array(cell) if isinstance(cell, str) else cell, dtype=np.float32)
    if (axis := channel_axis or guess_channel_axis(array.shape)) is None:
        raise ValueError(f"its shape {array.shape} does not show which axis holds the channels; set channel_axis")
    return array[None] if array.ndim == 2 else array if axis == "first" else np.moveaxis(array, -1, 0)


@file_check
def check_array(path: str) -> Verdict:
    array = load_array(path)
    remark = "" if np.isfinite(array).all() else MISSING_VALUES
    values = values_digest(read_array(array, guess_channel_axis(array.shape) or "first"))
    return Verdict(digest=content_digest(file_bytes(path)), remark=remark, shape=array.shape, values=values)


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
