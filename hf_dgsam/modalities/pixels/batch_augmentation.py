"""Zoom, rotation and stain. Each row draws a small matrix, and the model's device applies a whole batch of them."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

LOG_ZOOM = (-0.8, 0.6)
"""At full strength, the range of the logarithm of the view's side."""
DENSITY_GAIN, DENSITY_MIXING, DENSITY_OFFSET = 0.56, 0.24, 0.13
"""Standard deviations at full strength. The gain is on a log scale."""


def draw_view(rng: np.random.Generator, zoom: float, rotates: bool, share: float, shift: float) -> np.ndarray:
    """The 2 × 3 matrix from a point of the view to its point in the image, where both span -1 to 1.

    Before the zoom, the view has `share` of the image's side. It moves by up to `shift` of its own.
    """
    side, angle = share * math.exp(zoom * rng.uniform(*LOG_ZOOM)), rotates * rng.uniform(0, 2 * math.pi)
    turn = [[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]
    return np.column_stack([side * np.array(turn), 2 * share * rng.uniform(-shift, shift, 2)]).astype(np.float32)


def draw_stain(rng: np.random.Generator, strength: float) -> np.ndarray:
    """The 3 × 4 matrix that mixes a pixel's optical densities, with their offsets as its last column."""
    gain = math.exp(strength * rng.normal(0, DENSITY_GAIN))
    mixing = np.eye(3) + strength * rng.normal(0, DENSITY_MIXING, (3, 3))
    return np.column_stack([gain * mixing, strength * rng.normal(0, DENSITY_OFFSET, 3)]).astype(np.float32)


def apply_stains(pixels: Tensor, stains: Tensor) -> Tensor:
    """Of [rows, height, width, 3], on the scale of 0 to 255."""
    densities = pixels.flatten(1, 2).clamp(min=1).div(255).log_().neg_()
    mixed = torch.baddbmm(stains[:, None, :, 3], densities, stains[..., :3].mT)
    return mixed.clamp_(min=0).neg_().exp_().mul_(255).view(pixels.shape)


def apply_views(images: Tensor, views: Tensor, size: int, mode: str = "bilinear", border: str = "reflection") -> Tensor:
    """Of [rows, channels, height, width]."""
    grid = functional.affine_grid(views, [len(images), 1, size, size], align_corners=False)
    return functional.grid_sample(images, grid, mode, border, align_corners=False)
