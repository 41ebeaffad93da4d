"""Images with masks as a model's input, and its logits as masks again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from ...common.types import Inputs, Json, Row
from ...modalities.pixels.batch_augmentation import apply_views
from ...modalities.pixels.decoded import read_kept_image
from ...modalities.pixels.transforms import ImagePipeline, random_crop_box
from .masks import IGNORED, read_classes

MOST_VALUES = 2**26
"""Of enlarged logits that are held at a time."""


@dataclass(frozen=True)
class MaskPipeline(ImagePipeline):
    """The mask is cropped, flipped, turned and zoomed with its image, and takes the nearest pixel's class."""

    columns: ClassVar[tuple[str, ...]] = ("image", "mask")

    def example(self, row: Row, rng: np.random.Generator | None, facts: Json) -> tuple[np.ndarray, Row]:
        image, whole = read_kept_image(row["image"], facts.get("allows_truncated", False)), read_classes(row["mask"])
        window = random_crop_box(*image.size, rng) if rng is not None and self.crop else (0, 0, *image.size)
        if (whole[window[1] : window[3], window[0] : window[2]] == IGNORED).all():
            window = (0, 0, *image.size)
        pixels, classes = self.resize(image.crop(window)), self._resized(Image.fromarray(whole).crop(window))
        if rng is not None:
            pixels, classes = self.flip_and_turn([pixels, classes], rng)
            pixels = self.recolor(pixels, rng)
        return pixels, {"labels": torch.from_numpy(classes.astype(np.int64))}

    def finish(self, inputs: Inputs, arguments: Sequence[str]) -> Inputs:
        if "_views" not in inputs:
            return super().finish(inputs, arguments)
        masks, views = inputs["labels"], inputs["_views"]
        masks = torch.stack(masks) if isinstance(masks, list) else masks  # on their way to the user's collator
        moved = apply_views(masks[:, None].float(), views, self.format.size, "nearest")[:, 0].long()
        # A mean over no pixel is NaN, so a row whose view misses all its labels is shown whole.
        is_blank = (moved == IGNORED).all(dim=(1, 2), keepdim=True)
        views = torch.where(is_blank, torch.eye(2, 3, device=views.device), views)
        return super().finish({**inputs, "labels": torch.where(is_blank, masks, moved), "_views": views}, arguments)

    def _resized(self, mask: Image.Image) -> np.ndarray:
        size = self.format.size
        classes = np.array(mask.resize((size, size), Image.Resampling.NEAREST))
        if (classes == IGNORED).all():  # thin scribbles can vanish, and a mean over no pixel is NaN
            down, across = np.nonzero((whole := np.asarray(mask)) != IGNORED)
            classes[down * size // mask.height, across * size // mask.width] = whole[down, across]
        return classes

    def idle_settings(self) -> dict[str, str]:
        return {"center_crop": "a mask covers the whole image"}


def enlarged(logits: Tensor, size: Sequence[int]) -> Tensor:
    """As the models' own loss and `pipeline` do it."""
    return functional.interpolate(logits, size=tuple(size), mode="bilinear", align_corners=False)


def predicted_classes(logits: Tensor, height: int, width: int) -> np.ndarray:
    """From one image's [classes, height, width]. A few classes at a time, since a large image has many pixels."""
    best = torch.full((height, width), -torch.inf, device=logits.device)
    classes, step = torch.zeros_like(best, dtype=torch.uint8), max(1, MOST_VALUES // (height * width))
    for start in range(0, len(logits), step):
        values, places = enlarged(logits[None, start : start + step], (height, width))[0].max(dim=0)
        classes, best = torch.where(values > best, (places + start).to(classes), classes), torch.maximum(values, best)
    return classes.cpu().numpy()
