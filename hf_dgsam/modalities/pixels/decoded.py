"""Keeping decoded image files in memory, for a command that reads them many times."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from PIL import Image

from ...common.types import Row
from .images import read_image

MOST_BYTES = 2**29
BYTES_PER_PIXEL = 4


@dataclass
class KeptImages:
    room: int = 0
    by_path: dict[str, Image.Image] = field(default_factory=dict)


_kept = KeptImages()


@contextmanager
def keeping_decoded_images() -> Iterator[None]:
    """The first files that fit stay. Rows come in a random order, so replacing them would gain nothing."""
    _kept.room = MOST_BYTES
    try:
        yield
    finally:
        _kept.room, _kept.by_path = 0, {}


def read_kept_image(cell: Image.Image | Row, allow_truncated: bool) -> Image.Image:
    """As `read_image`. The caller must not change the image."""
    path = cell["path"] if isinstance(cell, Mapping) and not cell["bytes"] else ""
    if (image := _kept.by_path.get(path)) is None:
        image = read_image(cell, allow_truncated)
        if path and (size := BYTES_PER_PIXEL * image.width * image.height) <= _kept.room:
            _kept.room -= size
            _kept.by_path[path] = image.copy()  # without the file's bytes
    return image
