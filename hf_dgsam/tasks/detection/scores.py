"""Scores of object detection: COCO's mean average precision, and the accuracy of WILDS's GlobalWheat."""

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from statistics import fmean
from typing import Any

import numpy as np
import torch

from .pipeline import ImageBoxes

LEAST_SCORE = LEAST_OVERLAP = 0.5


def score_boxes(images: Sequence[ImageBoxes]) -> dict[str, float]:
    return _average_precisions(images) | {"detection_accuracy": fmean(map(_accuracy, images))}


def _accuracy(image: ImageBoxes) -> float:
    """True boxes that were found, as a share of those, the missed ones and the false alarms."""
    from torchvision.ops import box_iou

    kept = image.scores > LEAST_SCORE
    true, predicted = len(image.true_boxes), int(kept.sum())
    if not (true and predicted):
        return float(true == predicted)
    overlaps = box_iou(torch.from_numpy(image.boxes[kept]), torch.from_numpy(image.true_boxes)).numpy()
    overlaps *= image.classes[kept, None] == image.true_classes
    found = len(np.unique(overlaps.argmax(axis=1)[overlaps.max(axis=1) >= LEAST_OVERLAP]))
    return found / (true + predicted - found)


def _average_precisions(images: Sequence[ImageBoxes]) -> dict[str, float]:
    """Over the classes that have a true box. Without any they are undefined."""
    from pycocotools.cocoeval import COCOeval

    if not (classes := sorted({int(each) for image in images for each in image.true_classes})):
        return dict.fromkeys(("map", "map_50", "map_75"), math.nan)
    with redirect_stdout(io.StringIO()):
        truth = _as_coco(
            [(each.true_boxes, each.true_classes, np.ones(len(each.true_boxes))) for each in images], classes
        )
        evaluation = COCOeval(truth, _as_coco([each[2:] for each in images], classes), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return dict(zip(("map", "map_50", "map_75"), evaluation.stats.tolist(), strict=False))


def _as_coco(images: Sequence[tuple[np.ndarray, ...]], classes: list[int]) -> Any:
    from pycocotools.coco import COCO

    annotations = [
        {"image_id": number, "category_id": kind, "score": score, "iscrowd": 0}
        | {"bbox": [left, top, right - left, bottom - top], "area": (right - left) * (bottom - top)}
        for number, image in enumerate(images)
        for (left, top, right, bottom), kind, score in zip(*(each.tolist() for each in image), strict=True)
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": number} for number in range(len(images))],
        "categories": [{"id": each} for each in classes],
        "annotations": [each | {"id": number} for number, each in enumerate(annotations, start=1)],  # 0 means no match
    }
    coco.createIndex()
    return coco
