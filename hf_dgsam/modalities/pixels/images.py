"""Turning any ordinary image into 8-bit RGB."""

import base64
import io
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from PIL import Image

from ...common.types import Row
from ...errors import require
from .tiff import read_tiff

MAX_PIXELS = 150_000_000
TOO_MANY_PIXELS = f"it has more than the limit of {MAX_PIXELS:,} pixels"
EXTENSIONS = frozenset(
    f".{name}"
    for name in "jpg jpeg jpe jfif png bmp gif tif tiff webp ppm pgm pbm avif jp2".split()  # noqa: SIM905
)
# Pillow would hand PostScript to an interpreter, whatever the file is called.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
END_OF_JPEG = b"\xff\xd9"
REMARK, CORRECTED, STRETCHED = "hf_dgsam remark", "hf_dgsam corrected", "hf_dgsam stretched"
SCAN_FORMATS = {"DICOM": (".dcm", ".dicom", ".ima"), "NIfTI": (".nii", ".nii.gz")}
CUT_SHORT = "These files are cut short, and are decoded as far as they go"
FOURTH_BAND = "The fourth band of these files counts as transparency (set as_arrays if it is a measurement)"
FIRST_PAGE = "Without as_arrays, only the first page or frame of these files is used"
FIRST_BANDS = "Without as_arrays, only the first three bands of these files are used"
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
STRIP_PIXELS = 2**20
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


def is_image_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in EXTENSIONS


def require_no_scans(names: Iterable[str], origin: object) -> None:
    """For where no input has been found."""
    lower = [name.lower() for name in names]
    for kind, suffixes in SCAN_FORMATS.items():
        require(
            not any(name.endswith(suffixes) for name in lower),
            f"{origin} holds {kind} files, which are not read. Convert the slices that matter to PNG or, to keep their "
            "values, to .npy, as pydicom and nibabel can.",
        )


def open_image(content: bytes, allow_truncated: bool = False) -> Image.Image:
    """Its `info` holds a `REMARK` for the user, if there is one, and `CORRECTED` if stock decoding would differ."""
    if not content:
        raise OSError("the file is empty")
    if content.startswith(TIFF_STARTS) and (deep := _open_deep_tiff(content)):
        return deep
    Image.init()
    try:
        image: Any = Image.open(io.BytesIO(content), formats=[name for name in FORMATS if name in Image.OPEN])
    except Image.UnidentifiedImageError:
        advice = "; if its bands are measurements, set as_arrays" * content.startswith(TIFF_STARTS)
        raise OSError(f"it is not an image in a supported format{advice}") from None
    except Image.DecompressionBombError:
        raise OSError(TOO_MANY_PIXELS) from None
    if image.width * image.height > MAX_PIXELS:
        raise OSError(TOO_MANY_PIXELS)
    has_pages = image.format != "MPO" and getattr(image, "is_animated", False)  # a camera's MPO holds only previews
    is_turned_tiff = image.format == "TIFF" and _orientation(image) != 1  # `load` turns it, and forgets that it did
    has_deep_colour = image.mode in ("RGB", "RGBA") and _has_more_than_eight_bits(image, content)
    try:
        image.load()
    except OSError:
        if not (allow_truncated and image.format == "JPEG"):
            raise
        image = open_image(content + END_OF_JPEG)
        image.info |= {REMARK: CUT_SHORT, CORRECTED: True}
    if has_deep_colour:
        _redo_in_full_depth(image, content)
    if image.format == "TIFF" and image.mode == "RGBA" and image.getchannel("A").getextrema() != (255, 255):
        image.info[REMARK] = FOURTH_BAND
    if has_pages:
        image.info[REMARK] = FIRST_PAGE
    if is_turned_tiff or has_deep_colour:
        image.info[CORRECTED] = True
    return image


def _has_more_than_eight_bits(image: Any, content: bytes) -> bool:
    """Before it is loaded."""
    if image.format == "JPEG2000":  # the first component's depth, less 1, in the SIZ segment
        return bool(content[content.find(b"\xff\x4f\xff\x51") + 42] & 0x7F > 7)
    if image.format == "PPM":
        return isinstance(largest := image.tile[0].args[-1], int) and largest > 255
    return image.format == "PNG" and ";16" in str(image.tile[0].args)


def open_mask(content: bytes) -> Image.Image:
    """With its values as they are stored."""
    try:
        image = Image.open(io.BytesIO(content), formats=["PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG"])
    except Image.UnidentifiedImageError:
        raise OSError("it is not an image in a supported format") from None
    if image.format == "JPEG":
        raise OSError("JPEG changes the values at every edge; save it as PNG")
    if image.width * image.height > MAX_PIXELS:
        raise OSError(TOO_MANY_PIXELS)
    if getattr(image, "is_animated", False):
        raise OSError("it has several pages; save one")
    return image


def image_size(cell: Image.Image | Row) -> tuple[int, int]:
    """The width and height that `read_image` gives, from the file's header where that tells."""
    if not isinstance(cell, Image.Image):
        with suppress(OSError), Image.open(io.BytesIO(file_bytes(cell)), formats=["PNG", "JPEG", "BMP"]) as image:
            if "exif" not in image.info:
                return image.size
    return read_image(cell, allow_truncated=True).size


def size_and_orientation(path: Path) -> tuple[tuple[int, int], int]:
    """Once it is turned, from the file's header."""
    with Image.open(path) as image:
        turn = (_orientation(image) or 1) if "exif" in image.info else 1
        return (image.size[::-1] if turn > 4 else image.size), turn


def _open_deep_tiff(content: bytes) -> Image.Image | None:
    """A TIFF that is signed or has more than 8 bits, which Pillow misreads in several layouts. None for any other."""
    import tifffile

    try:
        with tifffile.TiffFile(io.BytesIO(content)) as file:
            page: Any = file.pages[0]
            turn = TRANSPOSITIONS.get(page.tags.valueof(ORIENTATION_TAG, 1))
    except Exception:  # Pillow names what is wrong with it
        return None
    is_colour = page.photometric == tifffile.PHOTOMETRIC.RGB
    if (page.bitspersample <= 8 and page.dtype != np.int8) or not (
        is_colour or (page.samplesperpixel == 1 and page.photometric <= 1)
    ):
        return None
    try:
        values, axes = read_tiff(io.BytesIO(content), MAX_PIXELS * page.samplesperpixel)
    except (ValueError, RuntimeError, LookupError) as error:
        raise OSError(f"it is cut short or damaged ({error})") from None
    kept = "YXS" if is_colour else "YX"
    first_page = values[tuple(slice(None) if axis in kept else 0 for axis in axes)]
    pixels = (
        np.moveaxis(first_page, [axis for axis in axes if axis in kept].index("S"), -1) if is_colour else first_page
    )
    levels, stretched = _to_eight_bits(pixels[..., :3] if is_colour else pixels)
    image = Image.fromarray(255 - levels if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE else levels)
    remark = FIRST_PAGE if first_page.size < values.size else FIRST_BANDS if page.samplesperpixel > 3 else ""
    if is_colour and any(map(int, page.extrasamples[:1])):
        opaque = np.iinfo(page.dtype).max if page.dtype.kind in "iu" else 1
        image.putalpha(Image.fromarray(alpha := (np.nan_to_num(pixels[..., 3] / opaque, nan=1) * 255).astype(np.uint8)))
        remark = FOURTH_BAND if alpha.min() < 255 else ""
    image = image if turn is None else image.transpose(turn)
    image.info |= {CORRECTED: True, STRETCHED: stretched}
    if remark:
        image.info[REMARK] = remark
    return image


def _redo_in_full_depth(image: Image.Image, content: bytes) -> None:
    """Pillow keeps only the upper byte of 16-bit colour, which leaves 12-bit data all but black."""
    import cv2

    deep = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if deep is None or deep.shape[:2] != (image.height, image.width):
        raise OSError("its 16-bit colour cannot be decoded")
    levels, image.info[STRETCHED] = _to_eight_bits(deep[..., 2::-1])
    colours = Image.fromarray(levels)
    if image.mode == "RGBA":
        colours.putalpha(image.getchannel("A"))
    image.paste(colours)


def file_bytes(cell: str | Row) -> bytes:
    """Of a path, or of an undecoded cell of `datasets`, which has `bytes` or a `path`."""
    return Path(cell).read_bytes() if isinstance(cell, str) else cell["bytes"] or Path(cell["path"]).read_bytes()


def read_image(cell: Image.Image | Row, allow_truncated: bool = False) -> Image.Image:
    """An image from a PIL image, or from the `bytes` or `path` of a `datasets` cell."""
    return to_rgb(cell if isinstance(cell, Image.Image) else open_image(file_bytes(cell), allow_truncated))


class OurImage(datasets.Image):
    """Makes `dataset[i]` decode as training does. It is stored as, and equal to, a plain `datasets.Image`."""

    def decode_example(self, value: Row, *args: object, **kwargs: object) -> Image.Image:
        if not value["bytes"] and not os.path.isfile(value["path"] or ""):
            return to_rgb(super().decode_example(value, *args, **kwargs))  # such as a URL
        image = read_image(value, allow_truncated=True)
        if image.format and not value["bytes"]:
            image.filename = value["path"]  # type: ignore[attr-defined]  # so that `map` stores the path, and no copy
        return image

    def __eq__(self, other: object) -> bool:
        return isinstance(other, datasets.Image) and (self.mode, self.decode) == (other.mode, other.decode)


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
    return not _is_deep(image) and CORRECTED not in image.info and _orientation(image) == 1


def to_rgb(image: Image.Image) -> Image.Image:
    transposition = TRANSPOSITIONS.get(_orientation(image) or 1)
    if _is_deep(image):
        levels, image.info[STRETCHED] = _to_eight_bits(np.asarray(image))
        image = Image.fromarray(levels)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    if transposition is not None:
        image = image.transpose(transposition)
        image.info.clear()  # or the next reader would turn it again
    return image


def _to_eight_bits(pixels: np.ndarray) -> tuple[np.ndarray, tuple[float, float]]:
    """And the range that is stretched from black to white: the image's own, unless it is of floats within [0, 1]."""
    # In strips, since a large image in float64 would take gigabytes.
    strips = np.array_split(pixels, min(len(pixels), 1 + pixels.size // STRIP_PIXELS))
    ranges = [(finite.min(), finite.max()) for strip in strips if (finite := strip[np.isfinite(strip)]).size]
    low, high = (float(np.min(ranges)), float(np.max(ranges))) if ranges else (0.0, 1.0)
    if pixels.dtype.kind == "f" and low >= 0 and high <= 1:
        low, high = 0.0, 1.0
    own, (low, high) = (low, high), (0.0, 65535.0) if low == high else (low, high)
    scaled = (np.nan_to_num((strip.astype(np.float64) - low) / (high - low)).clip(0, 1) for strip in strips)
    return np.concatenate([np.rint(strip * 255).astype(np.uint8) for strip in scaled]), own


def data_url(image: Image.Image, kind: str) -> str:
    image.info.clear()  # such as where a photo was taken
    image.save(content := io.BytesIO(), format=kind)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
