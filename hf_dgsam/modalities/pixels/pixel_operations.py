"""Flips and colour jitter on 8-bit RGB arrays, in OpenCV."""

import cv2
import numpy as np

JITTER = 0.3
GRAYSCALE_PROBABILITY = 0.1
STAIN_GAIN, STAIN_OFFSET = 0.1, 0.05
"""Standard deviations, the second as a share of the range."""
LEVELS = np.arange(256, dtype=np.float32)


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


def jitter(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    amounts = rng.uniform(-JITTER, JITTER, size=len(COLOR_OPERATIONS))
    for index in rng.permutation(len(COLOR_OPERATIONS)):
        pixels = COLOR_OPERATIONS[index](pixels, float(amounts[index]))
    return _grayscale(pixels) if rng.random() < GRAYSCALE_PROBABILITY else pixels


def restain(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    gains, offsets = rng.normal(1, STAIN_GAIN, 3), rng.normal(0, 255 * STAIN_OFFSET, 3)
    return _map_levels(pixels, (LEVELS[:, None] * gains + offsets)[None].round())


def flip(pixels: np.ndarray) -> np.ndarray:
    return cv2.flip(pixels, 1)
