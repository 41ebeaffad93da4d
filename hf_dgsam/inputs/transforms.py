"""DomainBed's image pipelines. Pixels stay 8-bit until `normalize`, and OpenCV does the colour operations."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..models.vision import ImageFormat

CROP_AREA = (0.7, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)
JITTER = 0.3
GRAYSCALE_PROBABILITY = 0.1
LEVELS = np.arange(256, dtype=np.float32)


@dataclass(frozen=True)
class ImagePipeline:
    format: ImageFormat
    crop: bool = True
    flip: bool = True
    color: bool = True

    def resize(self, image: Image.Image) -> np.ndarray:
        return np.asarray(image.resize((self.format.size,) * 2, Image.Resampling.BILINEAR))

    def augment(self, image: Image.Image, rng: np.random.Generator) -> np.ndarray:
        pixels = self.resize(image.crop(random_crop_box(*image.size, rng)) if self.crop else image)
        if self.flip and rng.random() < 0.5:
            pixels = cv2.flip(pixels, 1)
        if self.color:
            amounts = rng.uniform(-JITTER, JITTER, size=len(COLOR_OPERATIONS))
            for index in rng.permutation(len(COLOR_OPERATIONS)):
                pixels = COLOR_OPERATIONS[index](pixels, float(amounts[index]))
            if rng.random() < GRAYSCALE_PROBABILITY:
                pixels = _grayscale(pixels)
        return pixels

    def normalize(self, pixels: Tensor) -> Tensor:
        """From 8-bit [..., height, width, 3] to the model's [..., 3, height, width]."""
        mean, std = (
            torch.tensor(values).to(pixels.device)[:, None, None] for values in (self.format.mean, self.format.std)
        )
        channels_first = pixels.movedim(-1, -3).to(torch.float32, memory_format=torch.contiguous_format)
        return channels_first.div_(255).sub_(mean).div_(std)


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


def _grayscale(pixels: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def _map_levels(pixels: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return cv2.LUT(pixels, levels.clip(0, 255).astype(np.uint8))


def brightness(pixels: np.ndarray, change: float) -> np.ndarray:
    return _map_levels(pixels, LEVELS * (1 + change))


def contrast(pixels: np.ndarray, change: float) -> np.ndarray:
    mean = round(cv2.mean(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))[0])
    return _map_levels(pixels, mean + (LEVELS - mean) * (1 + change))


def saturation(pixels: np.ndarray, change: float) -> np.ndarray:
    return cv2.addWeighted(pixels, 1 + change, _grayscale(pixels), -change, 0)


def hue(pixels: np.ndarray, turns: float) -> np.ndarray:
    hsv = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV_FULL)
    hsv[..., 0] += np.uint8(int(turns * 255) % 256)  # wraps round, as the colour circle does
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)


COLOR_OPERATIONS = (brightness, contrast, saturation, hue)
