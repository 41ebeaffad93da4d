"""Images with boxes as a detector's input, and its outputs as boxes again."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import BaseImageProcessor
from transformers.image_transforms import center_to_corners_format

from ...common.types import Json, Row
from ...modalities.pixels.decoded import read_kept_image
from ...modalities.pixels.transforms import ImagePipeline, random_crop_box
from ..outputs import Logits

LEAST_VISIBLE_SHARE = 0.25


class ImageBoxes(NamedTuple):
    """One image's true and found boxes, as two corners in its own pixels."""

    true_boxes: np.ndarray
    true_classes: np.ndarray
    boxes: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    crowd_boxes: np.ndarray = np.zeros((0, 4), dtype=np.float32)
    crowd_classes: np.ndarray = np.zeros(0, dtype=int)


@dataclass(frozen=True)
class BoxPipeline(ImagePipeline):
    """Every image is resized to one square, so no padding is needed. Boxes are in fractions, which that keeps."""

    columns: ClassVar[tuple[str, ...]] = ("image", "objects")
    border: ClassVar[str] = "zeros"  # a reflection would show objects that have no box

    processor: BaseImageProcessor = field(default=None, compare=False)

    def example(self, row: Row, rng: np.random.Generator | None, facts: Json) -> tuple[np.ndarray, Row]:
        from ...modalities.pixels import pixel_operations  # OpenCV is slow to import

        image = read_kept_image(row["image"], facts.get("allows_truncated", False))
        boxes = np.array(row["objects"]["bbox"], dtype=np.float64).reshape(-1, 2, 2)
        window = random_crop_box(*image.size, rng) if rng is not None and self.crop else (0, 0, *image.size)
        origin, end = np.reshape(window, (2, 2))
        corners = ((boxes.cumsum(axis=1) - origin) / (end - origin)).clip(0, 1)
        centres, sizes = corners.mean(axis=1), corners[:, 1] - corners[:, 0]
        visible = (sizes * (end - origin)).prod(axis=1) / boxes[:, 1].prod(axis=1)
        kept = visible > (0 if rng is None else LEAST_VISIBLE_SHARE)
        pixels = self.resize(image.crop(window))
        if rng is not None and self.flip and rng.random() < 0.5:
            pixels, centres[:, 0] = pixel_operations.flip(pixels), 1 - centres[:, 0]
        classes = torch.tensor(row["objects"]["category"], dtype=torch.long)
        fractions = torch.from_numpy(np.hstack([centres, sizes])).float()
        is_crowd = np.array(row["objects"].get("iscrowd") or [False] * len(classes), dtype=bool)
        labels = {
            "class_labels": classes[kept & ~is_crowd],
            "boxes": fractions[kept & ~is_crowd],
            "crowd_classes": classes[kept & is_crowd],
            "crowd_boxes": fractions[kept & is_crowd],
            "orig_size": torch.tensor(image.size[::-1]),
        }
        return pixels if rng is None else self.recolor(pixels, rng), {"labels": labels}

    def labels_in_view(self, labels: Row, view: np.ndarray) -> Row:
        own = dict(labels["labels"])
        for classes, boxes in (("class_labels", "boxes"), ("crowd_classes", "crowd_boxes")):
            moved, kept = _boxes_in_view(own[boxes], torch.from_numpy(view))
            own[classes], own[boxes] = own[classes][kept], moved[kept]
        return {"labels": own}

    def collate(self, rows: list[Row]) -> Row:
        return {"labels": [row["labels"] for row in rows]}

    def idle_settings(self) -> dict[str, str]:
        return {
            "random_turns": "boxes turn only with random_rotation",
            "center_crop": "a detector sees the whole image",
        }

    def boxes_found(self, outputs: Logits, labels: Sequence[Mapping[str, Tensor]]) -> list[ImageBoxes]:
        sizes = torch.stack([each["orig_size"] for each in labels]).cpu()
        found = post_processed(self.processor, outputs, 0.0, sizes)
        images = []
        for true, own, size in zip(send_to_device(labels, "cpu"), found, sizes, strict=True):
            boxes, crowds = (
                center_to_corners_format(true[key]) * size.flip(0).repeat(2) for key in ("boxes", "crowd_boxes")
            )
            truth, predicted = (boxes, true["class_labels"]), (own["boxes"], own["labels"], own["scores"])
            images.append(ImageBoxes(*(each.numpy() for each in (*truth, *predicted, crowds, true["crowd_classes"]))))
        return images


def _boxes_in_view(boxes: Tensor, view: Tensor) -> tuple[Tensor, Tensor]:
    """Centres and sizes as fractions, and whether enough of each is visible.

    A turned box goes round the ellipse in the old one (Kalra et al. 2021). Round its corners, it would grow too large.
    """
    to_view = view[:, :2].inverse()
    centres = ((2 * boxes[:, :2] - 1 - view[:, 2]) @ to_view.T + 1) / 2
    sizes = (boxes[:, 2:].square() @ to_view.square().T).sqrt()
    low, high = (centres - sizes / 2).clamp(0, 1), (centres + sizes / 2).clamp(0, 1)
    visible = (high - low).prod(dim=1) / sizes.prod(dim=1)
    return torch.cat([(low + high) / 2, high - low], dim=1), visible > LEAST_VISIBLE_SHARE


def post_processed(
    processor: BaseImageProcessor, outputs: Logits, least_score: float, sizes: object
) -> list[dict[str, Tensor]]:
    """By the processor, as in `pipeline`. Of a detector's outputs, the first tensors are its logits and boxes."""
    logits, boxes, *_ = (each.cpu() for each in outputs if isinstance(each, Tensor))
    process = processor.post_process_object_detection
    most = {"top_k": max(100, boxes.shape[1])} if "top_k" in inspect.signature(process).parameters else {}
    return process(SimpleNamespace(logits=logits, pred_boxes=boxes), least_score, sizes, **most)
