"""DomainBed's image pipelines. Pixels stay 8-bit until `normalize`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import default_data_collator

from ..data.images import read_image
from ..models.vision import ImageFormat

CROP_AREA = (0.7, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)


@dataclass(frozen=True)
class ImagePipeline:
    """RGB images. Another kind of pixel input is a subclass with its own `columns` and `example`."""

    columns: ClassVar[tuple[str, ...]] = ("image",)

    format: ImageFormat
    crop: bool = True
    flip: bool = True
    color: bool = True
    turns: bool = False

    def example(
        self, row: Mapping[str, Any], rng: np.random.Generator | None, facts: Mapping[str, Any]
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """A row's pixels, augmented if `rng` is given, and any labels that move with them. `facts` are the data's."""
        image = read_image(row["image"], facts.get("allows_truncated", False))
        return self.resize(image) if rng is None else self.augment(image, rng), {}

    def collate(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """All but the pixels."""
        return default_data_collator(rows)

    def resize(self, image: Image.Image) -> np.ndarray:
        if self.format.patcher is not None:
            return np.asarray(image)
        return np.asarray(image.resize((self.format.size,) * 2, Image.Resampling.BILINEAR))

    def augment(self, image: Image.Image, rng: np.random.Generator) -> np.ndarray:
        from . import pixel_operations  # OpenCV is slow to import

        pixels = self.resize(image.crop(random_crop_box(*image.size, rng)) if self.crop else image)
        if self.flip and rng.random() < 0.5:
            pixels = pixel_operations.flip(pixels)
        if self.turns:
            pixels = np.ascontiguousarray(np.rot90(pixels, rng.integers(4)))
        return pixel_operations.jitter(pixels, rng) if self.color else pixels

    def normalize(self, pixels: Tensor) -> Tensor:
        """From 8-bit [..., height, width, 3] to the model's [..., 3, height, width]."""
        mean, std = statistics_on(self.format, pixels.device)
        pixels = pixels.flip(-1) if self.format.bgr else pixels
        channels_first = pixels.movedim(-1, -3).to(torch.float32, memory_format=torch.contiguous_format)
        return channels_first.div_(255).sub_(mean).div_(std)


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
