"""Mask files. A pixel's code is its class number or, in masks of colours, 0xRRGGBB."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from ...common.types import Row
from ...modalities.pixels.images import file_bytes, open_mask

IGNORED = 255
GREY = 0x010101
"""A grey level times this is its colour."""
MOST_SCATTERED_CODES = 8
"""More codes than this that never fill 2 × 2 pixels are the steps of smoothed edges."""
COLOURS = [0x000000, 0xE69F00, 0x56B4E9, 0x009E73, 0xF0E442, 0x0072B2, 0xD55E00, 0xCC79A7]
"""Okabe and Ito's, which people with any colour vision tell apart."""


class Mask(NamedTuple):
    numbers: np.ndarray | None
    """None if it holds only colours."""
    colours: np.ndarray


def _packed(rgb: np.ndarray) -> np.ndarray:
    return rgb[..., :3].astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], dtype=np.int32)


def unpacked(colours: np.ndarray) -> np.ndarray:
    return (colours[..., None] >> np.array([16, 8, 0]) & 255).astype(np.uint8)


def read_mask(content: bytes) -> Mask:
    image = ImageOps.exif_transpose(open_mask(content))
    if image.mode == "P":
        places, entries = np.asarray(image), _packed(np.reshape(image.getpalette() or [], (-1, 3)))
        palette = np.pad(entries, (0, 256 - len(entries)))
        # A PNG optimiser turns a grey image into a palette of its levels, in any order.
        are_levels = palette.any() and not (palette % GREY).any()
        return Mask((palette // GREY)[places] if are_levels else places.astype(np.int32), palette[places])
    if image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I"):
        values = np.asarray(image.getchannel(0) if image.mode == "LA" else image)
        if not (np.isfinite(values).all() and values.min() >= 0 and (values == values.round()).all()):
            raise OSError("it holds fractions or negative numbers, where class numbers belong")
        return Mask(values.astype(np.int32), values.clip(max=255).astype(np.int32) * GREY)
    rgba = np.asarray(image.convert("RGBA"))
    if len(np.unique(rgba[..., 3])) > 1 and not _packed(rgba).any():  # drawn in black on a transparent layer
        return Mask(rgba[..., 3].astype(np.int32), rgba[..., 3].astype(np.int32) * GREY)
    colours = _packed(rgba) * (rgba[..., 3] > 0)
    return Mask(None if (colours % GREY).any() else colours // GREY, colours)


class Code(NamedTuple):
    """A value in one mask."""

    number: int | None
    colour: int
    pixels: int
    is_solid: bool
    """Whether it fills 2 × 2 pixels somewhere."""

    def value(self, by_colour: bool) -> int:
        return self.colour if by_colour or self.number is None else self.number


def codes_in(mask: Mask) -> list[Code]:
    codes = mask.colours if mask.numbers is None else mask.numbers
    distinct, places, counts = np.unique(codes, return_index=True, return_counts=True)
    corner = codes[:-1, :-1]
    solid = np.isin(
        distinct, corner[(corner == codes[1:, :-1]) & (corner == codes[:-1, 1:]) & (corner == codes[1:, 1:])]
    )
    if (~solid).sum() > MOST_SCATTERED_CODES:
        raise OSError(f"it has {len(distinct)} values, as after smoothing its edges; resize masks by nearest neighbour")
    numbers = [None] * len(distinct) if mask.numbers is None else distinct.tolist()
    return list(map(Code, numbers, mask.colours.flat[places].tolist(), counts.tolist(), solid.tolist()))


def read_classes(cell: Row) -> np.ndarray:
    """From a cell of the `mask` column: each pixel's class, or IGNORED."""
    mask = read_mask(file_bytes(cell))
    codes = mask.colours if cell["by_colour"] else mask.numbers
    classes = np.full(mask.colours.shape, IGNORED, dtype=np.uint8)
    for code, number in zip(cell["codes"], cell["category"], strict=True):
        classes[codes == code] = number
    return classes


def class_colours(names: list[str]) -> np.ndarray:
    """For showing: a class's own colour, if it is named after one."""
    others = np.random.default_rng(0).integers(0x202020, 0xFFFFFF, len(names)).tolist()
    usual = [*COLOURS, *others]
    return unpacked(np.array([int(name[1:], 16) if _is_colour(name) else usual[n] for n, name in enumerate(names)]))


def _is_colour(name: str) -> bool:
    return len(name) == 7 and name[0] == "#" and set(name[1:]) <= set("0123456789abcdef")


def as_image(classes: np.ndarray, names: list[str], trained: Mapping[str, str]) -> Image.Image:
    """A mask that is read back as these classes: in the `trained` greys, in their colours, or as their numbers."""
    greys, colours = [int(trained.get(name, "#1")[1:], 16) for name in names], class_colours(names)
    if not any(grey % GREY for grey in greys) and not all(map(_is_colour, names)):
        return Image.fromarray((np.array(greys) // GREY).astype(np.uint8)[classes])
    if all(map(_is_colour, names)):
        return Image.fromarray(colours[classes])
    numbers = np.array([int(name) for name in names] if all(map(str.isdecimal, names)) else range(len(names)))
    if numbers.max() > 255:
        return Image.fromarray(numbers.astype(np.uint16)[classes])
    palette = np.zeros((256, 3), dtype=np.uint8)
    palette[numbers] = colours
    image = Image.fromarray(numbers.astype(np.uint8)[classes])
    image.putpalette(palette.tobytes())
    return image
