"""From image files to a model's pixels, with augmentation. They stay 8-bit until they reach the model's device."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import default_data_collator

from ...common.options import MethodOptions
from ...common.types import Inputs, Json, Row
from ...errors import UsageError, require
from ...models.vision import ImageFormat
from ..base import Collator, Encoder, StoredBatch
from .batch_augmentation import apply_stains, apply_views, draw_stain, draw_view
from .decoded import read_kept_image

CROP_AREA = (0.7, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)
LARGEST_SHIFT = 1 / 16


@dataclass(frozen=True)
class ImagePipeline(Encoder):
    """RGB images. Another kind of pixel input is a subclass with its own `columns` and `example`."""

    columns: ClassVar[tuple[str, ...]] = ("image",)
    settings: ClassVar[tuple[str, ...]] = (
        "random_crop",
        "random_flip",
        "random_color",
        "random_turns",
        "random_stain",
        "center_crop",
        "random_rotation",
        "zoom_strength",
        "stain_strength",
    )
    border: ClassVar[str] = "reflection"
    """What a view shows beyond the image."""

    format: ImageFormat
    crop: bool = True
    flip: bool = True
    color: bool = True
    turns: bool = False
    stain: bool = False
    rotation: bool = False
    zoom_strength: float = 0.0
    stain_strength: float = 0.0

    def __post_init__(self) -> None:
        require(
            self.format.patcher is None or not (self._warps or self.stain_strength),
            "random_rotation, zoom_strength and stain_strength need a model that takes square images. Leave them out.",
        )

    @property
    def _warps(self) -> bool:
        return self.rotation or bool(self.zoom_strength)

    def example(self, row: Row, rng: np.random.Generator | None, facts: Json) -> tuple[np.ndarray, Row]:
        """A row's pixels, augmented if `rng` is given, and any labels that move with them. `facts` are the data's."""
        image = read_kept_image(row["image"], facts.get("allows_truncated", False))
        return self.resize(image) if rng is None else self.augment(image, rng), {}

    def collate(self, rows: list[Row]) -> Row:
        """All but the pixels."""
        return default_data_collator(rows)

    def encode(self, batch: StoredBatch, collator: Collator | None, arguments: Sequence[str]) -> Inputs:
        pixels, views, stains, rows = [], [], [], batch.passed_on
        for place, (index, row, rng) in enumerate(zip(batch.numbers, batch.stored, batch.generators(), strict=True)):
            with naming_the_row(row[self.columns[0]], index):
                own, labels = self.example(row, rng, batch.facts)
            if rng is not None and self._warps:
                views.append(self._draw_view(rng))
                labels = self.labels_in_view(labels, views[-1])
            if rng is not None and self.stain_strength:
                stains.append(draw_stain(rng, self.stain_strength))
            pixels.append(own)
            rows[place] |= labels
        if (patcher := self.format.patcher) is not None:
            patches = patcher([Image.fromarray(each) for each in pixels], return_tensors="pt")
            return (collator or default_data_collator)(
                [row | {key: value[place] for key, value in patches.items()} for place, row in enumerate(rows)]
            )
        parts = {"_pixels": pixels, "_views": views, "_stains": stains}
        unfinished = {key: torch.from_numpy(np.stack(own)) for key, own in parts.items() if own}
        if collator is None:
            return {**self.collate(rows), **unfinished}
        finished = self.finish(unfinished | {key: [row[key] for row in rows] for key in rows[0]}, arguments)
        return collator([{key: own[place] for key, own in finished.items()} for place in range(len(rows))])

    def finish(self, inputs: Inputs, arguments: Sequence[str]) -> Inputs:
        """Augment and normalise pixels that `encode` left as bytes, which are a quarter of the size to move."""
        if "_pixels" not in inputs:
            return inputs
        inputs = dict(inputs)
        pixels, views, stains = (inputs.pop(key, None) for key in ("_pixels", "_views", "_stains"))
        pixels = self.normalize(pixels if stains is None else apply_stains(pixels, stains))
        name = "pixel_values" if "pixel_values" in arguments or not arguments else arguments[0]
        inputs[name] = pixels if views is None else apply_views(pixels, views, self.format.size, border=self.border)
        return inputs

    def _draw_view(self, rng: np.random.Generator) -> np.ndarray:
        share = self.format.size / self.format.uncropped_size
        return draw_view(rng, self.zoom_strength, self.rotation, share, self.crop * LARGEST_SHIFT)

    def labels_in_view(self, labels: Row, view: np.ndarray) -> Row:
        """Those of `example`, as a view of the image shows them."""
        return labels

    @property
    def image_format(self) -> ImageFormat:
        return self.format

    def resize(self, image: Image.Image, shift: Sequence[int] = (0, 0)) -> np.ndarray:
        """`shift` moves the central crop down and to the right."""
        if self.format.patcher is not None:
            return np.asarray(image)
        top, left = (self._margin + each for each in shift)
        return self._uncropped(image)[top : top + self.format.size, left : left + self.format.size]

    def _uncropped(self, image: Image.Image) -> np.ndarray:
        return np.asarray(image.resize((self.format.uncropped_size,) * 2, Image.Resampling.BILINEAR))

    @property
    def _margin(self) -> int:
        return (self.format.uncropped_size - self.format.size) // 2

    def augment(self, image: Image.Image, rng: np.random.Generator) -> np.ndarray:
        if self._warps:  # the view makes any crop, and can then show the image's own surroundings
            pixels = self._uncropped(image)
        elif self.crop and self._margin:  # a small central object keeps its size, and stays near the centre
            most = min(self._margin, round(LARGEST_SHIFT * self.format.size))
            pixels = self.resize(image, rng.integers(-most, most + 1, 2).tolist())
        else:
            pixels = self.resize(image.crop(random_crop_box(*image.size, rng)) if self.crop else image)
        return self.recolor(self.flip_and_turn([pixels], rng)[0], rng)

    def flip_and_turn(self, layers: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
        """An image's pixels and any mask of it, all alike."""
        from . import pixel_operations  # OpenCV is slow to import

        if self.flip and rng.random() < 0.5:
            layers = [pixel_operations.flip(each) for each in layers]
        turns = int(rng.integers(4)) if self.turns else 0
        return [np.ascontiguousarray(np.rot90(each, turns)) for each in layers] if turns else layers

    def recolor(self, pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        from . import pixel_operations

        pixels = pixel_operations.restain(pixels, rng) if self.stain else pixels
        return pixel_operations.jitter(pixels, rng) if self.color else pixels

    def normalize(self, pixels: Tensor) -> Tensor:
        """From 8-bit [..., height, width, 3] to the model's [..., 3, height, width]."""
        mean, std = statistics_on(self.format, pixels.device)
        pixels = pixels.flip(-1) if self.format.bgr else pixels
        channels_first = pixels.movedim(-1, -3).to(torch.float32, memory_format=torch.contiguous_format)
        return channels_first.div_(255).sub_(mean).div_(std)


def augmentations(args: MethodOptions) -> tuple[bool, bool, bool, bool, bool, bool, float, float]:
    mild = args.random_crop, args.random_flip, args.random_color, args.random_turns, args.random_stain
    return *mild, args.random_rotation, args.zoom_strength, args.stain_strength


@cache
def statistics_on(images: ImageFormat, device: torch.device) -> Tensor:
    """Cached, because each copy to a device makes the host wait."""
    return torch.tensor([images.mean, images.std], device=device)[..., None, None]


def random_crop_box(width: int, height: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
    for _ in range(10):
        area = width * height * rng.uniform(*CROP_AREA)
        ratio = math.exp(rng.uniform(math.log(CROP_RATIO[0]), math.log(CROP_RATIO[1])))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < w <= width and 0 < h <= height:
            left, top = int(rng.integers(width - w + 1)), int(rng.integers(height - h + 1))
            return left, top, left + w, top + h
    # A long, thin image has no such crop: take the largest central one of an allowed shape.
    w, h = min(width, round(height * CROP_RATIO[1])), min(height, round(width / CROP_RATIO[0]))
    left, top = (width - w) // 2, (height - h) // 2
    return left, top, left + w, top + h


@contextmanager
def naming_the_row(cell: object, index: int) -> Iterator[None]:
    try:
        yield
    except (OSError, SyntaxError, TypeError, ValueError) as error:
        path = cell.get("path") if isinstance(cell, dict) else cell if isinstance(cell, str) else None
        raise UsageError(
            f"Cannot read the image {path or ''} in row {index}: {error}. Repair it, or remove the row."
        ) from error
