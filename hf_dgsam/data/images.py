"""Turning any ordinary image into 8-bit RGB."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

MAX_PIXELS = 150_000_000
EXTENSIONS = frozenset(
    f".{name}"
    for name in "jpg jpeg jpe jfif png bmp gif tif tiff webp ppm pgm pbm avif jp2".split()  # noqa: SIM905
)
# Pillow would hand PostScript to an interpreter, whatever the file is called.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
ORIENTATION_TAG = 0x0112
TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(content: bytes) -> Image.Image:
    if not content:
        raise OSError("the file is empty")
    Image.init()
    try:
        image = Image.open(io.BytesIO(content), formats=[name for name in FORMATS if name in Image.OPEN])
    except Image.UnidentifiedImageError:
        raise OSError("it is not an image in a supported format") from None
    except Image.DecompressionBombError:
        raise OSError(f"it has more than the limit of {MAX_PIXELS:,} pixels") from None
    if image.width * image.height > MAX_PIXELS:
        raise OSError(f"it has more than the limit of {MAX_PIXELS:,} pixels")
    image.load()
    return image


def image_bytes(cell: Mapping[str, Any]) -> bytes:
    """The file behind an undecoded image cell of `datasets`."""
    return cell["bytes"] or Path(cell["path"]).read_bytes()


def read_image(cell: Any) -> Image.Image:
    """An image from a PIL image, or from the `bytes` or `path` of a `datasets` cell."""
    if not isinstance(cell, Image.Image):
        cell = open_image(image_bytes(cell))
    return to_rgb(cell)


def _orientation(image: Image.Image) -> int | None:
    """None if the EXIF data is damaged."""
    try:
        return int(image.getexif().get(ORIENTATION_TAG, 1))
    except Exception:  # Pillow's EXIF parser fails in many ways
        return None


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def stock_decoding_is_right(image: Image.Image) -> bool:
    """Whether `datasets.Image(mode="RGB")` gives the same pixels as `to_rgb`."""
    if image.has_transparency_data and image.convert("RGBA").getchannel("A").getextrema() != (255, 255):
        return False
    return not _is_deep(image) and _orientation(image) == 1


def to_rgb(image: Image.Image) -> Image.Image:
    transposition = TRANSPOSITIONS.get(_orientation(image) or 1)
    if _is_deep(image):
        image = _to_eight_bits(image)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    if transposition is not None:
        image = image.transpose(transposition)
        image.info.clear()  # or the next reader would turn it again
    return image


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Floats within [0, 1] keep their scale. Otherwise the image's own range is stretched from black to white."""
    pixels = np.asarray(image, dtype=np.float64)
    finite = pixels[np.isfinite(pixels)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 1.0)
    if image.mode == "F" and low >= 0 and high <= 1:
        low, high = 0.0, 1.0
    elif low == high:
        low, high = 0.0, 65535.0
    scaled = np.nan_to_num((pixels - low) / (high - low)).clip(0, 1)
    return Image.fromarray(np.rint(scaled * 255).astype(np.uint8))
